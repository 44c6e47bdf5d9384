"""Arguments and output that several commands share."""

import argparse
import inspect
import textwrap
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from tinyds.config.layer import parse_overrides
from tinyds.config.resolve import preset_names
from tinyds.config.schema import described
from tinyds.core.console import console
from tinyds.core.files import to_json
from tinyds.core.formatting import shown
from tinyds.core.options import ALLOW, Flag, as_flag
from tinyds.storage.urls import with_urls


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="key=value", help="settings, which override the files")
    parser.add_argument(
        "--config",
        action="append",
        default=[],
        metavar="FILE",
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
    parser.add_argument("--allow", action="append", metavar=ALLOW.metavar, help=ALLOW.help)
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


def add_flags_of(function: Callable[..., Any], parser: argparse.ArgumentParser) -> None:
    """Add each argument of a public function that is annotated with a Flag."""
    for parameter in inspect.signature(function).parameters.values():
        metadata = getattr(parameter.annotation, "__metadata__", ())
        for flag in (each for each in metadata if isinstance(each, Flag)):
            _add_flag(parser, parameter.name, flag, _types_in(parameter.annotation), parameter.default)


def _add_flag(parser: argparse.ArgumentParser, name: str, flag: Flag, types: set[Any], default: Any) -> None:
    """A flag that is not given is left out of the parsed arguments, so that the function's own default applies."""
    is_required = default is inspect.Parameter.empty
    meaning = flag.help if is_required or not default else f"{flag.help} (default: {shown(default)})"
    keywords: dict[str, Any] = {"help": meaning.replace("%", "%%")}
    if flag.is_positional:
        parser.add_argument(name, metavar=flag.metavar, nargs="*" if flag.takes_many else None, **keywords)
        return
    if types == {bool}:
        keywords["action"] = "store_true"
    else:
        keywords |= {"metavar": flag.metavar, "choices": flag.choices}
    if types in ({int}, {float}):
        keywords["type"] = types.pop()
    if flag.is_repeated:
        keywords["action"] = "append"
    if flag.takes_many:
        keywords |= {"action": "extend", "nargs": "+"}
    parser.add_argument(as_flag(name), required=is_required, default=argparse.SUPPRESS, **keywords)


def _types_in(annotation: Any) -> set[Any]:
    """The types that an annotation allows, apart from None."""
    if get_origin(annotation) is Annotated:
        return _types_in(annotation.__origin__)
    if get_origin(annotation) in (Union, UnionType):
        return set().union(*map(_types_in, get_args(annotation)))
    return {annotation} - {NoneType}


def print_json(value: Any) -> None:
    """Print one JSON document. JSON has no NaN or infinity, so those become null."""
    if not console.quiet:
        print(with_urls(to_json(value, indent=2)))
