"""A filter for prep, which drops text that mostly repeats itself, in any script.

tinyds prep my.txt --filter examples/repetition_filter.py:is_varied
"""

import zlib
from typing import Any

SHORTEST_JUDGED = 200  # bytes. Less than this has no room to repeat much
WINDOW = 4000  # bytes. A long text compresses better than a short one, so it is judged a window at a time
LEAST_RATIO = 0.15  # prose compresses to 0.35 of its size or more, and nearly all code to over 0.2


def is_varied(record: dict[str, Any]) -> bool:
    """Keep a document unless it compresses very well. Spacing is left out, or indentation would count."""
    data = " ".join(record["text"].split()).encode()
    if len(data) < SHORTEST_JUDGED:
        return True
    compressed = sum(len(zlib.compress(data[start : start + WINDOW], 1)) for start in range(0, len(data), WINDOW))
    return compressed / len(data) >= LEAST_RATIO
