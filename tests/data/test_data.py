"""Which tokens a step gets."""

import collections
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import reference
from support.runs import flip_a_byte

from tinyds import UserError
from tinyds.config.batch import Batch
from tinyds.core.files import sha256_of
from tinyds.data.loader import IGNORED, Batcher, Loader
from tinyds.data.manifest import Manifest, Shard, Split
from tinyds.data.order import SampleOrder
from tinyds.data.packed import Corpus, PackedFolder

CPU = torch.device("cpu")


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 100, 257])
def test_each_epoch_is_another_permutation(size):
    order = SampleOrder([size], [1], seed=size)
    first, second = ([order[epoch * size + n][1] for n in range(size)] for epoch in (0, 1))
    assert sorted(first) == sorted(second) == list(range(size))
    assert size < 16 or second != first != sorted(first)


def test_the_order_of_a_trillion_samples_needs_no_index_and_is_spread_evenly():
    order = SampleOrder([10**12], [1], seed=0)
    tenths = collections.Counter(order[10**11 + n][1] // 10**11 for n in range(2000))
    assert all(150 < tenths[tenth] < 250 for tenth in range(10))


@pytest.mark.parametrize("seed", range(5))
def test_a_mixture_keeps_its_proportions_and_each_sources_epochs(seed):
    draw = random.Random(seed)
    sizes, weights = [draw.randint(1, 30) for _ in range(3)], [round(draw.uniform(0.1, 3), 2) for _ in range(3)]
    order, drawn = SampleOrder(sizes, weights, seed), [[], [], []]
    for number in range(1, 800):
        source, window = order[number - 1]
        drawn[source].append(window)
        assert all(
            abs(len(each) - number * weight / sum(weights)) <= 2 for each, weight in zip(drawn, weights, strict=True)
        )
    for windows, size in zip(drawn, sizes, strict=True):
        for start in range(0, len(windows) - size + 1, size):
            assert sorted(windows[start : start + size]) == list(range(size))


def test_the_order_is_the_one_that_paused_runs_were_started_with():
    """These values are from the first release. A change would make every resumed run repeat and skip samples."""
    stored = json.loads((Path(__file__).parents[1] / "stored/sample-order.json").read_text())
    for case in stored:
        order = SampleOrder(case["sizes"], case["weights"], case["seed"])
        assert [list(order[case["first"] + n]) for n in range(len(case["samples"]))] == case["samples"]


@pytest.fixture
def counting(tmp_path):
    """Tokens 0 to 244, in three shards."""
    shards = []
    for number, tokens in enumerate(np.split(np.arange(245, dtype=np.uint16), [96, 192])):
        np.save(tmp_path / f"{number}.npy", tokens)
        shards.append(Shard(file=f"{number}.npy", tokens=len(tokens), sha256=sha256_of(tmp_path / f"{number}.npy")))
    splits = {"train": Split(documents=1, tokens=245, bytes=245, shards=shards)}
    manifest = Manifest(
        block_size=8, dtype="uint16", vocab_size=300, bos_id=None, eos_id=299, fingerprint="", splits=splits
    )
    (tmp_path / "manifest.json").write_text(manifest.model_dump_json())
    return Corpus(str(tmp_path))


def test_each_sample_is_seen_once_an_epoch_in_the_same_steps_at_any_rank_count(counting):
    def starts(batch):
        batchers = [Batcher(batch.micro, 5, None, CPU, rank, batch.ranks) for rank in range(batch.ranks)]
        loaders = [Loader(counting, batcher, batch.size, seed=1) for batcher in batchers]
        steps = [loader.batch(step) for step in range(1, 5) for loader in loaders]
        assert {step.divisor for step in steps} == {12 * 5}
        batches = [each for step in steps for each in step.micro_batches]
        for each in batches:
            assert torch.equal(each.inputs_BT + 1, each.targets_BT)
        return torch.cat([each.inputs_BT[:, 0] for each in batches]).tolist()

    alone = starts(Batch(12, 1, 1))
    assert sorted(alone) == list(range(0, 240, 5))
    for batch in (Batch(2, 3, 2), Batch(1, 4, 3), Batch(3, 1, 4)):
        assert starts(batch) == alone


@pytest.mark.parametrize(("ranks", "rows", "seq_len"), [(1, 1, 4), (2, 3, 7), (5, 2, 100), (3, 1, 1000)])
def test_evaluation_scores_each_token_but_the_first_once(counting, ranks, rows, seq_len):
    shares = [list(Batcher(rows, seq_len, None, CPU, rank, ranks).covering(counting.train[0])) for rank in range(ranks)]
    assert len({len(share) for share in shares}) == 1
    targets = torch.cat([batch.targets_BT.flatten() for share in shares for batch in share])
    assert sorted(targets[targets != IGNORED].tolist()) == list(range(1, 245))


def test_a_stream_is_the_shards_joined(data):
    assert PackedFolder(data).stream("train").read(0, 10**9).tolist() == reference.tokens_of(data).tolist()


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (flip_a_byte, "has changed"),
        (lambda path: path.write_bytes(b""), "cut short"),
        (lambda path: path.unlink(), "missing"),
    ],
)
def test_a_damaged_shard_is_named(harm, message, data, tmp_path):
    harm(shutil.copytree(data, tmp_path / "data") / "train-00000.npy")
    with pytest.raises(UserError, match=rf"train-00000\.npy.*{message}"):
        Corpus(str(tmp_path / "data"))
