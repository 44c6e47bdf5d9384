"""Builds the reference of a saved model's DPO run again, so that pairs are scored as they were in that run."""

from typing import Any

import torch

from tinyds.core.allow import Guard
from tinyds.core.errors import UserError
from tinyds.core.options import option
from tinyds.data.packed import Corpus, tokenizer_of
from tinyds.losses.base import Loss
from tinyds.losses.dpo import DirectPreference
from tinyds.models.blank_rows import template_ids, with_rows_filled
from tinyds.models.folder import SavedModel, open_model
from tinyds.models.pretrained import find_base, load_into, pretrained_weights
from tinyds.models.teacher import weights_sha256
from tinyds.runs.locate import locate_weights, run_of
from tinyds.runs.state import TrainerState


def reference_and_loss(
    source: str, corpus: Corpus, trust_remote_code: bool, guard: Guard
) -> tuple[str, SavedModel, Loss]:
    """Where the reference is, the reference itself, and the run's loss."""
    run = run_of(source)
    settings = run.settings() if run else {}
    if run is None or settings.get("loss.type") != "dpo":
        raise UserError(
            f"{corpus.primary.path} holds preference pairs, which can be scored only for a run whose loss.type is dpo, "
            f"and {source} is not from one. Give other {option('data')}."
        )
    place = _unchanged_reference(settings, run.checkpoints.newest_state())
    # The default reference has the model's own shape and settings, which need not be those in its folder.
    reference = open_model(place if settings.get("loss.reference") else source, trust_remote_code, guard)
    _load(reference, place, template_ids(tokenizer_of(corpus)))
    if reference.model.config.vocab_size < corpus.primary.manifest.vocab_size:
        raise UserError(f"{corpus.primary.path} has more token ids than the reference, {place}.")
    dpo = DirectPreference(settings["loss.beta"])
    return place, reference, Loss(dpo, dpo.count, has_reference=True, takes_pairs=True)


def _unchanged_reference(settings: dict[str, Any], state: TrainerState | None) -> str:
    name = settings.get("loss.reference") or settings["model.pretrained"]
    if state and not state.teacher_sha256 and state.base and state.base.names:
        return find_base(state.base, [name, state.base.source], needed_by="the run")[0]
    try:
        place = locate_weights(name)
    except UserError as error:
        raise UserError(f"scoring pairs needs the run's reference, and {error}") from error
    if state and state.teacher_sha256 and state.teacher_sha256 != weights_sha256(place):
        raise UserError(f"the run's reference, {place}, has changed since, so pairs cannot be scored. Put it back.")
    return place


@torch.no_grad()
def _load(reference: SavedModel, place: str, template: tuple[int, ...]) -> None:
    module, vocabulary = reference.model.module, reference.model.config.vocab_size
    if reference.model.is_stock:
        module.load_state_dict(dict(pretrained_weights(module, place)), strict=False)  # which names a tied weight once
    else:
        load_into(module, place, may_lack=False, grows_to=vocabulary)
    for parameter in module.parameters():
        parameter.copy_(with_rows_filled(template, parameter, vocabulary))
