"""Every setting, with its default and meaning. `tinyds train --help` and the manual come from here."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    PlainSerializer,
    Tag,
    ValidationError,
    WrapValidator,
)

from tinyds.config.reading import unquoted
from tinyds.core.allow import allowed_names
from tinyds.core.formatting import path_as_text
from tinyds.core.user_code import names_code
from tinyds.storage.urls import NOT_A_PATH, is_url, problem_with_location


def _number(value: Any) -> Any:
    value = unquoted(value)
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _not_a_url(path: str) -> str:
    if is_url(path):
        raise ValueError(NOT_A_PATH)
    return path


def _path_or_storage_url(name: str) -> str:
    if problem := problem_with_location(name):
        raise ValueError(problem)
    return name


def _weights_above_zero(mixture: dict[str, float]) -> dict[str, float]:
    for folder, weight in mixture.items():
        if weight <= 0:
            raise ValueError(f"the weight of {folder} should be above 0. To train without a folder, leave it out")
    return mixture


def _folder_or_mixture(value: Any) -> str:
    return "mixture" if isinstance(value, Mapping) else "folder"


def _fraction_or_count(value: float) -> float:
    if value >= 1 and value != int(value):
        raise ValueError("it should be a whole number of steps, or a fraction of the run below 1")
    return value if 0 < value < 1 else int(value)


def _one_or_many(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _any_number_of(value: Any) -> Any:
    return [] if value in (None, "") else _one_or_many(value)


def _in_order(steps: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(set(steps)))


def _or_own_code(value: Any, validate_choice: Callable[[Any], Any]) -> Any:
    if names_code(value):
        return value
    try:
        return validate_choice(value)
    except ValidationError as error:
        raise ValueError(f"{error.errors()[0]['msg']}, or your own as FILE.py:NAME") from None


def _names(value: Any) -> Any:
    """A list, or one text with commas between its names. Those of a regular expression's {1,2} stay."""
    if isinstance(value, str):
        return [name.strip() for name in re.split(r",(?![^{]*})", value) if name.strip()]
    return _any_number_of(value)


_Number = BeforeValidator(_number)
_OrOwnCode = (WrapValidator(_or_own_code), PlainSerializer(str))
Count = Annotated[int, _Number, Field(ge=1)]
Whole = Annotated[int, _Number, Field(ge=0)]
Positive = Annotated[float, _Number, Field(gt=0)]
NonNegative = Annotated[float, _Number, Field(ge=0)]
Ratio = Annotated[float, _Number, Field(ge=0, le=1)]
Beta = Annotated[float, _Number, Field(ge=0, lt=1)]
Steps = Annotated[int | float, _Number, Field(ge=0), AfterValidator(_fraction_or_count)]
Name = Annotated[str, Field(min_length=1), BeforeValidator(path_as_text)]
Local = Annotated[Name, AfterValidator(_not_a_url)]  # a path, or a name on the Hub
Location = Annotated[Name, AfterValidator(_path_or_storage_url)]  # either of those, or a URL in object storage
Mixture = Annotated[dict[Location, Annotated[float, _Number]], Field(min_length=1), AfterValidator(_weights_above_zero)]
# With a discriminator, a mistake in a mixture is reported as that, and not as a mapping where a folder belongs.
DataPath = Annotated[
    Annotated[Location, Tag("folder")] | Annotated[Mixture, Tag("mixture")], Discriminator(_folder_or_mixture)
]
Names = Annotated[tuple[Name, ...], BeforeValidator(_names)]
Prompts = Annotated[tuple[str, ...], BeforeValidator(_one_or_many)]
Paths = Annotated[tuple[Local, ...], BeforeValidator(_any_number_of)]
Locations = Annotated[tuple[Location, ...], BeforeValidator(_any_number_of)]
StepList = Annotated[tuple[Count, ...], BeforeValidator(_any_number_of), AfterValidator(_in_order)]
Allowed = Annotated[tuple[str, ...], BeforeValidator(allowed_names)]
TrackerName = Literal["wandb", "mlflow"]
_Curve = Literal["cosine", "linear", "constant", "constant_with_warmup", "warmup_stable_decay"]
Precision = Literal["auto", "bf16", "fp16", "fp32"]
ACTIVATION_FIELDS = ("hidden_act", "hidden_activation", "activation_function", "activation")  # in transformers


class _Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        protected_namespaces=(),
    )


class ModelSettings(_Section):
    model_config = ConfigDict(extra="allow")  # the rest are fields of the transformers config; models/ checks them

    model_type: Name | None = None
    """Any causal architecture in transformers. Its config's fields are settings too. Unset: llama."""
    config: Local | None = None
    """The model's description: a transformers config.json, its folder or Hub name, or an Archai architecture."""
    pretrained: Location | None = None
    """A folder or Hub name whose weights the run starts from, or a .pt, .pth or .safetensors file."""
    freeze: Names = ()
    """Parameters that are not trained, by name, with shell patterns, such as ["model.layers.0.*"]."""
    module: Name | None = None
    """Your own class or function, as FILE.py:NAME or package.module:NAME. Other model keys are its arguments."""
    blocks_module: Name | None = None
    """In your own model, the module that holds the blocks, such as encoder.layers. Unset: found by inspection."""
    head_module: Name | None = None
    """In your own model, the output head. Unset: found by inspection."""
    init_method: Literal[False] | Name | None = None
    """A method of your class to call after its constructor, or false. Unset: an init_weights that it leaves out."""
    trust_remote_code: bool = False
    """Run the code that model.pretrained or model.config brings."""
    depth: Count | None = None
    """Sets the layers, width, heads and MLP width together."""
    mlp_type: Literal["gated", "plain"] | None = None
    """For Llama: gated has three matrices, plain has two."""
    activation: Name | None = None
    """The MLP's activation, by its transformers name, such as silu, gelu or relu2."""
    tied_layers: dict[Whole, Whole] = {}
    """{3: 1} makes block 3 use block 1's matrices, and keep its own norms and biases. Blocks count from 0."""
    init_overrides: dict[str, NonNegative] = {}
    """Standard deviations for the initial weights of named modules, such as {o_proj: 0}."""
    attn_implementation: Literal["sdpa", "eager"] | None = None
    """Unset: sdpa, where the architecture has it."""
    tokenizer_name: Local | None = None
    """The tokenizer that you expect; data packed with another is refused."""


class LoraSettings(_Section):
    rank: Count | None = None
    """Freeze model.pretrained, and train LoRA's matrices of this rank beside its layers."""
    alpha: Positive = 8.0
    """What they add to a layer's output is scaled by alpha / rank."""
    dropout: Beta = 0.0
    """The dropout on their input."""
    target_modules: Names = ()
    """The layers, by the ends of their names, such as [q_proj, v_proj]. Unset: every linear layer of the blocks."""


class DataSettings(_Section):
    path: DataPath = "data/packed"
    """A packed folder or its URL, or a mapping of those to weights."""
    eval_path: Locations = ()
    """Packed folders that each evaluation also scores, and that are never trained on."""
    seq_len: Count | None = None
    """Tokens in a sequence. Unset: the block size, at most the model's context."""
    mask_documents: bool = False
    """Keep attention inside each document."""


class LossSettings(_Section):
    model_config = ConfigDict(extra="allow")  # the rest are the loss's own arguments; planning/loss.py checks them

    type: Annotated[Literal["cross_entropy", "distill", "dpo"], *_OrOwnCode] = "cross_entropy"
    """What training minimizes, or your own as FILE.py:NAME. Other loss keys are its arguments."""
    z_loss: NonNegative = 0.0
    """The weight of a z-loss, the mean squared log-partition, which keeps the logits small. PaLM used 1e-4."""
    teacher: Location | None = None
    """The model that distill learns from: a run, a folder or a Hub name, with the same tokenizer."""
    temperature: Positive | None = None
    """For distill, both models' logits are divided by this, T. Unset: 1."""
    alpha: NonNegative | None = None
    """distill minimizes alpha x T^2 x KL(teacher, student) + (1 - alpha) x cross-entropy. Unset: 1."""
    beta: Positive | None = None
    """For dpo, the scale of the rewards. A higher one keeps the model nearer to its reference. Unset: 0.1."""
    reference: Location | None = None
    """The frozen model that dpo compares with. Unset: model.pretrained."""


class _LengthAndBatchSettings(_Section):
    max_steps: Count | None = None
    """Run length in optimizer steps."""
    max_tokens: Count | None = None
    """Run length in tokens, rounded up to whole steps."""
    num_train_epochs: Positive | None = None
    """Run length in passes over the data, rounded down to whole steps. With no length set: 1."""
    max_flops: Positive | None = None
    """Run length in FLOPs, as `tinyds plan` counts them, rounded down to whole steps."""
    tokens_per_parameter: Positive | None = None
    """Run length in tokens for each trained parameter, embeddings included, rounded up to whole steps."""
    stop_at_step: Count | None = None
    """Save and pause after this step, leaving the schedule as it is."""
    max_minutes: Positive | None = None
    """Save and pause this many minutes after the command starts."""
    stall_minutes: Positive | None = 10.0
    """End the job when a rank makes no progress for this long. It may be a fraction; null never ends it."""

    global_batch_size: Count | None = None
    """Sequences in a step, over all ranks. With no batch key set: 4, rounded up to fit the ranks."""
    per_device_train_batch_size: Count | None = None
    """Sequences in one forward pass on one rank. Unset: as many as fit, up to 65,536 tokens (fewer on a CPU)."""
    gradient_accumulation_steps: Count | None = None
    """Forward passes in a step. Unset: derived."""
    sequence_parallel_size: Count = 1
    """Ranks that share each sequence, each with a part of its tokens. In the batch, they count as one rank."""


class OptimizerSettings(_Section):
    optim: Annotated[Literal["adamw", "muon"], *_OrOwnCode] = "adamw"
    """The optimizer, or any other as FILE.py:NAME or torch.optim:NAME. muon leaves all but the blocks to AdamW."""
    optim_args: dict[Name, Any] = {}
    """Keyword arguments for such an optimizer, such as {momentum: 0.9}."""
    learning_rate: NonNegative = 2e-3
    """The peak learning rate. Left unstated, it is lowered for model.pretrained."""
    weight_decay: NonNegative = 0.1
    """Decoupled weight decay, on matrices and embeddings but not on norms and biases."""
    embedding_weight_decay: NonNegative | None = None
    """Weight decay for the embeddings, the output head and routers. Unset: weight_decay."""
    adam_beta1: Beta = 0.9
    """AdamW's beta1, the decay of its running mean."""
    adam_beta2: Beta = 0.95
    """AdamW's beta2, the decay of its running variance."""
    adam_epsilon: Positive = 1e-8
    """Added to AdamW's denominator."""
    muon_momentum: Beta = 0.95
    """Muon's Nesterov momentum."""
    matrix_lr_multiplier: Positive = 1.0
    """Multiplies the learning rate of the blocks' matrices."""
    embedding_lr_multiplier: Positive = 1.0
    """Multiplies the learning rate of the token and position embeddings, and so of a tied output head."""
    lr_multipliers: dict[Name, Positive] = {}
    """Further factors by parameter name, with shell patterns, such as {"*.bias": 2}. All that match apply."""
    max_grad_norm: NonNegative = 1.0
    """Clip the gradient to this norm; 0 for no clipping."""


class ScheduleSettings(_Section):
    lr_scheduler_type: Annotated[_Curve, *_OrOwnCode] = "cosine"
    """The learning rate's curve after warmup, or your own as FILE.py:NAME. constant has no warmup."""
    warmup_steps: Steps = 0.05
    """Steps of warmup. A value below 1 is a fraction of the run."""
    warmup_type: Literal["linear", "log"] = "linear"
    """The shape of the warmup. log is DeepSpeed's logarithmic one."""
    warmup_min_ratio: Ratio = 0.0
    """Warmup rises from this fraction of the peak learning rate."""
    decay_steps: Steps = 0.2
    """For warmup_stable_decay, the steps of the final linear decay. A value below 1 is a fraction of the run."""
    cooldown_steps: Count | None = None
    """On a branch: train this many more steps, while the checkpoint's own learning rate falls in a straight line."""
    min_lr_ratio: Ratio = 0.0
    """The last step runs at this fraction of the peak learning rate."""


class TrainingSettings(ScheduleSettings, OptimizerSettings, _LengthAndBatchSettings):
    engine: Literal["auto", "zero", "fsdp", "ddp", "single"] = "auto"
    """How the ranks share the work. auto is ZeRO with a ds_config, FSDP2 with several ranks, or else one process."""
    precision: Precision = "auto"
    """auto is bf16 where the hardware has it, fp16 on older GPUs, and fp32 on other CPUs."""
    tf32: bool = True
    """Let a GPU round fp32 matrix products to TF32, which is several times as fast and keeps about three digits."""
    torch_compile: bool | Literal["auto"] = "auto"
    """Compile the blocks, the norms around them and the loss. auto compiles on a GPU."""
    gradient_checkpointing: bool = False
    """Recompute each block's activations in the backward pass, to save memory."""
    fsdp_shard_size: Count | Literal["node"] | None = None
    """FSDP shards over this many ranks or over a node, and replicates across those. Unset: a node if that fits."""
    fsdp_reshard_after_forward: bool | Literal["auto"] = "auto"
    """false keeps whole weights and gradients through a step, and exchanges them once. auto is false if they fit."""
    zero_reduce_every_micro_batch: bool | Literal["auto"] = "auto"
    """false has ZeRO-1 and ZeRO-2 keep a whole fp32 gradient through a step. auto is false if that fits."""
    loss_scale: Positive = 65536.0
    """fp16's first loss scale."""
    loss_scale_window: Whole = 1000
    """Double the loss scale after this many steps with no overflow; 0 keeps it fixed."""
    loss_scale_hysteresis: Count = 1
    """Start halving the loss scale once this many steps have overflowed since it last grew."""
    min_loss_scale: Positive = 1.0
    """The loss scale halves no further than this."""
    max_skipped_steps: Count = 10
    """Stop after this many non-finite steps in a row, not counting those that lower the loss scale."""
    skip_steps: StepList = ()
    """Steps that make no update, such as [120, 121]. Every other step keeps its samples and its learning rate."""
    seed: Whole = 42
    """Decides initial weights, data order and dropout."""

    output_dir: Location = "runs/default"
    """The run folder, or its URL in object storage. The same command resumes in it."""
    resume_from_checkpoint: Location | None = None
    """A checkpoint of another run to branch from. The data, seq_len and global batch may then change."""
    logging_steps: Steps = 10
    """Steps between lines of metrics. A value below 1 is a fraction of the run, and 0 is the last step only."""
    eval_steps: Steps = 100
    """Steps between evaluations. A value below 1 is a fraction of the run, and 0 is the last step only."""
    eval_on_start: bool | None = None
    """Also evaluate at step 0, before any training. Unset: true with model.pretrained."""
    eval_tasks: Paths = ()
    """Tasks that each evaluation scores: JSONL files, or hellaswag, piqa, arc_easy and lambada_openai."""
    save_steps: Steps = 100
    """Steps between checkpoints. A value below 1 is a fraction of the run, and 0 is the last step only."""
    save_best: bool = True
    """Also save whenever an evaluation is the best so far, unless save_steps is 0."""
    max_eval_tokens: Count | None = 262_144
    """The most tokens that an evaluation scores; null for all. The last evaluation always scores all."""
    save_total_limit: Count | None = 3
    """Keep this many newest checkpoints, and the one with the best validation loss; null keeps all."""
    keep_steps: Count | None = None
    """Save at every multiple of this many steps, and never prune those checkpoints."""
    sample_prompts: Prompts = ("",)
    """Prompts that the model continues at each evaluation."""
    sample_tokens: Count = 48
    """Tokens in each such sample."""
    log_layer_norms: bool = False
    """Log each layer's weight and gradient norms."""
    report_to: tuple[TrackerName, ...] = ()
    """Trackers to log to, as one name or a list. TensorBoard is always on."""
    run_name: str | None = None
    """The run's name in those trackers. Unset: the run folder's name."""
    profile_steps: tuple[Count, Count] | None = None
    """[first, last]: write a torch.profiler trace of these steps."""
    allow: Allowed = ()
    """Refusals to lift, by the names that their messages give."""
    verbose: bool = False
    """Show DeepSpeed's and transformers' own messages."""
    push_to_hub: bool = False
    """Upload the finished model."""
    hub_model_id: Name | None = None
    """The repository to upload to. Unset: the run folder's name, in your account."""
    hub_private_repo: bool = True
    """The upload creates a private repository, and refuses a public one."""


class ResolvedTraining(TrainingSettings):
    """The training settings of a plan. Nothing is `auto` or still to be derived, and every length is in whole steps."""

    max_steps: int
    global_batch_size: int
    per_device_train_batch_size: int
    gradient_accumulation_steps: int
    warmup_steps: int
    decay_steps: int
    engine: Literal["zero", "fsdp", "ddp", "single"]
    precision: Literal["bf16", "fp16", "fp32"]
    torch_compile: bool
    fsdp_shard_size: int
    fsdp_reshard_after_forward: bool
    zero_reduce_every_micro_batch: bool
    logging_steps: int
    eval_steps: int
    eval_on_start: bool
    save_steps: int


class Settings(_Section):
    model: ModelSettings = ModelSettings()
    lora: LoraSettings = LoraSettings()
    data: DataSettings = DataSettings()
    loss: LossSettings = LossSettings()
    training: TrainingSettings = TrainingSettings()

    def flat(self) -> dict[str, Any]:
        """Every value, under its `section.key`."""
        sections = self.model_dump(mode="json")
        return {f"{section}.{key}": value for section, values in sections.items() for key, value in values.items()}


def training_keys(group: type[_Section]) -> list[str]:
    return [f"training.{name}" for name in group.model_fields]


# These may name the user's own code. Each has the prefix of the settings that are that code's arguments.
CODE_KEYS = {
    "model.module": "model.",
    "loss.type": "loss.",
    "training.optim": "training.optim_args.",
    "training.lr_scheduler_type": None,
}
TUNING_KEYS = ("model.freeze", "lora.rank", "lora.alpha", "lora.target_modules")  # these decide what a checkpoint holds
LOSS_KEYS = tuple(f"loss.{name}" for name in LossSettings.model_fields)
# With the model, the data and the batch, these decide what a run learns. A cooldown becomes a schedule and a length.
LEARNING_KEYS = (
    *LOSS_KEYS,
    *TUNING_KEYS,
    "lora.dropout",
    *training_keys(OptimizerSettings),
    *(key for key in training_keys(ScheduleSettings) if key != "training.cooldown_steps"),
    "training.max_steps",
    "training.skip_steps",
)


class SettingHelp(NamedTuple):
    key: str
    default: Any
    choices: list[str]
    meaning: str


def described() -> Iterator[SettingHelp]:
    """Each setting with its default, choices and meaning."""
    for section, defaults in Settings():
        for key, field in type(defaults).model_fields.items():
            alternatives = (field.annotation, *get_args(field.annotation))
            choices = [word for kind in alternatives for word in get_args(kind) if isinstance(word, str)]
            yield SettingHelp(f"{section}.{key}", field.default, choices, field.description or "")
