"""The manual's commands run, its examples load, and its reference is the code's."""

import ast
import collections
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.cases import slow
from support.chats import conversations, write_chats, write_rows
from support.jobs import ROOT, TIMEOUT, Job, free_port
from support.runs import settings, stories

import tinyds
from tinyds.config.resolve import load_config
from tinyds.core.allow import REFUSALS

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
REDUCED = "training.max_steps=2 data.seq_len=32 training.sample_tokens=2 training.precision=fp32"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def test_the_reference_is_what_make_reference_writes():
    for path, text in runpy.run_path(ROOT / "docs/write_reference.py")["pages"]().items():
        assert path.read_text() == text


def test_each_refusal_that_can_be_lifted_is_described():
    page = (ROOT / "docs/reference/refusals.md").read_text()
    assert [name for name in REFUSALS if f"`{name}`" not in page] == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in readme] == []


def test_a_class_name_means_one_thing_in_the_whole_package():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "tinyds").rglob("*.py")]
    names = collections.Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_configs_load(page, tmp_path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    for example in blocks(page, "yaml"):
        if not re.search(r"^(sources|task):", example, re.MULTILINE):  # for prep, or for lm-eval
            (tmp_path / "example.yaml").write_text(example)
            load_config([tmp_path / "example.yaml"])


@pytest.mark.parametrize(
    "page", ["own-model.md", "branch.md", "chat.md", "fine-tune.md", "distill.md", "own-loss.md", *slow("lora.md")]
)
def test_a_worked_pages_commands_run_at_reduced_size(page, tmp_path, cli, monkeypatch, stock_model):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    for seed, name in enumerate(("my.txt", "better.txt", "new-field.txt")):
        Path(name).write_text("\n<|endoftext|>\n".join(stories(300, seed)))
    write_chats(Path("chats.jsonl"), conversations(150, 0))
    pairs = [{"prompt": "Who?", "chosen": story[:20], "rejected": "No."} for story in stories(60, 0)]
    write_rows(Path("pairs.jsonl"), pairs)
    if page == "lora.md":
        chats = tinyds.prep("chats.jsonl", out="first", chat=True, tokenizer=stock_model)
        chosen = {"model.pretrained": stock_model, "data.path": chats, "training.max_steps": 1}
        tinyds.export(tinyds.train(chosen | {"training.output_dir": "tuned"}).run, "instruct")
    for line in (line for block in blocks(ROOT / "docs/how-to" / page, "sh") for line in block.splitlines()):
        line = re.sub(r"(?<=steps=)(\d)\d+|(?<=step-)00000(\d)00", lambda long: long[1] or f"{long[2]:0>8}", line)
        line = line.replace("openai-community/gpt2", str(stock_model)).replace("spm:4096", "spm:300")
        _, *words = shlex.split(line.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "instruct"))
        if words[0] == "train":
            stated = ["max_steps"] * ("steps=" in line) + ["seq_len"] * (page in ("chat.md", "lora.md"))
            words += [each for each in REDUCED.split() if not any(key in each for key in stated)]
        assert cli(*words)[0] == 0, line
    assert list(Path("runs").glob("*/final"))


@pytest.mark.slow
def test_the_commands_that_clean_data_run_at_reduced_size(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ROOT / "docs/how-to/clean-data.md"
    Path("examples").symlink_to(ROOT / "examples")
    Path("filters.py").write_text(*blocks(page, "python"))
    item = "Which of these would a careful scientist measure first of all, and why?"
    write_rows(Path("arc_easy.jsonl"), [{"query": item, "choices": ["mass", "time"], "gold": 0}])
    Path("my.txt").write_text("\n<|endoftext|>\n".join([*stories(300, 0), "ã" * 40, "Click here. " * 40, item]))
    smaller = {"spm:4096": "spm:300", "373": "2", "649": "3", "736": "4", "350": "001", "save_steps=25": "save_steps=1"}
    for line in "".join(blocks(page, "sh")).splitlines():
        _, *words = shlex.split(re.sub("|".join(smaller), lambda found: smaller[found[0]], line))
        words = [word for word in words if "num_train_epochs" not in word]
        assert cli(*words, *REDUCED.split() * (words[0] == "train"))[0] == 0, line
    removed = json.loads(Path("data/clean/manifest.json").read_text())["removed"]
    assert [removed[reason] for reason in ("is_mostly_ascii", "is_varied", "contaminated")] == [1, 1, 1]


def test_the_manuals_losses_and_schedule_train(stock_model, data, tmp_path):
    _, *definitions = blocks(ROOT / "docs/how-to/own-loss.md", "python")
    (tmp_path / "mine.py").write_text("\n".join(definitions))
    for name, more in {"with_z_loss": {}, "MeanOfSequences": {}, "reverse_kl": {"loss.teacher": stock_model}}.items():
        own = {"loss.type": f"{tmp_path}/mine.py:{name}", "lr_scheduler_type": f"{tmp_path}/mine.py:inverse_root"}
        assert tinyds.train(settings(data, tmp_path / name, max_steps=1, **own, **more)).finished


def test_the_tutorials_commands_and_python_run_at_reduced_size(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("stories").mkdir()
    Path("stories/a.txt").write_text("\n<|endoftext|>\n".join(stories(300, 0)))
    page = (ROOT / "docs/tutorial.md").read_text().replace("spm:4096", "spm:300").replace(": 100,", ": 2,")
    ran = []
    for language, block in re.findall(r"^```(sh|python)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(block, {})
            continue
        for program, *words in map(shlex.split, block.splitlines()):
            if program == "torchrun":
                Job("train", *words[words.index("launch/train.py") + 1 :], *REDUCED.split(), ranks=2).succeed()
            else:
                assert cli(*words, *REDUCED.split() * (words[0] == "train"))[0] == 0, words
            ran.append(words[0])
    assert {"prep", "plan", "train", "generate", "eval", "export"} <= set(ran)
    assert {path.parent.name for path in Path("runs").glob("*/final")} == {"stories", "short"}


@pytest.mark.parametrize("has_real_launchers", [False, *slow(True)])
def test_the_readmes_commands_run_at_reduced_size(has_real_launchers, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("launch", "ds_configs"):
        Path(name).symlink_to(ROOT / name)
    Path("my.txt").write_text("\n<|endoftext|>\n".join(stories(300, 0)))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def commands(line):
        """A make target stands for its recipe, less the set-up."""
        if not line.startswith("make "):
            return [line]
        dry_run = [
            "make",
            "--no-print-directory",
            "-n",
            "-o",
            "setup",
            "-C",
            ROOT,
            "BIN=.",
            *shlex.split(line, True)[1:],
        ]
        recipe = subprocess.run(dry_run, capture_output=True, text=True, check=True).stdout
        return [command.removeprefix("./") for command in recipe.splitlines()]

    lines = [line for block in blocks(ROOT / "README.md", "sh") for line in block.splitlines()]
    ran = []
    for command in (command for line in lines for command in commands(line)):
        program, *words = shlex.split(re.sub(r"spm:\d+", "spm:300", command), comments=True)
        if {"train", "launch/train.py"} & set(words):
            words += [*REDUCED.split(), "training.global_batch_size=128"]  # which makes evaluating quick
        if program == "tinyds":
            assert cli(*words)[0] == 0, command
        elif program in ("deepspeed", "torchrun") and not has_real_launchers:
            Job("train", *words[words.index("launch/train.py") + 1 :], ranks=2).succeed()
        elif program in ("deepspeed", "torchrun"):
            launch = [program, "--master_addr=127.0.0.1", f"--master_port={free_port()}", *words]
            subprocess.run(launch, env=environment, check=True, timeout=TIMEOUT)
        else:
            assert program in ("source", "tensorboard") or "pytest" in words, command
        ran.append(program)
    assert {"tinyds", "deepspeed", "torchrun"} <= set(ran)
    assert {path.parent.name for path in Path("runs").glob("*/final")} == {"demo", "default", "fsdp", "mine"}
