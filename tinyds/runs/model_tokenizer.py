"""The tokenizer and the generation config that go with a model: those of the pretrained model, or of the data."""

from pathlib import Path
from typing import Any

from tinyds import migrations
from tinyds.config.bare_weights import folder_of_weights, has_config
from tinyds.core import console
from tinyds.core.errors import UserError
from tinyds.data.manifest import end_ids
from tinyds.data.packed import PackedFolder
from tinyds.runs.checkpoint import CHECKSUMS, STATE, Checkpoint
from tinyds.runs.locate import run_of
from tinyds.tokenization.tokenizer import (
    TOKENIZER_CONFIG,
    Tokenizer,
    json_bytes,
    open_tokenizer,
    read_fields,
    same_tokenizer,
    tokenizer_config,
    tokenizer_files,
    tokenizer_folder,
)

GENERATION_CONFIG = "generation_config.json"


def files_for_run(
    data: PackedFolder, pretrained: str | None, checkpoint: Checkpoint | None, has_cache: bool
) -> dict[str, bytes]:
    """The tokenizer's files and the generation config, by name, for a run to save with its model.

    A resumed run takes a pretrained model's from its own checkpoint, since that model may have changed or gone.
    """
    manifest = data.manifest
    folder = data.tokenizer_path
    generation = {"bos_token_id": manifest.bos_id, "eos_token_id": manifest.eos_id, "pad_token_id": manifest.eos_id}
    if (
        pretrained
        and (checkpoint or has_config(pretrained))
        and (start := _model_folder(checkpoint.path if checkpoint else folder_of_weights(pretrained)))
    ):
        original = _original_folder(start)
        generation = _stated_generation(original) or generation
        data_knows_more = _has_lost_its_config(original) and not _has_lost_its_config(folder)
        has_new_template = data.is_chat and _template_in(folder) not in (None, _template_in(original))
        if not (data_knows_more or has_new_template) and _stands_in_for(original, folder):
            folder = original
    generation = _also_stopping_at(generation, *end_ids(manifest))
    if not has_cache:  # or transformers would give the model only the last token
        generation |= {"use_cache": False}
    return tokenizer_files(folder) | {GENERATION_CONFIG: json_bytes(generation)}


def files_of_model(model: str) -> dict[str, bytes]:
    """A saved model's tokenizer files and generation config, by name."""
    folder = tokenizer_folder(model)
    original = _original_folder(folder)
    open_tokenizer(original)  # which refuses a model that has none
    return tokenizer_files(original) | {GENERATION_CONFIG: json_bytes(_generation_config(folder, original))}


def open_models_tokenizer(model: str) -> tuple[Tokenizer, list[int]]:
    """Open a saved model's tokenizer. Also returns the ids that end what the model writes."""
    folder = tokenizer_folder(model)
    original = _original_folder(folder)
    tokenizer = open_tokenizer(original)
    # A model's config may have kept its architecture's default EOS, which in this vocabulary is ordinary text.
    listed = set(_eos_ids(_generation_config(folder, original))) & tokenizer.added_tokens_decoder.keys()
    return tokenizer, sorted({tokenizer.eos_token_id, *listed} - {None})


def _template_in(folder: Path) -> Any:
    return tokenizer_config(folder).get("chat_template")


def _has_lost_its_config(folder: Path) -> bool:
    return migrations.has_lost_its_config(_config_in(folder))


def _config_in(folder: Path) -> dict[str, Any]:
    return read_fields(folder / TOKENIZER_CONFIG)


def _original_folder(folder: Path) -> Path:
    return migrations.original_tokenizer(folder, _config_in, _pretrained_of)


def _pretrained_of(folder: Path) -> Path | None:
    """The folder of the model that this one was tuned from, if its tokenizer can take the place of this one's."""
    pretrained = _started_from(folder)
    if not pretrained:
        return None
    start = _model_folder(pretrained)
    if start is None:
        console.warn(
            f"an earlier tinyds saved {folder} without the generation config of {pretrained}, and perhaps "
            "without its chat template. They are restored whenever that model can be read again."
        )
    return start if start and _stands_in_for(start, folder) else None


def _started_from(folder: Path) -> str | None:
    """The model.pretrained of the run that wrote a checkpoint or a final model."""
    if (folder / STATE).is_file() and (folder / CHECKSUMS).is_file():
        return Checkpoint(folder).state().settings.get("model.pretrained")
    run = run_of(str(folder))
    return run.settings().get("model.pretrained") if run else None


def _model_folder(model: str | Path) -> Path | None:
    try:
        return tokenizer_folder(model)
    except UserError:
        return None


def _stands_in_for(candidate: Path, folder: Path) -> bool:
    """Whether the tokenizer in `candidate` has an EOS, and every id of the one in `folder` with the same meaning."""
    try:
        offered = open_tokenizer(candidate)
    except UserError:
        return False
    needed = open_tokenizer(folder)
    return offered.eos_token_id is not None and len(offered) >= len(needed) and same_tokenizer(offered, needed)


def _generation_config(folder: Path, original: Path) -> dict[str, Any]:
    """The original's generation config, stopping also where that of the model trained from it does."""
    return _also_stopping_at(_stated_generation(original), *_eos_ids(_stated_generation(folder)))


def _stated_generation(folder: Path) -> dict[str, Any]:
    """A model's generation config. Without that file, transformers takes the special ids from the model's config."""
    if (folder / GENERATION_CONFIG).is_file():
        return read_fields(folder / GENERATION_CONFIG)
    config = read_fields(folder / "config.json")
    return {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in config}


def _also_stopping_at(generation: dict[str, Any], *eos_ids: int) -> dict[str, Any]:
    """Add to a generation config's EOS ids any that it lacks: the model is taught to end its documents with them."""
    listed = _eos_ids(generation)
    missing = [eos_id for eos_id in eos_ids if eos_id not in listed]
    return generation | {"eos_token_id": [*listed, *missing]} if missing else generation


def _eos_ids(generation: dict[str, Any]) -> list[int]:
    stated = generation.get("eos_token_id")
    return [stated] if isinstance(stated, int) else list(stated or [])
