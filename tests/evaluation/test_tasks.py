"""Tasks: their files, their names on the Hub, and their figures from `tinyds eval`."""

import json
import math

import datasets
import pytest
import torch
from pytest import approx
from support.runs import TINY_MODEL, settings, words
from support.tasks import answer_score, figures, write_rows, write_tasks
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tinyds
from tinyds.data.tasks import encode_task, read_tasks
from tinyds.engines.runner import Inference, Runner
from tinyds.evaluation import tasks
from tinyds.evaluation.tasks import TaskScorer
from tinyds.kernels.attention import Attention
from tinyds.models.language_model import LanguageModel
from tinyds.models.probe import Head, Traits
from tinyds.models.skeleton import adapt_stock
from tinyds.runtime.distributed import World

SIZES = {key.removeprefix("model."): value for key, value in TINY_MODEL.items()} | {"initializer_range": 0.3}
CHOICE = {"query": "the cat", "choices": ["hid", "lost"], "gold": 0}


@pytest.fixture(scope="module")
def tokenizer(data):
    return AutoTokenizer.from_pretrained(data / "tokenizer")


def random_model(kind, **fields):
    torch.manual_seed(0)
    sizes = {key: value for key, value in SIZES.items() if kind != "gpt2" or key != "intermediate_size"}
    config = AutoConfig.for_model(
        kind, vocab_size=301, bos_token_id=0, eos_token_id=0, pad_token_id=0, **sizes | fields
    )
    return AutoModelForCausalLM.from_config(config).eval()


def saved(model, tokenizer, folder):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def without_counts(results):
    return {name: value for name, value in results.items() if not name.endswith("items")}


@pytest.fixture
def batches(monkeypatch):
    """Those that are scored."""
    seen, original = [], Inference.run

    def run(self, function, batch):
        seen.append(batch)
        return original(self, function, batch)

    monkeypatch.setattr(Inference, "run", run)
    return seen


@pytest.mark.parametrize(
    ("kind", "fields", "shares"),
    [
        ("gpt2", {}, True),
        ("mistral", {"sliding_window": 5, "num_key_value_heads": 1}, True),
        ("gemma2", {"head_dim": 8, "num_key_value_heads": 1, "final_logit_softcapping": 2.0}, False),
        ("cohere", {"num_key_value_heads": 2}, True),  # scales its logits, so its own head runs
    ],
)
def test_figures_are_those_of_one_forward_pass_an_answer(
    kind, fields, shares, tokenizer, tmp_path, batches, monkeypatch
):
    monkeypatch.setattr(tasks, "_CPU_TILE_IDS", 64)
    model, files = random_model(kind, **fields), write_tasks(tmp_path)
    results = tinyds.evaluate(saved(model, tokenizer, tmp_path / "model"), tasks=files)
    assert results.keys() == {"model", "tasks"}
    for path in files:
        assert without_counts(results["tasks"][path.stem]) == approx(figures(model, tokenizer, path), rel=1e-4)
    assert (batches[-1].positions_BT is not None) == shares


def test_an_item_with_no_context_starts_from_a_bos_that_the_tokenizer_does_not_add(data, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(data / "tokenizer")
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    (tmp_path / "pair.jsonl").write_text(json.dumps({"sentence_good": "the cat", "sentence_bad": "cat the"}))
    encoded = encode_task(*read_tasks([str(tmp_path / "pair.jsonl")]), tokenizer, None, len(tokenizer))
    assert tokenizer.bos_token_id not in tokenizer.encode("a")
    assert {passage.ids[0] for passage in encoded.passages} == {tokenizer.bos_token_id}


def test_a_context_is_run_once_for_all_its_choices(stock_model, tokenizer, tmp_path, batches):
    query, choices = "the old fox found two boats. " * 12 + "my aunt", ["hid", "lost", "wanted", "painted"]
    tinyds.evaluate(
        stock_model, tasks=write_rows(tmp_path / "t.jsonl", [{"query": query, "choices": choices, "gold": 0}])
    )
    answer_tokens = sum(len(tokenizer.encode(f" {choice}")) for choice in choices)
    assert batches[-1].inputs_BT.numel() <= len(tokenizer.encode(query)) + answer_tokens


def test_a_model_that_carries_one_answer_into_the_next_gets_a_row_for_each(tokenizer, tmp_path):
    def add_the_last_token(module, inputs, hidden):
        return hidden + torch.nn.functional.pad(hidden[:, :-1], (0, 0, 1, 0))

    model, path = random_model("llama"), write_tasks(tmp_path)[0]
    language_model = LanguageModel(
        adapt_stock(model),
        Traits(Head(None), True, True, 0),
        Attention(torch.device("cpu"), "fp32", compiled=False, sparse=True),
    )
    scorer = TaskScorer(
        Inference(Runner(language_model), World()), Traits(Head(None), True, True, 0), "fp32", None, 100
    )
    assert scorer.reads_trees()
    model.model.embed_tokens.register_forward_hook(add_the_last_token)
    results = scorer.results([encode_task(*read_tasks([str(path)]), tokenizer, None, 301)])
    assert without_counts(results["choices"]) == approx(figures(model, tokenizer, path), rel=1e-4)


def test_a_last_word_is_right_only_if_greedy_decoding_writes_all_of_it(data, tokenizer, tmp_path):
    quick = {"max_steps": 60, "per_device_train_batch_size": 12, "eval_steps": 0, "save_steps": 0, "logging_steps": 0}
    folder = tinyds.train(settings(data, tmp_path / "run", learning_rate=0.02, **quick)).model
    endings = [("two", "boats"), ("a red", "ball"), ("two", "boaz"), ("some", "bread"), ("the old", "jar")]
    rows = [{"context": f"the cat hid {start}", "continuation": word} for start, word in endings]
    path = write_rows(tmp_path / "t.jsonl", rows)
    expected = figures(AutoModelForCausalLM.from_pretrained(folder), tokenizer, path)
    assert 0 < expected["accuracy"] < 1
    spaced = [rows[0] | {"continuation": " boats"}, rows[1] | {"context": "the cat hid a red "}, *rows[2:]]
    results = tinyds.evaluate(folder, tasks=[path, write_rows(tmp_path / "spaced.jsonl", spaced)])["tasks"]
    assert without_counts(results["t"]) == approx(expected, rel=1e-4) and results["spaced"] == results["t"]


@pytest.mark.parametrize("weight", [0, math.nan])
def test_a_model_that_knows_nothing_wins_no_ties(weight, tokenizer, tmp_path):
    model = random_model("llama")
    torch.nn.init.constant_(model.lm_head.weight, weight)
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"sentence_good": "x y", "sentence_bad": "y x"}])
    results = tinyds.evaluate(
        saved(model, tokenizer, tmp_path / "model"), tasks=[write_tasks(tmp_path / "t")[1], pairs]
    )
    assert [each["accuracy"] for each in results["tasks"].values()] == [0, 0]
    assert results["tasks"]["pairs"]["loss"] == approx(math.log(301) + weight, nan_ok=True)


def test_a_long_item_keeps_its_end_and_a_long_answer_is_scored_whole(tokenizer, tmp_path, cli):
    model, path = random_model("gpt2", n_positions=12), write_tasks(tmp_path)[1]
    folder = saved(model, tokenizer, tmp_path / "model")
    results = tinyds.evaluate(folder, tasks=path)["tasks"]["last_words"]
    assert without_counts(results) == approx(figures(model, tokenizer, path, limit=12), rel=1e-4)
    assert f"9 items, {results['cut_items']} cut to fit" in cli("eval", folder, "--tasks", path)[1]
    assert cli("eval", folder, "--tasks", path, "--seq-len", 13)[0] == 2

    # With a context of one token, the loss is that of a bigram model.
    answer = "found two boats. my aunt hid"
    long = write_rows(tmp_path / "long.jsonl", [{"context": "x", "continuation": answer}])
    ids = torch.tensor(tokenizer.encode(f"x {answer}"))
    bigrams = torch.nn.functional.cross_entropy(model(ids[:-1, None]).logits[:, 0], ids[1:])
    assert tinyds.evaluate(folder, tasks=long, seq_len=1)["tasks"]["long"]["loss"] == approx(bigrams.item(), rel=1e-4)


def test_eval_scores_packed_data_beside_tasks_only_if_asked(undisturbed, tmp_path, cli):
    files = write_tasks(tmp_path)
    status, output, errors = cli("eval", undisturbed, "--tasks", *files, "--split", "test", "--json")
    both = json.loads(output)
    assert (status, errors) == (0, "") and both["loss"] == approx(tinyds.evaluate(undisturbed, split="test")["loss"])
    status, output, errors = cli("eval", undisturbed, "--tasks", *files)
    assert (status, errors) == (0, "") and "bits per byte" not in output
    assert f"{both['tasks']['choices']['accuracy_norm']:.1%}" in output


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b'{"query": "a", ', "not valid JSON"),
        (b"[1, 2]", "not a JSON object"),
        (b'{"query": "caf\xe9"}', "not UTF-8"),
        ({"context": "a", "continuation": "b"}, 'no "query" field (found: context, continuation)'),
        (CHOICE | {"gold": 2}, "from 0 to 1"),
        (CHOICE | {"gold": -1}, "from 0 to 1"),
        (CHOICE | {"gold": True}, '"gold" is true'),
        (CHOICE | {"choices": "ab"}, "list of two or more"),
        (CHOICE | {"choices": ["a", None]}, "choice 1 must be a string"),
        (CHOICE | {"choices": ["a", ""]}, "empty"),
        (CHOICE | {"query": "\ud800"}, "surrogate"),
        pytest.param(CHOICE | {"notes": "a" * 10**6}, "1 MB", id="a long line"),
        (CHOICE | {"query": "a" * 2000, "choices": ["b"] * 1000}, "1 MB"),
    ],
)
def test_a_broken_task_file_is_named_with_its_line_before_training(line, complaint, data, tmp_path, cli):
    path = tmp_path / "broken.jsonl"
    last = line if isinstance(line, bytes) else json.dumps(line).encode()
    path.write_bytes(b"\xef\xbb\xbf" + json.dumps(CHOICE).encode() + b"\r\n\n" + last)
    status, _, errors = cli("train", *words(settings(data, tmp_path / "run", eval_tasks=path)))
    assert status == 2 and f"{path}, line 3: " in errors and complaint in errors
    assert not (tmp_path / "run").exists()


def test_what_is_not_a_task_is_refused(stock_model, tmp_path):
    twins = [write_rows(tmp_path / side / "same.jsonl", [CHOICE]) for side in "ab"]
    for given, complaint in [
        ("helaswag", "Did you mean hellaswag"),
        (tmp_path, "is a folder"),
        (write_rows(tmp_path / "empty.jsonl", []), "holds no items"),
        (write_rows(tmp_path / "text.jsonl", [{"text": "a"}]), "line 1: not a task's item"),
        (twins, "two tasks would be reported as same"),
        ([CHOICE], "`tasks` takes the paths"),
        ("piqa", "cannot fetch the task piqa"),
    ]:
        with pytest.raises(tinyds.UserError, match=complaint):
            tinyds.evaluate(stock_model, tasks=given)


HELLASWAG = {
    "activity_label": "Home",
    "ctx_a": "[header] How to nap [title] Lie down.",
    "ctx_b": "the CAT",
    "label": "1",
}
ARC = {"question": "What is ice?", "choices": {"text": ["gas", "solid"], "label": ["1", "2"]}, "answerKey": "2"}


@pytest.mark.parametrize(
    ("name", "repository", "config", "split", "row", "expected"),
    [
        (
            *("hellaswag", "Rowan/hellaswag", "default", "validation"),
            HELLASWAG | {"endings": ["sings [step] loudly. ", "naps."]},
            ("Home: How to nap. Lie down. The cat", ("sings loudly.", "naps."), 1),
        ),
        (
            *("piqa", "baber/piqa", "default", "validation"),
            {"goal": "Dry a cup", "sol1": "Wipe it.", "sol2": "Wet it.", "label": 0},
            ("Question: Dry a cup\nAnswer:", ("Wipe it.", "Wet it."), 0),
        ),
        (
            "arc_easy",
            "allenai/ai2_arc",
            "ARC-Easy",
            "test",
            ARC,
            ("Question: What is ice?\nAnswer:", ("gas", "solid"), 1),
        ),
        (
            "lambada_openai",
            "EleutherAI/lambada_openai",
            "default",
            "test",
            {"text": "a b\n\nc d"},
            ("a b\n\nc", ("d",), 0),
        ),
    ],
)
def test_a_hub_tasks_rows_become_items(name, repository, config, split, row, expected, tmp_path, monkeypatch):
    """`datasets` takes a local folder with the repository's name for the repository."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    write_rows(tmp_path / repository / "rows.jsonl", [row])
    card = {"configs": [{"config_name": config, "data_files": [{"split": split, "path": "rows.jsonl"}]}]}
    (tmp_path / repository / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    [task] = read_tasks([name])
    assert task.name == name and [(item.contexts[0], item.answers, item.gold) for item in task.items] == [expected]


@pytest.mark.slow
def test_gpt2_gives_lm_evals_figures(tmp_path):
    name = "openai-community/gpt2"
    rows = [
        {"context": "The capital of the United Kingdom is the city of", "continuation": "London"},
        {"context": "She lives in New", "continuation": "York"},
        {"context": "He opened the door and saw a", "continuation": "hippopotamus"},
    ]
    results = tinyds.evaluate(name, tasks=write_rows(tmp_path / "t.jsonl", rows))["tasks"]["t"]
    assert (results["accuracy"], results["perplexity"]) == approx((2 / 3, 121.4679), rel=1e-3)  # from lm-eval 0.4.13


def test_outer_spaces_and_a_gold_that_is_spelt_otherwise_change_nothing(stock_model, tmp_path):
    clean = CHOICE | {"gold": 1}
    changes = [{"query": " the cat  "}, {"choices": [" hid", " lost "]}, {"gold": "1"}, {"gold": 1.0}]
    files = [write_rows(tmp_path / f"{n}.jsonl", [clean | change] * 2) for n, change in enumerate([{}, *changes])]
    first, *others = tinyds.evaluate(stock_model, tasks=files)["tasks"].values()
    assert others == [first] * len(changes)


def test_a_schema_scores_its_continuation_after_each_option(tokenizer, tmp_path):
    model, options = random_model("llama"), ["the cat hid", "my aunt", "the old fox found"]
    rows = [{"context_options": options, "continuation": "two boats.", "gold": gold} for gold in (0, 1, 1, 2, 2, 2)]
    path = write_rows(tmp_path / "schema.jsonl", rows)
    results = tinyds.evaluate(saved(model, tokenizer, tmp_path / "model"), tasks=path)["tasks"]["schema"]
    losses, lengths, _ = zip(*(answer_score(model, tokenizer, each, "two boats.") for each in options), strict=True)
    assert results["accuracy"] == approx((losses.index(min(losses)) + 1) / 6)
    assert results["loss"] == approx((losses[0] + 2 * losses[1] + 3 * losses[2]) / (6 * lengths[0]), rel=1e-4)
