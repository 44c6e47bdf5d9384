"""Nothing in a record that bears on training is dropped unnoticed, and blocks are sized to fit."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.chats import manifest_of, packed, write_rows
from support.templates import assistant, user

from tinyds import UserError

GOOD = {"messages": [user("a"), assistant("good")]}
PROSE = "First add the two numbers together, and then check the sum again."


@pytest.fixture
def scored(pack):
    def run(source, **flags):
        chats = packed(pack(source, chat=True, **flags).path)
        return [bytes(each for each in np.array(ids)[is_scored].tolist() if each < 256) for ids, is_scored in chats]

    return run


@pytest.mark.parametrize(
    "flag", [{"weight": "0"}, {"weight": 0.0}, {"loss": False}, {"train": "FALSE"}, {"masked": True}, {"label": False}]
)
def test_a_flag_leaves_out_its_turn_or_its_row(flag, scored, tmp_path):
    assert scored([{"messages": [user("a"), assistant("bad", **flag), *GOOD["messages"]]}]) == [b"good"]
    rows = [{"messages": [user("a"), assistant("bad")]} | flag, GOOD | dict.fromkeys(flag)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert scored(rows) == scored(tmp_path / "rows.parquet") == [b"good"]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"messages": [user("a"), assistant("b", weight=0.5)]}, '"weight" is 0.5 on turn 2'),
        ({"messages": [user("a"), assistant("b", train_detail=[{"end": 1}])]}, "train_detail"),
        ({"messages": [user("a") | {"loss": True}, assistant("b")]}, "turn 1, from the user"),
        (GOOD | {"label": 0}, '"label" is 0'),
        (GOOD | {"sample_weight": 3}, "sample_weight"),
        (GOOD | {"skip": True}, '"skip" is True'),
        (GOOD | {"do_train": False}, '"do_train" is False'),
        ({"messages": [user("a"), assistant("b", channel="analysis")]}, '"channel"'),
        ({"question": "2 + 2?", "working": PROSE, "answer": "4"}, '"working" holds'),
        ({"question": "2 + 2?", "steps": f"To find 2 + 2? {PROSE}", "answer": "4"}, '"steps" holds'),
        ({"question": "2 + 2?", "choices": ["three", "four"], "answer": 1}, '"choices" holds'),
        ({"instruction": "a", "output": "b", "response": PROSE}, '"response" holds'),
        (GOOD | {"images": ["cat.png"]}, '"images" holds'),
        ({"messages": [user("a"), assistant("b", loss_mask=[0, 1])]}, '"loss_mask"'),
        (GOOD | {"context": "Hull"}, '"context" holds'),
        (GOOD | {"passage": "吾輩は猫である。名前はまだ無い。どこで生れたか頓と見当がつかぬ。"}, '"passage" holds'),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(row, named, refused, tmp_path):
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "row.parquet")
    for source in ([GOOD] * 30 + [row], tmp_path / "row.parquet"):
        assert named in refused("unused-column" if "holds" in named else "unclear-flag", source, chat=True)


def test_a_label_that_is_the_answer_and_a_query_beside_a_question_are_not_misread(scored, pack):
    rows = [
        {"question": "a", "answer": answer, "label": label} for answer, label in (("No.", False), ("0", 0), ("b", "no"))
    ]
    assert sorted(scored(rows)) == [b"0", b"No.", b"b"]
    plain = packed(pack([{"question": "a", "answer": "b"}], chat=True).path)
    for more in ({"query": "b"}, {"prompt": "a"}, {"skip": False, "documents": "none", "tools": "null"}):
        assert packed(pack([{"question": "a", "answer": "b"} | more], chat=True).path) == plain


def test_ids_categories_and_copies_of_the_conversation_are_ignored(scored):
    formatted = "Below is an instruction that describes a task. Write a response to it.\n\n### Instruction:\nAdd.\n\n"
    others = {"id": "a1", "category": "Creative writing", "label": "maths", "metadata": {"about": PROSE}}
    others |= {"text": f"{formatted}### Response:\nFour.", "prompt": f"{formatted}### Response:"}
    assert scored([{"instruction": "Add.", "output": "Four."} | others]) == [b"Four."]


def test_only_the_completion_is_scored_after_a_prompt_of_turns(scored):
    prompt = [user("a"), assistant("bad"), user("b")]
    assert scored([{"prompt": prompt, "completion": [assistant("good")]}]) == [b"good"]


def test_typed_parts_are_text_or_reasoning(scored):
    template = "{% for m in messages %}{{ m.thinking }}{{ m.content + eos_token }}{% endfor %}"
    parts = [{"type": "reasoning", "text": "hm "}, {"type": "text", "value": "good"}]
    assert scored([{"messages": [user("a"), assistant(parts)]}], chat_template=template) == [b"hm good"]
    assert scored([{"query": "a", "reasoning": "h m ", "response": "good"}], chat_template=template) == [b"h m good"]
    assert scored([{"query": "a", "response": "good", "images": []}]) == [b"good"]
    with pytest.raises(UserError, match="only a whole turn can be"):
        scored([{"messages": [user("a"), assistant([{"type": "text", "text": "bad", "weight": 0}])]}])


def test_an_answer_that_spells_a_special_token_gets_a_note(scored, capsys):
    assert scored([{"instruction": "a", "output": "b<|endoftext|>"}]) == [b"b<|endoftext|>"]
    assert "holds the text of special tokens (<|endoftext|>)" in capsys.readouterr().out


@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks"])
@pytest.mark.parametrize(
    "bounds", [{"position_ids": [0, 1, 2, 0, 1]}, {"seq_lengths": [3, 2]}, {"attention_mask": [1, 1, 1, 2, 2]}]
)
def test_rows_of_ids_keep_their_masks_and_their_bounds(mask, bounds, pack, refused, tmp_path):
    pq.write_table(
        pa.Table.from_pylist([{"input_ids": [1, 2, 3, 4, 5], mask: [0, 0, 1, 0, 1]} | bounds]), tmp_path / "a.parquet"
    )
    chats = packed(pack(tmp_path / "a.parquet", chat=True).path)
    assert chats == [([1, 2, 3], [False, False, True]), ([4, 5], [False, True])]
    assert mask in refused("masked-labels", tmp_path / "a.parquet")


def test_blocks_grow_to_fit_the_conversations_up_to_the_models_context(pack, stock_model, tmp_path):
    model = shutil.copytree(stock_model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 3000}))

    def packing(length, **flags):
        rows = [GOOD] * 20 + [{"instruction": "a", "output": "#" * length}]
        manifest = pack(rows, chat=True, tokenizer=model, **flags).manifest
        return manifest["block_size"], manifest["splits"]["train"]["documents"]

    assert [packing(length) for length in (10, 1500, 2500, 3500)] == [(1024, 21), (2048, 21), (3000, 21), (1024, 20)]
    assert packing(1500, block_size=1024) == (1024, 20)


def test_chats_that_an_earlier_release_packed_otherwise_are_replaced_only_if_asked(pack, tmp_path):
    source = write_rows(tmp_path / "rows.jsonl", [GOOD])
    folder = pack(source, chat=True).path

    before, record = manifest_of(folder), json.loads((folder / "prep.json").read_text())
    del record["job"]["context"]  # which that release did not record
    (folder / "prep.json").write_text(json.dumps(record))
    other = pack([{"instruction": "b", "output": "c"}], chat=True).path
    for name in ("manifest.json", "train-00000.npy"):
        shutil.copy(other / name, folder)
    with pytest.raises(UserError, match="now scored otherwise"):
        pack(source, chat=True, out=folder)
    assert manifest_of(folder) == manifest_of(other)
    assert manifest_of(pack(source, chat=True, out=folder, overwrite=True).path) == before
