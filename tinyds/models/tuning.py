"""Which of a model's parameters train: `model.freeze`, and LoRA."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from tinyds.config.schema import LoraSettings, ModelSettings
from tinyds.core.allow import Guard
from tinyds.core.errors import UserError
from tinyds.models import lora
from tinyds.models.adapter import ModelAdapter
from tinyds.models.blank_rows import blank_among
from tinyds.models.parameters import first_names_of, trained_parameters
from tinyds.models.pretrained import listed, open_weights, weights_for
from tinyds.runs.locate import may_be_pruned
from tinyds.runs.state import Base, LoraRecord


@dataclass(frozen=True)
class Tuning:
    frozen: frozenset[str] = frozenset()  # beyond those that the model's own code freezes
    lora: LoraRecord | None = None
    # The frozen parameters that model.pretrained has, each with its name there. Checkpoints leave them out.
    in_base: Mapping[str, str] = field(default_factory=dict)
    is_converted: bool = False  # whether those are its names only once transformers has loaded it

    @classmethod
    def as_recorded(cls, base: Base, dropout: float, model: ModelAdapter) -> "Tuning":
        """Apply a checkpoint's tuning to a model, with the dropout that is asked for now."""
        record = base.lora.model_copy(update={"dropout": dropout}) if base.lora else None
        in_base = {name: base.names[name] for name, _ in model.module.named_parameters() if name in base.names}
        tuning = cls(frozenset(base.frozen), record, in_base, base.is_converted)
        tuning.apply(model)
        return tuning

    def apply(self, model: ModelAdapter) -> None:
        if self.lora:
            lora.add_to(model.module, self.lora)
        for name in self.frozen:
            model.module.get_parameter(name).requires_grad_(False)


def tune(
    model: ModelAdapter,
    settings: ModelSettings,
    adapters: LoraSettings,
    vocabulary: int,
    template_ids: Sequence[int],
    guard: Guard,
) -> Tuning:
    """Apply the settings to a model that has weights. Returns what it takes to do the same to another copy."""
    if not (settings.freeze or adapters.rank):
        return Tuning()
    provided, grown, is_converted = _in_pretrained(model, settings.pretrained, template_ids)
    record, frozen = None, set()
    if adapters.rank:
        record = lora.choose_layers(model, adapters, vocabulary)
        frozen = set(provided)
        Tuning(lora=record).apply(model)

    matched = _matching(settings.freeze, model, guard)
    if new_rows := matched & grown:
        problem = f"model.freeze has {listed(new_rows)}, with rows for the tokens that the chat template has added"
        guard.refuse("frozen-new-tokens", f"{problem}, so those could not be learnt", "Leave that to be trained")
    frozen |= matched
    Tuning(frozenset(frozen)).apply(model)
    trained = trained_parameters(model.module)
    if not trained:
        raise UserError(f"model.freeze leaves no parameter of {model.name} to be trained.")
    # Frozen, whatever the pretrained model lacks would stay as it starts, and new tokens could not be learnt.
    if record and (lacking := [name for name in trained if not lora.is_lora_matrix(name)]):
        guard.warn(f"{settings.pretrained} lacks some or all of {listed(lacking)}, so LoRA trains that whole.")
    in_base = {name: stored for name, stored in provided.items() if name not in trained}
    if in_base and may_be_pruned(str(settings.pretrained)):
        guard.warn(
            f"the run of {settings.pretrained} may prune it, so this run's checkpoints hold the frozen weights too. "
            "For small ones, start from a final model or an export."
        )
        in_base = {}
    return Tuning(frozenset(frozen), record, in_base, is_converted)


def _in_pretrained(
    model: ModelAdapter, source: str | None, template_ids: Sequence[int]
) -> tuple[dict[str, str], set[str], bool]:
    """The parameters that `source` has whole, with their names there, those that lack rows, and if it is converted."""
    if not source:
        return {}, set(), False
    module, stored = model.module, open_weights(source)
    is_converted = model.is_stock and not stored.covers(module)
    if is_converted:
        stored = weights_for(module, source)
    provided: dict[str, str] = {}
    grown = set()
    for name, first in first_names_of(module).items():  # a file may have a tied weight under any of its names
        if stored_name := stored.name_for(module, name):
            weight = stored.tensor(stored_name)
            has_its_shape = weight.shape == module.get_parameter(name).shape
            if has_its_shape and not blank_among(template_ids, weight, model.config.vocab_size):
                provided.setdefault(first, stored_name)
            else:
                grown.add(first)
    return provided, grown, is_converted


def _matching(patterns: Sequence[str], model: ModelAdapter, guard: Guard) -> set[str]:
    """The parameters that any pattern matches, under any of their names."""
    names = first_names_of(model.module)
    matched = set()
    for pattern in patterns:
        found = {first for name, first in names.items() if fnmatchcase(name, pattern)}
        if not found:
            wider = (
                each for each in (f"{pattern}.*", f"*{pattern}*") if any(fnmatchcase(name, each) for name in names)
            )
            example = next(wider, next(iter(names)))
            problem = f"{pattern} in model.freeze matches no parameter"
            guard.refuse("ignored-setting", problem, f"A pattern must match a whole name, as {example} does")
        matched |= found
    return matched
