"""The public functions, which the commands call too.

Each imports its libraries only when it runs, so that `import tinyds` and `--help` are instant.
"""

import contextlib
import inspect
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from tinyds.config.layer import flattened
from tinyds.config.resolve import load_config
from tinyds.config.schema import CODE_KEYS
from tinyds.core import user_code
from tinyds.core.allow import Guard
from tinyds.core.console import console, say, warn
from tinyds.core.errors import UserError
from tinyds.core.libraries import quiet_libraries
from tinyds.core.options import ALLOW, Flag, names_its_arguments, option
from tinyds.core.unblocked import unblocked_output
from tinyds.preprocess.settings import HELD_OUT, PrepSettings, resolve_settings
from tinyds.runtime.launcher import Launch, adopt_other_launchers_ranks
from tinyds.storage.urls import local_path, url_of
from tinyds.sweeps.folder import SweepResult
from tinyds.tracking.callbacks import Callback, checked_callbacks
from tinyds.trainer.result import TrainResult
from tinyds.trainer.stopping import Interruptions

if TYPE_CHECKING:
    from tinyds.inference.generate import TextWriter
    from tinyds.runtime.distributed import World

DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
GGUF_TYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "q8_0": None}  # and the dtype that implies each
StrPath = str | os.PathLike[str]
Function = TypeVar("Function", bound=Callable[..., Any])
Names = str | Iterable[str] | None

# The arguments that several functions share.
ModelName = Annotated[
    str | Path, Flag("a run folder, a checkpoint, or any transformers folder or Hub name", "MODEL", is_positional=True)
]
Best = Annotated[bool, Flag("use the run's checkpoint with the lowest validation loss")]
Trust = Annotated[bool, Flag("run the code that the model brings")]
Allow = Annotated[Names, ALLOW]


def _takes_preps_settings(function: Function) -> Function:
    """Show the fields of PrepSettings as the function's keyword arguments, in place of `**settings`."""
    signature = inspect.signature(function)
    sources, recipe, _ = signature.parameters.values()
    fields = [each for each in inspect.signature(PrepSettings).parameters.values() if each.name != "sources"]
    function.__signature__ = signature.replace(parameters=[sources, *fields, recipe])  # type: ignore[attr-defined]
    return function


@names_its_arguments
@_takes_preps_settings
def prep(
    *sources: Annotated[
        StrPath | Iterable[Any],
        Flag("what to pack (default: the built-in corpus)", "SOURCE", is_positional=True, takes_many=True),
    ],
    recipe: Annotated[
        StrPath | None, Flag("a YAML file of these settings, or a bundled one: tinystories, fineweb-edu, pile", "FILE")
    ] = None,
    **settings: Any,
) -> Path | str:
    """Pack `sources` as `tinyds prep` does, and return the packed folder, or its URL if `out` is one.

    A source is a path, a Hub name, a list of paths, a dataset from `datasets`, or any iterable of strings or dicts.
    Each other argument is the flag of that name. One that is left out or None takes the recipe's value, or else the
    default. Raises UserError for a mistake in the arguments or the input.
    """
    from tinyds.preprocess.display import packing_progress, show_summary
    from tinyds.preprocess.job import pack
    from tinyds.preprocess.readers.objects import ObjectSources
    from tinyds.preprocess.stored import mirrored

    if "sources" in settings:
        raise UserError("prep takes its sources as positional arguments, as in prep(*sources).")
    objects = ObjectSources()
    names = [name for source in sources for name in objects.names_of(source)]
    settings |= {split: objects.held_out(settings.get(split)) for split in HELD_OUT}
    resolved = resolve_settings(settings | {"sources": names or None}, recipe)
    started = time.monotonic()
    with objects, packing_progress(resolved.allow) as progress, mirrored(resolved, progress) as (local, folder):
        packed = pack(local, folder, objects, progress)
    if packed.already_done:
        headline = f"{packed.folder} is up to date: the input and settings are unchanged."
    else:
        headline = f"Packed {packed.folder} in {time.monotonic() - started:.1f} s."
    show_summary(headline, packed, resolved.tokenizer_name)
    return str(url) if (url := url_of(packed.folder)) else packed.folder


def train(
    settings: Mapping[str, Any] | None = None,
    *,
    config: str | Path | Sequence[str | Path] = (),
    ds_config: str | Path | None = None,
    model: Callable[..., Any] | None = None,
    loss: Callable[..., Any] | None = None,
    callbacks: Iterable[Callback] = (),
) -> TrainResult:
    """Train a model, or resume its run. `settings` holds dotted keys or nested sections, and overrides the files.

    `model` is a class or a function that builds your own model, as model.module would name it. `loss` is your own
    loss, as loss.type would. In `settings`, training.optim may be a class, and training.lr_scheduler_type a function.
    """
    callbacks = checked_callbacks(callbacks)
    user_code.refuse_if_importing()
    settings = _with_code_by_name(settings or {}, {"model.module": model, "loss.type": loss})
    interruptions = Interruptions()
    with unblocked_output(), interruptions.catching_signals():
        config_files = [config] if isinstance(config, str | Path) else config
        loaded = load_config(config_files, ds_config, settings)
        training = loaded.settings.training
        with ranks_joined(training.verbose, training.stall_minutes) as world, contextlib.ExitStack() as stack:
            from tinyds.runs.run_folder import RunFolder
            from tinyds.runtime.stall.watch import ending_on_a_stall

            stack.enter_context(ending_on_a_stall(world, training.stall_minutes, RunFolder(training.output_dir).ending))

            from tinyds.planning.make import make_plan
            from tinyds.runs.run_storage import storage_of
            from tinyds.runtime.hardware import Machine
            from tinyds.trainer.session import run_session
            from tinyds.trainer.upload import RunUpload

            storage = stack.enter_context(storage_of(training.output_dir, training.allow, world))
            plan = make_plan(loaded, Machine.shared_by(world))
            upload = world.on_leader(lambda: RunUpload.checked(plan)) if plan.training.push_to_hub else None
            result = run_session(plan, world, storage, interruptions, callbacks)
    if upload and result.diverged:
        warn("the model is not uploaded, because its run diverged.")
    elif upload and result.finished and world.leads:
        with quiet_libraries(plan.training.verbose):
            upload.push(result.run)
    return result


def _with_code_by_name(settings: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Put the settings that stand for it in the place of each class or function, here or in `given`."""
    flat = flattened(settings, "the settings")
    for key, prefix in CODE_KEYS.items():
        code = flat.get(key) if given.get(key) is None else given[key]
        if code is None or isinstance(code, str):
            flat |= {key: code} if code else {}
            continue
        if not callable(code) or (user_code.is_instance(code) and key in ("model.module", "training.optim")):
            raise UserError(
                f"{key} must be a class or a function, not a {type(code).__name__}. Every rank builds its own."
            )
        from_code = user_code.settings_for(code, key, prefix)
        flat = from_code | flat | {key: from_code[key]}
    return flat


@names_its_arguments
def sweep(
    settings: Mapping[str, Any] | None = None,
    *,
    grid: Annotated[
        Mapping[str, Iterable[Any]],
        Flag("a setting, or config or ds_config, and the values to try; may be repeated", "KEY=A,B", is_repeated=True),
    ],
    out: Annotated[StrPath, Flag("the folder for the trials and their results", "DIR")],
    config: str | Path | Sequence[str | Path] = (),
    ds_config: str | Path | None = None,
    jobs: Annotated[int | None, Flag("trials at a time (default: one a free GPU or core)", "N")] = None,
    ranks: Annotated[int, Flag("ranks for each trial", "N")] = 1,
    plot: Annotated[StrPath | None, Flag("also write the plot here, as .pdf, .svg or .png", "FILE")] = None,
) -> SweepResult:
    """Train a run for each combination of `grid`'s values, or resume them, and compare their results.

    `grid` maps dotted keys to lists of values. `settings`, `config` and `ds_config` are those of `train`, and the other
    arguments are the flags of `tinyds sweep`. A trial that diverges or fails is a row of the result, and not an error.
    """
    from tinyds.sweeps.folder import SweepFolder
    from tinyds.sweeps.grid import points_of
    from tinyds.sweeps.runner import TrialRunner

    for name, count in (("jobs", jobs), ("ranks", ranks)):
        if count is not None and count < 1:
            raise UserError(f"{option(name)} must be at least 1, not {count}.")
    adopt_other_launchers_ranks()
    if Launch.from_environment().size > 1:
        raise UserError(f"a sweep starts its own ranks. Run it without a launcher, and give it {option('ranks')}.")
    points, folder = points_of(grid), SweepFolder(local_path(out))
    config_files = [config] if isinstance(config, str | Path) else config
    with contextlib.closing(TrialRunner()) as runner, quiet_libraries():
        from tinyds.sweeps.session import run_sweep
        from tinyds.sweeps.table import plot_path
        from tinyds.sweeps.trials import shared_arguments

        shared = shared_arguments(settings or {}, config_files, ds_config)
        plot_file = plot_path(plot) if plot else None
        return run_sweep(shared, points, folder, ranks, jobs, plot_file, runner, train)


@names_its_arguments
def evaluate(
    model: ModelName,
    *,
    data: Annotated[str | Path | None, Flag("packed data (default: the run's own, or data/packed)", "DIR")] = None,
    split: Annotated[str | None, Flag("default: validation", choices=("train", "validation", "test"))] = None,
    tasks: Annotated[
        StrPath | Iterable[StrPath] | None,
        Flag(
            "task files, or hellaswag, piqa, arc_easy and lambada_openai; they need no packed data",
            "T",
            takes_many=True,
        ),
    ] = None,
    seq_len: Annotated[
        int | None, Flag("default: the run's own, or the block size; for tasks, the model's context", "N")
    ] = None,
    best: Best = False,
    trust_remote_code: Trust = False,
    allow: Allow = (),
) -> dict[str, Any]:
    """Score a model in fp32 on every token of a packed split but the first, or on tasks.

    Returns `loss`, `perplexity`, `bits_per_byte` and `tokens`, with the `model`, `split` and `seq_len` that were used.
    A DPO run's pairs give its own loss and rewards.
    The split is `validation` by default. `tasks` are files or names, and their results are under `tasks`, by name. With
    them, packed data is scored only if `data` or `split` is given.
    With `best`, a run stands for its checkpoint with the lowest validation loss.
    """
    if seq_len is not None and seq_len < 1:
        raise UserError(f"{option('seq_len')} must be at least 1, not {seq_len}.")
    task_sources = [tasks] if isinstance(tasks, str | os.PathLike) else list(tasks or [])
    if not all(isinstance(source, str | os.PathLike) for source in task_sources):
        raise UserError(f"{option('tasks')} takes the paths of task files, or the names of tasks.")
    with ranks_joined() as world:
        from tinyds.evaluation.saved_model import score_model

        task_files = [os.fspath(source) for source in task_sources]
        return score_model(model, data, split, task_files, seq_len, best, trust_remote_code, Guard(allow, warn), world)


@names_its_arguments
def generate(
    model: ModelName,
    prompt: Annotated[
        str | Sequence[dict[str, Any]], Flag("default: start a new document, or with --chat a conversation", "TEXT")
    ] = "",
    *,
    chat: Annotated[bool, Flag("answer --prompt, or else each line that you type")] = False,
    system: Annotated[str | None, Flag("a system message, for --chat", "TEXT")] = None,
    max_new_tokens: Annotated[int, Flag("the most tokens to write", "N")] = 200,
    temperature: Annotated[float, Flag("0 is greedy", "X")] = 0.8,
    top_k: Annotated[int, Flag("draw among this many likeliest tokens; 0 for no limit", "N")] = 50,
    top_p: Annotated[float, Flag("draw among the likeliest tokens that have this much probability", "X")] = 1.0,
    seed: Annotated[int | None, Flag("default: another text each time", "N")] = None,
    on_text: Callable[[str], None] | None = None,
    best: Best = False,
    trust_remote_code: Trust = False,
    allow: Allow = (),
) -> str:
    """Continue a prompt, and return it with its continuation. `on_text` is given each part as it is written.

    With `chat`, return only the model's answer. The prompt is then a user's message, or a list of messages.
    """
    if not chat and (system is not None or not isinstance(prompt, str)):
        raise UserError(f"{option('system')} and a list of messages are for {option('chat')} alone. Add that.")
    show = on_text or (lambda text: None)
    with quiet_libraries():
        writer = _text_writer(model, max_new_tokens, temperature, top_k, top_p, seed, best, trust_remote_code, allow)
        if not chat:
            return writer.continue_prompt(str(prompt), show)
        from tinyds.inference.generate import Chatter, messages_of

        messages = messages_of(prompt, system)
        return Chatter(writer).answer(messages, show)


def converse(questions: Iterable[str], on_text: Callable[[str], None], **flags: Any) -> None:
    """Hold a conversation, for `tinyds generate --chat`. `flags` are arguments of `generate`."""
    given = inspect.signature(generate).bind(**flags)
    given.apply_defaults()
    with quiet_libraries():
        writer = _text_writer(**{name: given.arguments[name] for name in inspect.signature(_text_writer).parameters})
        from tinyds.inference.generate import Chatter

        Chatter(writer).converse(given.arguments["system"], questions, on_text)


def _text_writer(
    model: str | Path,
    max_new_tokens: int,
    temperature: float,
    top_k: int,
    top_p: float,
    seed: int | None,
    best: bool,
    trust_remote_code: bool,
    allow: Names,
) -> "TextWriter":
    if max_new_tokens < 1:
        raise UserError(f"{option('max_new_tokens')} must be at least 1.")
    if not 0 <= temperature < math.inf:
        raise UserError(f"{option('temperature')} must be 0 or more.")
    if top_k < 0:
        raise UserError(f"{option('top_k')} must be 0 or more.")
    if not 0 < top_p <= 1:
        raise UserError(f"{option('top_p')} must be above 0 and at most 1.")
    is_greedy = temperature <= 1e-6
    sampling = {} if is_greedy else {"temperature": float(temperature), "top_k": top_k, "top_p": float(top_p)}
    from tinyds.inference.generate import TextWriter
    from tinyds.runs.locate import locate_model

    return TextWriter(locate_model(model, best), trust_remote_code, Guard(allow, warn), max_new_tokens, sampling, seed)


@names_its_arguments
def export(
    model: ModelName,
    out: Annotated[StrPath, Flag("a new or empty folder", "DIR")],
    *,
    dtype: Annotated[str, Flag("the weights' type", choices=(*DTYPE_NAMES, *DTYPE_NAMES.values()))] = "fp32",
    pth: Annotated[bool, Flag("also write the state dict as model.pth")] = False,
    gguf: Annotated[bool, Flag("also write model.gguf, for llama.cpp")] = False,
    gguf_type: Annotated[
        str | None, Flag("write model.gguf in this type (default: that of --dtype)", choices=tuple(GGUF_TYPES))
    ] = None,
    adapter: Annotated[bool, Flag("write only the run's LoRA matrices, as a folder that peft opens")] = False,
    average: Annotated[int | None, Flag("write the mean of the run's last N checkpoints", "N")] = None,
    best: Best = False,
    trust_remote_code: Trust = False,
    push: Annotated[str | None, Flag("upload the folder to this Hub repository", "REPO")] = None,
    public: Annotated[bool, Flag("let --push create a public repository, or upload to one")] = False,
    allow: Allow = (),
) -> Path:
    """Write a model to `out`, as a folder that needs nothing from tinyds, and return that folder."""
    if dtype not in (*DTYPE_NAMES, *DTYPE_NAMES.values()):
        raise UserError(f"{option('dtype')} must be one of {', '.join(DTYPE_NAMES)}, not {dtype}.")
    if gguf_type not in (None, *GGUF_TYPES):
        raise UserError(f"{option('gguf_type')} must be one of {', '.join(GGUF_TYPES)}, not {gguf_type}.")
    if not isinstance(gguf, bool):
        raise UserError(f"{option('gguf')} is True or False. Give {gguf} as {option('gguf_type')} instead.")
    if average is not None and (type(average) is not int or average < 1):
        raise UserError(f"{option('average')} is a number of checkpoints, of at least 1, and cannot be {average}.")
    if average and best:
        raise UserError(f"{option('average')} and {option('best')} each choose the checkpoints. Keep one.")
    for name, is_given in {"average": average, "gguf": gguf or gguf_type, "pth": pth}.items():
        if adapter and is_given:
            raise UserError(f"{option(name)} is for a whole model, so it cannot go with {option('adapter')}.")
    dtype = DTYPE_NAMES.get(dtype, dtype)
    if gguf and not gguf_type:
        gguf_type = next(name for name, implied_by in GGUF_TYPES.items() if implied_by == dtype)
    folder = local_path(out)
    with quiet_libraries():
        from tinyds.publish import export as exporting
        from tinyds.publish import hub

        guard = Guard(allow, warn)
        repository = hub.writable_repository(push, private=not public) if push else None
        source = exporting.export(
            model, folder, guard, dtype, pth, best, trust_remote_code, gguf_type, bool(push), adapter, average
        )
        say(f"Exported to {folder}, from {source}: {', '.join(sorted(path.name for path in folder.iterdir()))}")
        if repository:
            again = [str(model), *(["--best"] if best else []), "--dtype", dtype, *(["--pth"] if pth else [])]
            again += ["--gguf-type", gguf_type] if gguf_type else []
            again += ["--adapter"] if adapter else []
            again += ["--average", str(average)] if average else []
            again += ["--trust-remote-code"] if trust_remote_code else []
            hub.push(folder, repository, not public, again, guard)
    return folder


@contextlib.contextmanager
def ranks_joined(verbose: bool = False, patience_minutes: float | None = 60) -> Iterator["World"]:
    """Join the other ranks, and silence every rank but the first."""
    adopt_other_launchers_ranks()
    from tinyds.runtime.distributed import joined

    with quiet_libraries(verbose), joined(patience_minutes) as world:
        if not world.leads:
            console.quiet = True
        yield world
