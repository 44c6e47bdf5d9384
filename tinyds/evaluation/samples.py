"""Samples of a model's writing, taken during training."""

import itertools

import torch

from tinyds.data.loader import IGNORED, MicroBatch
from tinyds.data.manifest import ChatManifest, Manifest, end_ids
from tinyds.engines.runner import Inference
from tinyds.models.config import ModelConfig
from tinyds.models.language_model import LanguageModel
from tinyds.models.sampling import fit_in_context, generate
from tinyds.runtime.hardware import seed_generators
from tinyds.tokenization.chat.encoding import ChatEncoder
from tinyds.tokenization.tokenizer import Tokenizer, prompt_ids

_TEMPERATURE = 0.8


def sample(
    model: Inference,
    config: ModelConfig,
    tokenizer: Tokenizer,
    data: Manifest,
    prompt: str,
    length: int,
    context: int | None,
    seed: int,
) -> str:
    """The prompt and up to `length` more tokens, as text. Every rank must call this.

    A model that is trained on conversations is given the prompt as a user's message.
    """
    if isinstance(data, ChatManifest) and tokenizer.chat_template:
        ids = ChatEncoder(tokenizer).prompt_ids([{"role": "user", "content": prompt}])
    else:
        ids = prompt_ids(tokenizer, prompt)
    ids, length = fit_in_context(ids, length, context)
    seed_generators(model.world.device, seed)

    def write(language_model: LanguageModel, batch: MicroBatch) -> torch.Tensor:
        # With no EOS to stop at, all ranks make the same number of forward passes, whatever they draw.
        return generate(
            language_model.adapter,
            batch.inputs_BT,
            max_new_tokens=length,
            eos_token_id=None,
            pad_token_id=data.eos_id,
            do_sample=True,
            temperature=_TEMPERATURE,
            remove_invalid_values=True,
            suppress_tokens=list(range(data.vocab_size, config.vocab_size)) or None,
        )

    prompt_BT = torch.tensor([ids], device=model.world.device)
    written = model.run(write, MicroBatch(prompt_BT, torch.full_like(prompt_BT, IGNORED), None))[0].tolist()
    continuation = list(itertools.takewhile(lambda token: token not in end_ids(data), written[len(ids) :]))
    return tokenizer.decode(ids + continuation, skip_special_tokens=True)
