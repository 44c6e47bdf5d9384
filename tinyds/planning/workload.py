"""What a step costs in memory and in traffic, and the choice of a layout and a micro-batch that fit.

The figures are calculated from the model's shapes. Nothing is allocated.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from tinyds.config.batch import MICRO_BATCH_TOKENS, Batch
from tinyds.config.schema import TrainingSettings
from tinyds.engines.layouts import Layout, StateBytes, others_share
from tinyds.kernels import attention, attention_cuda, distill, loss_cpu, loss_cuda
from tinyds.kernels.sequence_parallel import heads_to_exchange
from tinyds.models.spec import ModelSpec
from tinyds.models.teacher import Teacher
from tinyds.optim.optimizer import Algorithm, algorithm_of
from tinyds.optim.own import OwnOptimizer
from tinyds.runtime.hardware import Machine

LIBRARIES_BYTES = 450e6  # the process itself on a CPU, or the CUDA context and workspaces on a GPU
_GPU_MICRO_BATCH_TOKENS = 65_536  # a larger micro-batch takes more memory and is no faster
_CPU_ACTIVATION_BYTES = 1e9  # and on a CPU, neither is one that keeps more than this
_FEWEST_EFFICIENT_TOKENS = 2048  # a layout that leaves room for less than this is not worth its saving in traffic
# The rest is for the estimate's error and for fragmentation, and on a CPU for other programs too.
_USABLE_GPU_MEMORY = 0.85
_USABLE_HOST_MEMORY = 0.5


@dataclass(frozen=True)
class Workload:
    """What the costs depend on, apart from the layout and the batch."""

    model: ModelSpec
    teacher: Teacher | None
    seq_len: int
    has_documents_apart: bool
    precision: str
    optim: str | OwnOptimizer
    gradient_checkpointing: bool
    compiled: bool
    machine: Machine
    consults_its_base: bool = False  # in a second forward pass, without its adapters

    @property
    def on_gpu(self) -> bool:
        return self.machine.on_gpu

    @property
    def working_width(self) -> int:
        """Bytes in a weight or an activation, as the model computes with it."""
        return 4 if self.precision == "fp32" else 2

    @property
    def flops_per_token(self) -> int:
        consulted = Teacher(self.model) if self.consults_its_base else self.teacher
        teaching = consulted.flops_per_token(self.seq_len) if consulted else 0
        return self.model.size.flops_per_token(self.seq_len) + teaching

    @cached_property
    def state(self) -> StateBytes:
        model, width = self.model, self.working_width
        in_base = sum(model.shapes[name].numel() for name in model.tuning.in_base)
        unsaved = [(model, in_base), *([(self.teacher.spec, self.teacher.size.parameters)] if self.teacher else [])]
        sizes = [spec.size for spec, _ in unsaved]
        return StateBytes(
            width,
            weights=4 * (model.size.parameters - in_base),
            unsaved=sum(4 * values for _, values in unsaved),
            unsaved_of_own_code=sum(4 * values for spec, values in unsaved if not spec.is_stock),
            gradient=4 * model.size.trained_parameters,
            moments=self._optimizer_bytes,
            working_weights=width * sum(size.parameters for size in sizes),
            working_gradient=width * model.size.trained_parameters,
            outside_blocks=width * sum(size.outside_blocks for size in sizes),
            largest_block=width * max(size.in_largest_block for size in sizes),
            on_gpu=self.on_gpu,
        )

    @property
    def _optimizer_bytes(self) -> int:
        if isinstance(self.optim, OwnOptimizer):
            return self.optim.state_bytes
        return sum(4 * len(algorithm.moments) * values for algorithm, values in self._values_by_algorithm.items())

    @cached_property
    def _values_by_algorithm(self) -> Counter[type[Algorithm]]:
        """How many of the weights each of the optimizer's algorithms trains."""
        counts: Counter[type[Algorithm]] = Counter()
        for name, role in self.model.trained_roles.items():
            counts[algorithm_of(role, str(self.optim))] += self.model.shapes[name].numel()
        return counts

    def memory_bytes(self, layout: Layout, batch: Batch) -> int:
        """The peak on each rank's device. On a CPU that includes offloaded state, and a checkpoint's copy."""
        state = self.state
        checkpoint = 0 if self.on_gpu else (state.weights + state.moments) / batch.ranks
        passing = max(self.activation_bytes(layout, batch), layout.last_exchange_bytes(state))
        has_owners = isinstance(self.optim, OwnOptimizer) and layout.shard_size > 1
        owned = state.gradient / layout.shard_size if has_owners else 0  # each owner's whole copy of its parameters
        return int(LIBRARIES_BYTES + layout.state_bytes(state, batch) + owned + passing + checkpoint)

    def activation_bytes(self, layout: Layout, batch: Batch) -> float:
        """What a rank keeps of a micro-batch for the backward pass, with the buffers of the loss or of that pass."""
        config, tokens = self.model.config, batch.tokens_on_a_rank(self.seq_len)
        layers = getattr(config, "num_hidden_layers", 1)
        kept = tokens * self._kept_bytes_per_token(layout, batch)
        kept_by_a_block = kept / layers
        for_a_blocks_gradients = kept_by_a_block / (2 if self.compiled else 1)  # fused kernels need fewer buffers
        if self.gradient_checkpointing:  # only each block's input is kept, and the block runs again
            residual_width = 4 if layout.has_fp32_weights else self.working_width
            kept = tokens * layers * config.hidden_size * residual_width
            for_a_blocks_gradients += kept_by_a_block
        # The loss's buffers are gone before the first block's gradients appear.
        return kept + max(self._loss_bytes(tokens) + self._teachers_bytes(tokens), for_a_blocks_gradients)

    def _kept_bytes_per_token(self, layout: Layout, batch: Batch) -> float:
        config, model = self.model.config, self.model
        kept: float = self.working_width * model.traits.saved_values_per_token
        if self.on_gpu and self.precision != "fp32":
            counted = model.kept_on_a_gpu(self.precision, under_autocast=layout.has_fp32_weights)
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

    def _teachers_bytes(self, tokens: int) -> float:
        """One of its blocks' activations or, after those, a chunk of both models' logits with their softmax."""
        if self.teacher is None:
            return 0
        spec = self.teacher.spec
        in_a_block = (
            self.working_width * spec.traits.saved_values_per_token / getattr(spec.config, "num_hidden_layers", 1)
        )
        vocabulary = spec.config.vocab_size
        rows = min(tokens, distill.chunk_tokens(vocabulary, self.on_gpu)) if spec.traits.head else tokens
        return max(tokens * in_a_block, 12 * vocabulary * rows)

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
        logits = vocabulary * per_logit * min(tokens, loss_cuda.chunk_tokens(vocabulary, on_gpu=True))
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
        of_state = layout.exchanged_bytes(self.state, batch) + self._optimizer_exchanged_bytes(layout)
        return int(of_state) + self.attention_exchanged_bytes(batch)

    def attention_exchanged_bytes(self, batch: Batch) -> int:
        """What a rank sends for split sequences: queries, keys, values and outputs, and their gradients."""
        sharing = batch.sequence_parallel_size
        if sharing == 1:
            return 0
        queries, keys = self._attention_widths(sharing)
        passes = 3 if self.gradient_checkpointing else 2
        tokens = batch.accumulation * batch.tokens_on_a_rank(self.seq_len)
        return int(passes * others_share(sharing) * tokens * 2 * (queries + keys) * self.working_width)

    def _optimizer_exchanged_bytes(self, layout: Layout) -> float:
        """An algorithm that needs whole matrices, as Muon does, has an owner for each."""
        if isinstance(self.optim, OwnOptimizer):
            n_bytes = self.state.gradient
        else:
            counts = self._values_by_algorithm.items()
            n_bytes = sum(4 * values for algorithm, values in counts if algorithm.needs_whole_matrices)
        if layout.shard_size == 1:  # each owner sends its matrices to every rank of its node
            return others_share(self.machine.ranks_per_node) * n_bytes
        return 2 * others_share(layout.shard_size) * n_bytes / layout.shard_size  # each piece goes there, and back


def usable_bytes(machine: Machine) -> float:
    return machine.memory_bytes * (_USABLE_GPU_MEMORY if machine.on_gpu else _USABLE_HOST_MEMORY)


def candidate_batches(batch: Batch, workload: Workload, training: TrainingSettings) -> list[Batch]:
    """The ways to split the global batch that the settings allow, with the largest micro-batch first."""
    if training.per_device_train_batch_size or training.gradient_accumulation_steps:
        return [batch]
    tokens = _GPU_MICRO_BATCH_TOKENS if workload.on_gpu else MICRO_BATCH_TOKENS
    if not workload.on_gpu and batch.ranks == 1:  # several ranks may exchange weights in every micro-batch
        per_token = workload.working_width * workload.model.traits.saved_values_per_token
        tokens = min(tokens, int(_CPU_ACTIVATION_BYTES / max(1, per_token)))
    return batch.splits(largest_micro=max(1, tokens * batch.sequence_parallel_size // workload.seq_len))


def fit(workload: Workload, layouts: list[Layout], batches: list[Batch]) -> tuple[Layout, Batch]:
    """The first layout that has room for an efficient micro-batch, with the largest that it has room for.

    Failing that, it is the last layout, with whatever fits or else the smallest micro-batch.
    """
    efficient = [batch for batch in batches if batch.tokens_on_a_rank(workload.seq_len) >= _FEWEST_EFFICIENT_TOKENS]
    choices = [(layout, batch) for layout in layouts for batch in efficient or batches[:1]]
    choices += [(layouts[-1], batch) for batch in batches]
    for layout, batch in choices:
        if workload.memory_bytes(layout, batch) <= usable_bytes(workload.machine):
            return layout, batch
    return choices[-1]
