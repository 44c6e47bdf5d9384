"""--decontaminate removes the documents that hold a task's item, and none for a short or a common phrase."""

import random
import re

import pytest
from support.corpora import lines_of, pieces, prose

from tinyds import UserError
from tinyds.preprocess.curation import letters
from tinyds.preprocess.readers import text


def last_word(item):
    context, _, word = item.rpartition(" ")
    return {"context": context, "continuation": word}


def test_it_agrees_with_a_plain_search_for_13_words(pack, write):
    rng = random.Random(0)
    items = [prose(rng, 30) for _ in range(100)]

    def runs_in(passage):
        words = re.findall(r"\w+", passage)
        return {tuple(words[start : start + 13]) for start in range(len(words) - 12)}

    texts = []
    for item in items:
        start = rng.randrange(15)
        texts.append(" ".join([prose(rng, 9), *item.split()[start : start + rng.randint(9, 16)], prose(rng, 9)]))
    known = set().union(*map(runs_in, items))
    clean = [each for each in texts if runs_in(each).isdisjoint(known)]
    packed = pack(texts, decontaminate=write("task.jsonl", lines_of(map(last_word, items))))
    assert packed.texts() == clean and packed.manifest["removed"] == {"contaminated": 100 - len(clean)}


DISGUISES = [
    str.upper,
    lambda item: item.replace(" ", "\n\t "),
    lambda item: item.replace(" ", ""),
    lambda item: " ".join(item),
    lambda item: item.replace("e", "\u200be").replace("a", "ａ"),
    lambda item: item.replace("'", " ’").replace(",", ""),
]


@pytest.mark.parametrize(
    "item",
    [
        "When the keeper didn't answer, Marta climbed the lighthouse stairs alone and lit the great lamp",
        "灯台守が返事をしなかったので、マルタは一人で階段を登り、大きなランプに火を 灯した",
    ],
)
def test_case_spacing_and_punctuation_hide_nothing(item, pack, write):
    texts = ["Unrelated.", *(f"Before. {disguise(item)} After." for disguise in DISGUISES)]
    assert pack(texts, decontaminate=write("task.jsonl", lines_of([last_word(item)]))).texts() == texts[:1]


def test_each_form_of_task_is_found_in_text_chats_and_pairs(pack, write):
    rng = random.Random(1)
    question, wrong, schema, good = prose(rng, 9), prose(rng, 14), prose(rng, 7), prose(rng, 9)
    tasks = {
        "choices": {"query": f"Question: {question}\nAnswer:", "choices": ["yes", wrong], "gold": 0},
        "schema": {"context_options": ["it", schema], "continuation": "was too small", "gold": 1},
        "pairs": {"sentence_good": good, "sentence_bad": "no"},
    }
    files = [write(f"{name}.jsonl", lines_of([item])) for name, item in tasks.items()]
    texts = ["Clean.", f"Q: {question} A: maybe", wrong, f"{schema} was too small", good]
    assert pack(texts, decontaminate=files).texts() == ["Clean."]
    chats = [{"prompt": each, "completion": "Fine."} for each in texts]
    assert pack(chats, chat=True, decontaminate=files).manifest["removed"] == {"contaminated": 4}
    pairs = [{"prompt": "Say.", "chosen": "Fine.", "rejected": each} for each in texts]
    assert pack(pairs, preferences=True, decontaminate=files).manifest["removed"] == {"contaminated": 4}


def test_a_short_item_a_common_phrase_and_a_template_remove_nothing(pack, write, capsys):
    rng = random.Random(2)
    opening = "Once upon a time, there was a little girl named Lily. She loved to play outside"
    template = "Read the following passage with care, and then give the one word that is missing at its end"
    items = ["The cat sat on the mat", f"{opening} {prose(rng, 20)}", "Once upon a time there was a little girl"]
    tasks = [
        write("a.jsonl", lines_of(map(last_word, items))),
        write("b.jsonl", lines_of(last_word(f"{template}: {prose(rng, 20)}") for _ in range(12))),
    ]
    texts = [items[0], template, *(f"{opening} {prose(rng)}" for _ in range(11))]
    assert pack([*texts, items[1]], decontaminate=tasks).texts() == texts
    shown = capsys.readouterr().out
    assert "1 of 15 items have under 8 words" in shown and "kept 11 documents" in shown


def test_an_item_that_has_spread_widely_is_no_common_phrase(pack, write):
    rng = random.Random(3)
    short, long, quoted = prose(rng, 15), prose(rng, 80), prose(rng, 40)
    task = write("task.jsonl", lines_of(map(last_word, (short, long, quoted))))
    texts = [f"{prose(rng, 5)} {part}" for part in (short, long[: len(long) // 2]) for _ in range(30)]
    assert pack(["Clean.", *texts, *[" ".join(quoted.split()[:14])] * 30], decontaminate=task).texts() == ["Clean."]


@pytest.mark.parametrize("words", [9, 16])
def test_so_is_a_question_on_many_pages_of_quizzes(words, pack, write):
    rng = random.Random(4)
    question = prose(rng, words)
    task = write("task.jsonl", lines_of([{"query": f"Question: {question}", "choices": ["no", "yes"], "gold": 1}]))
    endings = (" yes", "\nAnswer: yes", "\n(a) no\n(b) yes\nAnswer: B", "\n- no\n- yes")
    texts = [f"{prose(rng, 5)} {question}{ending}" for ending in endings for _ in range(11)]
    assert pack(["Clean.", *texts], decontaminate=task).texts() == ["Clean."]


def test_an_item_is_found_across_the_parts_of_a_long_document_and_not_across_documents(pack, write, monkeypatch):
    monkeypatch.setattr(text, "PART_LENGTH", 5000)
    monkeypatch.setattr(letters, "WINDOW_CHARACTERS", 3000)
    rng = random.Random(4)
    item, filler = "".join(pieces("english", rng, 13)).strip(), prose(rng, 2500)
    task = write("task.jsonl", lines_of([last_word(item)]))
    books = [write(f"{cut}.txt", f"{filler[:cut]} {item} {filler}") for cut in (2960, 4960, 9960)]
    assert pack([item[:40], item[40:]], *books, decontaminate=task).texts() == [item[:40], item[40:]]


def test_a_changed_task_is_not_up_to_date_and_a_missing_one_is_named(pack, write):
    rng = random.Random(5)
    source, task = write("a.jsonl", [prose(rng)]), write("task.jsonl", lines_of([last_word(prose(rng))]))
    out = pack(source, decontaminate=task).path
    write("task.jsonl", lines_of([last_word(prose(rng))]))
    with pytest.raises(UserError, match="the curation changed since"):
        pack(source, decontaminate=task, out=out)
    with pytest.raises(UserError, match="Did you mean hellaswag"):
        pack(source, decontaminate="helaswag")
