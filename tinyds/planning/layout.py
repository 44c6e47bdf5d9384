"""How an engine lays a model out over the ranks, and what that costs in memory and in traffic.

The figures are calculated from the model's shapes. Nothing is allocated.
"""

from dataclasses import dataclass

from tinyds.config.batch import Batch
from tinyds.kernels import attention, attention_cuda, loss_cpu, loss_cuda
from tinyds.kernels.sequence_parallel import heads_to_exchange
from tinyds.models.spec import ModelSpec
from tinyds.runtime.hardware import Machine

ENGINES = ("ddp", "z1", "z2", "z3", "z2_offload", "z3_offload", "fsdp")
LIBRARIES_BYTES = 450e6  # the process itself on a CPU, or the CUDA context and workspaces on a GPU
_BUCKET_ELEMENTS = 25e6  # as in the bundled ds_configs, and in a group of FSDP's


@dataclass(frozen=True)
class Layout:
    engine: str  # one of ENGINES, or z1_offload. One process counts as ddp
    shard_size: int  # the ranks that share one copy of the state
    once_per_step: bool  # whether whole weights and gradients are kept through a step, and exchanged only once

    @property
    def family(self) -> str:
        return self.engine.removesuffix("_offload")


@dataclass(frozen=True)
class Workload:
    """What the costs depend on, apart from the layout and the batch."""

    model: ModelSpec
    seq_len: int
    has_documents_apart: bool
    precision: str
    optim: str
    gradient_checkpointing: bool
    compiled: bool
    machine: Machine

    @property
    def on_gpu(self) -> bool:
        return self.machine.on_gpu

    @property
    def working_width(self) -> int:
        """Bytes in a weight or an activation, as the model computes with it."""
        return 4 if self.precision == "fp32" else 2

    @property
    def weights_bytes(self) -> int:
        """Of the fp32 master weights."""
        return 4 * self.model.size.parameters

    @property
    def gradient_bytes(self) -> int:
        """Of one fp32 gradient. Frozen parameters have none."""
        return 4 * self.model.size.trained_parameters

    @property
    def muon_bytes(self) -> int:
        """Of the fp32 weights that Muon trains."""
        if self.optim != "muon":
            return 0
        matrices = [name for name, role in self.model.trained_roles.items() if role == "matrix"]
        return 4 * sum(self.model.shapes[name].numel() for name in matrices)

    @property
    def moments_bytes(self) -> int:
        """AdamW keeps two values for each trained weight, and Muon one."""
        return 2 * self.gradient_bytes - self.muon_bytes

    def memory_bytes(self, layout: Layout, batch: Batch) -> int:
        """The peak on each rank's device. On a CPU that includes offloaded state, and a checkpoint's copy."""
        checkpoint = 0 if self.on_gpu else (self.weights_bytes + self.moments_bytes) / batch.ranks
        passing = max(self.activation_bytes(layout, batch), self._last_exchange_bytes(layout))
        return int(LIBRARIES_BYTES + self.state_bytes(layout, batch) + passing + checkpoint)

    @property
    def _gathered_bytes(self) -> int:
        """Of the weights outside the blocks, and of two blocks: the one that runs, and the one that is fetched."""
        return self.working_width * (self.model.size.outside_blocks + 2 * self.model.size.in_largest_block)

    def _last_exchange_bytes(self, layout: Layout) -> float:
        """What FSDP2 takes only as a step's last activations go: the gradient's shard, and buffers to reduce it in."""
        if layout.family != "fsdp" or not layout.once_per_step:
            return 0
        return self.gradient_bytes / layout.shard_size + 3 * self._gathered_bytes

    def state_bytes(self, layout: Layout, batch: Batch) -> float:
        """A rank's weights, gradients and optimizer state, with the exchanges' buffers that last through the passes."""
        size, width, ranks = self.model.size, self.working_width, batch.ranks
        working = width * size.parameters
        working_gradient = width * size.trained_parameters
        bucket = width * min(_BUCKET_ELEMENTS, size.trained_parameters)
        for_optimizer = self.weights_bytes + self.gradient_bytes + self.moments_bytes
        if layout.family == "ddp":
            return for_optimizer + (working if width < 4 else 0)

        accumulates_whole = layout.once_per_step and batch.accumulation > 1
        totals = self.gradient_bytes if accumulates_whole else 0
        if layout.family == "fsdp" and layout.once_per_step:
            return (self.weights_bytes + self.moments_bytes) / layout.shard_size + working + totals
        if layout.family == "fsdp":
            return for_optimizer / layout.shard_size + 3 * self._gathered_bytes

        is_offloaded = self.on_gpu and layout.engine.endswith("offload")
        common = bucket + totals + (0 if is_offloaded else for_optimizer / ranks)
        if layout.family == "z3":
            return common + (working + working_gradient) / ranks + 2 * self._gathered_bytes
        whole_gradient = working_gradient if layout.family == "z1" or accumulates_whole else 0
        reduced_gradient = self.gradient_bytes / ranks if layout.family == "z2" else 0
        return common + working + whole_gradient + reduced_gradient

    def activation_bytes(self, layout: Layout, batch: Batch) -> float:
        """What a rank keeps of a micro-batch for the backward pass, with the buffers of the loss or of that pass."""
        config, tokens = self.model.config, batch.tokens_on_a_rank(self.seq_len)
        layers = getattr(config, "num_hidden_layers", 1)
        kept = tokens * self._kept_bytes_per_token(layout, batch)
        for_a_blocks_gradients = kept / layers  # about as much as it keeps
        if self.gradient_checkpointing:  # only each block's input is kept, and the block runs again
            residual_width = 4 if layout.family == "ddp" else self.working_width
            kept = tokens * layers * config.hidden_size * residual_width
            for_a_blocks_gradients *= 2
        # The loss's buffers are gone before the first block's gradients appear.
        return kept + max(self._loss_bytes(tokens), for_a_blocks_gradients)

    def _kept_bytes_per_token(self, layout: Layout, batch: Batch) -> float:
        config, model = self.model.config, self.model
        kept: float = self.working_width * model.traits.saved_values_per_token
        if self.on_gpu and self.precision != "fp32":
            counted = model.kept_under_autocast if layout.family == "ddp" else model.kept_with_16_bit_weights
            if counted:
                kept = counted.compiled if self.compiled else counted.uncompiled

        more_values = self._values_for_segments()
        if model.attention == "eager":  # which keeps every attention weight
            layers = getattr(config, "num_hidden_layers", 1)
            more_values += layers * getattr(config, "num_attention_heads", 0) * self.seq_len
        if batch.sequence_parallel_size > 1:  # any repeated or idle heads, and attention's output on both sides
            queries, keys = self._attention_widths(1)
            sent_queries, sent_keys = self._attention_widths(batch.sequence_parallel_size)
            more_values += 2 * (sent_queries + sent_keys) - (queries + 2 * keys)
        return kept + self.working_width * more_values

    def _values_for_segments(self) -> float:
        """What a token adds where a GPU has no FlexAttention for a mask: each layer's row of it, and output again."""
        config = self.model.config
        window = attention.window_within(config, self.seq_len)
        is_masked = self.model.traits.sparse_attention and (self.has_documents_apart or window)
        is_ampere_or_later = self.machine.native_precision == "bf16"
        has_flex = self.compiled and is_ampere_or_later and not attention.dropout_of(config)
        if not (self.on_gpu and is_masked) or has_flex:
            return 0
        keys = attention_cuda.MASKED_BAND_ROWS + window
        return getattr(config, "num_hidden_layers", 1) * keys + self.model.size.attention_width

    def _loss_bytes(self, tokens: int) -> int:
        vocabulary, hidden_size = self.model.config.vocab_size, self.model.config.hidden_size
        head, width = self.model.traits.head, self.working_width
        if head is None:  # the logits, their log-softmax and its gradient, in fp32
            return 12 * vocabulary * tokens
        if not self.on_gpu:  # a chunk's logits, and the head's gradient
            return vocabulary * (width * min(tokens, loss_cpu.CHUNK_TOKENS) + 4 * hidden_size)

        per_logit = 2 * width  # a chunk's logits, and their gradient
        if not self.compiled:  # the logits and their log-softmax in fp32 take the place of one, and a cap has a slope
            per_logit = width + (12 if head.soft_cap else 8)
        first = min(tokens, loss_cuda.chunk_tokens(vocabulary, on_gpu=True))
        second = min(tokens - first, first)  # which is scored while the first chunk's gradient is still there
        logits = vocabulary * max(per_logit * first, per_logit * second + width * first)
        # The head's weight and the hidden states: each twice in the working precision, and its gradient in fp32.
        return logits + (2 * width + 4) * hidden_size * (vocabulary + tokens)

    def _attention_widths(self, sharing: int) -> tuple[float, float]:
        """Values in a token's queries and in its keys, over all blocks, as `sharing` ranks exchange them."""
        heads = getattr(self.model.config, "num_attention_heads", 1)
        key_heads = getattr(self.model.config, "num_key_value_heads", None) or heads
        in_a_head = self.model.size.attention_width / heads
        sent_heads, sent_key_heads = heads_to_exchange(heads, key_heads, sharing)
        return sent_heads * in_a_head, sent_key_heads * in_a_head

    def exchanged_bytes(self, layout: Layout, batch: Batch) -> int:
        """What each rank sends in a step, with ring collectives. It receives as much."""
        return self._state_exchanged_bytes(layout, batch) + self.attention_exchanged_bytes(batch)

    def attention_exchanged_bytes(self, batch: Batch) -> int:
        """What a rank sends for split sequences: queries, keys, values and outputs, and their gradients."""
        sharing = batch.sequence_parallel_size
        if sharing == 1:
            return 0
        queries, keys = self._attention_widths(sharing)
        passes = 3 if self.gradient_checkpointing else 2
        tokens = batch.accumulation * batch.tokens_on_a_rank(self.seq_len)
        return int(passes * _others_share(sharing) * tokens * 2 * (queries + keys) * self.working_width)

    def _state_exchanged_bytes(self, layout: Layout, batch: Batch) -> int:
        others = _others_share(layout.shard_size)
        working = self.working_width * self.model.size.parameters
        trained = self.working_width * self.model.size.trained_parameters
        exchanges = 1 if layout.once_per_step else batch.accumulation
        # gloo, which CPUs use, does a reduce-scatter as a whole all-reduce.
        reduce_scatter = others if self.on_gpu else 2 * others
        # Muon sends each piece to its matrix's owner, and back.
        muon = 2 * others * self.muon_bytes / layout.shard_size
        if layout.shard_size == 1:  # each owner sends its whole matrices to every rank of its node
            muon = _others_share(self.machine.ranks_per_node) * self.muon_bytes

        if layout.family == "ddp":  # an all-reduce
            return int(2 * _others_share(batch.ranks) * self.gradient_bytes + muon)
        if layout.family in ("z1", "z2"):  # an all-reduce of the gradients, and an all-gather of the weights
            reductions = 1 if layout.family == "z1" else exchanges
            return int((2 * reductions + 1) * others * trained + muon)

        # A block is gathered for the forward pass and, unless it is kept whole, again for the backward pass.
        in_blocks = working - self.working_width * self.model.size.outside_blocks
        if layout.family == "z3":  # which keeps the last blocks, as far as its prefetching reaches
            gathered_twice = max(0, in_blocks - self.working_width * _BUCKET_ELEMENTS)
            return int(exchanges * (others * (working + gathered_twice) + reduce_scatter * trained) + muon)
        gathers = others * (working if layout.once_per_step else working + in_blocks)
        between_replicas = 2 * _others_share(batch.ranks // layout.shard_size) * self.gradient_bytes / layout.shard_size
        return int(exchanges * (gathers + reduce_scatter * self.gradient_bytes) + between_replicas + muon)


def _others_share(ranks: int) -> float:
    """The part of a tensor that a rank sends in an all-gather or a reduce-scatter. An all-reduce is both."""
    return (ranks - 1) / ranks
