"""Arguments and output that several commands share."""

import argparse
import textwrap
from typing import Any

from tinyds.config.layer import parse_overrides
from tinyds.config.resolve import preset_names
from tinyds.config.schema import described
from tinyds.core.console import console
from tinyds.core.files import to_json
from tinyds.core.formatting import shown
from tinyds.storage.urls import with_urls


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
    parser.add_argument("--trust-remote-code", action="store_true", help="the same as model.trust_remote_code=true")
    add_allow(parser)
    lines = ["settings, with their defaults:"]
    for setting in described():
        choices = f"  ({' | '.join(setting.choices)})" if len(setting.choices) > 1 else ""
        lines.append(f"  {setting.key}={shown(setting.default)}{choices}")
        lines.append(textwrap.fill(setting.meaning, 100, initial_indent=" " * 6, subsequent_indent=" " * 6))
    parser.epilog = "\n".join(lines)


def overrides_from(args: argparse.Namespace) -> dict[str, Any]:
    flags = {"training.push_to_hub": args.push, "model.trust_remote_code": args.trust_remote_code}
    overrides = parse_overrides(args.settings) | {key: True for key, is_given in flags.items() if is_given}
    if args.allow:
        overrides["training.allow"] = [*args.allow, *_as_list(overrides.get("training.allow"))]
    return overrides


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value or ""]


def add_allow(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow", action="append", metavar="NAME", help="go on despite the refusal of this name; may be repeated"
    )


def add_model(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of a command that opens a saved model."""
    parser.add_argument(
        "model", metavar="MODEL", help="a run folder, a checkpoint, or any transformers folder or Hub name"
    )
    parser.add_argument("--best", action="store_true", help="use the run's checkpoint with the lowest validation loss")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that the model brings")
    add_allow(parser)


def print_json(value: Any) -> None:
    """Print one JSON document. JSON has no NaN or infinity, so those become null."""
    if not console.quiet:
        print(with_urls(to_json(value, indent=2)))
