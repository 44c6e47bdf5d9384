"""`make check-gpu` runs on a bare machine, tells right from wrong, and outlives a stage that does not."""

import json
import re
import subprocess
import sys
import textwrap

import pytest
from support.cases import slow
from support.jobs import ROOT
from support.rented import IMAGE, RentedMachine, with_requirements

from benchmarks import wheels
from benchmarks.card import command


@pytest.fixture(scope="module")
def rented(tmp_path_factory):
    machine = RentedMachine(tmp_path_factory.mktemp("rented"))
    machine.bring_wheels()
    return machine


def stages_in(path):
    return {stage["name"]: stage for stage in json.loads(path.read_text())["stages"]}


ONE_OF_EACH_KIND = "--only 'fallback, heads of 128' --only z3_offload --only 'depth 12'"


@pytest.mark.parametrize(("arguments", "count"), slow((ONE_OF_EACH_KIND, 1 + 3), ("", 1 + 6 + 8 + 3)))
def test_the_stages_pass_on_a_machine_that_has_only_the_wheels(arguments, count, rented):
    """If an import fails here, make it lazy, or add its package to `wheels.PACKAGES`."""
    result = rented.run("make", "check-gpu", f"ARGS={arguments}")
    assert result.returncode == 0 and "show nothing about a GPU" in result.stdout, result.stdout + result.stderr
    report = rented.checkout / "runs/card.json"
    assert json.loads(report.read_text())["device"] == "CPU"
    stages = stages_in(report)
    assert len(stages) == count and all(stage["passed"] for stage in stages.values())
    assert stages["numerics fallback, heads of 128"]["attention"] == ["SDPA's flash kernel"]
    assert stages["engine z3_offload"]["ranks"] == 2 and len(stages["engine z3_offload"]["losses"]) == 5
    speed = stages["speed fast, depth 12"]
    assert len(speed["kernels"]) == 20 and speed["gradient_accumulation_steps"] > 1
    assert speed["speed_up"] == speed["tokens_per_second"] / speed["baseline"]["tokens_per_second"]


@pytest.mark.slow
def test_the_gpu_tests_collect_there_too(rented):
    result = rented.run("make", "test-gpu", "ARGS=--collect-only -p no:cacheprovider")
    assert result.returncode == 0 and "test_on_a_gpu_each_engine" in result.stdout, result.stdout + result.stderr


def test_the_wheels_are_all_that_training_requires_beyond_the_image():
    in_the_image = with_requirements(IMAGE, but=wheels.PACKAGES)
    assert with_requirements(["deepspeed", "ijson", "ruamel.yaml", "xopen"]).keys() - in_the_image.keys() == set(
        wheels.PACKAGES
    )
    assert all(f"`{name}`" in (ROOT / "docs/how-to/first-gpu-run.md").read_text() for name in IMAGE)


def test_without_the_wheels_it_says_how_to_get_them(tmp_path):
    result = RentedMachine(tmp_path).run("python", "-m", "benchmarks", "card")
    assert result.returncode == 2 and "make wheels" in result.stderr and "Traceback" not in result.stderr


def card_with(mistakes, tmp_path, *arguments):
    """Run the command, with some code planted in each of its processes. Returns its status and its stages."""
    script, out = tmp_path / "card.py", tmp_path / "card.json"
    script.write_text(
        f"import sys; sys.path.insert(0, {str(ROOT)!r})\n"
        "from benchmarks.card import command, runner\n"
        f"{textwrap.dedent(mistakes)}\n"
        "if __name__ == '__main__':\n"
        "    sys.exit(command.main(sys.argv[1:]))\n"
    )
    result = subprocess.run([sys.executable, script, "--out", out, *arguments], cwd=ROOT)
    return result.returncode, stages_in(out)


@pytest.mark.slow
def test_a_wrong_mask_and_a_resume_without_moments_fail_their_stages(tmp_path):
    mistakes = """
        if __name__ != "__main__":
            from tinyds.data.loader import Batcher
            from tinyds.engines.base import Engine

            make, restore = Batcher.__init__, Engine.restore
            Batcher.__init__ = lambda self, rows, width, _, *a, **k: make(self, rows, width, None, *a, **k)
            Engine.restore = lambda self, state: restore(self, (each for each in state if each[1] is None))
    """
    only = ["--only=causal, heads of 64", "--only=fallback, heads of 64", "--only=engine single"]
    status, stages = card_with(mistakes, tmp_path, *only)
    assert status == 1 and [stage["passed"] for stage in stages.values()] == [True, True, False, False], stages
    assert "differs from the plain loop" in stages["engine single"]["error"]
    assert re.search("the loss is|the gradient of", stages["numerics fallback, heads of 64"]["error"])


def test_a_stage_that_crashes_raises_or_hangs_costs_only_itself(tmp_path):
    stand_ins = """
        import contextlib, json, multiprocessing, os, time
        from benchmarks.card.stage import Stage

        def crashes(context):
            yield {"so_far": 1}
            os.abort()

        def raises(context):
            print("last words", flush=True)
            yield 1 / 0

        def hangs(context):
            yield time.sleep(1000)

        def reads_the_report(context):
            seen = ["not finished"]
            while "not finished" in seen:  # the last stage's record is written while this one starts
                seen = [stage["error"] for stage in json.load(open(sys.argv[2]))["stages"][1:4]]
            yield {"seen": seen}

        def prepare(context):
            yield {}

        # So that a stage starts at once.
        multiprocessing.get_context = lambda _, forks=multiprocessing.get_context("fork"): forks
        runner.quiet_libraries = contextlib.nullcontext

        sys.modules["benchmarks.card.device"] = sys.modules[__name__]
        names = ["crashes", "raises", "hangs", *["reads_the_report"] * 3]
        command.stages_for = lambda ranks: [Stage(f"{n} {name}", f"device:{name}") for n, name in enumerate(names)]
    """
    status, stages = card_with(stand_ins, tmp_path, "--minutes=0.4")
    _, crashed, raised, hung, last, *_ = stages.values()
    assert status == 1 and crashed["so_far"] == 1 and "last words" in raised["output"] and last["passed"]
    assert "in crashes" in str(crashed["output"]) and "in hangs" in str(hung["output"])
    errors = ["a process ended with status -6", "ZeroDivisionError: division by zero", "out of time"]
    assert last["seen"] == errors == [stage["error"] for stage in (crashed, raised, hung)]


def test_with_no_time_every_stage_is_still_listed(tmp_path):
    status, stages = card_with("", tmp_path, "--minutes=0.01")
    assert status == 1 and len(stages) == 18 and {stage["error"] for stage in stages.values()} == {"out of time"}


@pytest.mark.parametrize(
    ("argument", "phrase"),
    [
        ("--minutes=0", "--minutes must be above 0"),
        ("--minutes=nan", "--minutes must be above 0"),
        ("--only=zero", "engine z2"),
        ("training.precison=fp16", "training.precision"),
        (f"--out={ROOT}/README.md/card.json", "Give --out another file"),
    ],
)
def test_a_mistake_in_the_arguments_is_named_before_any_stage(argument, phrase, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert command.main([f"--out={tmp_path}/card.json", argument]) == 2
    assert phrase in capsys.readouterr().err and not list(tmp_path.iterdir())
