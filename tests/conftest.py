import os
import shutil

import pytest
from support import runs, trackers

import tinyds


def pytest_configure(config):
    """Before any library reads them. The default tests use neither the network nor a GPU."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # idle threads that spin would starve the other tests' ranks
    os.environ.update(trackers.OFFLINE)
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        del os.environ[name]  # only the tests' own server is ever used
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.environ["AWS_CONFIG_FILE"] = os.devnull
    if config.option.markexpr != "slow":
        os.environ["HF_HUB_OFFLINE"] = "1"
    if config.option.markexpr == "gpu":
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or asking for a GPU would rule one out after a fork
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_ignore_collect(collection_path, config):
    """A GPU machine may lack what the other tests import."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text() or None
    return None


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stories")
    train, validation, test = (
        runs.write_jsonl(folder / f"{seed}.jsonl", runs.stories(count, seed)) for seed, count in enumerate((150, 13, 5))
    )
    return tinyds.prep(
        train, out=folder / "packed", tokenizer="bpe:301", block_size=32, validation=validation, test=test
    )


@pytest.fixture(scope="session")
def other_data(data, tmp_path_factory):
    """Other text, with the same tokenizer."""
    folder = tmp_path_factory.mktemp("other")
    text = runs.write_jsonl(folder / "text.jsonl", [story.upper() for story in runs.stories(40, 9)])
    return tinyds.prep(text, out=folder / "shouting", tokenizer=data / "tokenizer", block_size=32, validation=0.2)


@pytest.fixture(scope="session")
def foreign_data(tmp_path_factory):
    """Another tokenizer of the same size."""
    folder = tmp_path_factory.mktemp("foreign")
    text = runs.write_jsonl(folder / "text.jsonl", [story[::-1] for story in runs.stories(100, 3)])
    return tinyds.prep(text, out=folder / "packed", tokenizer="bpe:301", block_size=32)


@pytest.fixture(scope="session")
def stock_model(data, tmp_path_factory):
    """A Llama with a tied head, made and saved by transformers alone."""
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    folder, tokenizer = tmp_path_factory.mktemp("stock"), AutoTokenizer.from_pretrained(data / "tokenizer")
    fields = {key.removeprefix("model."): value for key, value in runs.TINY_MODEL.items()} | {"num_hidden_layers": 3}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.1, **fields)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def undisturbed(data, tmp_path_factory):
    """The tiny run, finished in one go by one process. Not to be changed."""
    run = tmp_path_factory.mktemp("undisturbed") / "run"
    runs.start(data, run).succeed()
    return run


@pytest.fixture
def finished(undisturbed, tmp_path):
    return shutil.copytree(undisturbed, tmp_path / "finished")


@pytest.fixture(scope="session")
def _store_server():
    from support.store import running_server

    with running_server() as server:
        yield server


@pytest.fixture
def store(_store_server, tmp_path, monkeypatch):
    """An empty bucket on an S3 server. This process reaches it as a machine of its own."""
    bucket = _store_server.new_bucket(tmp_path)
    for name, value in bucket.environment("here").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("tinyds.storage.bucket.RETRY_SECONDS", 1)
    return bucket


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its status, output and error output."""
    from tinyds.cli import main

    def run(*arguments):
        capsys.readouterr()
        return main([str(word) for word in arguments]), *capsys.readouterr()

    return run
