"""The ds_config that a run records, so that its config.yaml gives the same run again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tinyds.config.ds_config.file import DsConfig
from tinyds.config.ds_config.keys import RULES, Fate
from tinyds.config.layer import Layer


def untranslated(content: Mapping[str, Any], block: str = "") -> dict[str, Any]:
    """A ds_config less the keys that the settings hold, so that those can be edited with no disagreement."""
    kept = {}
    for name, value in content.items():
        rule = RULES.get(block + name)
        if rule and rule.fate is Fate.TRANSLATED:
            continue
        inner = untranslated(value, f"{block}{name}.") if isinstance(value, Mapping) else value
        if inner != {}:
            kept[name] = inner
    return kept


def take_ds_config_from_beside(layer: Layer, path: Path) -> None:
    """Complete the config.yaml of an older ZeRO run, which has no ds_config section, from the run's ds_config.json."""
    beside = path.resolve().with_name("ds_config.json")
    if lacks_its_ds_config(layer) and beside.is_file():
        layer.ds_config = untranslated(DsConfig.read(beside, str(beside)).content)


def lacks_its_ds_config(layer: Layer) -> bool:
    """Whether a layer is the record of a ZeRO run that does not say which stage ran."""
    return layer.spells_out_every_setting and layer.values.get("training.engine") == "zero" and layer.ds_config is None
