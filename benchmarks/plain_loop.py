"""The loop that one would write by hand over a stock model, with fused AdamW. It shares no code with tinyds's step."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tinyds.data.order import SampleOrder
from tinyds.data.packed import PackedFolder
from tinyds.runtime.hardware import DTYPES

# Traced whole, transformers gives SDPA a dense mask, which rules out flash attention. So it is also compiled in parts.
EAGER, COMPILED_WHOLE, COMPILED_IN_PARTS = MODES = ("eager", "compiled whole", "compiled in parts")


def batches(data: Path, size: int, seq_len: int, seed: int) -> Iterator[Tensor]:
    """The windows that tinyds would train on, step by step."""
    stream = PackedFolder(data).stream("train")
    order = SampleOrder([stream.samples(seq_len)], [1], seed)
    for first in itertools.count(0, size):
        yield torch.stack([torch.from_numpy(stream.window(order[first + row][1], seq_len)) for row in range(size)])


class PlainLoop:
    """A constant learning rate, no weight decay, and gradients clipped to 1.

    With `padded`, the head has a multiple of 64 rows, as tensor cores need. The loss leaves out the added logits.
    """

    def __init__(
        self, model: Any, device: torch.device, precision: str, mode: str, learning_rate: float, padded: bool
    ) -> None:
        self._vocabulary = model.config.vocab_size
        if padded:
            model.resize_token_embeddings(self._vocabulary, pad_to_multiple_of=64, mean_resizing=False)
        self._model = model.to(device).train()
        self._device = device
        self._dtype = DTYPES[precision]
        self._optimizer = torch.optim.AdamW(model.parameters(), learning_rate, (0.9, 0.95), weight_decay=0, fused=True)
        self._scaler = torch.amp.GradScaler(device.type, enabled=precision == "fp16")
        if mode == COMPILED_WHOLE:
            self._loss = torch.compile(self._loss)
        elif mode == COMPILED_IN_PARTS:
            self._head_and_loss = torch.compile(self._head_and_loss)
            for block in model.modules():
                if type(block).__name__ in model._no_split_modules:
                    block.compile()

    def step(self, micro_batches: Sequence[Tensor]) -> Tensor:
        """Take a step on windows of tokens, which are on the host. The loss stays on the device."""
        losses = []
        for windows in micro_batches:
            if self._device.type == "cuda":
                windows = windows.pin_memory().to(self._device, non_blocking=True)
            with torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32):
                loss = self._loss(windows) / len(micro_batches)
            self._scaler.scale(loss).backward()
            losses.append(loss.detach())
        self._scaler.unscale_(self._optimizer)
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return torch.stack(losses).sum()

    @torch.no_grad()
    def validation_loss(self, data: Path, seq_len: int) -> float:
        """The mean over the whole split, which is cut into windows as the training text is."""
        stream = PackedFolder(data).stream("validation")
        tokens = torch.from_numpy(stream.read(0, len(stream))).to(self._device, torch.long)
        windows = [tokens[start : start + seq_len + 1] for start in range(0, len(tokens) - 1, seq_len)]
        return sum(self._loss(window[None]).item() * (len(window) - 1) for window in windows) / (len(tokens) - 1)

    def _loss(self, windows: Tensor) -> Tensor:
        hidden = self._model.base_model(windows[:, :-1], use_cache=False).last_hidden_state
        return self._head_and_loss(hidden, windows[:, 1:])

    def _head_and_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = self._model.lm_head(hidden).flatten(0, 1)
        if logits.size(1) > self._vocabulary:
            logits = logits[:, : self._vocabulary]
        if cap := getattr(self._model.config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        return F.cross_entropy(logits, targets.flatten())
