"""The user's own loss, optimizer and schedule: loading them, and whose word is enough to run any code."""

from collections.abc import Mapping

from tinyds.config.resolve import Config
from tinyds.config.schema import CODE_KEYS
from tinyds.core.errors import UserError
from tinyds.core.user_code import MODEL, UserCode, load_code, names_code
from tinyds.models.files import needs_trust
from tinyds.runs.run_folder import RunFolder
from tinyds.runs.state import TrainerState
from tinyds.storage.urls import location_of

_TRUST = "model.trust_remote_code"


def code_named_in(settings: Mapping[str, object]) -> dict[str, str]:
    """The settings that name code, by `section.key`."""
    return {key: str(settings[key]) for key in CODE_KEYS if names_code(settings.get(key))}


def load_own_code(config: Config) -> dict[str, UserCode]:
    """The code that the settings name, by `section.key`, apart from the model's."""
    named = code_named_in(config.settings.flat())
    return {key: load_code(reference, setting=key) for key, reference in named.items() if key != MODEL}


def changed_code(code: Mapping[str, UserCode], saved: TrainerState) -> list[str]:
    """Describe each change to that code since a checkpoint."""
    changed = [key for key, each in code.items() if each.has_changed_since(saved.code.get(key, ""))]
    return [f"the source of {key}, {code[key].reference}, has changed" for key in changed]


def require_trust_in_a_record(config: Config, is_resumed: bool) -> None:
    """Refuse to run code on the word of a run's config.yaml, since the run may be anybody's.

    A run that you began yourself from that file, in a folder of your choice, goes on as it did.
    """
    model, sources = config.settings.model, config.sources
    asking = code_named_in(config.settings.flat())
    if model.trust_remote_code:
        if not sources[_TRUST].is_record:
            return
        asking.setdefault(_TRUST, model.module or model.pretrained or model.config or "")
    for key, code in asking.items():
        if record := sources[key].record:
            output_dir = RunFolder(config.settings.training.output_dir).path
            is_chosen = config.stated("training.output_dir") and not sources["training.output_dir"].is_record
            is_elsewhere = location_of(output_dir.resolve()) != location_of(record.resolve().parent)
            if not (is_resumed and is_chosen and is_elsewhere):
                raise UserError(needs_trust(str(record), f"its own code, {code}"))
