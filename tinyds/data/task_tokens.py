"""Turns a task's text into the passages of tokens that a model scores. They are split as lm-eval splits them."""

from dataclasses import dataclass
from typing import NamedTuple

from tinyds.core.errors import UserError
from tinyds.data.tasks import Task
from tinyds.tokenization.tokenizer import Tokenizer, prompt_ids


class Passage(NamedTuple):
    """An answer after its context. An answer that is longer than the model's context takes several passages."""

    ids: tuple[int, ...]
    scored: int  # how many ids, at the end, are the answer's
    answer: int  # its number among all the answers of the task


@dataclass(frozen=True)
class EncodedTask:
    task: Task
    passages: tuple[Passage, ...]
    answer_tokens: tuple[int, ...]  # the length of each answer, item after item
    cut_items: int  # how many items lost the start of their text, to fit the model's context


def encode_task(task: Task, tokenizer: Tokenizer, context: int | None, vocabulary: int) -> EncodedTask:
    """Encode a task for a model that takes `context` tokens at most, and knows `vocabulary` ids."""

    def encode(texts: list[str]) -> list[list[int]]:
        return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    bos = prompt_ids(tokenizer, "a")[: -len(encode(["a"])[0])]
    # With no context, lm-eval starts from the BOS even if the tokenizer would not add it.
    document_start = [tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id]
    # White space at a context's end goes with the answer, since tokenizers join a space to the word after it.
    contexts = encode([item.context.rstrip() for item in task.items])
    wholes = iter(encode([f"{item.context} {answer}" for item in task.items for answer in item.answers]))

    passages: list[Passage] = []
    answer_tokens: list[int] = []
    cut_items = set()
    for item, context_ids in zip(task.items, contexts, strict=True):
        start = bos + context_ids if context_ids else document_start
        for answer in item.answers:
            whole = next(wholes)
            answer_ids = whole[len(context_ids) :]
            if whole[: len(context_ids)] != context_ids:  # a token spans the two, so the answer is encoded alone
                [answer_ids] = encode([f"{item.context} {answer}".removeprefix(item.context.rstrip())])
            ids = (*start, *answer_ids)
            if not answer_ids:
                raise UserError(f"{item.place}: the tokenizer makes no tokens of {answer!r}. Remove the item.")
            if None in start:
                raise UserError(f"{item.place}: the tokenizer has no BOS or EOS to start from. Give it an eos_token.")
            if max(ids) >= vocabulary:
                raise UserError(
                    f"{item.place}: the tokenizer gives the id {max(ids):,}, and the model has only {vocabulary:,}. "
                    "Put the model's own tokenizer beside it."
                )
            if context and len(ids) - 1 > context:
                cut_items.add(item.place)
            passages += _fitted(ids, len(answer_ids), len(answer_tokens), context or len(ids))
            answer_tokens.append(len(answer_ids))
    return EncodedTask(task, tuple(passages), tuple(answer_tokens), len(cut_items))


def _fitted(ids: tuple[int, ...], scored: int, answer: int, context: int) -> list[Passage]:
    """Passages of at most `context` inputs that score each of the answer's tokens once, after as much text as fits."""
    passages, end = [], len(ids)
    while scored:
        part = scored if scored <= context else max(1, context // 2)
        passages.append(Passage(ids[max(0, end - context - 1) : end], part, answer))
        end -= part
        scored -= part
    return passages
