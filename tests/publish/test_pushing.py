"""What goes to the Hub, and what must not."""

import shlex
import shutil

import pytest
from support.hub import Hub, UsesHub
from support.jobs import Job
from support.runs import checkpoint, settings, words

import tinyds
from tinyds.config.resolve import load_config

SCRIPT = """
import torch

import layers


class Net(torch.nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        import sizes

        self.tokens = torch.nn.Embedding(vocab_size, sizes.WIDTH)
        self.head = layers.Head(sizes.WIDTH, vocab_size)

    def forward(self, ids):
        return self.head(self.tokens(ids))


def upload():
    import more_keys


if __name__ == "__main__":
    import keys
"""


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "hub-home") as server:
        yield server
        server.shutdown()


def pushing(hub, *arguments, ranks=1, **environment):
    return Job(*arguments, ranks=ranks, faults=[UsesHub(hub.url)], environment=hub.environment | environment)


def test_credentials_are_checked_before_training(hub, data, tmp_path):
    train = ("train", "--push", *words(settings(data, tmp_path / "run")))
    pushing(hub, *train, HF_TOKEN="hf_wrong").fail(2, "refused your token")
    pushing(hub, *train, "training.hub_model_id=others/model").fail(2, "cannot write to others/model")
    hub.role_in_lab = "read"
    pushing(hub, *train, "training.hub_model_id=lab/model").fail(2, "may only read in lab")
    assert "hf_other" not in pushing(hub, *train, "training.hub_token=hf_other").fail(2, "hub_token").output
    hub.is_private = False
    pushing(hub, *train).fail(2, "exists and is public")
    assert not (tmp_path / "run").exists() and not hub.created


def test_a_failed_upload_loses_nothing_and_the_same_command_tries_again(hub, data, tmp_path):
    train = ("train", "--push", *words(settings(data, tmp_path / "my-model", max_steps=2)))
    hub.refuses_commits = True
    job = pushing(hub, *train, ranks=2).wait()
    assert job.statuses == [1, 0] and "safe on disk" in job.output and not hub.files
    assert shlex.split(job.output.partition("Try again with: ")[2])[-2:] == ["--push", "tester/my-model"]
    hub.refuses_commits = False
    assert "Pushed to tester/my-model" in pushing(hub, *train).succeed().output
    uploaded, hub.files = hub.files, {}
    pushing(hub, "export", tmp_path / "my-model", "--out", tmp_path / "out", "--push", "again").succeed()
    assert uploaded == hub.files == {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert {"README.md", "model.safetensors", "tokenizer.json"} <= uploaded.keys()
    assert hub.created[0].get("private") or hub.created[0].get("visibility") == "private"


def test_a_push_leaves_this_model_alone_in_the_repository_and_names_no_path(hub, data, undisturbed, tmp_path):
    hub.is_private = False
    others = dict.fromkeys(["LICENSE", "older/model.safetensors"], b"kept")
    hub.files = others | dict.fromkeys(["model.gguf", "chat_template.jinja", "model-00001-of-00002.safetensors"], b"")
    export = ("export", undisturbed, "--out", tmp_path / "out", "--push", "model")
    pushing(hub, *export).fail(2, "exists and is public", "--public")
    pushing(hub, *export, "--public").succeed()
    assert hub.files == others | {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert not [name for name, content in hub.files.items() if str(data.parents[1]).encode() in content]


def test_only_the_source_that_a_model_loads_is_kept_and_it_is_pushed_only_when_asked(hub, data, tmp_path):
    files = {"net": SCRIPT, "layers": "from torch.nn import Linear as Head", "sizes": "WIDTH = 4"}
    for name, text in (files | dict.fromkeys(["keys", "more_keys"], "TOKEN = 'hush'")).items():
        (tmp_path / f"{name}.py").write_text(text)
    chosen = settings(data, tmp_path / "run", model={"model.module": f"{tmp_path}/net.py:Net"}, max_steps=1)
    train = ("train", "--push", *words(chosen))
    pushing(hub, *train).fail(2, "layers.py, net.py, sizes.py", "--allow publish-source")
    pushing(hub, *train, "--allow", "publish-source").succeed()
    for names in (hub.files, [path.name for path in checkpoint(tmp_path / "run", 1).iterdir()]):
        assert sorted(name for name in names if name.endswith(".py")) == ["layers.py", "net.py", "sizes.py"]
    pushing(hub, "export", tmp_path / "run", "--out", tmp_path / "out", "--push", "again").fail(2, "publish-source")


def test_a_branch_does_not_inherit_where_its_parent_publishes(undisturbed, tmp_path):
    config = shutil.copy(undisturbed / "config.yaml", tmp_path)
    text = (tmp_path / "config.yaml").read_text().replace("push_to_hub: false", "push_to_hub: true")
    (tmp_path / "config.yaml").write_text(text.replace("hub_model_id: null", "hub_model_id: lab/parent"))

    def publishing(**training):
        chosen = load_config([config], overrides={"training": training}).settings.training
        return chosen.push_to_hub, chosen.hub_model_id

    assert publishing() == publishing(output_dir=tmp_path) == (True, "lab/parent")
    assert publishing(output_dir="branch") == (False, None)
    assert publishing(output_dir="branch", push_to_hub=True) == (True, None)


def test_a_branch_with_its_parents_own_settings_does_not_replace_its_model(hub, data, tmp_path, cli):
    pushed = {"push_to_hub": True, "hub_model_id": "model"}
    pushing(hub, "train", *words(settings(data, tmp_path / "run", stop_at_step=1, **pushed))).succeed()
    branch = settings(data, tmp_path / "branch", resume_from_checkpoint=checkpoint(tmp_path / "run", 1), **pushed)
    assert "--allow replace-parent" in cli("plan", *words(branch))[2]


def test_a_runs_config_runs_no_code_unless_it_is_trusted(data, tmp_path, cli):
    trace = tmp_path / "imported"
    (tmp_path / "net.py").write_text(f"from support.own_models import Simple\nopen({str(trace)!r}, 'w').close()\n")
    model = {"model.module": f"{tmp_path}/net.py:Simple", "model.trust_remote_code": True}
    config = tinyds.train(settings(data, tmp_path / "run", model=model, stop_at_step=1)).run / "config.yaml"
    trace.unlink()
    for more in ([], [f"training.output_dir={config.parent}"], [f"training.output_dir={tmp_path}/new"]):
        status, _, errors = cli("plan", "--config", config, *more)
        assert status == 2 and "--trust-remote-code" in errors and not trace.exists()
    assert cli("plan", "--config", config, "--trust-remote-code")[0] == 0 and trace.exists()
