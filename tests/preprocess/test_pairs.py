"""Preference pairs are read in every layout, and packed whole."""

import csv
import json
import random
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.chats import blocks_of, manifest_of, pairs_of, write_rows
from support.reference import tokenizer_of
from support.templates import assistant, tokenizer_with, user

from tinyds import UserError

TRIPLES = [(f"Name {n}, please.", f"It is {n}.", "No." * n) for n in range(4)]
EARLIER = [user("Hi."), assistant("Hello.")]
LAYOUTS = {
    "explicit": lambda prompt, chosen, rejected: {
        "prompt": [*EARLIER, user(prompt)],
        "chosen": [assistant(chosen)],
        "rejected": [assistant(rejected)],
    },
    "implied": lambda prompt, chosen, rejected: {
        "chosen": [*EARLIER, user(prompt), assistant(chosen)],
        "rejected": [*EARLIER, user(prompt), assistant(rejected)],
    },
    "implied and repeated": lambda prompt, chosen, rejected: (
        LAYOUTS["implied"](prompt, chosen, rejected)
        | {"prompt": prompt, "messages": [*EARLIER, user(prompt), assistant(chosen)], "score_chosen": 8.0}
    ),
    "sharegpt": lambda prompt, chosen, rejected: {
        "conversations": [
            {"from": who, "value": text} for who, text in (("human", "Hi."), ("gpt", "Hello."), ("human", prompt))
        ],
        "chosen": {"from": "gpt", "value": chosen},
        "rejected": {"from": "gpt", "value": rejected},
    },
    "begun in the prompt": lambda prompt, chosen, rejected: {
        "prompt": [*EARLIER, user(prompt)],
        "chosen": [user(prompt), assistant(chosen)],
        "rejected": [user(prompt), assistant(rejected)],
    },
    "swift": lambda prompt, chosen, rejected: {
        "messages": [*EARLIER, user(prompt), assistant(chosen)],
        "rejected_response": rejected,
    },
    "alpaca": lambda prompt, chosen, rejected: {
        "history": [["Hi.", "Hello."]],
        "instruction": prompt,
        "chosen": chosen,
        "rejected": rejected,
    },
}


def as_text(side):
    """Of the byte tokenizer's ids, with the scored ones in brackets."""
    names = {256: b"<eos>", 257: b"<", 258: b">"}
    pieces = [
        b"[%b]" % names.get(each, bytes([each % 256])) if scored else names.get(each, bytes([each % 256]))
        for each, scored in zip(*side, strict=True)
    ]
    return b"".join(pieces).replace(b"][", b"").decode()


def texts_of(folder):
    return sorted(tuple(map(as_text, pair)) for pair in pairs_of(folder))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_turns_in_every_format_scores_the_two_last_answers(layout, pack, tmp_path):
    rows = [LAYOUTS[layout](*triple) for triple in TRIPLES]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "pairs.parquet")
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        cells = ([each if isinstance(each, str) else json.dumps(each) for each in row.values()] for row in rows)
        csv.writer(file).writerows([rows[0], *cells])
    opening = "<user\nHi.>\n<assistant\nHello.>\n<user\n{}>\n<assistant\n"
    expected = [tuple(f"{opening.format(prompt)}[{each}>]\n" for each in answers) for prompt, *answers in TRIPLES]
    files = (write_rows(tmp_path / "pairs.jsonl", rows), tmp_path / "pairs.parquet", tmp_path / "pairs.csv")
    for source in (*files, datasets.Dataset.from_list(rows)):
        folder = pack(source, preferences=True).path
        assert texts_of(folder) == expected, source
    assert (manifest_of(folder)["format_version"], manifest_of(folder)["splits"]["train"]["documents"]) == (3, 4)


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        ({"prompt": "It is", "chosen": " blue.", "rejected": " big."}, {}, ("It is[ blue.<eos>]", "It is[ big.<eos>]")),
        ({"chosen": "It is red.", "rejected": "It is no<|endoftext|>"}, {}, ("It is[ red.<eos>]", "It is[ no<eos>]")),
        ({"asked": "a", "chosen": "b", "rejected": "c"}, {"text_column": "asked"}, ("a[b<eos>]", "a[c<eos>]")),
        (
            {"prompt": "a", "chosen": "b", "rejected": "c"},
            {"chat": True},
            ("<user\na>\n<assistant\n[b>]\n", "<user\na>\n<assistant\n[c>]\n"),
        ),
    ],
)
def test_text_is_joined_as_in_trl_unless_it_is_called_a_chat(row, flags, expected, pack):
    assert texts_of(pack([row], preferences=True, **flags).path) == [expected]


def test_a_chat_models_template_takes_text_that_is_not_made_to_be_joined(pack, tmp_path):
    tokenizer = tokenizer_with("gemma3")
    tokenizer.save_pretrained(tmp_path / "gemma")

    def chosen_side(answer):
        row = {"prompt": "Sky?", "chosen": answer, "rejected": "No."}
        (((ids, _), _),) = pairs_of(pack([row], preferences=True, tokenizer=tmp_path / "gemma").path)
        return tokenizer.decode(ids)

    assert chosen_side("Blue.") == tokenizer.apply_chat_template([user("Sky?"), assistant("Blue.")], tokenize=False)
    assert chosen_side(" Blue.") == "Sky? Blue.</s>"


def test_pairs_lie_whole_in_blocks_and_tied_or_long_ones_are_counted(pack, capsys):
    draw = random.Random(0)
    rows = [
        {"prompt": f"{n}:", "chosen": "a" * draw.randint(1, 20), "rejected": "b" * draw.randint(1, 20)}
        for n in range(99)
    ]
    rows += [
        {"prompt": "p", "chosen": "same", "rejected": "same"},
        {"prompt": "p", "chosen": "a" * 40, "rejected": "b" * 40},
    ]
    folder = pack(rows, preferences=True, block_size=64).path
    assert json.loads((folder / "prep.json").read_text())["skipped"] == {"tied pair": 1, "overlong pair": 1}
    assert "1 tied pair, 1 overlong pair" in capsys.readouterr().out
    assert all(len(block) % 2 == 0 for block in blocks_of(folder))
    expected = [tuple(f"{row['prompt']}[{row[side]}<eos>]" for side in ("chosen", "rejected")) for row in rows[:99]]
    assert texts_of(folder) == sorted(expected)


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": None}, "no pair in it"),
        ({"chosen": [user("a"), assistant("b")], "rejected": [user("c"), assistant("b")]}, "first differ in an answer"),
        (
            {"prompt": [user("a")], "chosen": [assistant("b", weight=0)], "rejected": [assistant("c")]},
            "must have an answer",
        ),
        ({"asked": "Where?", "chosen": "Paris.", "rejected": "Pisa."}, 'no "prompt"'),
        ({"system": "s", "chosen": "It is a", "rejected": "It is b"}, "no place for"),
        ({"messages": EARLIER, "chosen": "a", "rejected": "b"}, "ends with an answer"),
        ({"prompt": [user("a")], "chosen": [], "rejected": [assistant("c")]}, '"chosen" is empty'),
    ],
)
def test_a_broken_pair_is_named_with_its_line(row, problem, pack, tmp_path):
    with pytest.raises(UserError, match=f"line 2: .*{problem}"):
        pack(write_rows(tmp_path / "pairs.jsonl", [LAYOUTS["implied"](*TRIPLES[1]), row]), preferences=True)


def test_pairs_and_other_data_each_point_to_the_right_flag(pack):
    for flags in ({}, {"chat": True}):
        with pytest.raises(UserError, match="Pass --preferences"):
            pack([LAYOUTS["implied and repeated"](*TRIPLES[1]) | {"id": "a"}], **flags)
    with pytest.raises(UserError, match="no pairs"):
        pack([{"messages": EARLIER}], preferences=True)


def test_inspect_shows_a_pair(pack, cli):
    out = cli("inspect", pack([{"chosen": "It is red.", "rejected": "It is not."}], preferences=True).path)[1]
    assert "<< chosen >>\nIt is⟦ red.<|endoftext|>⟧\n<< rejected >>\nIt is⟦ not.<|endoftext|>⟧" in out


def test_stored_pairs_still_open():
    import torch

    from tinyds.data.loader import IGNORED, Batcher
    from tinyds.data.packed import Corpus
    from tinyds.losses.dpo import sides_of

    folder = Path(__file__).parents[1] / "stored/pairs-format-3"
    corpus = Corpus(str(folder))
    batch = Batcher(1, 128, None, torch.device("cpu")).collate([corpus.train[0].window(0, 128)])
    answers = tokenizer_of(folder / "tokenizer").decode(batch.targets_BT[batch.targets_BT != IGNORED])
    assert corpus.primary.has_pairs and answers == "Four.<|im_end|>Five.<|im_end|>Hi!<|im_end|>Go.<|im_end|>"
    assert [side.tolist() for side in sides_of(batch, torch.arange(4))] == [[0, 2], [1, 3]]
