"""A ds_config as its author wrote it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tinyds.config.reading import is_comment, read_mapping, unquoted
from tinyds.core.errors import UserError, did_you_mean
from tinyds.core.formatting import shown


@dataclass(frozen=True)
class DsConfig:
    origin: str  # the name under which the user gave it
    content: dict[str, Any]

    @classmethod
    def read(cls, path: Path, origin: str) -> "DsConfig":
        return cls.of(read_mapping(path), origin)

    @classmethod
    def of(cls, written: Mapping[str, Any], origin: str) -> "DsConfig":
        """Take a ds_config's content, and bring DeepSpeed's two older spellings up to date."""
        content = _as_meant(written)
        if "bfloat16" in content and "bf16" not in content:
            content["bf16"] = content.pop("bfloat16")
        if isinstance(content.get("zero_optimization"), bool):
            content["zero_optimization"] = {"stage": int(content["zero_optimization"])}
        return cls(origin, content)

    def block(self, *path: str) -> dict[str, Any]:
        """The block at `path`, which is empty if the file has none."""
        block = self.content
        for name in path:
            value = block.get(name)
            block = value if value and value != "auto" else {}
            if not isinstance(block, dict):
                raise UserError(f"{self.origin}: {'.'.join(path)} must be a block in braces, not {shown(block)}.")
        return block

    def enabled(self, name: str) -> bool | str | None:
        """A block's `enabled` key: True, False, "auto", or None if it is absent."""
        value = self.block(name).get("enabled")
        if value in ("auto", None):
            return value
        if value not in (True, False):
            raise UserError(f'{self.origin}: {name}.enabled takes true, false or "auto", not {shown(value)}.')
        return bool(value)

    @property
    def stage(self) -> int:
        stage = self.block("zero_optimization").get("stage", 0)
        if str(stage) not in ("0", "1", "2", "3"):
            raise UserError(f"{self.origin}: zero_optimization.stage must be 0, 1, 2 or 3, not {shown(stage)}.")
        return int(stage)

    @property
    def disabled_precisions(self) -> list[str]:
        return [name for name in ("bf16", "fp16") if self.enabled(name) is False]


def _as_meant(value: Any) -> Any:
    """Drop comment keys and nulls, at any depth, and read each number as DeepSpeed does: 5e8 and "8" are integers."""
    if isinstance(value, Mapping):
        return {str(key): _as_meant(item) for key, item in value.items() if item is not None and not is_comment(key)}
    value = unquoted(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def without_autos(block: Mapping[str, Any]) -> dict[str, Any]:
    """Drop every "auto", at any depth, which leaves its key to DeepSpeed's default."""
    return {
        name: without_autos(value) if isinstance(value, dict) else value
        for name, value in block.items()
        if value != "auto"
    }


def value_at(content: Mapping[str, Any], path: str) -> Any:
    """The value at a dotted path, or None."""
    value: Any = content
    for name in path.split("."):
        value = value.get(name) if isinstance(value, Mapping) else None
    return value


def refuse_unknown_keys(origin: str, prefix: str, block: Mapping[str, Any], known: Collection[str]) -> None:
    for key in block:
        if key not in known:
            raise UserError(f"{origin}: {unknown_key(prefix, key, known)}")


def unknown_key(prefix: str, key: str, known: Collection[str]) -> str:
    hint = did_you_mean(key, sorted(known)) or " Remove it."
    return f"unknown key {prefix}{key}.{hint}"
