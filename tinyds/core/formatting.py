"""Writes values for people to read: numbers, sizes, settings, and text that must stay text."""

import json
import os
import re
from typing import Any


def verbatim(text: str) -> str:
    """Put `text` in a code block whose fence is longer than any run of backticks inside it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}\n{text.rstrip()}\n{fence}"


def path_as_text(value: Any) -> Any:
    """The text of a Path. Anything else is returned as it is."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def shown(value: Any) -> str:
    """Write a value as a person would type it."""
    value = path_as_text(value)
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False, default=str)


def abbreviated(number: float) -> str:
    """Write 1234567 as 1.23M."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if number >= size:
            return f"{number / size:.2f}{suffix}"
    return f"{number:,.0f}"


def perplexity(value: float) -> str:
    """Write a perplexity, which for a diverged model can have hundreds of digits."""
    return f"{value:,.2f}" if value < 1e9 else f"{value:.3g}"


def counted(number: float, noun: str) -> str:
    """Write a number with its noun, such as 1 step or 2 steps."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def size(n_bytes: float) -> str:
    for unit, suffix in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")):
        if n_bytes >= unit:
            return f"{n_bytes / unit:.1f} {suffix}"
    return f"{n_bytes / 1e3:.1f} kB"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def is_unicode(text: str) -> bool:
    """Whether `text` is free of lone surrogates, which stand for undecodable bytes."""
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
