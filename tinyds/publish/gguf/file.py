"""Writes a saved model as one GGUF file, and measures how far any approximation in it moves the predictions."""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
import torch.nn.functional as F
from gguf import GGMLQuantizationType as TensorType
from transformers import GenerationConfig

from tinyds.core import console
from tinyds.core.allow import Guard
from tinyds.core.errors import UserError
from tinyds.core.options import option
from tinyds.models.adapter import Model
from tinyds.models.config import ModelConfig, pretrained_config
from tinyds.models.pretrained import load_pretrained
from tinyds.publish.gguf.architecture import (
    UNSCALED_ROPES,
    architecture_of,
    as_llama_cpp_runs,
    head_size_of,
    weights_for_llama_cpp,
)
from tinyds.publish.gguf.support import OWN_CODE, GgufSupport
from tinyds.publish.gguf.vocabulary import MAX_STOP_IDS, add_tokenizer
from tinyds.runs.model_tokenizer import open_models_tokenizer
from tinyds.tokenization.tokenizer import Tokenizer, prompt_ids

_FILE_TYPES = {
    TensorType.F32: gguf.LlamaFileType.ALL_F32,
    TensorType.F16: gguf.LlamaFileType.MOSTLY_F16,
    TensorType.BF16: gguf.LlamaFileType.MOSTLY_BF16,
    TensorType.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0,
}
_ARCHITECTURE_IDS = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}

_SEQUENCES = 16
_LENGTH = 128


@dataclass(frozen=True)
class GgufExport:
    """A saved model that is known to convert."""

    source: str
    tensor_type: TensorType
    tokenizer: Tokenizer
    stop_ids: list[int]
    support: GgufSupport

    @classmethod
    def checked(cls, source: str, is_own: bool, tensor_type: str, guard: Guard) -> "GgufExport":
        """Refuse a model that cannot be converted. No weights are read."""
        if is_own:
            raise _refusal(source, [OWN_CODE])
        config = pretrained_config(source)
        tokenizer, stop_ids = open_models_tokenizer(source)
        support = GgufSupport.of(config, tokenizer)
        if support.obstacles:
            raise _refusal(source, support.obstacles)
        if (size := max(tokenizer.get_vocab().values()) + 1) > config.vocab_size:
            raise _refusal(source, [f"its tokenizer has {size:,} ids, but its vocab_size is {config.vocab_size:,}"])
        if not 1 <= len(stop_ids) <= MAX_STOP_IDS:
            problem = f"its eos_token_id lists {len(stop_ids)} special tokens, and the file takes 1 to {MAX_STOP_IDS}"
            raise _refusal(source, [f"{problem}. Change that in its generation_config.json"])
        for approximation in support.approximations:
            problem = f"the GGUF file of {source} would not be exact: {approximation.reason}"
            guard.refuse("inexact-gguf", problem, approximation.advice)
        if support.changes_chats:
            problem = (
                f"llama.cpp would put a space after each special token of {source}'s chat template, so that no "
                "conversation gets the ids that the model was trained on"
            )
            guard.refuse("inexact-gguf", problem, f"Export without {option('gguf')}, or train with spm:N or bpe:N")
        return cls(source, TensorType[tensor_type.upper()], tokenizer, stop_ids, support)

    def write(self, path: Path, guard: Guard) -> None:
        """Write the file, and say how it differs from the model."""
        model = load_pretrained(self.source, guard)
        for weight_name, weight in model.named_parameters():
            if not weight.isfinite().all():
                raise UserError(f"{weight_name} is not finite in {self.source}. Export an earlier checkpoint.")
        config = as_llama_cpp_runs(model.config)
        with contextlib.closing(gguf.GGUFWriter(path, architecture_of(config))) as writer:
            _add_shape(writer, config)
            if writer.arch != "gpt2":
                _add_rope(writer, config, model.model.rotary_emb)
            add_tokenizer(writer, self.tokenizer, config.vocab_size, self.stop_ids)
            _add_weights(writer, model, config, self.tensor_type)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()

        if self.support.approximations:
            approximated = type(model).from_pretrained(self.source, config=config, dtype=torch.float32)
            difference = measure_difference(model, approximated, prompt_ids(self.tokenizer, ""))
            console.warn(f"{path.name} is not exact. {difference}.")
        for note in self.support.tokenizer_differences:
            console.warn(f"{path.name} is not exact: {note}.")


def _refusal(source: str, obstacles: list[str]) -> UserError:
    reasons = ". Also, ".join(obstacles)
    return UserError(f"{source} cannot be converted to GGUF: {reasons}. Without {option('gguf')} it exports as usual.")


def _add_shape(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(head_size_of(config))
        writer.add_value_length(head_size_of(config))


def _add_rope(writer: gguf.GGUFWriter, config: ModelConfig, rotary: Any) -> None:
    """`rotary` is the model's module for RoPE, which has worked out the scaled frequencies."""
    rope, head_size = config.rope_parameters, head_size_of(config)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in UNSCALED_ROPES:
        return
    # YaRN also lengthens queries and keys. nanochat normalizes them afterwards, which undoes that.
    lengthening = 1.0 if config.model_type == "nanochat" else rotary.attention_scaling
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif writer.arch == "qwen3":
        original = rope["original_max_position_embeddings"]
        factor = rope["factor"] or config.max_position_embeddings / original
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(factor)
        writer.add_rope_scaling_orig_ctx_len(original)
        lengthening /= 1 + 0.1 * math.log(max(factor, 1))  # which llama.cpp applies by itself
    else:
        unscaled = rope["rope_theta"] ** -(torch.arange(0, head_size, 2) / head_size)
        writer.add_tensor("rope_freqs.weight", (unscaled / rotary.inv_freq).numpy().view(_ReportingArray))
    writer.add_rope_scaling_attn_factors(lengthening)


def _add_weights(writer: gguf.GGUFWriter, model: Model, config: ModelConfig, wanted: TensorType) -> None:
    writer.add_file_type(_FILE_TYPES[wanted])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    names = gguf.get_tensor_name_map(_ARCHITECTURE_IDS[writer.arch], config.num_hidden_layers)
    matrices, wider = 0, []
    for name, weight in weights_for_llama_cpp(model, config).items():
        module, _, part = name.rpartition(".")
        stored_name = f"{names[module]}.{part}"
        # llama.cpp's own quantizer leaves these as they are too.
        is_matrix = weight.ndim == 2 and stored_name != "position_embd.weight"
        kind = _nearest_type(weight, wanted) if is_matrix else TensorType.F32
        stored = gguf.quantize(weight.contiguous().numpy(), kind)
        writer.add_tensor(stored_name, stored.view(_ReportingArray), raw_dtype=kind)
        matrices += is_matrix
        if is_matrix and kind != wanted:
            wider.append(kind)

    reasons = {TensorType.F16: "q8_0 needs a width that 32 divides", TensorType.F32: "their values are too large"}
    for kind, reason in reasons.items():
        if kind in wider:
            console.warn(f"{wider.count(kind)} of {matrices} matrices are stored as {kind.name.lower()}: {reason}.")


def _nearest_type(matrix: torch.Tensor, wanted: TensorType) -> TensorType:
    """The wanted type, or else the smallest that can hold the matrix."""
    if wanted in (TensorType.F16, TensorType.Q8_0) and matrix.abs().max() > torch.finfo(torch.float16).max:
        return TensorType.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
    return TensorType.F16 if matrix.size(1) % block_size else wanted


class _ReportingArray(np.ndarray):
    """gguf writes with numpy's `tofile`, whose errors do not say why, as when the disk is full."""

    def tofile(self, file: Any, *args: Any, **kwargs: Any) -> None:
        file.write(self.data)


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
