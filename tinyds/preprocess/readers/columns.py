"""Chooses the column that holds the text, and checks the choice against what the other columns hold."""

import itertools
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from tinyds.core.errors import UserError
from tinyds.core.options import option
from tinyds.preprocess.documents import Place, ReadContext
from tinyds.tokenization.chat.conversation import LAYOUTS, LEADING_COLUMNS
from tinyds.tokenization.chat.pairs import PAIR_COLUMNS, PAIR_LAYOUTS

TEXT_COLUMNS = ("text", "content", "rawcontent", "document", "body", "story", "article", "sentence", "code")
ID_COLUMN = "input_ids"
SAMPLED_RECORDS = 20
MAX_DEPTH = 100
TOO_DEEP = f"JSON nested over {MAX_DEPTH} levels deep"

Fields = dict[str, Any]
Record = tuple[Place, Fields]
FieldPath = tuple[str, ...]  # a column, and the keys that lead to a field inside it. Lists take no key.

_SHORT_CHARACTERS = 80  # a title or a label, rather than a document
_IDENTIFIER_COLUMN = re.compile(r"(.*[ _-])?(id|uid|uuid|guid|hash|key)", re.IGNORECASE)
METADATA_COLUMN = re.compile(r"(.*[ _-])?meta([ _-]?data)?", re.IGNORECASE)
_SPEAKER_KEYS = {"role", "from", "speaker"}
_SPEECH_KEYS = {"content", "value", "text"}


def plain_name(column: str) -> str:
    """Drop case and spacing, so that "Raw Content" matches `raw_content`."""
    return re.sub(r"[\s_\-\ufeff]", "", column).casefold()


def column_by_name(columns: Iterable[str], context: ReadContext) -> str | None:
    """Find the column that the user asked for, or else the first to have one of the usual names."""
    columns = list(columns)
    asked = context.settings.text_column
    if asked in columns:
        return asked
    if asked:
        wanted = [asked, asked.partition(".")[0]]
    elif context.settings.preferences:
        wanted = list(PAIR_COLUMNS)
    elif context.settings.chat:
        wanted = list(LEADING_COLUMNS)
    elif context.vocabulary:  # ids are usable only with a named tokenizer, and then they come first
        wanted = [ID_COLUMN, *TEXT_COLUMNS]
    else:
        wanted = [*TEXT_COLUMNS, ID_COLUMN]
    by_plain_name = {plain_name(column): column for column in reversed(columns)}  # the leftmost wins
    for name in wanted:
        if plain_name(name) in by_plain_name:
            return by_plain_name[plain_name(name)]
    return None


def nested_keys(column: str, context: ReadContext) -> FieldPath:
    """The keys to follow inside `column`, such as ("content",) for --text-column messages.content."""
    asked = context.settings.text_column
    if not asked or plain_name(asked) == plain_name(column):
        return ()
    return tuple(asked.split(".")[1:])


def strings_at(value: Any, keys: FieldPath) -> list[str]:
    """Follow `keys` into `value`, and into each item of a list. Raises LookupError if they lead to anything else."""
    if isinstance(value, list):
        return [text for item in value for text in strings_at(item, keys)]
    if keys and isinstance(value, dict):
        return strings_at(value[keys[0]], keys[1:])
    if value is None:
        return []
    if keys or not isinstance(value, str):
        raise LookupError
    return [value]


def choose_column(place: str, holds_strings: dict[str, bool], sample: list[Fields], context: ReadContext) -> str:
    """Choose the column to read: by its name, or else because it alone holds strings.

    `sample` is the first records, which show whether most of the text is somewhere else.
    """
    context.cursor.seen.add("text_column")
    asked = context.settings.text_column
    found = listed(holds_strings)
    strings = [column for column, is_text in holds_strings.items() if is_text]
    column = column_by_name(holds_strings, context)
    if context.settings.preferences and not (column or asked):
        raise UserError(f"{place}: no pairs (found: {found}). {option('preferences')} reads {PAIR_LAYOUTS}.")
    has_pairs = {"chosen", "rejected"} <= set(map(plain_name, holds_strings))
    if has_pairs and not (asked or context.settings.preferences) and (context.settings.chat or column is None):
        raise UserError(
            f"{place} holds pairs of a chosen and a rejected answer. Pass {option('preferences')} to pack them for "
            f"DPO, or name the one column to read with {option('text_column')}."
        )
    if context.settings.chat and not (column or asked):
        raise UserError(
            f"{place}: no conversations (found: {found}). {option('chat')} reads {LAYOUTS}. If the turns are in "
            f"another column, name it with {option('text_column')}."
        )
    if column is not None:
        if context.settings.packs_conversations:
            return column
        if column != ID_COLUMN:
            _check_share_of_text(place, (column, *nested_keys(column, context)), sample, context)
        elif strings and not asked:
            context.observer.note(
                f"packing the {ID_COLUMN} column as it is. To encode text, pass {option('text_column')}."
            )
        return column
    if asked:
        raise UserError(f'{place}: no "{asked}" column (found: {found}). Pass one of those as {option("text_column")}.')
    if len(strings) != 1 or _is_not_the_text(strings[0], sample):
        raise UserError(f"{place}: cannot tell which column holds the text (found: {found}). {way_in(sample)}.")
    _check_share_of_text(place, (strings[0],), sample, context)
    context.observer.note(f'reading "{strings[0][:60]}", the only column of strings.')
    return strings[0]


def way_in(sample: list[Fields]) -> str:
    """Say what the records look like, and how to read their text."""
    lengths: Counter[FieldPath] = Counter()
    for path, text in _all_strings(sample):
        if path[-1] not in _SPEAKER_KEYS:
            lengths[path] += len(text)
    chat = _chat_column(sample)
    if chat:
        lengths = Counter({path: length for path, length in lengths.items() if path[0] == chat})
    for path, length in lengths.most_common(1):
        name = _dotted(path)
        if chat:
            return (
                f'It looks like chats, with their turns in "{chat}". Pass {option("chat")} to train on their answers, '
                f"or {option('text_column')} {shlex.quote(name)} to pack the turns one after another as plain text"
            )
        is_nested = any(isinstance(fields.get(path[0]), dict | list) for fields in sample)
        if is_nested and 4 * length >= lengths.total():
            return f'The text looks nested, in "{name}". Pass {option("text_column")} {shlex.quote(name)} to read it'
        if is_nested:
            return 'The text is nested under many keys. Write one record for each document, with a "text" field'
    if any(plain_name(column) in ("instruction", "prompt") for fields in sample for column in fields):
        return f"Pass {option('chat')} to train on these as questions and answers, or else {option('text_column')} NAME"
    return f"Pass {option('text_column')} NAME"


def is_too_deep(record: dict[str, Any] | list[Any]) -> bool:
    if isinstance(record, dict) and {dict, list}.isdisjoint(map(type, record.values())):  # as most are, and quickly
        return False
    level: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        children = (value.values() if isinstance(value, dict) else value for value in level)
        level = [child for child in itertools.chain.from_iterable(children) if isinstance(child, dict | list)]
        if not level:
            return False
    return True


def listed(columns: Iterable[str]) -> str:
    return ", ".join(column[:60] for column in itertools.islice(columns, 40)) or "none"


def _is_not_the_text(column: str, sample: list[Fields]) -> bool:
    """Whether the only column of strings holds ids or titles, with the text nested in another."""
    chosen = [text for path, text in _all_strings(sample) if path == (column,)]
    others = [(path[0], text) for path, text in _all_strings(sample) if path[0] != column]
    outside_metadata = sum(len(text) for name, text in others if not METADATA_COLUMN.fullmatch(name))
    prose = sum(len(text) for _, text in others if _is_prose(text))
    length = sum(map(len, chosen))
    is_short = length < _SHORT_CHARACTERS * len(chosen)
    if _chat_column(sample) or (is_short and _IDENTIFIER_COLUMN.fullmatch(column)):
        return True
    if not any(map(_is_prose, chosen)):
        return max(outside_metadata, prose) > length
    return is_short and outside_metadata > 4 * length


def _check_share_of_text(place: str, chosen_path: FieldPath, sample: list[Fields], context: ReadContext) -> None:
    """Tell the user if the chosen field holds little of the records' prose, and refuse if the choice is in doubt."""
    chosen = []
    others: Counter[FieldPath] = Counter()
    for path, text in _all_strings(sample):
        if path == chosen_path:
            chosen.append(text)
        elif _is_prose(text) and not METADATA_COLUMN.fullmatch(path[0]):
            others[path] += len(text)
    length = sum(map(len, chosen))
    if not length or others.total() < 4 * length:
        return
    name = _dotted(chosen_path)
    ((largest, _),) = others.most_common(1)
    share = length / (length + others.total())
    problem = f'"{name}" holds only {share:.1%} of the text in the first records of {place}'
    way_out = (
        f'"{_dotted(largest)}" holds more: pass {option("text_column")} {shlex.quote(_dotted(largest))} to pack that'
    )
    if context.settings.text_column:
        is_suspect = not any(map(_is_prose, chosen))
    else:
        is_a_guess = column_by_name(chosen_path, context) is None
        is_suspect = is_a_guess or length < _SHORT_CHARACTERS * len(chosen)
    if is_suspect:
        context.refuse("suspect-column", problem, way_out)
    else:  # one file speaks for the others
        context.observer.note(f"{problem}. {way_out}.", f"little text in {name}")


def _all_strings(value: Any, path: FieldPath = ()) -> Iterator[tuple[FieldPath, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _all_strings(item, (*path, key))
    elif isinstance(value, list) and value and not isinstance(value[0], int | float):
        for item in value:
            yield from _all_strings(item, path)


def _chat_column(sample: list[Fields]) -> str | None:
    """The column that holds a list of turns, each with its speaker."""
    for fields in sample:
        for column, value in fields.items():
            first = value[0] if isinstance(value, list) and value else None
            if isinstance(first, dict) and first.keys() & _SPEAKER_KEYS and first.keys() & _SPEECH_KEYS:
                return column
    return None


def _is_prose(text: str) -> bool:
    """Whether `text` could be writing, unlike an id, an address or base64. Not every script uses spaces."""
    return " " in text or "\n" in text or not text.isascii()


def _dotted(path: FieldPath) -> str:
    return ".".join(key[:60] for key in path)
