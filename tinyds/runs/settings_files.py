"""A run's config.yaml and ds_config.json. Only what tinyds wrote is ever replaced.

The first line of config.yaml has a checksum of the rest, and of the ds_config.json that goes with it.
"""

import hashlib
import re
import shutil
from pathlib import Path

from tinyds import migrations
from tinyds.core import console
from tinyds.core.files import unused_path, write_text

_FIRST_LINE = re.compile(rb"# Written by tinyds\. Checksums: (\w+) (\w+)\r?\n")


class SettingsFiles:
    def __init__(self, config: Path, ds_config: Path) -> None:
        self._config = config
        self._ds_config = ds_config

    @property
    def were_recorded(self) -> bool:
        """Whether config.yaml is a run's record, even if it has been edited since."""
        return bool(_FIRST_LINE.match(self._config_content()))

    def write(self, config_text: str, ds_config_text: str) -> None:
        """Record the settings. A run with no ds_config has an empty `ds_config_text`."""
        config = self._config_content()
        if is_ds_config_intact(_content(self._ds_config), config):
            self._ds_config.unlink(missing_ok=True)
        if self._config.exists() and not is_config_intact(config):
            kept = unused_path(self._config.with_suffix(".edited.yaml"))
            shutil.copyfile(self._config, kept)
            console.say(f"{self._config} is written again. Your version of it is kept as {kept.name}.")
        write_text(self._config, _first_line(config_text.encode(), ds_config_text.encode()) + config_text)
        if ds_config_text and not self._ds_config.exists():  # config.yaml has all that the run needs of it
            write_text(self._ds_config, ds_config_text)

    def _config_content(self) -> bytes:
        def first_line(config: bytes, has_ds_config: bool) -> bytes:
            return _first_line(config, _content(self._ds_config) if has_ds_config else b"").encode()

        return migrations.upgrade_recorded_config(_content(self._config), first_line)


def is_config_intact(config: bytes) -> bool:
    """Whether this is a config.yaml as tinyds wrote it."""
    line = _FIRST_LINE.match(config)
    return line is not None and line[1].decode() == _checksum(config[line.end() :])


def is_ds_config_intact(ds_config: bytes, config: bytes) -> bool:
    """Whether this is the ds_config.json that tinyds wrote with that config.yaml."""
    line = _FIRST_LINE.match(config)
    return line is not None and line[2].decode() == _checksum(ds_config)


def _first_line(config: bytes, ds_config: bytes) -> str:
    return f"# Written by tinyds. Checksums: {_checksum(config)} {_checksum(ds_config)}\n"


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]
