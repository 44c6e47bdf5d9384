"""Mistakes, help, plan, inspect, the Python API and what TensorBoard is given."""

import inspect
import json
import pkgutil
import re
import shutil
import subprocess
import sys

import pytest
from pytest import approx
from support import reference
from support.jobs import Job
from support.runs import assert_each_step_once, checkpoint, curve, flip_a_byte, rows, settings, start, stories, words
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data
from transformers import AutoModelForCausalLM

import tinyds
from tinyds.cli import main
from tinyds.config.schema import described
from tinyds.tracking.tensorboard import TensorBoardLog


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"data.path": "nowhere"}, "make prep"),
        ({"max_stepz": 1}, "Did you mean training.max_steps"),
        ({"model.hiden_size": 1}, "Did you mean hidden_size"),
        ({"global_batch_size": 7}, "cannot be split over 2 ranks"),
        ({"global_batch_size": 4000}, "too few for one batch"),
        ({"data.seq_len": 2000}, "longer than the model's context"),
        ({"model": {"model.model_type": "bloom"}, "data.mask_documents": True}, "would ignore data.mask_documents"),
    ],
)
def test_a_mistake_gets_one_message_from_all_ranks_and_leaves_nothing(change, phrase, data, tmp_path):
    start(data, tmp_path / "run", "fsdp", **change).fail(2, phrase)
    assert not (tmp_path / "run").exists()


def test_a_wrong_command_or_flag_suggests_the_right_one(cli):
    assert cli("trian") == (2, "", "error: there is no command trian. Did you mean train? See `tinyds --help`.\n")
    Job("train", "--dsconfig", "z2", ranks=2).fail(2, "Did you mean --ds_config")


@pytest.mark.parametrize(
    ("typed", "phrase"),
    [
        ("plan --max-steps 5", "training.max_steps=VALUE"),
        ("generate MODEL Once", "--prompt"),
        ("plan data.path={data}x", "Did you mean {data}?"),
        ("plan data.path={data} model.n_layer=2", "Did you mean num_hidden_layers?"),
    ],
)
def test_a_habit_from_elsewhere_or_a_typo_gets_the_remedy(typed, phrase, data, undisturbed, cli):
    status, _, errors = cli(*(word.format(data=data, run=undisturbed) for word in typed.split()))
    assert status == 2 and phrase.format(data=data) in errors


def test_help_lists_every_setting_and_imports_no_slow_library():
    script = "import sys, atexit, tinyds.cli; atexit.register(lambda: print(*sys.modules)); tinyds.cli.main()"
    done = subprocess.run([sys.executable, "-c", script, "train", "--help"], capture_output=True, text=True, check=True)
    assert not {"torch", "transformers", "deepspeed", "datasets"} & set(done.stdout.splitlines()[-1].split())
    for setting in described():
        assert setting.meaning and f"{setting.key}=" in done.stdout and setting.meaning in " ".join(done.stdout.split())


def test_plan_foretells_the_run(data, undisturbed, tmp_path, cli):
    status, output, _ = cli("plan", *words(settings(data, tmp_path / "run")), "--world-size", 3, "--json")
    plan, model = json.loads(output), AutoModelForCausalLM.from_pretrained(undisturbed / "final")
    assert status == 0 and not (tmp_path / "run").exists()
    assert plan["parameters"] == model.num_parameters()
    assert plan["non_embedding_parameters"] == model.num_parameters(exclude_embeddings=True)
    assert (plan["steps"], plan["global_batch_size"], plan["gradient_accumulation_steps"]) == (8, 12, 2)
    rates = curve(undisturbed, "train/learning_rate")
    assert plan["learning_rate"] == {"start": rates[0], "peak": max(rates), "end": rates[-1]}
    assert plan["tokens"] == curve(undisturbed, "train/tokens_seen")[-1]
    written = sum(path.stat().st_size for path in undisturbed.rglob("*.safetensors"))
    assert plan["disk_bytes"] == approx(written, rel=0.1)
    origins = {key: plan["settings"][f"training.{key}"]["from"] for key in ("max_steps", "seed", "engine")}
    assert origins == {"max_steps": "the command line", "seed": "default", "engine": "derived"}


def test_plan_warns_of_what_looks_unwise(data, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(9, 9, 0))
    status, output, errors = cli("plan", *words(settings(data, tmp_path, max_steps=500, warmup_steps=600)))
    assert status == 0 and "memory per rank" in output
    assert all(phrase in errors for phrase in ("longer than the run", "passes", "of disk"))


def test_plan_sizes_a_job_that_train_would_refuse_and_says_why(data, finished, cli):
    def planned(*arguments):
        status, output, _ = cli("plan", *arguments, "--json")
        assert status == 0
        return json.loads(output)

    assert planned(*words(settings(data, finished, max_steps=10)))["steps_done"] == 8
    plan = planned("--config", "gpt2-124m", f"data.path={data}", "data.seq_len=32", f"training.output_dir={finished}")
    assert (plan["steps_done"], plan["global_batch_size"]) == (0, 512)  # and not the 12 of the run in that folder
    assert "model.model_type was llama, and is now gpt2" in plan["warnings"][-1]
    plan = planned(*words(settings(data, finished / "new", global_batch_size=4000)))
    assert "too few for one batch" in plan["warnings"][-1]


def test_inspect_decodes_packed_data_and_checks_it(data, tmp_path, cli):
    facts = json.loads(cli("inspect", data, "--json", "--blocks", 3)[1])
    assert facts["splits"]["train"]["tokens"] == len(reference.tokens_of(data)) and facts["damage"] == []
    decoded = "".join("|".join(block) for block in facts["decoded_blocks"])
    assert "|" in decoded and "|".join(stories(150, 0)).startswith(decoded)
    assert "<< end of document >>" in cli("inspect", data, "--blocks", 3)[1]
    flip_a_byte(shutil.copytree(data, tmp_path / "data") / "test-00000.npy")
    status, output, _ = cli("inspect", tmp_path / "data")
    assert status == 1 and "test-00000.npy has changed" in output


def test_inspect_shows_a_runs_progress_and_which_checkpoints_are_intact(finished, cli):
    flip_a_byte(checkpoint(finished, 4) / "model.safetensors")
    facts = json.loads(cli("inspect", finished, "--json")[1])
    assert (facts["step"], facts["finished"], facts["best_eval_loss"]) == (8, True, min(curve(finished, "eval/loss")))
    assert [bool(each["damage"]) for each in facts["checkpoints"]] == [False, True, False, False]
    assert cli("inspect", finished)[1].count("DAMAGED") == 1
    assert "step 6 of 8" in cli("inspect", checkpoint(finished, 6))[1]


def test_inspect_compares_runs_by_what_differs(data, undisturbed, tmp_path, cli):
    tinyds.train(settings(data, tmp_path, learning_rate=0.02))
    table = cli("inspect", undisturbed, tmp_path)[1]
    assert [line.split() for line in table.splitlines() if "training." in line] == [
        ["training.learning_rate", "0.01", "0.02"]
    ]
    assert f"{curve(tmp_path, 'eval/loss')[-1]:.4f}" in table


@pytest.mark.slow
def test_the_api_can_train_twice_in_one_process_on_any_engine(data, undisturbed, tmp_path):
    for number, (engine, ds_config) in enumerate(
        [("zero", "z3"), ("fsdp", None), ("zero", None), ("zero", "z3"), ("ddp", None)]
    ):
        result = tinyds.train(settings(data, tmp_path / str(number), engine=engine, save_steps=0), ds_config=ds_config)
        assert result.results["eval"]["loss"] == approx(curve(undisturbed, "eval/loss")[-1], abs=1e-4)


def test_the_public_names_stay():
    assert all(callable(getattr(tinyds, name)) for name in tinyds.__all__)
    assert sorted(tinyds.__all__) == [
        "Callback",
        "Event",
        "SweepResult",
        "TinydsError",
        "TrainResult",
        "UserError",
        "evaluate",
        "export",
        "generate",
        "prep",
        "sweep",
        "train",
    ]


def test_no_module_has_the_name_of_a_public_function():
    """Importing such a module would put it in the function's place."""
    assert not {module.name for module in pkgutil.iter_modules(tinyds.__path__)} & set(tinyds.__all__)


def test_the_apis_errors_name_arguments_and_the_commands_name_flags(cli):
    for call, command, argument, flag in (
        (lambda: tinyds.generate("m", top_k=-1), ("generate", "m", "--top-k=-1"), "`top_k`", "--top-k"),
        (lambda: tinyds.evaluate("m", seq_len=0), ("eval", "m", "--seq-len", 0), "`seq_len`", "--seq-len"),
        (lambda: tinyds.prep(block_size=0), ("prep", "--block-size", 0), "`block_size`", "--block-size"),
    ):
        with pytest.raises(tinyds.UserError, match=f"^{argument} "):
            call()
        assert cli(*command)[2].startswith(f"error: {flag} ")


def test_a_printed_command_and_the_users_own_text_keep_their_flags_in_python(data, tmp_path):
    grid = {"training.seed": [0]}
    with pytest.raises(tinyds.UserError, match="tinyds prep YOUR_TEXT --out DIR"):
        tinyds.sweep({"data.path": str(tmp_path / "missing")}, grid=grid, out=tmp_path / "sweep")
    with pytest.raises(tinyds.UserError, match="my --out"):
        tinyds.prep(tmp_path / "my --out", tokenizer=data / "tokenizer", out=tmp_path / "packed")
    with pytest.raises(tinyds.UserError, match="Did you mean block_size"):
        tinyds.prep(blocksize=8)


@pytest.mark.parametrize(
    ("command", "function"), {"prep": "prep", "eval": "evaluate", "generate": "generate", "export": "export"}.items()
)
def test_each_argument_of_a_function_is_a_flag_of_its_command(command, function, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = set(re.findall(r"^  --([a-z-]+)", capsys.readouterr().out, re.MULTILINE)) - {"json"}
    arguments = inspect.signature(getattr(tinyds, function)).parameters.keys() - {"model", "sources", "on_text"}
    assert flags == {name.replace("_", "-") for name in arguments}


def test_tensorboard_reads_a_resumed_run_in_order_when_the_first_machines_clock_was_ahead(data, tmp_path):
    tinyds.train(settings(data, tmp_path, stop_at_step=3))
    (first,) = (tmp_path / "tensorboard").iterdir()
    first.rename(first.with_name("events.out.tfevents.9000000000.tinyds"))  # in the first release's form
    tinyds.train(settings(data, tmp_path))
    assert_each_step_once(tmp_path, 8)


def test_tensorboard_holds_one_run_with_the_metrics_text_and_hparams(undisturbed):
    assert [path.parent.name for path in undisturbed.rglob("*tfevents*")] == ["tensorboard"]
    board = EventAccumulator(str(undisturbed / "tensorboard"), {"tensors": 0}).Reload()
    tags = {tag for row in rows(undisturbed) for tag in row} - {"step"}
    assert set(board.PluginTagToContent("scalars")) == tags
    assert [event.tensor_proto.float_val[0] for event in board.Tensors("train/loss")] == approx(curve(undisturbed))
    assert tags >= {"eval/bits_per_byte", "train/zero_grad_fraction", "perf/peak_memory_mb", "perf/save_wait_seconds"}
    assert "perf/mfu" not in tags
    assert set(board.PluginTagToContent("text")) == {"config", "samples"} and board.PluginTagToContent("custom_scalars")
    assert [event.step for event in board.Tensors("samples")] == [4, 8]
    session = board.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert parse_session_start_info_plugin_data(session).hparams["learning_rate"].number_value == 0.01


@pytest.mark.parametrize(
    "text", ["<h1>big</h1> **bold** [a](b)", "```\n# title\n````\n<img src=x>", "~~~\n| a |\n|---|"]
)
def test_a_sample_stays_text_in_tensorboard(text, tmp_path):
    board = TensorBoardLog(tmp_path, 0)
    board.samples(1, [text, text])
    board.close()
    (event,) = EventAccumulator(str(tmp_path)).Reload().Tensors("samples")
    escaped = text.replace("<", "&lt;").replace(">", "&gt;")
    assert markdown_to_safe_html(event.tensor_proto.string_val[0]) == "\n".join(
        [f"<pre><code>{escaped}\n</code></pre>"] * 2
    )


@pytest.mark.slow
def test_profile_steps_writes_a_trace_of_those_steps(data, tmp_path):
    tinyds.train(settings(data, tmp_path, max_steps=4, profile_steps=[2, 3]))
    names = {
        event.get("name", "") for event in json.loads(next((tmp_path / "profile").iterdir()).read_text())["traceEvents"]
    }
    assert {name for name in names if name.startswith("step ")} == {"step 2", "step 3"} and "aten::mm" in names
