"""The weights that a run uses and never saves: the base that it trains on top of, and a teacher."""

from pathlib import Path

from tinyds.config.resolve import Config, load_config
from tinyds.core.allow import Guard
from tinyds.core.errors import UserError
from tinyds.data.packed import PackedFolder
from tinyds.models.config import context_of
from tinyds.models.files import config_file_of
from tinyds.models.pretrained import converted_weights, open_weights
from tinyds.models.spec import ModelSpec
from tinyds.models.teacher import Teacher
from tinyds.models.weights import StoredWeights
from tinyds.planning.model import plan_model
from tinyds.runs.state import Base, TrainerState
from tinyds.storage.urls import location_of
from tinyds.tokenization.tokenizer import Tokenizer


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


def plan_teacher(
    config: Config, data: PackedFolder, tokenizer: Tokenizer, seq_len: int, saved: TrainerState | None, guard: Guard
) -> Teacher:
    """The model that loss.teacher names. It gets all the checks that model.pretrained does."""
    name = config.settings.loss.teacher
    assert name
    trust = config.settings.model.trust_remote_code
    as_pretrained = load_config(
        overrides={"model.pretrained": name, "model.trust_remote_code": trust, "data.seq_len": seq_len}
    )
    try:
        spec = plan_model(as_pretrained, data, tokenizer, None, guard)
    except UserError as error:
        raise UserError(f"loss.teacher: {error}") from error
    assert spec.settings.pretrained

    ids = config_file_of(spec.settings.pretrained).get("vocab_size", 0)
    if ids < data.manifest.vocab_size:
        raise UserError(
            f"the teacher has {ids:,} token ids, and the data's tokenizer {data.manifest.vocab_size:,}. If a chat "
            "template has added tokens, tune the teacher on these conversations first."
        )
    if (context := context_of(spec.config)) and context < seq_len:
        raise UserError(
            f"the teacher has a context of {context:,} tokens, and data.seq_len is {seq_len:,}. Lower that."
        )
    teacher = Teacher(spec)
    is_named_alike = saved is not None and saved.teacher_sha256 and saved.settings["loss.teacher"] == name
    if saved and is_named_alike and saved.teacher_sha256 != teacher.sha256:
        raise UserError(
            f"the weights of the teacher, {name}, have changed since step {saved.progress.step:,}. Put them back, or "
            "name the one that you mean in loss.teacher, such as one checkpoint of that run."
        )
    return teacher
