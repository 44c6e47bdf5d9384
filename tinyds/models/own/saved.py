"""How a folder records a user's model, and how that is read back. No code from a folder runs unless it is trusted."""

import ast
import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

from tinyds.core.errors import UserError, first_line
from tinyds.core.files import inside
from tinyds.core.user_code import UserCode, load_code, reference_to
from tinyds.models.files import config_file_of, needs_trust, own_class_of

RECORD_KEY = "tinyds_module"  # in config.json


class ModuleRecord(BaseModel):
    reference: str
    files: list[str]  # of its source, which lie in the same folder
    arguments: dict[str, Any]
    seed: int  # which decides any buffers that are not saved
    blocks_module: str | None
    head_module: str | None
    seq_len: int  # that it was trained on
    init_method: str | None = None
    literals: dict[str, str] = {}  # in Python, the arguments that JSON changes, such as a dict with numbers for keys

    def exact_arguments(self) -> dict[str, Any]:
        try:
            return self.arguments | {name: ast.literal_eval(text) for name, text in self.literals.items()}
        except (ValueError, SyntaxError) as error:
            raise UserError(f"the {RECORD_KEY} in the model's config.json has damaged literals.") from error


def literals_among(arguments: Mapping[str, Any]) -> dict[str, str]:
    literals = {}
    for name, value in arguments.items():
        with contextlib.suppress(TypeError, ValueError, SyntaxError):  # it is no plain value
            if json.loads(json.dumps(value)) != value and ast.literal_eval(repr(value)) == value:
                literals[name] = repr(value)
    return literals


def record_in(source: str) -> ModuleRecord | None:
    fields = config_file_of(source).get(RECORD_KEY)
    try:
        return ModuleRecord.model_validate(fields) if fields else None
    except ValidationError as error:
        raise UserError(f"the config.json of {source} has a damaged {RECORD_KEY}: {first_line(error)}.") from error


def registered_code(model_type: Any) -> UserCode | None:
    """The class that this program has registered with AutoModelForCausalLM for a model type, if it has."""
    kind = CONFIG_MAPPING._extra_content.get(model_type) if isinstance(model_type, str) else None
    factory = MODEL_FOR_CAUSAL_LM_MAPPING._extra_content.get(kind)
    # Importing a model's file may register its classes, which must not stand in for trust in another's folder.
    if factory is None or factory.__module__.startswith(("tinyds_model_", "transformers_modules.")):
        return None
    return load_code(reference_to(factory))


def code_of(source: str, trusted: bool) -> UserCode | None:
    """The code of the model that a config file, a folder or a Hub repository describes. None for a stock model."""
    model_type = config_file_of(source).get("model_type")
    if registered := registered_code(model_type):
        return registered
    record, own_class = record_in(source), own_class_of(source)
    if not record and not own_class:
        return None
    name = record.reference if record else own_class
    if not trusted:
        if record or model_type not in CONFIG_MAPPING:
            raise UserError(needs_trust(source, f"its own code, {name}"))
        return None  # transformers has the architecture, and `check_class` decides if that may stand in
    repository, _, name = (name or "").rpartition("--")  # auto_map's way to name another repository
    if not record:
        module, _, class_name = name.rpartition(".")
        name = f"{module}.py:{class_name}"
    return load_code(name, folder_of(repository or source))


def source_files_in(source: str) -> dict[str, bytes]:
    """The source files of a saved model, by relative path. They are only read."""
    folder, record = folder_of(source), record_in(source)
    if record:
        return {name: inside(folder, name).read_bytes() for name in record.files}
    return {path.name: path.read_bytes() for path in folder.glob("*.py")}


def folder_of(source: str) -> Path:
    path = Path(source).expanduser()
    if path.exists():
        return path if path.is_dir() else path.parent
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, allow_patterns=["*.py", "config.json"]))
    except Exception as error:  # the HTTP client's errors come through as they are
        raise UserError(f"cannot fetch the code of {source}: {first_line(error)}.") from error
