"""Layers the sources of settings: defaults, presets, the ds_config, the user's YAML, then key=value."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tinyds import migrations
from tinyds.config import depth
from tinyds.config.bare_weights import has_config
from tinyds.config.ds_config.file import DsConfig
from tinyds.config.ds_config.keys import KeyReview, differences, untranslated
from tinyds.config.ds_config.translate import layers_of, minimum_ratios
from tinyds.config.layer import TEXT_KEYS, Layer, layer_of
from tinyds.config.reading import read_mapping, unquoted
from tinyds.config.schema import ACTIVATION_FIELDS, Settings
from tinyds.core.allow import Refusal
from tinyds.core.errors import UserError, did_you_mean
from tinyds.core.files import bundled
from tinyds.core.formatting import shown
from tinyds.core.user_code import names_code
from tinyds.storage.urls import StorageUrl, location_of, storage_url

PRESETS = Path(__file__).parent.parent / "presets"
DEFAULT = "default"
LENGTH_KEYS = (
    "training.max_steps",
    "training.max_tokens",
    "training.max_flops",
    "training.tokens_per_parameter",
    "training.num_train_epochs",
)
_DEPTH = "model.depth"
_MODULE = "model.module"
SCHEDULER = "training.lr_scheduler_type"
_ENGINE = "training.engine"
_OUTPUT_DIR = "training.output_dir"
_LEARNING_RATE = "training.learning_rate"
_GLOBAL_BATCH = "training.global_batch_size"
_MICRO_BATCH = "training.per_device_train_batch_size"
_ACCUMULATION = "training.gradient_accumulation_steps"
BATCH_KEYS = (_GLOBAL_BATCH, _MICRO_BATCH, _ACCUMULATION)
_ACTIVATION_KEYS = {f"model.{name}" for name in ACTIVATION_FIELDS}
_ROPE_KEYS = ("model.rope_parameters", "model.rope_scaling")
# These stay when a later layer names another model.
_NOT_OF_THE_SHAPE = (
    *("model.module", "model.blocks_module", "model.head_module", "model.init_method", "model.trust_remote_code"),
    "model.freeze",
)
_OF_AN_OPTIMIZER = [
    f"training.{name}"
    for name in ("optim_args", "weight_decay", "embedding_", "matrix_lr_multiplier", "lr_multipliers", "adam_", "muon_")
]
# Where a run publishes is its own affair: a branch would replace its parent's model.
_NOT_INHERITED = ("training.push_to_hub", "training.hub_model_id", "training.hub_private_repo")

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


@dataclass(frozen=True)
class Config:
    """The settings as they were given, before anything is derived from the data or the hardware."""

    settings: Settings
    ds_config: DsConfig | None
    warnings: list[str]
    refusals: list[Refusal]
    sources: dict[str, Layer]  # the layer that each `section.key` came from
    presets: list[str]  # by name
    kept: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the defaults of a run that has begun

    def origin(self, key: str) -> str:
        return self.sources[key].origin if key in self.sources else DEFAULT

    def given(self) -> dict[str, Any]:
        """The settings that something other than a default has set, by `section.key`."""
        keys = {".".join(key.split(".")[:2]) for key in self.sources if self.origin(key) != DEFAULT}
        return {key: value for key, value in self.settings.flat().items() if key in keys}

    def stated(self, key: str) -> bool:
        """Whether the user wrote this value, and did not get it from a default or a preset."""
        return key in self.sources and self.sources[key].stated


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def load_config(
    configs: Sequence[str | Path] = (), ds_config: str | Path | None = None, overrides: Mapping[str, Any] | None = None
) -> Config:
    presets, files = _read_configs(configs)
    command_line = layer_of(overrides or {}, "the command line")
    for file in files:
        if file.record and not _is_for_the_same_run(file, [*files, command_line]):
            _drop_publishing(file)
    ds = _read_ds_config(ds_config) if ds_config else _ds_config_section([*files, command_line])
    ds_layers = []
    if ds:
        ds_implied, ds_stated = layers_of(ds)
        ds_layers = [ds_implied, ds_stated]
        for file in files:
            _refuse_disagreement(ds_stated, file, command_line)
            _defer_autos(file, ds_stated)

    sources: dict[str, Layer] = {}
    warnings: list[str] = []
    for layer in (Layer(DEFAULT, _DEFAULTS, stated=False), *presets, *ds_layers, *files, command_line):
        before = dict(sources)
        _apply(layer, sources)
        warnings += layer.warnings
        if layer in ds_layers:
            warnings += _overridden_presets(layer, presets, before, sources)
    _apply_depth(sources)
    if ds:
        peak = _validate(sources).training.learning_rate
        _apply_where_unstated(Layer(ds.origin, minimum_ratios(ds, peak)), sources)
        _warm_up_if_asked(sources, ds_layers[0])
    _add_up_allowed([*files, command_line], sources)

    settings = _validate(sources)
    if ds is None and settings.training.engine == "zero":
        ds = _read_ds_config("z2")
        warnings += [
            f"{file.origin} does not say which ZeRO stage its run used, so this is stage 2. Pass the run's "
            "ds_config.json with --ds_config."
            for file in files
            if _lacks_its_ds_config(file)
        ]
    refusals = [each for layer in (*files, command_line) for each in layer.against_pushing]
    refusals = refusals if settings.training.push_to_hub else []
    names = [preset.origin.removeprefix("preset ") for preset in presets]
    config = Config(settings, ds, warnings, refusals, sources, names)
    return dataclasses.replace(config, warnings=warnings + _review_ds_config(config))


def with_values(config: Config, values: dict[str, Any], origin: str) -> Config:
    """The config with some values that the user has not stated put in place of its own."""
    sources = config.sources | dict.fromkeys(values, Layer(origin, values, stated=False))
    return dataclasses.replace(config, settings=_validate(sources), sources=sources)


def _read_configs(names: Sequence[str | Path]) -> tuple[list[Layer], list[Layer]]:
    """Read each --config. Returns the presets, and the user's own files."""
    presets, files = [], []
    for name in names:
        path, is_preset = _find(str(name), PRESETS, ".yaml")
        content = dict(read_mapping(path, TEXT_KEYS))
        copied = content.pop("preset", None)
        if is_preset:
            presets.append(layer_of(content, f"preset {path.stem}", stated=False))
            continue
        file = layer_of(content, str(name))
        beside = path.resolve().with_name("ds_config.json")
        if _lacks_its_ds_config(file) and beside.is_file():
            file.ds_config = untranslated(DsConfig.read(beside, str(beside)).content)
        if copied is not None:
            presets.append(_split_off_preset(str(copied), file))
        if file.spells_out_every_setting or (path.name == "config.yaml" and path.with_name(".tinyds-run").exists()):
            file.record = path
            _serve_any_ranks(file)
        files.append(file)
    return presets, files


def _lacks_its_ds_config(file: Layer) -> bool:
    return file.spells_out_every_setting and migrations.lacks_ds_config(file.values, file.ds_config)


def _split_off_preset(name: str, copy: Layer) -> Layer:
    """Take out of a copy of a preset the values that are still the preset's, so that its rules scale them."""
    if name not in preset_names():
        raise UserError(f"{copy.origin}: preset must be one of {', '.join(preset_names())}, not {name}.")
    (preset,), _ = _read_configs([PRESETS / f"{name}.yaml"])
    preset.values = {key: value for key, value in preset.values.items() if _is_same(copy.values.get(key, ...), value)}
    if any(
        key in copy.values.keys() - preset.values for key in ("model.model_type", "model.config", "model.pretrained")
    ):
        # Those would displace the preset's model fields, which the copy still lists.
        preset.values = {key: value for key, value in preset.values.items() if not key.startswith("model.")}
    copy.values = {key: value for key, value in copy.values.items() if key not in preset.values}
    return preset


def _is_same(typed: Any, value: Any) -> bool:
    """Whether two values are equal, though the first may have its numbers in quotes."""
    if isinstance(typed, Mapping):
        return {name: unquoted(each) for name, each in typed.items()} == value
    return bool(unquoted(typed) == value)


def _serve_any_ranks(record: Layer) -> None:
    """Drop the values of a run's record that only follow from the number of ranks that it had."""
    if _GLOBAL_BATCH in record.values:
        record.values.pop(_ACCUMULATION, None)
    if record.values.get(_ENGINE) == "single":
        del record.values[_ENGINE]


def _drop_publishing(record: Layer) -> None:
    for key in _NOT_INHERITED:
        record.values.pop(key, None)
    if isinstance(allowed := record.values.get("training.allow"), list):
        record.values["training.allow"] = [name for name in allowed if name != "publish-source"]


def _is_for_the_same_run(record: Layer, layers: list[Layer]) -> bool:
    """Whether the layers train in the folder of the run that wrote `record`."""
    assert record.record
    folders = [str(layer.values[_OUTPUT_DIR]) for layer in layers if _OUTPUT_DIR in layer.values]
    own = (str(record.values.get(_OUTPUT_DIR)), location_of(record.record.parent))
    return not folders or any(
        Path(folders[-1]).expanduser().resolve() == Path(each).expanduser().resolve() for each in own
    )


def _read_ds_config(name: str | Path) -> DsConfig:
    return DsConfig.read(_find(str(name), bundled("ds_configs"), ".json")[0], str(name))


def _ds_config_section(layers: list[Layer]) -> DsConfig | None:
    """The last ds_config section of the layers, such as the one in a ZeRO run's config.yaml."""
    holder = next((layer for layer in reversed(layers) if layer.ds_config is not None), None)
    if holder is None or holder.ds_config is None:
        return None
    ds = DsConfig.of(holder.ds_config, f"the ds_config of {holder.origin}")
    engines = [layer.values[_ENGINE] for layer in layers if _ENGINE in layer.values]
    moves_to_another_engine = holder.values.get(_ENGINE) == "zero" and engines[-1] != "zero"
    only_shards = not any(layer.values for layer in layers_of(ds))
    return None if moves_to_another_engine and only_shards else ds


def _review_ds_config(config: Config) -> list[str]:
    """Refuse a key that ZeRO cannot run with. Returns a warning for each other key that does not do what it says."""
    if config.ds_config is None:
        return []
    training = config.settings.training
    review = KeyReview(config.ds_config)
    if review.errors and training.engine in ("auto", "zero"):
        raise UserError(review.errors[0])
    return [*review.errors, *review.warnings, *differences(config.ds_config, training)]


def _find(name: str, folder: Path, suffix: str) -> tuple[Path, bool]:
    """Find the user's file, or else one that is bundled in `folder`. Also returns whether it is bundled."""
    path = _fetched(url) if (url := storage_url(name)) else Path(name).expanduser()
    if path.is_file():
        return path, path.resolve().parent == folder.resolve()
    names = sorted(path.stem for path in folder.glob(f"*{suffix}"))
    stem = name.removeprefix(f"{folder.name}/").removesuffix(suffix)
    if stem in names:
        return folder / f"{stem}{suffix}", True
    raise UserError(f"{name} is neither a file nor a bundled name ({', '.join(names)}).{did_you_mean(name, names)}")


def _fetched(url: StorageUrl) -> Path:
    from tinyds.storage.mirror import fetch_file

    if url.name == "config.yaml":
        fetch_file(url.parent / ".tinyds-run")  # which shows that it is a run's own
    if path := fetch_file(url):
        return path
    raise UserError(f"{url} does not exist. Check the URL.")


def _apply(layer: Layer, sources: dict[str, Layer]) -> None:
    """Put `layer` on top of the settings so far."""
    lengths = [key for key in LENGTH_KEYS if layer.values.get(key) is not None]
    if len(lengths) > 1:
        layer.warnings.append(f"{layer.origin} gives several run lengths; as in Trainer, {lengths[0]} wins.")
        layer.values = {key: value for key, value in layer.values.items() if key not in lengths[1:]}
    for key in _displaced_by(layer, sources):
        del sources[key]
    for key in layer.values:  # re-inserted, so that a later layer's spelling of a model field comes later
        sources.pop(key, None)
        sources[key] = layer


def _displaced_by(layer: Layer, sources: dict[str, Layer]) -> set[str]:
    """The keys of the lower layers to which this layer's are alternatives."""
    given = {key for key, value in layer.values.items() if value is not None}
    changed = {key for key in given if key not in sources or sources[key].values[key] != layer.values[key]}
    described_by = {key for key in ("model.config", "model.pretrained") if key in given}
    if "model.pretrained" in given and not has_config(str(layer.values["model.pretrained"])):
        described_by.remove("model.pretrained")
    if len(described_by) > 1:
        raise UserError(f"{layer.origin} sets both model.config and model.pretrained. Keep one.")

    has_a_presets_class = _MODULE in sources and not sources[_MODULE].stated

    displaced: set[str] = set()
    if given.intersection(LENGTH_KEYS):
        displaced.update(LENGTH_KEYS)
    if given.intersection(BATCH_KEYS):
        displaced.update(key for key in BATCH_KEYS if key in sources and not sources[key].stated)
        # A micro-batch alone is a matter of memory, and must not change the batch that a preset was tuned for.
        is_from_preset = _GLOBAL_BATCH in sources and sources[_GLOBAL_BATCH].origin != DEFAULT
        if is_from_preset and given.intersection(BATCH_KEYS) == {_MICRO_BATCH}:
            displaced.discard(_GLOBAL_BATCH)
    if given & _ACTIVATION_KEYS:
        displaced.update(_ACTIVATION_KEYS)
    if any("rope_theta" in f"{key} {layer.values[key]}" for key in given if key.startswith(_ROPE_KEYS)):
        displaced.add("model.rope_theta")
    if _DEPTH in changed:
        displaced.update(depth.SHAPE_KEYS)
    if described_by or "model.model_type" in changed:
        displaced.update(key for key in sources if key.startswith("model.") and key not in _NOT_OF_THE_SHAPE)
    if has_a_presets_class and (described_by or "model.model_type" in given):
        of_the_class = (key for key in sources if key.startswith(("model.", "training.lr_multipliers")))
        displaced.update(key for key in of_the_class if not sources[key].stated)
    return (displaced | _recorded_for_another(layer, sources)) & sources.keys()


def _recorded_for_another(layer: Layer, sources: dict[str, Layer]) -> set[str]:
    """The keys of a run's record that go with a loss, an optimizer or a kind of tuning that `layer` replaces."""
    recorded = {key: source.values[key] for key, source in sources.items() if source.is_record}
    after = recorded | layer.values
    prefixes: list[str] = []
    if _kind_of(recorded.get("loss.type")) != _kind_of(after.get("loss.type")):
        prefixes += ["loss."]
    optimizers = recorded.get("training.optim"), after.get("training.optim")
    if any(map(names_code, optimizers)) and len(set(map(_kind_of, optimizers))) > 1:
        prefixes += _OF_AN_OPTIMIZER
    if bool(recorded.get("lora.rank")) != bool(after.get("lora.rank")):
        prefixes += ["lora.", _LEARNING_RATE]
    return {key for key in recorded if key.startswith(tuple(prefixes))}


def _kind_of(setting: Any) -> str:
    """A loss's or an optimizer's name, wherever its file is."""
    return str(setting).rpartition(":")[2]


def _apply_where_unstated(layer: Layer, sources: dict[str, Layer]) -> None:
    for key in layer.values:
        if key not in sources or not sources[key].stated:
            sources[key] = layer


def _refuse_disagreement(ds: Layer, file: Layer, command_line: Layer) -> None:
    """Refuse a value that the ds_config and a YAML file give differently, unless the command line settles it."""
    for ds_key, ds_value in ds.values.items():
        alternatives = LENGTH_KEYS if ds_key in LENGTH_KEYS else (ds_key,)
        if any(key in command_line.values for key in alternatives):
            continue
        file_key = next((key for key in alternatives if file.values.get(key) not in (None, "auto")), None)
        if file_key and (file_key != ds_key or file.values[file_key] != ds_value):
            raise UserError(
                f"{file.origin} sets {file_key} to {shown(file.values[file_key])}, but {ds.origin} sets {ds_key} to "
                f'{shown(ds_value)}. Remove one, or write "auto" in the ds_config.'
            )


def _defer_autos(file: Layer, ds: Layer) -> None:
    """Drop each "auto" of a YAML file for which the ds_config has a value."""
    for key in ds.values:
        if file.values.get(key) == "auto":
            del file.values[key]


def _overridden_presets(
    layer: Layer, presets: list[Layer], before: dict[str, Layer], after: dict[str, Layer]
) -> list[str]:
    """A warning that names the presets' values that `layer` has replaced, if there are any."""
    lost = [
        f"{key} ({shown(source.values[key])} in {source.origin})"
        for key, source in before.items()
        if source in presets and (key not in after or after[key].values[key] != source.values[key])
    ]
    return [f"{layer.origin} overrides {', '.join(lost)}."] if lost else []


def _warm_up_if_asked(sources: dict[str, Layer], ds_implied: Layer) -> None:
    """Give a stated warmup to the constant learning rate of a ds_config that has no scheduler."""
    warmup = sources.get("training.warmup_steps")
    if sources.get(SCHEDULER) is ds_implied and warmup and warmup.stated:
        ds_implied.values[SCHEDULER] = "constant_with_warmup"


def _add_up_allowed(layers: list[Layer], sources: dict[str, Layer]) -> None:
    """Let --allow add to the names that a file lists, where any other setting would replace the file's."""
    key = "training.allow"
    if key in sources:
        names = [name for layer in layers if key in layer.values for name in _validate({key: layer}).training.allow]
        sources[key] = Layer(sources[key].origin, {key: names})


def _apply_depth(sources: dict[str, Layer]) -> None:
    """Let model.depth set the shape, wherever the user has not stated it."""
    layers = _validate(sources).model.depth
    if layers is not None:
        _apply_where_unstated(Layer(_DEPTH, depth.shape_at(layers), stated=False), sources)


def _validate(sources: dict[str, Layer]) -> Settings:
    """Nest the dotted keys into sections, and check them against the schema."""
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
        if key == "training.sample_prompts":
            reason += ". Put each prompt in quotes"
        raise UserError(f"{source.origin}: {key} cannot be {shown(problems[0]['input'])}: {reason}.") from None
