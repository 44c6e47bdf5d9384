"""Keeps the libraries' own messages out of our output."""

import contextlib
import logging
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def quiet_libraries(verbose: bool = False) -> Iterator[None]:
    """Hide the libraries' advice, deprecation notices and progress bars, unless `verbose`."""
    if verbose:
        yield
        return
    from transformers.utils import logging as transformers_logging

    with warnings.catch_warnings(), contextlib.ExitStack() as restore:
        warnings.simplefilter("ignore")
        # DeepSpeed logs while it is imported, and transformers imports it whenever it saves a model.
        deepspeed_logger = logging.getLogger("DeepSpeed")
        restore.callback(setattr, deepspeed_logger, "disabled", deepspeed_logger.disabled)
        deepspeed_logger.disabled = True
        restore.callback(transformers_logging.set_verbosity, transformers_logging.get_verbosity())
        transformers_logging.set_verbosity(logging.CRITICAL)
        if transformers_logging.is_progress_bar_enabled():
            restore.callback(transformers_logging.enable_progress_bar)
            transformers_logging.disable_progress_bar()
        yield
