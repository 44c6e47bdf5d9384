"""Made-up documents in three kinds of writing, and the plain Jaccard similarity that MinHash is held to."""

import json
import random
import re
import string

_RANDOM = random.Random(0)
_WORDS = ["".join(_RANDOM.choices(string.ascii_lowercase, k=_RANDOM.randint(2, 9))) for _ in range(3000)]
_KANA_AND_KANJI = [chr(code) for code in (*range(0x3042, 0x3093), *range(0x4E00, 0x5000))]
_LINES = ("{} = {}({})\n", "    if {} > {}.{}:\n", "    return [{}, {}, {}]\n", "def {}({}, {}):\n")


def pieces(kind, rng, count):
    """Words, characters or lines, which make a document when they are joined."""
    if kind == "japanese":
        return rng.choices(_KANA_AND_KANJI, k=count)
    if kind == "code":
        return [rng.choice(_LINES).format(*rng.choices(_WORDS, k=3)) for _ in range(count)]
    return [f"{word}{rng.choice('      ,.')} " for word in rng.choices(_WORDS, k=count)]


def prose(rng, words=60):
    return "".join(pieces("english", rng, words)).strip()


def jaccard(kind, first, second):
    def shingles(text):
        units = list(text) if kind == "japanese" else re.findall(r"\w+", text)
        return {tuple(units[start : start + 5]) for start in range(len(units) - 4)}

    first, second = shingles(first), shingles(second)
    return len(first & second) / len(first | second)


def lines_of(records):
    return "".join(json.dumps(record) + "\n" for record in records)
