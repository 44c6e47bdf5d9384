"""The rules that scale the `fast`, `speedrun`, `chat` and `dpo` presets, and the rate for tuning, to a run.

Those of the first two run between two points. One is the preset itself, which was tuned on seconds of training at depth
2. The other is nanochat's published recipe for depth 12. Past that, they are nanochat's own rules. A value that the
user states is left alone, and so is one that a run has begun with.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tinyds.config.kept import with_ruled_values
from tinyds.config.resolve import Config, with_values

ORIGIN = "the fast recipe"
CHAT_ORIGIN = "the chat recipe"
TUNING_ORIGIN = "the rule for tuning"
_FAST = "preset fast"
_PRESETS = (_FAST, "preset speedrun")
_CHAT_PRESET = "preset chat"
_CHAT_PRESETS = (_CHAT_PRESET, "preset dpo")
_BATCH = "training.global_batch_size"
_WARMUP = "training.warmup_steps"
_LEARNING_RATE = "training.learning_rate"
_HEADS = "model.num_attention_heads"

# The preset's point.
_SMALL_WIDTH = 128
_SMALL_SEQ_LEN = 256
_SMALL_BATCH_TOKENS = 1024
_SMALL_BUDGET = 1e6  # up to which that batch is kept

# nanochat's point.
_LARGE_WIDTH = 768
_LARGE_BATCH_TOKENS = 2**19
_LARGE_BUDGET = 1.32e9  # 12 tokens for each weight of its blocks and head
_LARGE_WEIGHT_DECAY = 0.28
_LARGE_MOMENTA = {"muon_momentum": 0.95, "adam_beta1": 0.8, "adam_beta2": 0.95}
_LARGE_GUARDS = {"max_grad_norm": 1.0, "adam_epsilon": 1e-10}
# Its Muon rate of 0.02 is 0.0036 on the scale of ours, and scaling the preset's by the width alone gives 0.0061.
_LARGE_RATE_FACTOR = 0.59
_LARGE_BATCH_EXPONENT = 0.383

# The best learning rate falls to that factor as a run grows from the first of these lengths to the second.
_FEW_STEPS = 140
_MANY_STEPS = 1000

_TUNING_RATE = 6e-4  # at the preset's width
_DPO_RATE = 1e-4  # likewise, and as in the preset of that name
_CAPABLE_WIDTH = 512
_LORA_RATE_FACTOR = 10  # its matrices start at zero, and their product moves a weight far less than a step would
_HIGHEST_LORA_RATE = 1e-2
_FEWEST_STEPS_A_PASS = 100
_LARGEST_CHAT_BATCH = 128
_OPTIMIZER_KEYS = ("learning_rate", "weight_decay", "embedding_weight_decay", *_LARGE_MOMENTA, *_LARGE_GUARDS)


class _Scale(NamedTuple):
    """The values that a model has from some depth on."""

    depth: int
    seq_len: int
    rope_theta: int
    head_width: int
    warmup_steps: int


# Below the first, the preset's own values hold. The last is nanochat's, which it keeps at every depth.
_SCALES = (
    _Scale(depth=4, seq_len=512, rope_theta=5_000, head_width=64, warmup_steps=10),
    _Scale(depth=8, seq_len=1024, rope_theta=20_000, head_width=128, warmup_steps=20),
    _Scale(depth=12, seq_len=2048, rope_theta=100_000, head_width=128, warmup_steps=40),
)


def with_context(config: Config) -> Config:
    """Set the context, the RoPE base and the heads for the depth."""
    config = _with_depths_scale(config)
    return _with_speedruns_context(_with_speedruns_mlp(config)) if _is_speedrun(config) else config


def _with_depths_scale(config: Config) -> Config:
    scale = _scale_of(config)
    if scale is None:
        return config
    model = config.settings.flat()
    positions = model["model.max_position_embeddings"]
    if not config.stated("model.max_position_embeddings"):
        positions = max(positions, scale.seq_len)
    ruled = {
        "model.max_position_embeddings": positions,
        "model.rope_theta": scale.rope_theta,
        "data.seq_len": min(scale.seq_len, positions) if isinstance(positions, int) else scale.seq_len,
    }
    values = {key: value for key, value in ruled.items() if config.origin(key) in _PRESETS}

    # Wide heads do not divide an odd depth's width, and may not suit a stated number of key heads.
    shape_is_the_depths = not any(map(config.stated, (_HEADS, "model.hidden_size", "model.num_key_value_heads")))
    if shape_is_the_depths and model["model.hidden_size"] % scale.head_width == 0:
        values[_HEADS] = model["model.hidden_size"] // scale.head_width
    return with_ruled_values(config, values, ORIGIN)


def _is_speedrun(config: Config) -> bool:
    """Whether the model is that preset's, or one given in its place. An edited copy is scaled as the original is."""
    return "speedrun" in config.presets and config.settings.model.module is not None


def _with_speedruns_mlp(config: Config) -> Config:
    """Narrow a shallow model's MLP. In the short runs that those are for, that saves time and costs no loss."""
    depth, key = config.settings.model.depth, "model.intermediate_size"
    if not depth or config.stated(key):
        return config
    expansion = min(4, 2 + depth // 4)
    return with_ruled_values(config, {key: expansion * config.settings.flat()["model.hidden_size"]}, ORIGIN)


def _with_speedruns_context(config: Config) -> Config:
    """Make the context the longest sequence that the model has trained on, as a stock model's is."""
    key = "model.max_position_embeddings"
    if config.stated(key):
        return config
    return with_values(config, {key: max(config.settings.data.seq_len or 0, config.kept.get(key) or 0)}, ORIGIN)


def with_rates(config: Config, steps: int, batch_tokens: int, width: int) -> Config:
    """Set the warm-up, the learning rates and the optimizer, once the run's length and batch are known."""
    config = _with_warmup(config, steps)
    config = _with_optimizer(config, batch_tokens, steps * batch_tokens, width)
    config = _with_chat_learning_rate(config, width)
    return _with_tuning_rates(config, width)


def _with_warmup(config: Config, steps: int) -> Config:
    """Set the warm-up for the depth. It takes at most half of a short run."""
    scale = _scale_of(config)
    if scale is None or config.origin(_WARMUP) not in _PRESETS:
        return config
    values = {_WARMUP: min(scale.warmup_steps, steps // 2)}
    return with_ruled_values(config, values, ORIGIN)


def _scale_of(config: Config) -> _Scale | None:
    """None for a shallow model, and for any but the preset's own architecture."""
    model = config.settings.model
    has_fasts_model = not model.module and any(
        source.origin in (_FAST, ORIGIN) for key, source in config.sources.items() if key.startswith("model.")
    )
    if not (has_fasts_model or _is_speedrun(config)) or not model.depth:
        return None
    return next((scale for scale in reversed(_SCALES) if scale.depth <= model.depth), None)


def with_batch(config: Config, budget: float | None, width: int, seq_len: int, samples: int) -> Config:
    """Set the global batch for a budget of tokens.

    A length in steps gives no budget. The batch is then that of a usual budget for the width, if the data can fill it.
    """
    if config.origin(_BATCH) not in _PRESETS:
        return config
    if budget is None:
        usual_budget = _between(_SMALL_BUDGET, _LARGE_BUDGET, _progress(width, _SMALL_WIDTH, _LARGE_WIDTH))
        usual_budget *= max(1, width / _LARGE_WIDTH) ** 3
        tokens = min(_batch_tokens(usual_budget), max(_SMALL_BATCH_TOKENS, samples * seq_len / _FEWEST_STEPS_A_PASS))
    else:
        tokens = _batch_tokens(budget)
    sequences = 2 ** max(0, round(math.log2(tokens / max(seq_len, _SMALL_SEQ_LEN))))
    return with_ruled_values(config, {_BATCH: sequences}, ORIGIN)


def _with_optimizer(config: Config, batch_tokens: int, budget: int, width: int) -> Config:
    """Set the learning rate, the momenta and the weight decay."""
    left_to_the_preset = [name for name in _OPTIMIZER_KEYS if config.origin(f"training.{name}") in _PRESETS]
    if not left_to_the_preset:
        return config
    ruled = _optimizer_values(dict(config.settings.training), batch_tokens, budget, width)
    values: dict[str, Any] = {f"training.{name}": ruled[name] for name in left_to_the_preset}
    if config.stated("training.weight_decay") and "training.embedding_weight_decay" in values:
        values["training.embedding_weight_decay"] = None  # a stated decay is for all the weights
    return with_ruled_values(config, values, ORIGIN)


def with_chat_passes(config: Config, samples: int, width: int) -> Config:
    """Double the `chat` preset's passes for a narrow model and little data, so that it learns to end its answers."""
    key, training = "training.num_train_epochs", config.settings.training
    if config.origin(key) != _CHAT_PRESET or not training.num_train_epochs or width >= _CAPABLE_WIDTH:
        return config
    if samples >= _FEWEST_STEPS_A_PASS * (training.global_batch_size or 1):
        return config
    return with_ruled_values(config, {key: 2 * training.num_train_epochs}, CHAT_ORIGIN)


def with_chat_batch(config: Config, samples: int) -> Config:
    """Grow the `chat` or `dpo` preset's batch with the data, by doubling it while a pass still takes enough steps."""
    if config.origin(_BATCH) not in _CHAT_PRESETS:
        return config
    sequences = min(config.settings.training.global_batch_size or 1, samples)
    while 2 * sequences <= min(_LARGEST_CHAT_BATCH, samples / _FEWEST_STEPS_A_PASS):
        sequences *= 2
    return with_ruled_values(config, {_BATCH: sequences}, CHAT_ORIGIN)


def _with_chat_learning_rate(config: Config, width: int) -> Config:
    """Lower the `chat` or `dpo` preset's learning rate for a wider model.

    It falls in proportion to the width, and faster at first: a narrow model knows little, and must change much to chat.
    """
    key = _LEARNING_RATE
    if config.origin(key) not in _CHAT_PRESETS:
        return config
    rate = config.settings.training.learning_rate * _chat_rate_factor(width)
    return with_ruled_values(config, {key: float(f"{rate:.3g}")}, CHAT_ORIGIN)


def _chat_rate_factor(width: int) -> float:
    narrowness = min(1, _SMALL_WIDTH / width)
    return narrowness * max(narrowness, _SMALL_WIDTH / _CAPABLE_WIDTH)


def _with_tuning_rates(config: Config, width: int) -> Config:
    """Lower the learning rates for a pretrained model. Those for a new one undo what it knows within a few steps."""
    training = config.settings.training
    if not config.settings.model.pretrained:
        return config
    ruled: dict[str, Any] = {
        "training.matrix_lr_multiplier": 1.0,
        "training.embedding_lr_multiplier": 1.0,
        "training.lr_multipliers": {},
    }
    if config.origin(_LEARNING_RATE) != CHAT_ORIGIN:
        rate = min(training.learning_rate, _TUNING_RATE * min(1, _SMALL_WIDTH / width))
        if config.settings.loss.type == "dpo":
            rate = min(rate, _DPO_RATE * _chat_rate_factor(width))
        ruled[_LEARNING_RATE] = float(f"{rate:.3g}")
    if config.settings.lora.rank:
        rate = _LORA_RATE_FACTOR * ruled.get(_LEARNING_RATE, training.learning_rate)
        ruled[_LEARNING_RATE] = float(f"{min(rate, _HIGHEST_LORA_RATE):.3g}")
    given, values = config.settings.flat(), {}
    for key, value in ruled.items():
        is_as_given = config.kept.get(key, value) == given[key]  # and then it keeps the origin that it has
        if not (is_as_given or _is_chosen_for_tuning(config, key)):
            values[key] = value
    return with_ruled_values(config, values, TUNING_ORIGIN)


def _is_chosen_for_tuning(config: Config, key: str) -> bool:
    """Whether the user stated a value, other than through the record of a run that trained from scratch."""
    if not config.stated(key):
        return False
    source = config.sources[key]
    return not source.is_record or bool(source.values.get("model.pretrained"))


def _batch_tokens(budget: float) -> float:
    beyond = max(1, budget / _LARGE_BUDGET) ** _LARGE_BATCH_EXPONENT
    return _between(_SMALL_BATCH_TOKENS, _LARGE_BATCH_TOKENS, _progress(budget, _SMALL_BUDGET, _LARGE_BUDGET)) * beyond


def _optimizer_values(preset: Mapping[str, Any], batch_tokens: int, budget: int, width: int) -> dict[str, float]:
    progress = _progress(batch_tokens, _SMALL_BATCH_TOKENS, _LARGE_BATCH_TOKENS)
    root_of_batch = math.sqrt(max(1, batch_tokens / _LARGE_BATCH_TOKENS))
    for_width = math.sqrt(_SMALL_WIDTH / width)
    for_length = _LARGE_RATE_FACTOR ** _progress(budget / batch_tokens, _FEW_STEPS, _MANY_STEPS)
    values = {
        "learning_rate": preset["learning_rate"] * for_width * for_length * root_of_batch,
        "weight_decay": _LARGE_WEIGHT_DECAY * progress * root_of_batch * min(1, _LARGE_BUDGET / budget),
        "embedding_weight_decay": 0,
    }
    values |= {name: _between(preset[name], large, progress) for name, large in _LARGE_GUARDS.items()}
    # What matters about a momentum is how much it forgets in a step.
    values |= {name: 1 - _between(1 - preset[name], 1 - large, progress) for name, large in _LARGE_MOMENTA.items()}
    return {name: float(f"{value:.3g}") for name, value in values.items()}


def _progress(value: float, small: float, large: float) -> float:
    """How far `value` is from `small` to `large` on a logarithmic scale, from 0 to 1."""
    return min(1, max(0, math.log(value / small) / math.log(large / small)))


def _between(small: float, large: float, progress: float) -> float:
    return small ** (1 - progress) * large**progress
