"""Sorts a ds_config's keys by the rules of `keys.py`, and warns where the result will not be DeepSpeed's."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from tinyds.config.ds_config.file import DsConfig, unknown_key, without_autos
from tinyds.config.ds_config.keys import LENIENT_BLOCKS, RULES, Fate, KeyRule, keys_inside
from tinyds.config.ds_config.translate import LARGEST_SCALE_POWER
from tinyds.config.schema import TrainingSettings
from tinyds.core.formatting import shown


class KeyReview:
    """`kept` holds the keys that are translated or passed on. `errors` and `warnings` name the others."""

    def __init__(self, file: DsConfig) -> None:
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self._file = file
        self._ignored: dict[str, list[str]] = defaultdict(list)  # the keys, by reason
        self.kept = self._review_block("")
        for reason, paths in self._ignored.items():
            self.warnings.append(f"{file.origin}: ignoring {', '.join(paths)}: {reason}.")

    def _review_block(self, block: str) -> dict[str, Any]:
        """Review each key of the block at a dotted path, and return those that are kept."""
        kept = {}
        known = keys_inside(block)
        content = self._file.block(*block.split(".")) if block else self._file.content
        for name, value in content.items():
            path = f"{block}.{name}" if block else name
            if name not in known:
                self._note_unknown(block, name, value)
            elif RULES[path].fate in (Fate.IGNORED, Fate.REFUSED):
                self._note_dropped(path, value)
            elif keys_inside(path):
                if inner := self._review_block(path):
                    kept[name] = inner
            elif not RULES[path].choices:
                kept[name] = value
            elif _lower_case(value) in (*RULES[path].choices, "auto"):
                kept[name] = _lower_case(value)
            else:
                self._refuse(path, value)
        return kept

    def _note_unknown(self, block: str, name: str, value: Any) -> None:
        message = unknown_key(f"{block}." if block else "", name, keys_inside(block))
        is_off_block = isinstance(value, Mapping) and value.get("enabled") is False
        if block in LENIENT_BLOCKS or is_off_block or value == "auto":
            self.warnings.append(f"{self._file.origin}: ignoring the {message}")
        else:
            self.errors.append(f"{self._file.origin}: {message}")

    def _note_dropped(self, path: str, value: Any) -> None:
        """Name an ignored or refused key, unless it asks for nothing."""
        rule = RULES[path]
        if _is_off(value, rule):
            return
        if rule.fate is Fate.REFUSED:
            self._refuse(path, value)
            return
        self._ignored[rule.reason].append(path)
        for name in keys_inside(path):
            if isinstance(value, Mapping) and name in value:
                self._note_dropped(f"{path}.{name}", value[name])

    def _refuse(self, path: str, value: Any) -> None:
        what = path if isinstance(value, Mapping) else f"{path} = {shown(value)}"
        self.errors.append(f"{self._file.origin}: {what} is not supported, because {RULES[path].reason}. Remove it.")


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _is_off(value: Any, rule: KeyRule) -> bool:
    """Whether a value asks for nothing. A block does so if it is not enabled, or if all that it holds is off."""
    if not isinstance(value, Mapping):
        return value == "auto" or _lower_case(value) in rule.off
    if not rule.off:
        return False
    if "enabled" in value:
        return value["enabled"] in (False, "auto")
    return all(_is_off(item, rule) if isinstance(item, Mapping) else not item for item in without_autos(value).values())


def differences(file: DsConfig, training: TrainingSettings) -> list[str]:
    """A warning for each difference that applies, given the final settings."""
    found = []
    params = file.block("optimizer", "params")
    if training.weight_decay and params.get("weight_decay") == training.weight_decay:
        found.append(
            "weight_decay applies to matrices and embeddings only, where DeepSpeed would decay norms and biases too. "
            'To accept that, write "auto" and set training.weight_decay.'
        )
    power = file.block("fp16").get("initial_scale_power")
    if isinstance(power, int) and power > LARGEST_SCALE_POWER:
        found.append(f"ignoring fp16.initial_scale_power: a scale of 2 to the power of {power} overflows any loss.")
    if file.stage < 3 and file.block("zero_optimization", "offload_param").get("device") == "cpu":
        found.append(f"zero_optimization.offload_param has no effect at stage {file.stage}. It needs stage 3.")
    return [f"{file.origin}: {difference}" for difference in found]
