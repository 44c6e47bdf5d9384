"""`inspect --step` and `--find` agree with the batches that the engine was really given."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from pytest import approx
from support import reference
from support.chats import conversations, write_chats
from support.runs import as_the_first_release_saved, checkpoint, settings, stories
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM

import tinyds
from tinyds.data.order import SampleOrder, SourceStart
from tinyds.data.packed import PackedFolder
from tinyds.engines.base import Engine
from tinyds.inspection import search
from tinyds.inspection.facts import decoder_of
from tinyds.inspection.steps import TracedRun
from tinyds.preprocess.display import packing_progress

QUICK = {"per_device_train_batch_size": ..., "sample_prompts": [], "eval_steps": 0, "save_steps": 0}


def trained_batches(chosen):
    """Train, and return each step's rows of ids, with the last target of each that has one."""
    batches = {}
    train_step = Engine.train_step

    def spy(engine, step, batch, *arguments):
        rows = (row for each in batch.micro_batches for row in zip(each.inputs_BT, each.targets_BT, strict=True))
        batches[step] = [inputs.tolist() + targets[-1:][targets[-1:] >= 0].tolist() for inputs, targets in rows]
        return train_step(engine, step, batch, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "train_step", spy)
        tinyds.train(chosen)
    return batches


@pytest.fixture(scope="module")
def family(data, other_data, tmp_path_factory):
    """A branch of a branch, each with other data, length or batch, over several epochs. Its parents are deleted."""
    folder = tmp_path_factory.mktemp("family")
    stages = [
        {"data.path": {str(data): 0.3, str(other_data): 0.7}, "max_steps": 9, "skip_steps": [4]},
        {"data.path": {str(other_data): 1, str(data): 2}, "max_steps": 14, "global_batch_size": 5},
        {"data.path": str(other_data), "max_steps": 22, "data.seq_len": 24, "skip_steps": [20]},
    ]
    batches = {}
    for number, stage in enumerate(stages):
        if number:
            stage["resume_from_checkpoint"] = checkpoint(folder / f"run-{number - 1}", stages[number - 1]["max_steps"])
        batches |= trained_batches(settings(data, folder / f"run-{number}", **QUICK | stage))
    shutil.rmtree(folder / "run-0")
    shutil.rmtree(folder / "run-1")
    decode = reference.tokenizer_of(data / "tokenizer").decode
    return folder / "run-2", {step: list(map(decode, rows)) for step, rows in batches.items()}


@pytest.fixture
def inspected(cli):
    def run(*arguments):
        status, output, errors = cli("inspect", *arguments, "--json")
        assert status == 0, errors
        return json.loads(output)

    return run


def test_each_step_shows_its_batch_through_mixtures_branches_and_epochs(family, inspected, data, other_data):
    run, texts = family
    for step, expected in texts.items():
        samples = inspected(run, "--step", step)["samples"]
        assert [sample["text"] for sample in samples] == expected
        shouted = [sample["text"].replace("<|endoftext|>", "").isupper() for sample in samples]
        assert [sample["source"] for sample in samples] == [str(other_data if each else data) for each in shouted]
    assert texts.keys() == set(range(1, 23)) - {4, 20} and inspected(run, "--step", 4)["left_out"]


@pytest.mark.parametrize("text", ["ë wanted", "LOST THE MOON. TH", "Ë WANTED A", "n.<|endoftext|>my", "absent"])
def test_a_text_leads_to_the_steps_that_had_it(text, family, inspected, monkeypatch):
    monkeypatch.setattr(search, "CHUNK_TOKENS", 50)
    run, texts = family
    found = inspected(run, "--find", text)
    whole = {step for step, rows in texts.items() if any(text in row for row in rows)}
    assert whole <= set(found["steps"]) <= texts.keys() and bool(whole) == (text != "absent")
    for step in set(found["steps"]) - whole:  # where the text is cut between two samples
        halves = [(text[:cut], text[cut:]) for cut in range(1, len(text))]
        rows = [row.strip("\ufffd") for row in texts[step]]
        assert any(row.endswith(start) or row.startswith(end) for row in rows for start, end in halves)


def test_the_inverse_of_the_order_finds_each_sample_in_every_epoch():
    rng = random.Random(0)
    for _ in range(30):
        sizes = [rng.randint(1, 20) for _ in range(rng.randint(1, 4))]
        starts = [SourceStart(number, 0, rng.randrange(50)) for number in range(len(sizes))]
        order = SampleOrder(sizes, [rng.choice([1, 0.1, 2.5, 7]) for _ in sizes], rng.randrange(9), starts)
        among = range(rng.randrange(30), rng.randrange(30, 120))
        for source, size in enumerate(sizes):
            for window in range(size):
                expected = [number for number in among if order[number] == (source, window)]
                assert list(order.numbers_of(source, window, among)) == expected
    order = SampleOrder([10**9, 10**8], [3, 1], seed=1)
    assert 10**9 + 7 in order.numbers_of(*order[10**9 + 7], range(2 * 10**9))


def word_pieces(path, texts):
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.train_from_iterator(texts, trainers.WordPieceTrainer(vocab_size=90, special_tokens=["[UNK]", "[SEP]"]))
    tokenizer.save(str(path))
    return path


@pytest.mark.parametrize("kind", ["bpe:300", "spm:300", "word pieces"])
def test_a_text_is_found_however_it_was_tokenized(kind, tmp_path):
    texts = stories(40, 0)
    texts[17] = "The fox's 猫 (a Quick one) hid the jar."
    tokenizer = kind if ":" in kind else word_pieces(tmp_path / "pieces.json", texts)
    folder = PackedFolder(tinyds.prep(texts, tokenizer=tokenizer, validation=0, out=tmp_path / "out"))
    tokens = reference.tokens_of(folder.path)
    start, end = (tokens == folder.manifest.eos_id).nonzero()[16:18, 0].tolist()
    with packing_progress(()) as progress:

        def windows_with(text):
            return set(search.TextSearch(decoder_of(folder), text).windows_in(folder.stream("train"), 4, progress))

        assert windows_with(texts[17]) - {start // 4} == set(range((start + 1) // 4, (end - 2) // 4 + 1)) - {start // 4}
        for part in ("ox's 猫 (a Qu", "猫", "Quick one", " one) h"):
            assert set() < windows_with(part) <= set(range(start // 4, end // 4 + 1)), part
        assert not windows_with("Quickone") and not windows_with("猫 hid")


def test_a_text_that_the_tokenizer_does_not_know_is_refused(tmp_path):
    tokenizer = Tokenizer.from_file(str(word_pieces(tmp_path / "pieces.json", stories(40, 0))))
    for text, cause in (("the ЖЖ", r"into \[UNK\]"), ("caf\udce9", "not UTF-8")):
        with pytest.raises(tinyds.UserError, match=cause):
            search.TextSearch(tokenizer, text)


def test_a_sample_that_is_cut_inside_a_character_loses_only_that(tmp_path, inspected, capsys):
    tokenizer = tinyds.prep(stories(40, 0), tokenizer="spm:300", out=tmp_path / "english") / "tokenizer"
    text = "吾輩は猫である。名前はまだ無い🐈é" * 40
    packed = tinyds.prep([text], tokenizer=tokenizer, validation=0, block_size=32, out=tmp_path / "data")
    assert "\ufffd" not in capsys.readouterr().out
    run = tinyds.train(settings(packed, tmp_path / "run", **QUICK, max_steps=1)).run
    shown = [sample["text"] for sample in inspected(run, "--step", 1)["samples"]]
    shown += [block[0] for block in inspected(packed, "--blocks", 9)["decoded_blocks"]]
    assert all(len(each) >= 8 and each in text for each in shown)


def test_a_branch_is_searched_without_its_parents_data_and_ranked_by_its_parents_checkpoints(
    data, other_data, tmp_path, cli, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(other_data, "old")
    tinyds.train(settings(Path("old"), Path("parent"), **QUICK | {"save_steps": 2}, max_steps=4))
    branch = {"resume_from_checkpoint": checkpoint(Path("parent"), 4), "max_steps": 6}
    run = tinyds.train(settings(data, tmp_path / "branch", **QUICK, **branch)).run
    shutil.rmtree("old")
    monkeypatch.chdir(run)
    status, output, errors = cli("inspect", run, "--find", "the", "--json")
    assert (status, json.loads(output)["steps"]) == (0, [5, 6]) and "only this branch's own steps" in errors
    assert TracedRun.at(run).model_for(4) == (str(checkpoint(tmp_path / "parent", 2)), 2)


def test_conversations_are_shown_and_found_without_their_padding(data, tmp_path, inspected, cli):
    chats = conversations(20, 0)
    chats[7][-1]["content"] = "Xylophone."
    flags = {"tokenizer": data / "tokenizer", "chat": True, "block_size": 128, "validation": 0}
    packed = tinyds.prep(write_chats(tmp_path / "chats.jsonl", chats), out=tmp_path / "chats", **flags)
    batches = trained_batches(settings(packed, tmp_path / "run", **QUICK, global_batch_size=4))
    decode = reference.tokenizer_of(packed / "tokenizer").decode
    for step, rows in batches.items():
        shown = [sample["text"] for sample in inspected(tmp_path / "run", "--step", step)["samples"]]
        assert shown == [decode(row).rpartition("<|im_end|>")[0] + "<|im_end|>\n" for row in rows]
    steps = [step for step, rows in batches.items() if any("Xylophone" in decode(row) for row in rows)]
    assert inspected(tmp_path / "run", "--find", "Xylophone")["steps"] == steps and len(steps) > 1
    assert "⟦Xylophone.<|im_end|>⟧" in cli("inspect", tmp_path / "run", "--step", steps[0])[1]


@pytest.mark.parametrize("masked", [False, True])
def test_samples_are_ranked_by_the_newest_checkpoint_that_has_not_seen_them(masked, data, tmp_path, inspected):
    run = tmp_path / "run"
    batches = trained_batches(settings(data, run, **QUICK | {"save_steps": 2, "data.mask_documents": masked}))
    ranked = inspected(run, "--step", 6, "--rank")
    assert ranked["ranked_by"] == str(checkpoint(run, 4))
    assert TracedRun.at(run / "final").model_for(6) == (str(run / "final"), 8)
    model = AutoModelForCausalLM.from_pretrained(checkpoint(run, 4))
    loss_of = reference.document_by_document(model.config.eos_token_id) if masked else reference.stock_loss
    expected = {row: loss_of(model, torch.tensor([ids])).item() for row, ids in enumerate(batches[6])}
    assert {sample["row"]: sample["loss"] for sample in ranked["samples"]} == approx(expected, rel=1e-4)
    assert [sample["row"] for sample in ranked["samples"]] == sorted(expected, key=expected.get, reverse=True)


def test_a_run_is_traced_from_elsewhere_with_no_checkpoint_or_as_an_earlier_release_left_it(
    data, tmp_path, inspected, cli, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(data, "packed")
    run = tinyds.train(settings(Path("packed"), tmp_path / "run", **QUICK, max_steps=3)).run
    expected = inspected(run, "--step", 2)["samples"]
    old = shutil.copytree(run, tmp_path / "old", ignore=shutil.ignore_patterns("data_order.json"))
    as_the_first_release_saved(checkpoint(old, 3))
    assert inspected(old, "--step", 2)["samples"] == expected

    shutil.rmtree(run / "checkpoints")
    monkeypatch.chdir(run)
    assert inspected(".", "--step", 2)["samples"] == expected
    assert "Its steps are 1 to 3" in cli("inspect", ".", "--step", 4)[2]
    tinyds.prep(stories(50, 1), tokenizer=data / "tokenizer", out=tmp_path / "packed", overwrite=True)
    for words in (("--step", 2), ("--find", "cat")):
        status, _, errors = cli("inspect", ".", *words)
        assert status == 2 and "packed again since" in errors
