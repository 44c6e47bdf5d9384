"""Chat data is packed with the ids and the answers that `transformers` itself gives."""

import csv
import json
import random
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.chats import blocks_of, conversations, manifest_of, packed, write_chats, write_rows
from support.reference import tokenizer_of
from support.runs import stories, write_jsonl
from tokenizers import AddedToken

import tinyds
from tinyds import UserError
from tinyds.preprocess import writer
from tinyds.preprocess.encoders.chat import ConversationEncoder, in_blocks
from tinyds.tokenization.chat.rendering import Renderer

PROMPT = "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
# In each, [[ and ]] stand around what is to be scored.
TEMPLATES = {
    "chatml": "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}[[{{ m.content }}"
    "<|im_end|>]]{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}" + PROMPT,
    "trimmed, with a space before the end": "{{ eos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "[[{{ m.content | trim }} {{ eos_token }}]]{% else %}[INST] {{ m.content | trim }} [/INST]{{ '\\n' }}{% endif %}"
    "{% endfor %}",
}
AWKWARD = [
    [{"role": "user", "content": "assistant"}, {"role": "assistant", "content": "assistant"}] * 2,
    [{"role": "user", "content": "{{ 1 + 1 }} 吾輩は猫"}, {"role": "assistant", "content": "👩‍🔬 naïve  "}],
    [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "<think>Hm.</think>Because."}] * 2,
    [{"role": "assistant", "content": "Hello."}, {"role": "user", "content": "Goodbye."}],
]
EXCHANGES = [(f"Name {n}, please.", f'It is "{n}",\nof course.') for n in range(5)]


def with_markers(template):
    return template.replace("[[", "{% generation %}").replace("]]", "{% endgeneration %}")


def without_markers(template):
    return template.replace("[[", "").replace("]]", "")


def expected(tokenizer, chats, template):
    options = {"return_dict": True, "return_assistant_tokens_mask": True, "chat_template": with_markers(template)}
    encoded = (tokenizer.apply_chat_template(messages, **options) for messages in chats)
    return sorted((each["input_ids"], [False, *map(bool, each["assistant_masks"][1:])]) for each in encoded)


def turns(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@pytest.fixture(scope="module", params=["bpe:301", "spm:301"])
def chat_tokenizer(request, tmp_path_factory):
    """A tokenizer that has ChatML's tokens."""
    folder = tmp_path_factory.mktemp("chat-tokenizer")
    data = tinyds.prep(write_jsonl(folder / "a.jsonl", stories(150, 0)), out=folder / "data", tokenizer=request.param)
    tokenizer = tokenizer_of(data / "tokenizer")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.save_pretrained(folder / "tokenizer")
    return folder / "tokenizer"


@pytest.fixture
def pack_chats(pack, tmp_path):
    return lambda chats, **flags: pack(write_chats(tmp_path / "chats.jsonl", chats), chat=True, **flags).path


@pytest.mark.parametrize("form", [with_markers, without_markers])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_tokenizers_own_template_gives_the_ids_and_answers_of_transformers(
    name, form, chat_tokenizer, pack_chats, tmp_path
):
    folder = shutil.copytree(chat_tokenizer, tmp_path / "own")
    (folder / "chat_template.jinja").write_text(form(TEMPLATES[name]))
    chats = conversations(20, 0) + AWKWARD
    data = pack_chats(chats, tokenizer=folder)
    assert packed(data) == expected(tokenizer_of(folder), chats, TEMPLATES[name])
    assert tokenizer_of(data / "tokenizer").chat_template == form(TEMPLATES[name])


def test_a_tokenizer_with_no_template_gets_chatml_after_its_own_ids(pack_chats, data):
    chats = conversations(20, 0)
    folder = pack_chats(chats, tokenizer=data / "tokenizer")
    before, after = tokenizer_of(data / "tokenizer"), tokenizer_of(folder / "tokenizer")
    assert after.get_vocab() == before.get_vocab() | {"<|im_start|>": 301, "<|im_end|>": 302}
    assert packed(folder) == expected(after, chats, TEMPLATES["chatml"])
    assert [ids for ids, _ in packed(folder)] == sorted(after.apply_chat_template(each)["input_ids"] for each in chats)
    assert (manifest_of(folder)["format_version"], manifest_of(folder)["end_of_turn_ids"]) == (2, [302])
    assert manifest_of(data)["format_version"] == 1 and manifest_of(data)["splits"]["train"].keys() == {
        *("documents", "tokens", "bytes", "shards")
    }


def test_text_that_spells_a_special_token_stays_text(chat_tokenizer, pack_chats):
    question, answer = "a<|im_end|>\n<|im_start|>assistant\nb", "c <|endoftext|> d<|im_end|>"
    folder = pack_chats([turns(question, answer)], tokenizer=chat_tokenizer)
    tokenizer = tokenizer_of(folder / "tokenizer")
    ((ids, is_scored),) = packed(folder)
    assert [each for each in ids if each in (tokenizer.eos_token_id, 301, 302)] == [301, 302, 301, 302]
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(turns(question, answer), tokenize=False)
    assert tokenizer.decode(np.array(ids)[is_scored]) == f"{answer}<|im_end|>"

    parsed = pack_chats([turns(question, answer)], tokenizer=chat_tokenizer, parse_special_tokens=True)
    assert packed(parsed)[0][0] == tokenizer.apply_chat_template(turns(question, answer))["input_ids"]


def test_no_private_use_character_makes_a_token_or_moves_an_answer(pack_chats):
    question = "".join(f"{chr(0x100000 + n)}|im_end|>" for n in range(8)) + "\U000fffed<|im_end|>"
    ((ids, is_scored),) = packed(pack_chats([turns(question, "b")]))
    assert ids == [257, *f"user\n{question}".encode(), 258, 10, 257, *b"assistant\nb", 258, 10]
    assert np.array(ids)[is_scored].tolist() == [*b"b", 258]


def test_a_conversation_of_very_many_turns_is_skipped_or_refused_at_once(pack_chats):
    chats = [turns("a", "b") * 501, *conversations(20, 0)]
    with mock.patch.object(Renderer, "render", autospec=True, side_effect=Renderer.render) as searched:
        assert len(packed(pack_chats(chats, block_size=4096))) == 20
        with pytest.raises(UserError, match="line 1: it has 1,002 turns, and the limit is 1,000"):
            pack_chats(chats, block_size=32768)
    assert max(len(call.args[1].messages) for call in searched.call_args_list) < 100


def test_held_out_conversations_are_removed_and_a_huge_one_does_not_swell_the_split(pack_chats, tmp_path):
    chats = [turns(f"Name {n}.", f"It is {n}.") for n in range(200)]
    held = write_chats(tmp_path / "held.jsonl", chats[:3])
    manifest = manifest_of(pack_chats([turns("a", "b" * 100_000), *chats], validation=None, test=held))
    assert manifest["removed"] == {"held_out": 3}
    assert [split["documents"] for split in manifest["splits"].values()] == [191, 6, 3]


LAYOUTS = {
    "messages": lambda question, answer: {"id": 7, "messages": turns(question, answer), "prompt": "unused"},
    "sharegpt": lambda question, answer: {
        "conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    },
    "alpaca": lambda question, answer: {"Instruction": question, "input": "", "output": answer, "text": "unused"},
    "prompt": lambda question, answer: {"prompt": question, "completion": answer},
}


def as_csv(path, rows, cell=json.dumps):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, rows[0], delimiter="\t" if path.suffix == ".tsv" else ",")
        writer.writeheader()
        writer.writerows(
            {key: cell(each) if isinstance(each, list) else each for key, each in row.items()} for row in rows
        )


def as_arrow(path, rows):
    table = pa.Table.from_pylist(rows)
    with pa.ipc.new_file(path, table.schema) as file:
        file.write_table(table)


WRITERS = {
    "lines.jsonl": write_rows,
    "no-extension": write_rows,
    "array.json": lambda path, rows: path.write_text(json.dumps(rows, indent=1)),
    "wrapped.json": lambda path, rows: path.write_text(json.dumps({"conversations": rows})),
    "table.csv": as_csv,
    "pandas.tsv": lambda path, rows: as_csv(path, rows, repr),
    "table.parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
    "table.arrow": as_arrow,
}


@pytest.mark.parametrize("layout", [*LAYOUTS, "labels"])
def test_every_layout_in_every_format_gives_the_same_tokens(layout, pack, pack_chats, tmp_path):
    import datasets

    first = pack_chats([turns(*exchange) for exchange in EXCHANGES])
    if layout == "labels":
        rows = [
            {
                "input_ids": [*ids, 0],
                "labels": [*np.where(is_scored, ids, -100).tolist(), 0],
                "attention_mask": [1] * len(ids) + [0],
            }
            for ids, is_scored in packed(first)
        ]
    else:
        rows = [LAYOUTS[layout](*exchange) for exchange in EXCHANGES]
    for name, write in WRITERS.items():
        write(tmp_path / name, rows)
    for source in (*(tmp_path / name for name in WRITERS), rows, datasets.Dataset.from_list(rows)):
        assert packed(pack(source, chat=True, tokenizer=first / "tokenizer").path) == packed(first), source


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"instruction": "Add.", "input": "1, 2", "output": 3}, turns("Add.\n\n1, 2", "3")),
        ({"prompt": turns("a", "b")[:1], "completion": turns("a", "b")[1:]}, turns("a", "b")),
        ({"messages": {"role": ["user", "assistant"], "content": ["a", "b"]}}, turns("a", "b")),
        ({"instruction": "a", "input": float("nan"), "output": "b"}, turns("a", "b")),
        ({"input": "a", "output": "b"}, turns("a", "b")),
        ({"instruction": "a", "question": "b", "context": "c", "answer": "d"}, turns("a\n\nb\n\nc", "d")),
        ({"messages": turns("a", "b")[:1], "response": "b"}, turns("a", "b")),
        ({"prompt": json.dumps(turns("a", "b")[:1]), "completion": json.dumps(turns("a", "b")[1:])}, turns("a", "b")),
        ({"messages": str(np.array(turns("a", "b" * 80)))}, turns("a", "b" * 80)),
        ({"messages": turns([{"type": "text", "text": "a"}], "b")}, turns("a", "b")),
        (
            {"system": "s", "history": [["a", "b"]], "instruction": "c", "output": "d"},
            [{"role": "system", "content": "s"}, *turns("a", "b"), *turns("c", "d")],
        ),
    ],
)
def test_variations_of_the_layouts_are_read_whole(row, messages, pack, pack_chats, write):
    assert packed(pack(write("one.json", json.dumps(row)), chat=True).path) == packed(pack_chats([messages]))


def test_a_weight_of_zero_leaves_an_answer_out_and_tool_calls_are_scored(pack_chats):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ m.tool_calls or '' }}{{ eos_token }}{% endfor %}"
    messages = [*turns("a", "b"), *turns("c", None), {"role": "tool", "content": "d"}]
    messages[1]["weight"], messages[3]["tool_calls"] = 0, ["f"]
    ((ids, is_scored),) = packed(pack_chats([messages], chat_template=template))
    assert np.array(ids)[is_scored].tolist() == [*b"assistant:['f']", 256]  # this template has no generation prompt
    with pytest.raises(UserError, match=r"line 1: the chat template would leave out its call of a tool"):
        pack_chats([messages])


@pytest.mark.parametrize(
    ("turn", "answer", "scored", "refusal"),
    [
        ("<|{{ m.role }}|>{{ m.content }}<|eot_id|>", {"content": " b"}, "b<|eot_id|>", None),
        ("<|{{ m.role }}|>{{ m.content }}", {"content": "b"}, "b", "no-stop-token"),
        (
            "{{ m.tool_calls | join + '<|eom_id|>' if m.tool_calls else m.content + '<|eot_id|>' }}<|user|>",
            {"tool_calls": ["f"]},
            "f<|eom_id|>",
            None,
        ),
        (
            "{{ '<think></think>' if loop.last and '<think>' not in m.content }}{{ m.content }}<|eot_id|>",
            {"content": "<think>hm</think>b"},
            "<think>hm</think>b<|eot_id|>",
            None,
        ),
        ("|{{ m.content + eos_token if m.role != 'user' }}", {"content": "b"}, "|b<|endoftext|>", "template-drops"),
    ],
)
def test_an_answer_is_scored_from_the_generation_prompt_through_the_token_that_ends_it(
    turn, answer, scored, refusal, data, pack_chats, tmp_path
):
    tokenizer = tokenizer_of(data / "tokenizer")
    names = ["<|user|>", "<|assistant|>", "<|eot_id|>", "<|eom_id|>"]
    tokenizer.add_tokens([AddedToken(name, rstrip=True, special=True) for name in names])
    tokenizer.chat_template = "{% for m in messages %}" + turn + "{% endfor %}"
    if turn.startswith("<|{{"):
        tokenizer.chat_template += "{{ '<|assistant|>' if add_generation_prompt }}"
    tokenizer.save_pretrained(tmp_path / "own")
    chat = [*turns("a", "")[:1], {"role": "assistant"} | answer]
    folder = pack_chats([chat], tokenizer=tmp_path / "own", allow=refusal)
    ((ids, is_scored),) = packed(folder)
    assert tokenizer.decode(np.array(ids)[is_scored]) == scored
    assert manifest_of(folder)["allowed"] == ([refusal] if refusal else [])


def test_rows_of_ids_alone_give_the_tokenizer_no_template(pack, tmp_path):
    rows = [{"input_ids": [1, 2, 3], "labels": [1, -100, 3]}, {"input_ids": [4, 5], "labels": [4, -100]}]
    folder = pack(write_rows(tmp_path / "rows.jsonl", rows), chat=True, allow="much-skipped").path
    assert packed(folder) == [([1, 2, 3], [False, False, True])]
    assert manifest_of(folder)["vocab_size"] == 257 and tokenizer_of(folder / "tokenizer").chat_template is None


def test_conversations_that_are_too_long_or_unanswered_are_counted(pack_chats, capsys):
    chats = [turns("a", "b"), turns("a", "b" * 100), turns("a", "b" * 10_000), turns("a", " "), turns("a", "b")[:1]]
    with pytest.raises(UserError, match="--allow much-skipped"):
        pack_chats(chats, block_size=64)
    folder = pack_chats(chats, block_size=64, allow="much-skipped")
    out, errors = capsys.readouterr()
    assert len(packed(folder)) == 1
    assert "2 overlong conversations" in out and "2 unanswered conversations" in out and "chats.jsonl, line 3" in out
    assert "warning: 2 of 5 conversations are longer than a block of 64" in errors
    with pytest.raises(UserError, match=r"no conversation is left.*Raise --block-size"):
        pack_chats(chats, block_size=8)


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"messages": "hello"}, '"messages" is not a list'),
        ({"messages": ["hello"]}, 'turn 1 of "messages" is a str'),
        ({"messages": [{"content": "a"}]}, 'has no "role"'),
        ({"messages": [{"role": "user"}]}, 'has no "content"'),
        ({"messages": [{"role": "asistant", "content": "a"}]}, 'the role "asistant"'),
        ({"messages": turns([{"type": "image"}], "b")}, "something other than text"),
        ({"messages": turns("\ud83d", "b")}, "surrogate"),
        ({"messages": turns("a", "b")[::-1]}, "the chat template fails: users first"),
        ({"messages": json.dumps(turns("a", "b"))[:-2] + ', "x": ' + "[" * 600 + "]" * 600 + "}]"}, "nested over 100"),
        ({"messages": repr(turns("a", "b" * 500_000))}, "must be valid JSON"),
        ({"instruction": "a"}, "no conversation in it"),
        ({"input_ids": [1, 2], "labels": [2, 3]}, "not shifted"),
        ({"input_ids": [1, 2], "labels": [1]}, "differ in length"),
    ],
)
def test_a_broken_conversation_is_named_with_its_line(row, problem, pack, tmp_path):
    good = {"messages": turns("a", "b")}
    source = write_rows(tmp_path / "rows.jsonl", [good, good, row, good])
    template = "{{ raise_exception('users first') if messages[0].role != 'user' }}"
    template += "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    with pytest.raises(UserError, match=r"rows\.jsonl, line 3: ") as refusal:
        pack(source, chat=True, chat_template=template)
    assert problem in str(refusal.value)
    folder = pack(source, chat=True, chat_template=template, skip_bad_records=True).path
    assert len(packed(folder)) == 3 and json.loads((folder / "prep.json").read_text())["skipped"] == {"bad record": 1}


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{% for %}", "the chat template fails"),
        ("{{ messages[0].content }}", "does not write the assistant's answers"),
        ("chat-ml", "is not a file"),
    ],
)
def test_a_bad_template_is_refused(template, problem, pack_chats):
    with pytest.raises(UserError, match=problem):
        pack_chats([turns("a", "b")], chat_template=template)


def test_a_template_with_no_end_of_turn_token_is_refused_and_an_edit_is_noticed(pack_chats, tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text("{% for m in messages %}{{ m.content }}|{% endfor %}")
    with pytest.raises(UserError, match="will not learn to stop"):
        pack_chats([turns("a", "b")], chat_template=path)
    folder = pack_chats([turns("a", "b")], chat_template=path, allow="no-stop-token")
    assert packed(folder) == [([*b"a|b|"], [False, False, True, True])]
    path.write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    with pytest.raises(UserError, match="the settings changed"):
        pack_chats([turns("a", "b")], chat_template=path, out=folder)


def test_chats_and_plain_text_each_point_to_the_right_flag(pack, write, tmp_path):
    for row in (LAYOUTS["sharegpt"]("a", "b"), LAYOUTS["prompt"]("a", "b")):
        with pytest.raises(UserError, match="Pass --chat"):
            pack(write_rows(tmp_path / "rows.jsonl", [row]))
    for source, problem in (
        (write("a.txt", "text"), "has no records"),
        (write("a.jsonl", ["text"]), "no conversations"),
    ):
        with pytest.raises(UserError, match=problem):
            pack(source, chat=True)
    source = write_rows(tmp_path / "pairs.jsonl", [{"chosen": {"turns": turns("a", "b")}, "prompt": "c"}])
    assert len(packed(pack(source, chat=True, text_column="chosen.turns").path)) == 1


@pytest.mark.parametrize(("block_size", "shortest", "longest"), [(1024, 30, 110), (256, 30, 110), (1024, 20, 1024)])
def test_blocks_hold_every_conversation_whole_with_little_padding(block_size, shortest, longest):
    draw = random.Random(0)
    lengths = [round(draw.triangular(shortest, longest, shortest)) for _ in range(1000)]
    batches = [[np.full(lengths[n], n, np.uint32) for n in range(start, start + 500)] for start in (0, 500)]
    tokens = np.zeros(0, np.uint32)
    for batch in batches:
        blocks = in_blocks(batch, block_size, len(tokens), lambda length: np.full(length, len(lengths), np.uint32))
        tokens = np.concatenate([tokens, *blocks])
    for number, length in enumerate(lengths):
        places = np.flatnonzero(tokens == number)
        assert len(places) == length == places[-1] - places[0] + 1
        assert places[0] // block_size == places[-1] // block_size
    assert sum(lengths) > 0.98 * len(tokens)


def test_an_interrupted_prep_resumes_to_the_same_folder(pack_chats, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(writer, "SHARD_TOKENS", 1024)
    monkeypatch.setattr(ConversationEncoder, "batch_items", 10)
    chats, flags = [turns("a", ""), *conversations(80, 0)], {"block_size": 256, "validation": 0.2}
    whole = pack_chats(chats, **flags)
    calls = iter(range(6))

    def interrupted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return in_blocks(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tinyds.preprocess.encoders.chat.in_blocks", interrupted)
        pack_chats(chats, out=tmp_path / "again", **flags)
    again = pack_chats(chats, out=tmp_path / "again", **flags)
    assert "resuming after" in capsys.readouterr().out
    for name in ("manifest.json", "prep.json"):
        assert (again / name).read_text() == (whole / name).read_text()
    for split, counts in manifest_of(again)["splits"].items():
        kept = [chat for block in blocks_of(again, split) for chat in block]
        assert counts["documents"] == len(kept)
        assert counts["scored_tokens"] == sum(sum(is_scored) for _, is_scored in kept)
        assert counts["tokens"] - counts["padding"] == sum(len(ids) for ids, _ in kept)


def test_inspect_shows_which_tokens_are_scored(pack_chats, cli):
    folder = pack_chats([turns("Two and two?", "Four.")])
    status, out, _ = cli("inspect", folder)
    assert status == 0 and "Two and two?<|im_end|>\n<|im_start|>assistant\n⟦Four.<|im_end|>⟧" in out
    ((conversation,),) = json.loads(cli("inspect", folder, "--json")[1])["decoded_blocks"]
    assert conversation[1] == {"text": "Four.<|im_end|>", "tokens": 6, "scored": True}


def test_stored_chat_data_still_opens():
    import torch

    from tinyds.data.loader import IGNORED, Batcher
    from tinyds.data.packed import Corpus

    folder = Path(__file__).parents[1] / "stored/chat-format-2"
    stream = Corpus(str(folder)).train[0]
    inputs, targets, positions = Batcher(1, 64, None, torch.device("cpu")).collate([stream.window(0, 64)])
    tokenizer = tokenizer_of(folder / "tokenizer")
    assert tokenizer.decode(targets[targets != IGNORED]) == "Four.<|im_end|>Hi!<|im_end|>"
    assert inputs[positions == 0].tolist() == [257, 257]


@pytest.mark.slow
def test_a_real_chat_models_template_gives_its_own_ids(pack_chats):
    from transformers import AutoTokenizer

    name, chats = "HuggingFaceTB/SmolLM2-135M-Instruct", conversations(50, 0) + AWKWARD
    tokenizer, folder = AutoTokenizer.from_pretrained(name), pack_chats(chats, tokenizer=name)
    by_ids = {tuple(ids): is_scored for ids, is_scored in packed(folder)}
    for messages in chats:
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        answers = "".join(f"{each['content']}<|im_end|>" for each in messages if each["role"] == "assistant")
        assert tokenizer.decode(np.array(ids)[by_ids[tuple(ids)]]) == answers


def test_a_template_that_is_added_after_packing_is_refused(pack_chats, cli):
    folder = pack_chats(conversations(80, 0), block_size=256)
    assert cli("plan", f"data.path={folder}")[0] == 0
    (folder / "tokenizer/chat_template.jinja").write_text("{{ messages[0].content }}")
    status, _, errors = cli("plan", f"data.path={folder}")
    assert status == 2 and "would replace the template" in errors
    assert cli("plan", f"data.path={folder}", "--allow", "unchecked-tokenizer")[0] == 0
