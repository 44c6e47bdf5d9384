"""The public functions, which the commands call too.

Each imports its libraries only when it runs, so that `import tinyds` and `--help` are instant.
"""

import contextlib
import functools
import inspect
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from tinyds.config.resolve import load_config
from tinyds.core.allow import Guard
from tinyds.core.console import console, say, warn
from tinyds.core.errors import UserError
from tinyds.core.libraries import quiet_libraries
from tinyds.core.unblocked import unblocked_output
from tinyds.models.own import code
from tinyds.runtime.launcher import Launch, adopt_other_launchers_ranks
from tinyds.storage.urls import local_path, url_of
from tinyds.sweeps.result import SweepResult
from tinyds.tracking.callbacks import Callback, checked_callbacks
from tinyds.trainer.result import TrainResult
from tinyds.trainer.stopping import Interruptions

if TYPE_CHECKING:
    from tinyds.inference.generate import TextWriter
    from tinyds.runtime.distributed import World

DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
GGUF_TYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "q8_0": None}  # and the dtype that implies each
StrPath = str | os.PathLike[str]
Names = str | Iterable[str] | None
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _errors_name_arguments(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a function's errors say `top_k` where the command's say --top-k."""
    arguments = {f"--{name.replace('_', '-')}": f"`{name}`" for name in inspect.signature(function).parameters}
    any_flag = re.compile(r"(?<!\S)--[a-z-]+")

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except UserError as error:
            error.args = (any_flag.sub(lambda flag: arguments.get(flag[0], flag[0]), str(error)),)
            raise

    return wrapper


@_errors_name_arguments
def prep(
    *sources: StrPath | Iterable[Any],
    out: StrPath | None = None,
    tokenizer: StrPath | None = None,
    block_size: int | None = None,
    validation: StrPath | Iterable[Any] | float | None = None,
    test: StrPath | Iterable[Any] | float | None = None,
    text_column: str | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    limit: int | None = None,
    skip_bad_records: bool = False,
    parse_special_tokens: bool = False,
    chat: bool = False,
    chat_template: StrPath | None = None,
    workers: int | None = None,
    recipe: StrPath | None = None,
    overwrite: bool = False,
    allow: str | Iterable[str] | None = None,
) -> Path | str:
    """Pack `sources` as `tinyds prep` does, and return the packed folder, or its URL if `out` is one.

    A source is a path, a Hub name, a list of paths, a dataset from `datasets`, or any iterable of strings or dicts.
    Each other argument is the flag of that name. One left as None takes the recipe's value, or else the default.
    Raises UserError for a mistake in the arguments or the input.
    """
    from tinyds.preprocess.display import packing_progress, show_summary
    from tinyds.preprocess.job import pack
    from tinyds.preprocess.objects import ObjectSources
    from tinyds.preprocess.settings import resolve_settings
    from tinyds.preprocess.stored import mirrored

    objects = ObjectSources()
    flags = {
        "sources": [name for source in sources for name in objects.names_of(source)] or None,
        "out": out,
        "tokenizer": tokenizer,
        "block_size": block_size,
        "validation": objects.held_out(validation),
        "test": objects.held_out(test),
        "text_column": text_column,
        "separator": separator,
        "encoding": encoding,
        "limit": limit,
        "skip_bad_records": skip_bad_records or None,
        "parse_special_tokens": parse_special_tokens or None,
        "chat": chat or None,
        "chat_template": chat_template,
        "workers": workers,
        "overwrite": overwrite or None,
        "allow": allow,
    }
    settings = resolve_settings(flags, recipe)
    started = time.monotonic()
    with objects, packing_progress(settings.allow) as progress, mirrored(settings, progress) as local:
        packed = pack(local, objects, progress)
    if packed.already_done:
        headline = f"{packed.folder} is up to date: the input and settings are unchanged."
    else:
        headline = f"Packed {packed.folder} in {time.monotonic() - started:.1f} s."
    show_summary(headline, packed, settings.tokenizer_name)
    return str(url) if (url := url_of(packed.folder)) else packed.folder


def train(
    settings: Mapping[str, Any] | None = None,
    *,
    config: str | Path | Sequence[str | Path] = (),
    ds_config: str | Path | None = None,
    model: Callable[..., Any] | None = None,
    callbacks: Iterable[Callback] = (),
) -> TrainResult:
    """Train a model, or resume its run. `settings` holds dotted keys or nested sections, and overrides the files.

    `model` is a class or a function that builds your own model, as model.module would name it.
    """
    callbacks = checked_callbacks(callbacks)
    code.refuse_if_importing()
    if model is not None:
        from_model = code.settings_for(model)
        settings = from_model | dict(settings or {}) | {"model.module": from_model["model.module"]}
    interruptions = Interruptions()
    with unblocked_output(), interruptions.catching_signals():
        config_files = [config] if isinstance(config, str | Path) else config
        loaded = load_config(config_files, ds_config, settings)
        training = loaded.settings.training
        with _ranks_joined(training.verbose, training.stall_minutes) as world, contextlib.ExitStack() as stack:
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


@_errors_name_arguments
def sweep(
    settings: Mapping[str, Any] | None = None,
    *,
    grid: Mapping[str, Iterable[Any]],
    out: StrPath,
    config: str | Path | Sequence[str | Path] = (),
    ds_config: str | Path | None = None,
    jobs: int | None = None,
    ranks: int = 1,
    plot: StrPath | None = None,
) -> SweepResult:
    """Train a run for each combination of `grid`'s values, or resume them, and compare their results.

    `grid` maps dotted keys to lists of values. `settings`, `config` and `ds_config` are those of `train`, and the other
    arguments are the flags of `tinyds sweep`. A trial that diverges or fails is a row of the result, and not an error.
    """
    from tinyds.sweeps.folder import SweepFolder
    from tinyds.sweeps.grid import points_of
    from tinyds.sweeps.runner import Runner

    for flag, count in (("--jobs", jobs), ("--ranks", ranks)):
        if count is not None and count < 1:
            raise UserError(f"{flag} must be at least 1, not {count}.")
    adopt_other_launchers_ranks()
    if Launch.from_environment().size > 1:
        raise UserError("a sweep starts its own ranks. Run it without a launcher, and give it --ranks.")
    points, folder = points_of(grid), SweepFolder(local_path(out))
    config_files = [config] if isinstance(config, str | Path) else config
    with contextlib.closing(Runner()) as runner, quiet_libraries():
        from tinyds.sweeps.output import plot_path
        from tinyds.sweeps.session import run_sweep
        from tinyds.sweeps.trials import shared_arguments

        shared = shared_arguments(settings or {}, config_files, ds_config)
        plot_file = plot_path(plot) if plot else None
        return run_sweep(shared, points, folder, ranks, jobs, plot_file, runner, train)


@_errors_name_arguments
def evaluate(
    model: str | Path,
    *,
    data: str | Path | None = None,
    split: str | None = None,
    tasks: StrPath | Iterable[StrPath] | None = None,
    seq_len: int | None = None,
    best: bool = False,
    trust_remote_code: bool = False,
    allow: Names = (),
) -> dict[str, Any]:
    """Score a model in fp32 on every token of a packed split but the first, or on tasks.

    Returns `loss`, `perplexity`, `bits_per_byte` and `tokens`, with the `model`, `split` and `seq_len` that were used.
    The split is `validation` by default. `tasks` are files or names, and their results are under `tasks`, by name. With
    them, packed data is scored only if `data` or `split` is given.
    With `best`, a run stands for its checkpoint with the lowest validation loss.
    """
    if seq_len is not None and seq_len < 1:
        raise UserError(f"--seq-len must be at least 1, not {seq_len}.")
    task_sources = [tasks] if isinstance(tasks, str | os.PathLike) else list(tasks or [])
    if not all(isinstance(source, str | os.PathLike) for source in task_sources):
        raise UserError("--tasks takes the paths of task files, or the names of tasks.")
    with _ranks_joined() as world:
        from tinyds.evaluation.saved_model import score_model

        task_files = [os.fspath(source) for source in task_sources]
        return score_model(model, data, split, task_files, seq_len, best, trust_remote_code, Guard(allow, warn), world)


@_errors_name_arguments
def generate(
    model: str | Path,
    prompt: str | Sequence[dict[str, Any]] = "",
    *,
    chat: bool = False,
    system: str | None = None,
    max_new_tokens: int = 200,
    temperature: float = 0.8,
    top_k: int = 50,
    top_p: float = 1.0,
    seed: int | None = None,
    on_text: Callable[[str], None] | None = None,
    best: bool = False,
    trust_remote_code: bool = False,
    allow: Names = (),
) -> str:
    """Continue a prompt, and return it with its continuation. `on_text` is given each part as it is written.

    With `chat`, return only the model's answer. The prompt is then a user's message, or a list of messages.
    """
    if not chat and (system is not None or not isinstance(prompt, str)):
        raise UserError("--system and a list of messages are for --chat alone. Add that.")
    show = on_text or (lambda text: None)
    with quiet_libraries():
        writer = _text_writer(model, max_new_tokens, temperature, top_k, top_p, seed, best, trust_remote_code, allow)
        if not chat:
            return writer.continue_prompt(str(prompt), show)
        from tinyds.inference.generate import Chatter, messages_of

        messages = messages_of(prompt, system)
        return Chatter(writer).answer(messages, show)


def converse(questions: Iterable[str], on_text: Callable[[str], None], system: str | None, **flags: Any) -> None:
    """Hold a conversation, for `tinyds generate --chat`. `flags` are the arguments of `_text_writer`."""
    with quiet_libraries():
        writer = _text_writer(**flags)
        from tinyds.inference.generate import Chatter

        Chatter(writer).converse(system, questions, on_text)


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
        raise UserError("--max-new-tokens must be at least 1.")
    if not 0 <= temperature < math.inf:
        raise UserError("--temperature must be 0 or more.")
    if top_k < 0:
        raise UserError("--top-k must be 0 or more.")
    if not 0 < top_p <= 1:
        raise UserError("--top-p must be above 0 and at most 1.")
    is_greedy = temperature <= 1e-6
    sampling = {} if is_greedy else {"temperature": float(temperature), "top_k": top_k, "top_p": float(top_p)}
    from tinyds.inference.generate import TextWriter
    from tinyds.runs.locate import locate_model

    return TextWriter(locate_model(model, best), trust_remote_code, Guard(allow, warn), max_new_tokens, sampling, seed)


@_errors_name_arguments
def export(
    model: str | Path,
    out: StrPath,
    *,
    dtype: str = "fp32",
    pth: bool = False,
    gguf: bool = False,
    gguf_type: str | None = None,
    best: bool = False,
    trust_remote_code: bool = False,
    push: str | None = None,
    public: bool = False,
    allow: Names = (),
) -> Path:
    """Write a model as a folder that needs nothing from tinyds, and return it. The arguments are the flags."""
    if dtype not in (*DTYPE_NAMES, *DTYPE_NAMES.values()):
        raise UserError(f"--dtype must be one of {', '.join(DTYPE_NAMES)}, not {dtype}.")
    if gguf_type not in (None, *GGUF_TYPES):
        raise UserError(f"--gguf-type must be one of {', '.join(GGUF_TYPES)}, not {gguf_type}.")
    if not isinstance(gguf, bool):
        raise UserError(f"--gguf is True or False. Give {gguf} as --gguf-type instead.")
    dtype = DTYPE_NAMES.get(dtype, dtype)
    if gguf and not gguf_type:
        gguf_type = next(name for name, implied_by in GGUF_TYPES.items() if implied_by == dtype)
    folder = local_path(out)
    with quiet_libraries():
        from tinyds.publish import export as exporting
        from tinyds.publish import hub

        guard = Guard(allow, warn)
        repository = hub.writable_repository(push, private=not public) if push else None
        source = exporting.export(model, folder, guard, dtype, pth, best, trust_remote_code, gguf_type, bool(push))
        say(f"Exported to {folder}, from {source}: {', '.join(sorted(path.name for path in folder.iterdir()))}")
        if repository:
            again = [str(model), *(["--best"] if best else []), "--dtype", dtype, *(["--pth"] if pth else [])]
            again += ["--gguf-type", gguf_type] if gguf_type else []
            again += ["--trust-remote-code"] if trust_remote_code else []
            hub.push(folder, repository, not public, again, guard)
    return folder


@contextlib.contextmanager
def _ranks_joined(verbose: bool = False, patience_minutes: float | None = 60) -> Iterator["World"]:
    """Join the other ranks, and silence every rank but the first."""
    adopt_other_launchers_ranks()
    from tinyds.runtime.distributed import joined

    with quiet_libraries(verbose), joined(patience_minutes) as world:
        if not world.leads:
            console.quiet = True
        yield world
