"""Opens a saved model, stock or the user's own, to evaluate it or to generate with it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tinyds.config.schema import ModelSettings
from tinyds.core.allow import Guard
from tinyds.core.errors import UserError
from tinyds.models.adapter import ModelAdapter
from tinyds.models.config import context_of, pretrained_config
from tinyds.models.files import config_file_of
from tinyds.models.own.build import OwnBuilder, config_class_of
from tinyds.models.own.code import users_traceback
from tinyds.models.own.saved import RECORD_KEY, code_of, record_in
from tinyds.models.pretrained import about_unused, load_into, load_pretrained, refuse_unused
from tinyds.models.probe import Traits
from tinyds.models.skeleton import adapt_stock
from tinyds.models.spec import ModelSpec
from tinyds.models.stock import StockBuilder

_DEFAULT_LENGTH = 1024


@dataclass(frozen=True)
class SavedModel:
    model: ModelAdapter
    traits: Callable[[], Traits]  # which take a while to find, and which generating does not need
    context: int | None  # for generating. A module with no limit of its own keeps to the length that it was trained on


def open_model(source: str, trust_remote_code: bool, guard: Guard) -> SavedModel:
    code = code_of(source, trust_remote_code)
    if code is None:
        config, settings = pretrained_config(source), ModelSettings()
        return SavedModel(
            adapt_stock(load_pretrained(source, guard), config),
            lambda: ModelSpec.of(settings, StockBuilder(settings, config), config.vocab_size, _DEFAULT_LENGTH).traits,
            context_of(config),
        )

    record, fields = record_in(source), config_file_of(source)
    fields.pop(RECORD_KEY, None)
    if not isinstance(fields.get("vocab_size"), int):
        raise UserError(f"the config.json of {source} has no vocab_size.")
    kind = config_class_of(code.factory)
    with users_traceback(f"reading the config of {source}"):
        config = kind.from_dict(fields | {"dtype": torch.float32}) if kind else None
    settings = (
        ModelSettings(**record.model_dump(include={"blocks_module", "head_module"})) if record else ModelSettings()
    )
    builder = OwnBuilder(settings, code, config, record.arguments if record else {}, record.seed if record else 0)
    seq_len = record.seq_len if record else _DEFAULT_LENGTH
    # A padded head scores more ids than the embedding may have, so the probe keeps to the first few.
    spec = ModelSpec.of(settings, builder, min(fields["vocab_size"], 100), seq_len)
    model = spec.build()
    _, unused = load_into(model.module.eval(), source, may_lack=False)
    if unused and record:  # the code has built another model than the one that was saved
        raise UserError(f"{about_unused(model.module, source, unused)}.")
    refuse_unused(model, source, unused, guard)
    return SavedModel(model, lambda: spec.traits, context_of(spec.config) or seq_len)
