"""Reads YAML and JSON as people save them. Only plain data comes out: no tag can build an object."""

import contextlib
import json
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import hjson
import yaml
from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from tinyds.core.errors import UserError, first_line

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000  # after YAML's aliases are expanded
_TAG = "tag:yaml.org,2002:"
_SWITCHES = {
    **dict.fromkeys(["yes", "Yes", "YES", "on", "On", "ON"], True),
    **dict.fromkeys(["no", "No", "NO", "off", "Off", "OFF"], False),
}
_COMMENT_KEY = re.compile(r"[_#/$]|(\w+_)?(comments?|description|notes?|remarks?)(_?\d+)?$", re.IGNORECASE)
# A config copied from a web page is spaced with no-break spaces. One between two words belongs to the text.
_LAYOUT_NO_BREAK_SPACE = re.compile(r"(?<!\w)\xa0|\xa0(?=[\s#/,\]}]|$)")


def is_comment(key: Any) -> bool:
    """Whether a key is one of those, such as "_comment" or "//", that stand in for comments in JSON."""
    return bool(_COMMENT_KEY.match(str(key)))


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Build a mapping, refusing a repeated key where the parsers would silently keep the last."""
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping and not is_comment(key):
            raise ValueError(f"{key} is given twice; keep one")
        mapping[key] = value
    return mapping


class _Constructor(SafeConstructor):
    """YAML 1.2, in which 6e-4, 0100 and 12:30 are what they look like, but for these changes."""

    def construct_mapping(self, node: MappingNode, deep: bool = False) -> Any:
        """Refuse a repeated key, as in JSON. ruamel's own check is off beside a merge."""
        _without_repeats([(key.value, None) for key, _ in node.value if isinstance(key, ScalarNode)])
        return super().construct_mapping(node, deep)

    def construct_text(self, node: ScalarNode) -> str | bool:
        """Read a bare yes or no as a switch, as PyYAML does, and a date such as a run's name as text."""
        return _SWITCHES.get(node.value, node.value) if node.style is None else node.value


_Constructor.add_constructor(f"{_TAG}str", _Constructor.construct_text)
_Constructor.add_constructor(f"{_TAG}timestamp", _Constructor.construct_text)


def parse_yaml(text: str, text_keys: Collection[str] = (), key: str = "") -> Any:
    """Parse YAML. Raises ValueError, with the line, for text that is not valid.

    What stands at one of the dotted `text_keys` stays as typed, so that 007 is not 7. `key` is that of the whole text.
    """
    parser = YAML(typ="safe", pure=True)
    parser.Constructor = _Constructor
    parser.allow_duplicate_keys = True
    try:
        root = parser.compose(re.sub(r"(?m)^%YAML .*", "", text))  # under 1.1, 0100 would be 64
        if root is None:
            return None
        _keep_as_typed(root, key, text_keys)
        value = parser.constructor.construct_document(root)
    except MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
        raise ValueError(f"{line}{error.problem}{hint}") from error
    except (YAMLError, RecursionError) as error:
        raise ValueError(first_line(error)) from error
    _refuse_huge_expansion(value)
    return value


def _keep_as_typed(node: Node, key: str, text_keys: Collection[str]) -> None:
    """Put in quotes the value of each text key, the items of its list, or the keys of its mapping."""
    if key in text_keys:
        for scalar in _text_scalars(node):
            scalar.tag = f"{_TAG}str"
            scalar.style = '"'
    elif isinstance(node, MappingNode):
        for name, value in node.value:
            path = f"{key}.{name.value}" if key else str(name.value)
            if any(f"{text_key}.".startswith(f"{path}.") for text_key in text_keys):
                _keep_as_typed(value, path, text_keys)


def _text_scalars(node: Node) -> list[ScalarNode]:
    if isinstance(node, SequenceNode):
        candidates = node.value
    elif isinstance(node, MappingNode):
        candidates = [name for name, _ in node.value if name.tag != f"{_TAG}merge"]
    else:
        candidates = [] if node.tag == f"{_TAG}null" else [node]
    return [each for each in candidates if isinstance(each, ScalarNode)]


def _refuse_huge_expansion(value: Any) -> None:
    """Count the values, since aliases can make a short file endless or enormous."""
    unseen = [value]
    for _ in range(MAX_VALUES):
        if not unseen:
            return
        item = unseen.pop()
        if isinstance(item, dict):
            unseen.extend(item.values())
        elif isinstance(item, list):
            unseen.extend(item)
    raise ValueError(f"it expands to more than {MAX_VALUES:,} values")


class _Dumper(yaml.SafeDumper):
    """PyYAML writes numbers as every reader takes them, and here it also quotes what YAML 1.2 would take for one."""


_Dumper.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?[\d.][\d._oeE+-]*$"), list("-+0123456789."))


def to_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _KeptFloat(float):
    """Hjson turns a whole float into an int unless its magnitude is huge, so this claims that it is."""

    def __abs__(self) -> float:
        return math.inf


def _parse_json(text: str) -> Any:
    """Parse JSON, or else Hjson: DeepSpeed reads that, so people's files have comments and trailing commas."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)  # unlike Hjson, it reads Python's Infinity
    except json.JSONDecodeError:
        value = hjson.loads(text, object_pairs_hook=_without_repeats, parse_float=_KeptFloat)
        return json.loads(json.dumps(value))  # for plain floats


def read_mapping(path: Path, text_keys: Collection[str] = ()) -> dict[str, Any]:
    """Read a YAML or JSON file of settings. Anything wrong with it is a UserError that names the file.

    In YAML, what stands at one of the dotted `text_keys` stays as typed.
    """
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from error
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES:,} bytes, too large for a file of settings. Check the path.")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from error

    text = _LAYOUT_NO_BREAK_SPACE.sub(" ", text)
    if not text.strip():
        raise UserError(f"{path} is empty. Save it again, or leave it out.")
    suffix = path.suffix.lower()
    is_json = suffix == ".json" or (suffix not in (".yaml", ".yml") and text.lstrip().startswith("{"))
    try:
        value = _parse_json(text) if is_json else parse_yaml(text, text_keys)
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise UserError(f"{path} is not valid {'JSON' if is_json else 'YAML'}: {first_line(error)}.") from error
    if not isinstance(value, dict | None):
        raise UserError(f"{path} must hold names and their values, but holds a {type(value).__name__}.")
    return {str(key): item for key, item in (value or {}).items()}


def unquoted(value: Any) -> Any:
    """The number or the boolean that a string spells, such as "50e6". Anything else is returned as it is."""
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(value)
    return value
