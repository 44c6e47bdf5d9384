"""Arguments and set-up that several commands share."""

import argparse
import contextlib
import json
import logging
import math
import textwrap
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tinyds.config.layer import parse_overrides, shown
from tinyds.config.resolve import preset_names
from tinyds.config.schema import described
from tinyds.report.console import console

if TYPE_CHECKING:
    from tinyds.distributed import World

MODEL_HELP = "a run folder, a checkpoint, or any transformers folder or Hub name"


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="key=value", help="settings, which override the files")
    parser.add_argument(
        "--config",
        action="append",
        default=[],
        help=f"a YAML file or a preset ({', '.join(preset_names())}); may be repeated",
    )
    parser.add_argument(
        "--ds_config",
        "--deepspeed",
        "--deepspeed_config",
        metavar="FILE",
        help="a DeepSpeed JSON file, or a bundled name (z1, z2, z3, z2_offload, z3_offload)",
    )
    parser.add_argument("--push", action="store_true", help="the same as training.push_to_hub=true")
    lines = ["settings, with their defaults:"]
    for setting in described():
        choices = f"  ({' | '.join(setting.choices)})" if len(setting.choices) > 1 else ""
        lines.append(f"  {setting.key}={shown(setting.default)}{choices}")
        lines.append(textwrap.fill(setting.meaning, 100, initial_indent=" " * 6, subsequent_indent=" " * 6))
    parser.epilog = "\n".join(lines)


def overrides_from(args: argparse.Namespace) -> dict[str, Any]:
    return parse_overrides(args.settings) | ({"training.push_to_hub": True} if args.push else {})


def print_json(value: Any) -> None:
    """JSON has no NaN or infinity, so those become null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(each) for key, each in item.items()}
        if isinstance(item, list):
            return [finite(each) for each in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    if not console.quiet:
        print(json.dumps(finite(value), indent=2))


@contextlib.contextmanager
def quiet_libraries(verbose: bool = False) -> Iterator[None]:
    """Keeps the libraries' advice, deprecation notices and progress bars out of our output."""
    if verbose:
        yield
        return
    from transformers.utils import logging as transformers_logging

    with warnings.catch_warnings(), contextlib.ExitStack() as restore:
        warnings.simplefilter("ignore")
        # DeepSpeed speaks while it is being imported, which transformers does too, to save a model.
        deepspeed_logger = logging.getLogger("DeepSpeed")
        restore.callback(setattr, deepspeed_logger, "disabled", deepspeed_logger.disabled)
        deepspeed_logger.disabled = True
        restore.callback(transformers_logging.set_verbosity, transformers_logging.get_verbosity())
        transformers_logging.set_verbosity(logging.CRITICAL)
        if transformers_logging.is_progress_bar_enabled():
            restore.callback(transformers_logging.enable_progress_bar)
            transformers_logging.disable_progress_bar()
        yield


@contextlib.contextmanager
def ranks_joined(verbose: bool = False) -> Iterator["World"]:
    """From here on, only the first rank speaks."""
    from tinyds.distributed import joined

    with quiet_libraries(verbose), joined() as world:
        console.quiet |= not world.leads
        yield world
