"""The weights that a run uses and never saves: the base that it trains on top of, and a teacher or a reference."""

import contextlib
from pathlib import Path

from tinyds.config import kept
from tinyds.config.resolve import Config, load_config, with_values
from tinyds.core.allow import Guard
from tinyds.core.errors import UserError
from tinyds.core.user_code import names_code
from tinyds.losses.base import Loss
from tinyds.models.config import context_of
from tinyds.models.files import config_file_of
from tinyds.models.lora import is_lora_matrix
from tinyds.models.pretrained import converted_weights, open_weights
from tinyds.models.spec import ModelSpec
from tinyds.models.teacher import Teacher
from tinyds.models.weights import StoredWeights
from tinyds.planning.model import plan_model
from tinyds.planning.plan import DataPlan
from tinyds.runs.locate import locate_weights, may_be_pruned
from tinyds.runs.state import Base, TrainerState
from tinyds.storage.urls import location_of


def open_planned_base(model: ModelSpec) -> StoredWeights:
    """The weights of model.pretrained, which a resume has verified as it was planned."""
    assert model.settings.pretrained
    return (converted_weights if model.tuning.is_converted else open_weights)(model.settings.pretrained)


def base_record(model: ModelSpec, saved: Base | None) -> Base | None:
    """What checkpoints say of the weights that they leave out. None if they hold the whole model."""
    tuning, source = model.tuning, model.settings.pretrained
    if not (source and (tuning.in_base or tuning.lora)):
        return None
    names = {copy: stored for name, stored in tuning.in_base.items() for copy in (name, *model.copies.get(name, ()))}
    place = location_of(Path(source).absolute()) if Path(source).exists() else source
    if saved:
        return saved.model_copy(update={"source": place if names else saved.source, "lora": tuning.lora})
    digest = open_planned_base(model).sha256(names.values())
    return Base(
        source=place,
        names=names,
        is_converted=tuning.is_converted,
        sha256=digest,
        lora=tuning.lora,
        frozen=tuple(sorted(tuning.frozen)),
    )


def plan_frozen_model(
    config: Config, loss: Loss, model: ModelSpec, data: DataPlan, saved: TrainerState | None, guard: Guard
) -> Teacher | None:
    """The second model that the loss consults, if one must be held."""
    if not (loss.has_teacher or loss.has_reference):
        return None
    role = "teacher" if loss.has_teacher else "reference"
    name = getattr(config.settings.loss, role)
    if name is None or (loss.has_reference and _are_one_model(name, model.settings.pretrained)):
        if saved and name is None:
            _refuse_another_loss_before(saved, config.settings.loss.type)
        frozen = _model_as_it_began(model)
    else:
        frozen = Teacher(_named_model(config, role, name, data, guard))

    if frozen and may_be_pruned(source := str(frozen.spec.settings.pretrained)):
        guard.refuse(
            "prunable-model",
            f"the {role} is {source}, which its own run may prune, and this run could then not resume",
            "Copy it with `tinyds export`, and name the copy",
        )
    is_named_alike = saved is not None and saved.teacher_sha256 and saved.settings[f"loss.{role}"] == name
    if frozen and saved and is_named_alike and saved.teacher_sha256 != frozen.sha256:
        raise UserError(
            f"the weights of the {role}, {frozen.spec.settings.pretrained}, have changed since step "
            f"{saved.progress.step:,}. Put them back, or name the one that you mean in loss.{role}, such as one "
            "checkpoint of that run."
        )
    return frozen


def with_saved_reference(config: Config, saved: TrainerState | None) -> Config:
    """A run that has named its reference keeps it, though a later command leaves that out."""
    key = "loss.reference"
    if saved is None or not saved.settings[key] or config.stated(key):
        return config
    is_the_same_loss = saved.settings["loss.type"] == config.settings.loss.type
    return with_values(config, {key: saved.settings[key]}, kept.ORIGIN) if is_the_same_loss else config


def _are_one_model(name: str, located: str | None) -> bool:
    with contextlib.suppress(UserError):  # which planning the named model raises again, with more to say
        return located is not None and Path(locate_weights(name)).resolve() == Path(located).resolve()
    return False


def _refuse_another_loss_before(saved: TrainerState, loss: str) -> None:
    earlier = saved.settings["loss.type"]
    if earlier != loss and not (names_code(earlier) and names_code(loss)):  # whose file may have moved
        raise UserError(
            f"the model has been trained with {earlier} since it began, so model.pretrained is not its reference. Name "
            "the model to compare with in loss.reference, or start a new run with these weights as model.pretrained."
        )


def _model_as_it_began(model: ModelSpec) -> Teacher | None:
    """The default reference. It is None under LoRA, which leaves the base as it is beneath the adapters."""
    source = model.settings.pretrained
    if not source:
        raise UserError(
            "this loss compares the model with the one that it starts from. Name that with model.pretrained."
        )
    if model.tuning.lora and all(map(is_lora_matrix, model.trained_roles)):
        return None
    try:
        locate_weights(source)
    except UserError as error:
        raise UserError(
            f"the reference is model.pretrained, and {error} Or name its new place in loss.reference."
        ) from error
    return Teacher(model)


def _named_model(config: Config, role: str, name: str, data: DataPlan, guard: Guard) -> ModelSpec:
    """It gets all the checks that model.pretrained does."""
    folder, seq_len = data.corpus.primary, data.seq_len
    trust = config.settings.model.trust_remote_code
    as_pretrained = load_config(
        overrides={"model.pretrained": name, "model.trust_remote_code": trust, "data.seq_len": seq_len}
    )
    try:
        spec = plan_model(as_pretrained, folder, data.tokenizer, None, guard)
    except UserError as error:
        raise UserError(f"loss.{role}: {error}") from error
    assert spec.settings.pretrained

    ids = config_file_of(spec.settings.pretrained).get("vocab_size", 0)
    if ids < folder.manifest.vocab_size:
        raise UserError(
            f"the {role} has {ids:,} token ids, and the data's tokenizer {folder.manifest.vocab_size:,}. If a chat "
            f"template has added tokens, tune the {role} on conversations first."
        )
    if (context := context_of(spec.config)) and context < seq_len:
        raise UserError(f"the {role} has a context of {context:,} tokens, and data.seq_len is {seq_len:,}. Lower that.")
    return spec
