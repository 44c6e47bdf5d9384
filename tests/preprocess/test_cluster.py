"""--scheduler gives the bytes of one machine, on a real Dask cluster."""

import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.corpora import lines_of, prose
from support.dask_cluster import Cluster
from support.jobs import ROOT, TIMEOUT, free_port

import tinyds
from tinyds import TinydsError, UserError
from tinyds.preprocess import display
from tinyds.preprocess.cluster import client

SMALL_SIZES = {
    "writer:SHARD_TOKENS": 1500,
    "encoders.text:TextEncoder.batch_characters": 700,
    "encoders.chat:ConversationEncoder.batch_characters": 3000,
    "stages.holdout:SURVEYED_DOCUMENTS": 10,
    "stages.holdout:DEFAULT_FRACTION": 0.3,
    "stages.holdout:THINNING_LENGTH": 20_000,  # so that a document's split depends on all before it
    "stages.holdout:CAP_LENGTH": 11_000,
    "curation.scan:SPILL_DOCUMENTS": 23,
    "curation.duplicates:KEYS_AT_ONCE": 1500,
}
SHRINK = f"""
import pkgutil
for name, value in {SMALL_SIZES}.items():
    owner, _, attribute = name.replace(":", ".").rpartition(".")
    assign(pkgutil.resolve_name("tinyds.preprocess." + owner), attribute, value)
"""


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    exec(SHRINK, {"assign": monkeypatch.setattr})


def with_workers(cluster, *environments):
    cluster.add_workers(*environments)
    cluster.client.run(exec, SHRINK, {"assign": setattr})
    return cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield with_workers(running, {}, {})


@pytest.fixture
def own_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as running:
        yield running


@pytest.fixture
def every_stage(write, tmp_path, monkeypatch):
    """Files of several formats under in/corpus, named from the working directory, and flags that curate them."""
    monkeypatch.chdir(tmp_path)
    rng = random.Random(0)
    distinct = [prose(rng, rng.randint(5, 90)) for _ in range(200)]
    texts = [each + rng.choice(["", "", " </s>", " spam"]) for each in rng.choices(distinct, k=300)]
    write("corpus/a.jsonl", lines_of({"text": each} for each in texts[:90]) + '{"text": ""}\n{broken\n')
    write("corpus/b.txt", "\n<|endoftext|>\n".join(texts[90:180]))
    write("corpus/c.txt", " ".join(distinct[:9]))
    write("corpus/d.jsonl", "")
    pq.write_table(pa.table({"text": texts[180:]}), tmp_path / "in/corpus/e.parquet")
    write("held.jsonl", [*texts[5:9], texts[100] + " More."])
    write("task.jsonl", lines_of({"context": each, "continuation": "so"} for each in distinct[20:30]))
    write("mine.py", "def keep(record):\n    return not record['text'].endswith('spam')")
    return {"dedup": "near", "decontaminate": "in/task.jsonl", "filter": "in/mine.py:keep", "skip_bad_records": True}


def assert_same(pack, cluster, *sources, **flags):
    alone, spread = pack(*sources, **flags), pack(*sources, **flags, scheduler=cluster.address)
    assert spread.manifest == alone.manifest
    assert spread.files() == alone.files()
    return spread


def test_every_stage_gives_the_bytes_of_one_machine(pack, cluster, every_stage):
    packed = assert_same(pack, cluster, "in/corpus", **every_stage, validation=None, test="in/held.jsonl")
    assert packed.manifest["removed"].keys() == {"held_out", "keep", "contaminated", "duplicate", "near_duplicate"}
    assert packed.splits.keys() == {"train", "validation", "test"} and list(packed.path.glob("*.xxh3"))


@pytest.mark.parametrize(
    "flags",
    [
        {"validation": None, "tokenizer": "bpe:300"},
        {"validation": 0.2, "test": 0.1, "limit": 130, "dedup": "exact"},
        {"limit": 90, "filter": lambda record: "a" in record["text"][:9], "parse_special_tokens": True},
    ],
)
def test_so_do_splits_limits_and_a_new_tokenizer(flags, pack, cluster, every_stage, capsys):
    assert_same(pack, cluster, "in/corpus", skip_bad_records=True, **flags)
    summaries = [
        each.partition("\nsplit")[2].partition("excerpt")[0] for each in capsys.readouterr().out.split("Packed")
    ]
    assert summaries[1] == summaries[2] != ""


@pytest.mark.slow
def test_so_do_conversations_and_pairs_in_blocks_that_grow(pack, cluster, write, stock_model):
    rng = random.Random(1)

    def files(name, make_row):
        rows = [make_row(prose(rng, rng.randint(1, 30))) for _ in range(150)]
        rows += [make_row(prose(rng, 220)), make_row(prose(rng, 900)), rows[0]]  # one grows a block, one is too long
        return [write(f"{name}-{number}.jsonl", lines_of(rows[number::3])) for number in range(3)]

    def chat(answer):
        if len(answer) % 5 == 0:
            return {"input_ids": list(answer.encode()) * 2, "labels": [-100] * len(answer) + list(answer.encode())}
        return {"prompt": answer[:20], "completion": answer}

    flags = {"dedup": "near", "validation": None, "tokenizer": stock_model, "allow": ["foreign-ids", "other-eos"]}
    assert assert_same(pack, cluster, *files("chats", chat), chat=True, **flags).manifest["block_size"] == 2048
    pairs = files("pairs", lambda answer: {"prompt": "Say: ", "chosen": answer, "rejected": "No."})
    assert assert_same(pack, cluster, *pairs, preferences=True, **flags).splits["train"]["padding"]


def test_the_checks_see_the_whole_corpus_and_the_first_mistake_is_reported(refused, pack, cluster, write):
    flags = {"scheduler": cluster.address}
    texts = [f"story {number}" for number in range(20)]
    refused("repeated-input", write("a.jsonl", texts), write("b.jsonl", texts), **flags)
    refused("unsplit-documents", write("c.txt", "A story.</s>\n" * 9), **flags)
    refused("unused-flag", write("d.txt", "A story."), separator="---", **flags)
    refused("json-as-text", write("e.txt", lines_of([{"a": 1}, {"a": 2}])), **flags)
    with pytest.raises(UserError, match=r"f.jsonl, line 2: broken JSON"):
        pack(write("f.jsonl", '{"text": "a"}\n{"te'), write("g.jsonl", '{"te\n{"te'), **flags)
    with pytest.raises(UserError, match="no documents in"):
        pack(write("h.jsonl", ""), **flags)
    with pytest.raises(UserError, match="all held out too"):
        pack(write("a.jsonl", texts), validation=write("b.jsonl", texts), **flags)
    with pytest.raises(UserError, match="is not one"):
        pack(texts, **flags)


def test_a_scheduler_that_does_not_answer_is_named(pack, write, monkeypatch):
    monkeypatch.setattr(client, "CONNECT_SECONDS", 0.2)
    with pytest.raises(UserError, match=r"no Dask scheduler answers at tcp://127\.0\.0\.1"):
        pack(write("a.jsonl", ["a"]), scheduler=f"tcp://127.0.0.1:{free_port()}")
    for address in ("", "http://127.0.0.1:1/status"):
        with pytest.raises(UserError, match="the address that `dask scheduler` prints"):
            pack(write("a.jsonl", ["a"]), scheduler=address)


@pytest.mark.slow
def test_a_worker_that_still_runs_an_installed_filters_old_source_is_named(own_cluster, write, tmp_path):
    module = write("site-packages/quality.py", "def keep(record):\n    return True")
    own_cluster.add_workers({"PYTHONPATH": str(module.parent)})
    source = write("a.txt", "A story.\nAnother.\n")
    words = ["prep", source, "--tokenizer=bpe:260", "--filter=quality:keep", "--scheduler", own_cluster.address]

    def prep(out):
        command = [sys.executable, "-m", "tinyds", *words, "--out", tmp_path / out]
        environment = os.environ | {"PYTHONPATH": str(module.parent)}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT)

    assert prep("first").returncode == 0
    module.write_text("def keep(record):\n    return len(record) > 0")
    assert "its source of the filter keep is not prep's" in prep("second").stderr


@pytest.mark.slow
def test_prep_says_when_no_worker_is_left_and_goes_on_with_a_new_one(pack, own_cluster, write, tmp_path, monkeypatch):
    def dies_once(record):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return True

    warnings = []
    monkeypatch.setattr(client, "PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(display, "warn", lambda text: (warnings.append(text), own_cluster.add_workers({})))
    own_cluster.add_workers({})
    assert pack(write("a.jsonl", ["a"]), filter=dies_once, scheduler=own_cluster.address).texts() == ["a"]
    assert warnings == ["the cluster has no worker left. Prep goes on when one joins."]


def test_a_worker_that_cannot_see_the_files_is_named(pack, cluster, write, tmp_path, monkeypatch):
    monkeypatch.chdir(write("a.jsonl", ["a"]).parent)
    here_alone = Path("/proc/self/cwd")  # which is another folder for each process
    with pytest.raises(UserError, match=r"the worker at tcp://127.*cannot see /proc/self/cwd/a.jsonl"):
        pack(here_alone / "a.jsonl", scheduler=cluster.address)
    with pytest.raises(UserError, match=r"the worker at tcp://127.*cannot see /proc/self/cwd/out"):
        pack("a.jsonl", out=here_alone / "out", scheduler=cluster.address)


@pytest.mark.slow
@pytest.mark.parametrize("has_the_module", [True, False])
def test_a_worker_with_another_tinyds_is_named(has_the_module, pack, own_cluster, write, tmp_path):
    other = shutil.copytree(ROOT / "tinyds", tmp_path / "other/tinyds")
    (other / "preprocess/writer.py").open("a").write("# changed\n")
    if not has_the_module:
        shutil.rmtree(other / "preprocess/cluster")
    own_cluster.add_workers({}, {"PYTHONPATH": str(other.parent)})
    with pytest.raises(UserError, match=r"the worker at tcp://127.* has .*, and prep has tinyds"):
        pack(write("a.jsonl", ["a"]), scheduler=own_cluster.address)


TRAP = """
import os, time
def keep(record):
    folder = os.path.dirname(__file__)
    open(f"{folder}/log", "a").write(record["text"][0])
    if record["text"] == "e 3" and os.path.exists(f"{folder}/trap"):
        os.remove(f"{folder}/trap")
        open(f"{folder}/caught", "w").write(str(os.getpid()))
        while os.path.exists(f"{folder}/caught"):
            time.sleep(0.02)
    return True
"""


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["worker", "prep", "scheduler"])
def test_a_kill_costs_only_the_tasks_that_were_running(victim, pack, own_cluster, write, tmp_path, byte_tokenizer):
    own_cluster.add_workers({}, {})
    sources = [write(f"{name}.jsonl", [f"{name} {number}" for number in range(9)]) for name in "abcdefgh"]
    trap, out = write("trap", ""), tmp_path / "out"
    log, caught = trap.with_name("log"), trap.with_name("caught")
    flags = {"filter": f"{write('mine.py', TRAP)}:keep", "dedup": "near", "tokenizer": byte_tokenizer, "validation": 0}
    words = [f"--{name}={value}" for name, value in (flags | {"out": out, "scheduler": own_cluster.address}).items()]
    prep = subprocess.Popen(
        [sys.executable, "-m", "tinyds", "prep", *sources, *words], stderr=subprocess.PIPE, text=True
    )
    deadline = time.monotonic() + TIMEOUT
    while not (caught.exists() and caught.read_text()):
        assert prep.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)
    (worker,) = (each for each in own_cluster.workers if each.pid == int(caught.read_text()))
    {"worker": worker, "prep": prep, "scheduler": own_cluster.scheduler}[victim].kill()
    caught.unlink()
    _, errors = prep.communicate(timeout=TIMEOUT)
    assert prep.returncode == {"worker": 0, "prep": -9, "scheduler": 1}[victim]
    assert ("the scheduler was lost" in errors) == (victim == "scheduler") and "Traceback" not in errors

    resumed = pack(*sources, **flags, out=out, scheduler=None if victim == "scheduler" else own_cluster.address)
    assert len(log.read_text()) <= 9 * (8 + (1 if victim == "worker" else 2))
    assert resumed.manifest["splits"]["train"]["documents"] == 72
    assert resumed.files() == pack(*sources, **flags).files()


@pytest.mark.slow
def test_machines_that_share_only_a_bucket_need_not_bring_the_corpus_to_the_client(
    pack, own_cluster, store, every_stage, byte_tokenizer, monkeypatch, tmp_path, capsys
):
    with_workers(own_cluster, store.environment("first"), store.environment("second"))
    monkeypatch.setattr("tinyds.preprocess.job.HASHED_UP_TO_BYTES", 0)
    monkeypatch.setattr("tinyds.preprocess.stages.check_markers._SEARCHED_IN_ALL", 100)
    source, out = store.upload(Path("in/corpus"), "corpus"), f"{store.url}/packed"
    flags = every_stage | {"tokenizer": byte_tokenizer, "validation": None}

    def on_the_cluster(**changes):
        tinyds.prep(source, out=out, scheduler=own_cluster.address, **flags | changes)
        return store.objects("packed/")

    def alone(**changes):
        with monkeypatch.context() as elsewhere:
            elsewhere.setenv("TINYDS_CACHE", str(store.cache("alone")))
            return {name: each for name, each in pack(source, **flags | changes).files().items() if name[0] != "."}

    assert on_the_cluster() == alone()
    fetched = {path.name for path in store.cache("here").rglob("*") if path.is_file() and "listings" not in path.parts}
    assert {name for name in fetched if Path(name).suffix in (".npy", ".parquet", ".txt")} == {"train-00000.npy"}
    assert not list(tmp_path.glob("cache-of-*/work/*"))

    capsys.readouterr()
    assert on_the_cluster() == alone() and "up to date" in capsys.readouterr().out
    with pytest.raises(UserError, match="changed since"):
        on_the_cluster(limit=40)

    # The store fails while the shards are put in place, and then it is back.
    monkeypatch.setattr("tinyds.storage.output.PATIENCE_SECONDS", 0)
    store.spoil = lambda method, key: 403 if (method, key) == ("PUT", "packed/train-00001.npy") else None
    with pytest.raises(TinydsError):
        on_the_cluster(limit=40, overwrite=True)
    assert "manifest.json" not in store.objects("packed/")
    store.spoil = lambda method, key: None
    assert on_the_cluster(limit=40, overwrite=True) == alone(limit=40)
