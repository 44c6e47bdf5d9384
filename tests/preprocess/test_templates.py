"""Under the templates of real models, what is scored is what the model must write."""

import itertools
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.chats import manifest_of, packed, write_rows
from support.templates import TOOLS, assistant, call, tokenizer_with, user

from tinyds import UserError

TURNS = [user("Hi."), assistant("Hello."), user("Why?"), assistant("So.")]
REASONED = [user("Hi."), assistant("Hello.", reasoning="Greet."), user("Why?"), assistant("So.", reasoning="Hm.")]
INLINE = [user("Why?"), assistant("<think>\nHm.\n</think>\n\nSo.")]
RESULT = {"role": "tool", "content": "230"}
CALLING = [user("Ness?"), assistant(None, tool_calls=[call('{"lake": "Ness"}')]), RESULT, assistant("Deep.")]
FINAL, ANALYSIS = "<|channel|>final<|message|>", "<|channel|>analysis<|message|>"
DEEPSEEKS_END = "<｜end▁of▁sentence｜>"

# For each conversation that is packed, its answers.
CASES = {
    "qwen3 turns": (TURNS, [["Hello.<|im_end|>", "<think>\n\n</think>\n\nSo.<|im_end|>"]]),
    "qwen3 reasoned": (
        REASONED,
        [["<think>\nGreet.\n</think>\n\nHello.<|im_end|>"], ["<think>\nHm.\n</think>\n\nSo.<|im_end|>"]],
    ),
    "qwen3 inline": (INLINE, [["<think>\nHm.\n</think>\n\nSo.<|im_end|>"]]),
    "qwen3 calling": (
        CALLING,
        [
            [
                '<tool_call>\n{"name": "depth", "arguments": {"lake": "Ness"}}\n</tool_call><|im_end|>',
                "<think>\n\n</think>\n\nDeep.<|im_end|>",
            ]
        ],
    ),
    "qwen3_8 inline": (INLINE, [["Hm.\n</think>\n\nSo.<|im_end|>"]]),
    "gptoss turns": (TURNS, [[f"{FINAL}Hello.<|return|>"], [f"{FINAL}So.<|return|>"]]),
    "gptoss reasoned": (
        REASONED,
        [
            [f"{ANALYSIS}Greet.<|end|><|start|>assistant{FINAL}Hello.<|return|>"],
            [f"{ANALYSIS}Hm.<|end|><|start|>assistant{FINAL}So.<|return|>"],
        ],
    ),
    "gptoss calling": (
        [CALLING[0], CALLING[1] | {"thinking": "Ask."}, *CALLING[2:]],
        [
            [
                f"{ANALYSIS}Ask.<|end|><|start|>assistant to=functions.depth<|channel|>commentary json<|message|>"
                '{"lake": "Ness"}<|call|>',
                f"{FINAL}Deep.<|return|>",
            ]
        ],
    ),
    "llama3_1 turns": (TURNS, [["Hello.<|eot_id|>", "So.<|eot_id|>"]]),
    "llama3_1 calling": (CALLING, [['{"name": "depth", "parameters": {"lake": "Ness"}}<|eot_id|>', "Deep.<|eot_id|>"]]),
    "gemma3 turns": (TURNS, [["Hello.<end_of_turn>", "So.<end_of_turn>"]]),
    "phi4_mini turns": (TURNS, [["Hello.<|end|>", "So.<|end|>"]]),
    "mistral_7b_v0_3 system": ([{"role": "system", "content": "Be brief."}, *TURNS], [[" Hello.</s>"], [" So.</s>"]]),
    "deepseekv3_v2 turns": (TURNS, [[f"Hello.{DEEPSEEKS_END}", f"So.{DEEPSEEKS_END}"]]),
    "deepseek_r1_distill inline": (INLINE, [[f"Hm.\n</think>\n\nSo.{DEEPSEEKS_END}"]]),
    "deepseek_r1_distill reasoned": (
        [user("Why?"), assistant("So.", reasoning_content="", reasoning="Hm.")],
        [[f"Hm.\n</think>\n\nSo.{DEEPSEEKS_END}"]],
    ),
    "deepseekv3_v2 calling": (
        [CALLING[0], assistant("", tool_calls=[call({"lake": "Ness"})]), *CALLING[2:]],
        [
            [
                '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>depth\n```json\n{"lake": "Ness"}\n```'
                f"<｜tool▁call▁end｜><｜tool▁calls▁end｜>{DEEPSEEKS_END}",
                f"Deep.{DEEPSEEKS_END}",
            ]
        ],
    ),
}


@pytest.fixture
def pack_with(pack, tmp_path):
    def run(name, source, **flags):
        tokenizer_with(name).save_pretrained(tmp_path / name)
        return pack(source, chat=True, tokenizer=tmp_path / name, block_size=4096, **flags).path

    return run


def answers_in(ids, is_scored):
    """The start and the end of each."""
    edges = [at for at, pair in enumerate(itertools.pairwise([False, *is_scored, False])) if pair[0] != pair[1]]
    return list(zip(edges[::2], edges[1::2], strict=True))


@pytest.mark.parametrize("case", CASES)
def test_each_answer_is_scored_from_its_generation_prompt_through_its_stop_token(case, pack_with):
    name, (messages, expected) = case.split()[0], CASES[case]
    tokenizer, folder = tokenizer_with(name), pack_with(name, [{"messages": messages}])
    chats = sorted(packed(folder), key=lambda chat: answers_in(*chat))
    assert [
        [tokenizer.decode(ids[start:end]) for start, end in answers_in(ids, scored)] for ids, scored in chats
    ] == expected

    spans = [(ids, start, end) for ids, scored in chats for start, end in answers_in(ids, scored)]
    assert manifest_of(folder)["end_of_turn_ids"] == sorted({ids[end - 1] for ids, _, end in spans})
    if "calling" not in case:  # whose arguments would first have to be put in the template's form
        places = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        prompts = [tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True) for index in places]
        assert [ids[:start] for ids, start, _ in spans] == [prompt["input_ids"] for prompt in prompts]


@pytest.mark.parametrize(
    ("name", "row", "lost"),
    [
        ("llama3_1", {"messages": REASONED}, 'an answer\'s "reasoning"'),
        ("qwen3", {"messages": [user("a"), assistant("b", refusal="No.")]}, '"refusal"'),
        ("qwen3", {"messages": [user("a") | {"context": "b"}, assistant("c")]}, '"context" of a turn from the user'),
        ("llama3", {"prompt": CALLING[:3], "completion": CALLING[3:]}, '"tool_calls" of a turn'),
        ("deepseekv3_v2", {"messages": INLINE}, "some of an answer's text"),
        ("llama3_1", {"messages": [CALLING[0], CALLING[1] | {"content": "I will look."}]}, "some of an answer's text"),
        ("deepseekv3_v2", {"messages": TURNS, "tools": TOOLS}, "the tools"),
        ("gemma3", {"messages": TURNS, "chat_template_kwargs": {"enable_thinking": False}}, "enable_thinking"),
        ("gptoss", {"messages": [*TURNS[:2], {"role": "system", "content": "Be brief."}, *TURNS[2:]]}, "system"),
        ("qwen3", {"messages": [user("a"), assistant("b", rationale="one two " * 5)]}, '"rationale"'),
    ],
)
def test_what_a_template_would_leave_out_is_refused_in_any_record(name, row, lost, pack_with):
    rows = [{"messages": [{"role": "system", "content": "Be kind."}, *TURNS]}] * 30 + [row]
    with pytest.raises(UserError, match=f"leaves out .*{lost}.*item 31.*--allow template-drops"):
        pack_with(name, rows)


def test_a_second_call_that_a_template_would_leave_out_is_an_error(pack_with):
    calls = [call({"lake": "Ness"}), call({"lake": "Tay"})]
    with pytest.raises(UserError, match="would leave out its call of a tool"):
        pack_with("gptoss", [{"messages": [user("Both?"), assistant("", tool_calls=calls)]}])


def test_calls_in_turns_of_their_own_join_the_answer_before_them(pack_with):
    calls = [
        {"role": "tool_call", "content": json.dumps({"name": "depth", "parameters": {"lake": each}})} for each in "AB"
    ]
    apart = [user("Both?"), assistant("<think>Hm.</think>"), *calls]
    joined = [user("Both?"), assistant("", thinking="Hm.", tool_calls=[call({"lake": each}) for each in "AB"])]
    assert packed(pack_with("qwen3", [{"messages": apart}])) == packed(pack_with("qwen3", [{"messages": joined}]))


@pytest.mark.parametrize("name", ["qwen3", "llama3_1"])
def test_a_result_that_is_an_object_is_encoded_once(name, pack_with):
    ((ids, _),) = packed(pack_with(name, [{"messages": [*CALLING[:2], RESULT | {"content": {"m": 230}}, CALLING[3]]}]))
    assert '{"m": 230}' in tokenizer_with(name).decode(ids)


def test_a_greeting_that_a_template_cannot_prompt_for_is_only_read(pack_with):
    messages = [{"role": "system", "content": "Be kind."}, assistant("Welcome."), *TURNS[:2]]
    ((ids, is_scored),) = packed(pack_with("qwen3_6", [{"messages": messages}]))
    assert len(answers_in(ids, is_scored)) == 1 and "Welcome." in tokenizer_with("qwen3_6").decode(ids)


def test_a_rows_options_reach_the_template(pack_with):
    row = {"messages": TURNS[:2], "chat_template_kwargs": '{"enable_thinking": "false"}'}
    ((ids, is_scored),) = packed(pack_with("qwen3", [row]))
    assert tokenizer_with("qwen3").decode(list(itertools.compress(ids, is_scored))) == "Hello.<|im_end|>"
    with pytest.raises(UserError, match='"chat_template" is not one of the template\'s'):
        pack_with("qwen3", [row | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}])


def test_a_token_that_ends_answers_and_also_stands_inside_them_is_refused(refused):
    template = (
        "{% for m in messages %}{{ m.thinking + eos_token if m.thinking }}{{ m.content + eos_token }}{% endfor %}"
    )
    assert "inside answers" in refused("no-stop-token", [{"messages": REASONED}], chat=True, chat_template=template)


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_the_same_chats_give_the_same_bytes_in_every_format_and_layout(name, pack_with, tmp_path):
    weather = {
        "name": "rain",
        "description": "d",
        "parameters": {"type": "object", "properties": {"day": {"type": "integer"}}},
    }
    rows = [
        {"messages": [CALLING[0], assistant("", tool_calls=[call({"lake": "Ness"})]), *CALLING[2:]], "tools": TOOLS},
        {
            "messages": [user("Wet?"), assistant(None, tool_calls=[call({"day": 3}, "rain")])],
            "tools": [{"type": "function", "function": weather}],
        },
        {"messages": REASONED, "tools": None},
        {"messages": [TURNS[0], TURNS[1] | {"weight": 0}, *TURNS[2:]], "tools": None},
    ]
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, tmp_path / "structs.parquet")
    lines = write_rows(tmp_path / "lines.jsonl", rows)
    dataset = datasets.Dataset.from_json(str(lines), cache_dir=str(tmp_path / "cache"))
    dataset.to_parquet(tmp_path / "json-feature.parquet")
    sharegpt = {
        "conversations": [
            {"from": "human", "value": "Ness?"},
            {"from": "function_call", "value": json.dumps({"name": "depth", "arguments": {"lake": "Ness"}})},
            {"from": "observation", "value": "230"},
            {"from": "gpt", "value": "Deep."},
        ],
        "tools": json.dumps([TOOLS[0]["function"]]),
    }
    others = [
        *(tmp_path / "structs.parquet", tmp_path / "json-feature.parquet", dataset, datasets.Dataset(table)),
        datasets.Dataset(table).to_iterable_dataset(),
        write_rows(tmp_path / "through-a-table.jsonl", table.to_pylist()),
        [sharegpt, *rows[1:]],
        [rows[0] | {"messages": CALLING}, *rows[1:]],
    ]
    expected = (pack_with(name, lines) / "train-00000.npy").read_bytes()
    for source in others:
        assert (pack_with(name, source) / "train-00000.npy").read_bytes() == expected, source
