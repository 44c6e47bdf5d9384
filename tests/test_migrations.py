"""What each release stored is read as today's format. test_released_examples.py resumes the same examples."""

import json
import shutil
from pathlib import Path

import pytest

from tinyds import migrations
from tinyds.data.manifest import read_manifest
from tinyds.preprocess.folder import StagingState
from tinyds.runs.checkpoint import Checkpoint
from tinyds.runs.run_folder import RunFolder
from tinyds.runs.state import FORMAT_VERSION, TrainerState

STORED = Path(__file__).parent / "stored"
STATES = sorted(STORED.rglob("trainer_state.json"))
(FIRST_STATE,) = (STORED / "format-1").rglob("trainer_state.json")


@pytest.mark.parametrize("path", STATES, ids=lambda path: str(path.relative_to(STORED).parents[2]))
def test_a_stored_trainer_state_loses_nothing_and_is_upgraded_once(path):
    stored, state = json.loads(path.read_text()), Checkpoint(path.parent).state()
    upgraded = json.loads(state.model_dump_json())
    assert state.format_version == FORMAT_VERSION
    assert {key: upgraded["settings"][key] for key in stored["settings"]} == stored["settings"]
    assert (upgraded["settings"]["loss.z_loss"], upgraded["model"]) == (0, stored["model"])
    assert stored["progress"]["eval_losses"] == upgraded["progress"]["eval_losses"]
    assert migrations.upgrade_trainer_state(upgraded) == upgraded


def first_state(settings=(), **fields):
    stored = json.loads(FIRST_STATE.read_text()) | fields
    stored["settings"] |= dict(settings)
    return TrainerState.model_validate(migrations.upgrade_trainer_state(stored))


def test_the_first_releases_fractions_become_whole_steps():
    fractions = {"training.max_steps": 100, "training.warmup_steps": 0.07, "training.decay_steps": 0.255}
    settings = first_state(fractions).settings
    assert (settings["training.warmup_steps"], settings["training.decay_steps"]) == (7, 26)


def test_the_first_releases_losses_on_a_mixture_are_ranked_only_among_themselves():
    progress = first_state(data=[["a", 0.5], ["b", 0.5]], progress={"step": 6, "eval_losses": {"3": 2.0}}).progress
    last = {"loss": 2.5, "tokens": 640}
    assert migrations.upgrade_final_validation(last, {"step": 6}, progress.eval_tokens)["tokens"] == 0
    assert migrations.upgrade_final_validation(last, {"step": 6, "lineage": []}, progress.eval_tokens) == last
    assert progress.eval_tokens == {3: 0}


def test_the_first_releases_manifest_gets_its_tokenizers_checksums():
    folder = STORED / "format-1/data"
    recorded = json.loads((folder / "prep.json").read_text())["tokenizer_sha256"]
    assert recorded and read_manifest(folder).tokenizer_sha256 == recorded


@pytest.mark.parametrize("comment", ["", "# the rate that worked\n"])
@pytest.mark.parametrize("example", ["format-1/run", "a46079c/muon"])
def test_a_config_with_no_checksums_is_replaced_and_kept_if_it_has_a_comment(example, comment, tmp_path):
    run = RunFolder(shutil.copytree(STORED / example, tmp_path / "run"))
    text = run.config.read_text() + comment
    run.config.write_text(text)
    run.record_settings({"training.seed": 1}, None)
    kept = [path.read_text() for path in run.path.glob("config.edited.*")]
    assert kept == ([text] if comment else []) and not run.ds_config.exists()


def test_a_released_preps_place_in_a_dataset_is_not_trusted():
    stored = json.loads((STORED / "a46079c/half-packed/.prep-partial/checkpoint.json").read_text())
    upgraded = migrations.upgrade_staging_state(stored | {"bookmark": {"file": 3}})
    state = StagingState.model_validate(upgraded)
    assert state.is_unconfirmed and state.cursor is None and state.batches == 8
