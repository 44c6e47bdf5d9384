"""Layers the sources of settings: defaults, presets, the ds_config, the user's YAML, then key=value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tinyds.config import depth
from tinyds.config.ds_config import DsConfig
from tinyds.config.layer import Layer, layer_of, shown
from tinyds.config.reading import read_mapping
from tinyds.config.schema import ACTIVATION_FIELDS, Settings
from tinyds.errors import UserError, did_you_mean
from tinyds.files import bundled

PRESETS = Path(__file__).parent.parent / "presets"
DEFAULT = "default"
LENGTH_KEYS = ("training.max_steps", "training.max_tokens", "training.num_train_epochs")
BATCH_KEYS = (
    "training.global_batch_size",
    "training.per_device_train_batch_size",
    "training.gradient_accumulation_steps",
)
_ACTIVATION_KEYS = {f"model.{name}" for name in ACTIVATION_FIELDS}
_DEFAULTS = {
    "model.model_type": "llama",
    "model.hidden_size": 128,
    "model.intermediate_size": 352,
    "model.num_hidden_layers": 4,
    "model.num_attention_heads": 4,
    "model.max_position_embeddings": 1024,
    "training.num_train_epochs": 1,
    "training.global_batch_size": 4,
}


@dataclass
class Config:
    settings: Settings
    ds_config: DsConfig | None
    notes: list[str]
    sources: dict[str, Layer]

    def origin(self, key: str) -> str:
        return self.sources[key].origin if key in self.sources else DEFAULT

    def stated(self, key: str) -> bool:
        return key in self.sources and self.sources[key].stated


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def load_config(
    configs: Sequence[str | Path] = (), ds_config: str | Path | None = None, overrides: Mapping[str, Any] | None = None
) -> Config:
    presets: list[Layer] = []
    files: list[Layer] = []
    for name in configs:
        path, is_preset = _find(str(name), PRESETS, ".yaml")
        layer = layer_of(read_mapping(path), f"preset {path.stem}" if is_preset else str(name), stated=not is_preset)
        (presets if is_preset else files).append(layer)
    command_line = layer_of(overrides or {}, "the command line")
    ds = _read_ds_config(ds_config) if ds_config else None
    ds_layers = list(ds.layers()) if ds else []
    for file in files if ds_layers else ():
        _refuse_disagreement(ds_layers[-1], file, settled=command_line)

    sources: dict[str, Layer] = {}
    notes: list[str] = []
    for layer in (Layer(DEFAULT, _DEFAULTS, stated=False), *presets, *ds_layers, *files, command_line):
        before = dict(sources)
        _apply(layer, sources)
        notes += layer.notes
        if layer in ds_layers:
            notes += _overridden_presets(layer, presets, before, sources)
    _turn_depth_dial(sources)
    if ds and (floor := ds.floor(_validate(sources).training.learning_rate)):
        layer = Layer(ds.origin, floor)
        sources |= {key: layer for key in floor if key not in sources or not sources[key].stated}

    settings = _validate(sources)
    if ds is None and settings.training.engine == "zero":
        ds = _read_ds_config("z2")
    return Config(settings, ds, notes, sources)


def _read_ds_config(name: str | Path) -> DsConfig:
    return DsConfig.read(_find(str(name), bundled("ds_configs"), ".json")[0], str(name))


def _find(name: str, folder: Path, suffix: str) -> tuple[Path, bool]:
    """The user's file or else a bundled one, and whether it is bundled."""
    if (path := Path(name).expanduser()).is_file():
        return path, path.resolve().parent == folder.resolve()
    names = sorted(path.stem for path in folder.glob(f"*{suffix}"))
    if (stem := name.removeprefix(f"{folder.name}/").removesuffix(suffix)) in names:
        return folder / f"{stem}{suffix}", True
    raise UserError(f"{name} is neither a file nor a bundled name ({', '.join(names)}).{did_you_mean(name, names)}")


def _apply(layer: Layer, sources: dict[str, Layer]) -> None:
    """Put `layer` on top, dropping the lower keys to which its own are alternatives."""
    given = {key for key, value in layer.values.items() if value is not None}
    if len(lengths := [key for key in LENGTH_KEYS if key in given]) > 1:
        layer.notes.append(f"{layer.origin} gives several run lengths; as in Trainer, {lengths[0]} wins.")
        layer.values = {key: value for key, value in layer.values.items() if key not in lengths[1:]}
    if {"model.config", "model.pretrained"} <= given:
        raise UserError(f"{layer.origin} sets both model.config and model.pretrained. Keep one.")
    changed = {key for key in given if key not in sources or sources[key].values[key] != layer.values[key]}
    another_model = given & {"model.config", "model.pretrained"} or "model.model_type" in changed
    for key, source in list(sources.items()):
        if (
            (key in LENGTH_KEYS and lengths)
            or (key in BATCH_KEYS and not source.stated and not given.isdisjoint(BATCH_KEYS))
            or (key in _ACTIVATION_KEYS and given & _ACTIVATION_KEYS)
            or (key in depth.SHAPE_KEYS and "model.depth" in changed)
            or (key.startswith("model.") and another_model)
        ):
            del sources[key]
    for key in layer.values:  # re-inserted, so that a later layer's spelling of a model field comes later
        sources.pop(key, None)
        sources[key] = layer


def _refuse_disagreement(ds: Layer, file: Layer, settled: Layer) -> None:
    for theirs, their_value in ds.values.items():
        alternatives = LENGTH_KEYS if theirs in LENGTH_KEYS else (theirs,)
        if any(key in settled.values for key in alternatives):
            continue
        for ours in alternatives:
            if (our_value := file.values.get(ours)) not in (None, "auto"):
                if (ours, our_value) != (theirs, their_value):
                    raise UserError(
                        f"{file.origin} sets {ours} to {shown(our_value)}, but {ds.origin} sets {theirs} to "
                        f'{shown(their_value)}. Remove one, or write "auto" in the ds_config.'
                    )
                break
    for key in ds.values:  # the file's "auto" defers to the ds_config
        if file.values.get(key) == "auto":
            del file.values[key]


def _overridden_presets(
    layer: Layer, presets: list[Layer], before: dict[str, Layer], after: dict[str, Layer]
) -> list[str]:
    lost = [
        f"{key} ({shown(source.values[key])} in {source.origin})"
        for key, source in before.items()
        if source in presets and (key not in after or after[key].values[key] != source.values[key])
    ]
    return [f"{layer.origin} overrides {', '.join(lost)}."] if lost else []


def _turn_depth_dial(sources: dict[str, Layer]) -> None:
    if (layers := _validate(sources).model.depth) is None:
        return
    values = depth.shape_at(layers) | {
        key: depth.scaled(key, sources[key].values[key], layers)
        for key in depth.SCALED_KEYS
        if key in sources and not sources[key].stated
    }
    dial = Layer("model.depth", values, stated=False)
    sources |= {key: dial for key in values if key not in sources or not sources[key].stated}


def _validate(sources: dict[str, Layer]) -> Settings:
    sections: dict[str, Any] = {}
    for key, layer in sources.items():
        *path, name = key.split(".")
        block = sections
        for part in path:
            lower = block.get(part)
            block[part] = dict(lower) if isinstance(lower, dict) else {}
            block = block[part]
        block[name] = layer.values[key]
    try:
        return Settings.model_validate(sections)
    except ValidationError as error:
        problems = error.errors()
        key = ".".join(map(str, problems[0]["loc"][:2]))
        source = next(layer for name, layer in sources.items() if name.startswith(key))
        reason = problems[0]["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        raise UserError(f"{source.origin}: {key} cannot be {shown(problems[0]['input'])}: {reason}.") from error
