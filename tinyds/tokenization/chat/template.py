"""Chooses the chat template, and gives the tokenizer any token that the default one needs."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tinyds.core.errors import UserError
from tinyds.core.options import option
from tinyds.tokenization.tokenizer import read_fields
from tinyds.tokenization.vocabulary import Vocabulary

DEFAULT_NAME = "chatml"
_CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


class ChatTemplate(NamedTuple):
    text: str | None  # None for the tokenizer's own
    tokens: tuple[str, ...] = ()  # the special tokens that it needs


def asked_template(asked: str | None) -> ChatTemplate | None:
    """The template that --chat-template gives: as its text, as a file, or as the default one's name."""
    if asked is None:
        return None
    if "{{" in asked or "{%" in asked:
        return ChatTemplate(asked)
    path = Path(asked).expanduser()
    if path.is_file() and path.suffix == ".json":  # such as tokenizer_config.json
        text = read_fields(path).get("chat_template")
        if not isinstance(text, str):
            raise UserError(f'{option("chat_template")} {path} has no text under "chat_template". Give a Jinja file.')
        return ChatTemplate(text)
    if path.is_file():
        try:
            return ChatTemplate(path.read_text("utf-8-sig"))
        except UnicodeDecodeError:
            raise UserError(f"{option('chat_template')} {path} is not UTF-8. Save it as that.") from None
    if asked == DEFAULT_NAME:
        return ChatTemplate(None, _CHATML_TOKENS)
    raise UserError(
        f"{option('chat_template')} {asked} is not a file. Give a Jinja file, a template's text, or {DEFAULT_NAME}."
    )


def with_template(vocabulary: Vocabulary, asked: ChatTemplate | None, note: Callable[[str], None]) -> Vocabulary:
    """A copy of the vocabulary with the template that was asked for, or else its own, or else the default."""
    if asked is None and vocabulary.chat_template:
        return vocabulary.for_chat(None, ())
    if asked and asked.text:
        return vocabulary.for_chat(asked.text, ())
    new = [token for token in _CHATML_TOKENS if vocabulary.tokenizer.token_to_id(token) is None]
    if asked is None:
        note("the tokenizer has no chat template, so it gets the default one, ChatML.")
    if new:
        note(f"the tokenizer gains {' and '.join(new)}. Training grows a model's embeddings to fit.")
    start = "" if vocabulary.bos_id is None else "{{ bos_token }}"
    return vocabulary.for_chat(start + _CHATML, _CHATML_TOKENS)
