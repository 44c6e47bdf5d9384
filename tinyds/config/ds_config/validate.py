"""Checks a resolved ds_config's values against DeepSpeed's own schema, before anything is allocated."""

import sys
from typing import Any

from pydantic import ValidationError

from tinyds.core.errors import UserError, first_line

# If MLflow is installed, DeepSpeed's autotuner imports it, which takes seconds. A None makes that import fail.
_is_hidden = sys.modules.setdefault("mlflow", None) is None  # type: ignore[arg-type]
try:
    from deepspeed.runtime.config import DeepSpeedConfig
finally:
    if _is_hidden:
        del sys.modules["mlflow"]


def validate(config: dict[str, Any], origin: str) -> None:
    """Refuse any value that DeepSpeed would refuse."""
    interval = config.get("steps_per_print", 1)
    if not isinstance(interval, int | float) or interval == 0:  # DeepSpeed finds out only by dividing by it
        raise UserError(f"{origin}: steps_per_print must be a number above 0, not {interval}. Or leave it out.")
    # DeepSpeed checks the batch against the ranks that are running, which `tinyds plan` does not start.
    try:
        DeepSpeedConfig(config | {"train_batch_size": None})
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{origin}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from error
    except Exception as error:  # its checks are a mix of assertions and bare exceptions
        raise UserError(f"{origin}: DeepSpeed refuses this file: {first_line(error)}.") from error
