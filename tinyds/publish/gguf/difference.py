"""Measures how far an approximation moves a model's predictions."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from transformers import GenerationConfig

from tinyds.models.adapter import Model

_SEQUENCES = 16
_LENGTH = 128


class MeasuredDifference(NamedTuple):
    tokens: int
    added_loss: float  # the mean KL divergence, which is what the loss on such text is expected to rise by
    mean: float  # of the change in the log-probability of each token of the text
    largest: float

    def __str__(self) -> str:
        return (
            f"On {self.tokens:,} tokens sampled from the model, that adds {self.added_loss:.2g} to the loss, and the "
            f"difference in a token's log-probability is {self.mean:.2g} on average and {self.largest:.2g} at most"
        )


@torch.no_grad()
def measure_difference(model: Model, approximated: Model, start_ids: list[int]) -> MeasuredDifference:
    """Compare the two on text that `model` writes from `start_ids` on. So no data is needed, and the text suits it."""
    model.generation_config = GenerationConfig()  # the model's own might stop early, or truncate the distribution
    length = min(len(start_ids) + _LENGTH, model.config.max_position_embeddings)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        starts_BT = torch.tensor([start_ids] * _SEQUENCES)
        texts_BT = model.generate(starts_BT, do_sample=True, top_k=0, max_length=length)

    divergences, changes = [], []
    for text_T in texts_BT:
        exact_TV, rough_TV = (
            each(text_T[None, :-1]).logits[0].double().log_softmax(-1) for each in (model, approximated)
        )
        divergences.append(F.kl_div(rough_TV, exact_TV, log_target=True, reduction="none").sum(-1))
        changes.append((rough_TV - exact_TV).gather(1, text_T[1:, None]).abs())
    changes_N = torch.cat(changes)
    return MeasuredDifference(
        len(changes_N), torch.cat(divergences).mean().item(), changes_N.mean().item(), changes_N.max().item()
    )
