"""A run's config.yaml and ds_config.json. Only what tinyds wrote is ever replaced.

The first line of config.yaml has a checksum of the rest, and of the ds_config.json that goes with it.
"""

import hashlib
import re
import shutil
from pathlib import Path

from tinyds.config.layer import layer_of
from tinyds.config.reading import read_mapping
from tinyds.core import console
from tinyds.core.errors import UserError
from tinyds.core.files import unused_path, write_text

_FIRST_LINE = re.compile(rb"# Written by tinyds\. Checksums: (\w+) (\w+)\r?\n")


class SettingsFiles:
    def __init__(self, config: Path, ds_config: Path) -> None:
        self._config = config
        self._ds_config = ds_config

    @property
    def were_recorded(self) -> bool:
        """Whether config.yaml is a run's record, even if it has been edited since."""
        return bool(_FIRST_LINE.match(_content(self._config))) or self._unmarked_record() is not None

    def write(self, config_text: str, ds_config_text: str) -> None:
        """Record the settings. A run with no ds_config has an empty `ds_config_text`."""
        config_is_ours, ds_config_is_ours = self._which_are_ours()
        if ds_config_is_ours:
            self._ds_config.unlink(missing_ok=True)
        if self._config.exists() and not config_is_ours:
            kept = unused_path(self._config.with_suffix(".edited.yaml"))
            shutil.copyfile(self._config, kept)
            console.say(f"{self._config} is written again. Your version of it is kept as {kept.name}.")
        checksums = " ".join(_checksum(text.encode()) for text in (config_text, ds_config_text))
        write_text(self._config, f"# Written by tinyds. Checksums: {checksums}\n{config_text}")
        if ds_config_text and not self._ds_config.exists():  # config.yaml has all that the run needs of it
            write_text(self._ds_config, ds_config_text)

    def _which_are_ours(self) -> tuple[bool, bool]:
        content = _content(self._config)
        if line := _FIRST_LINE.match(content):
            checksums = _checksum(content[line.end() :]), _checksum(_content(self._ds_config))
            return line[1].decode() == checksums[0], line[2].decode() == checksums[1]
        record = self._unmarked_record()
        return record is not None, record is not None and record.get("training.engine") == "zero"

    def _unmarked_record(self) -> dict[str, object] | None:
        """The settings in a config.yaml from before there were checksums."""
        if not _content(self._config).startswith(b"model:\n"):  # or an editor has saved it since
            return None
        try:
            layer = layer_of(read_mapping(self._config), str(self._config))
        except UserError:
            return None
        return layer.values if layer.spells_out_every_setting else None


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
