"""Runs in object storage, on the real engines and a real S3 server. A machine is a cache folder of its own."""

import collections
import itertools
import json
import re
import shlex
import shutil

import pytest
from support import faults, runs
from support.faults import Fault
from support.jobs import ROOT, Job, wait_until
from support.runs import checkpoint, curve, saved_steps, start
from support.store import KEY_ID, SECRET, TOKEN, assert_always_resumable, whole_folders

import tinyds


def is_committed(store, step, prefix="run"):
    return f"{prefix}/checkpoints/step-{step:08}/checksums.sha256" in store.objects()


def assert_no_credentials(*texts):
    for text, secret in itertools.product(texts, (KEY_ID, SECRET, TOKEN)):
        assert secret.encode() not in (text if isinstance(text, bytes) else text.encode())


def test_a_machine_vanishes_during_an_upload_and_two_empty_ones_go_on(store, data, undisturbed, tmp_path):
    data_url, url = store.upload(data, "data"), f"{store.url}/runs/a"
    neighbours = {"runs/ab/checkpoints/step-00000002/checksums.sha256", "runs/a/notes.txt", "runs/a/b/config.yaml"}
    for key in neighbours:
        store.put(key, b"not this run's")

    def kill_in_step_4(method, key):
        if key.endswith("step-00000002/.tinyds-partial") and method == "DELETE":
            (tmp_path / "go").touch()
        if key.endswith("step-00000004/tokenizer.json"):
            first.processes[0].kill()

    store.spoil = kill_in_step_4
    held = [Fault("after a step", [3], faults.waits_for(tmp_path / "go")), Fault("after a step", [6], faults.hang)]
    first = start(data_url, url, faults=[store.machines("first", lease_seconds=3), *held], save_total_limit=1)
    assert first.wait().statuses == [-9], first.output
    assert "runs/a/checkpoints/step-00000004/model.safetensors" in store.objects()
    assert not is_committed(store, 4, "runs/a")

    statuses = itertools.cycle([503, None, None, None, 429, None, None, 500, None, None, None])
    store.spoil = lambda method, key: next(statuses)
    store.requests.clear()
    second = start(data_url, url, "z2", faults=[store.machines("left", "right")], save_total_limit=1).succeed()
    assert f"from {url}/checkpoints/step-00000002" in second.output
    assert f"{url}/final" in second.output and "damaged" not in second.output

    run = store.download("runs/a")
    assert curve(run) == pytest.approx(curve(undisturbed), abs=1e-4)
    runs.assert_each_step_once(run, 8)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-00000008"]
    assert not [*run.rglob(".tinyds-partial"), *run.glob(".tinyds-lease")]
    assert all(store.objects()[key] == b"not this run's" for key in neighbours)
    assert not neighbours & {key for _, key in store.requests}
    assert_always_resumable(store.history, "runs/a")
    fetched = collections.Counter(key for method, key in store.requests if method == "GET" and key.endswith(".npy"))
    assert fetched == {f"data/{path.name}": 2 for path in data.glob("*.npy")}
    assert not list(store.cache("right").rglob("step-00000008*"))
    cached = [path.read_bytes() for path in tmp_path.glob("cache-*/**/*") if path.is_file()]
    assert_no_credentials(first.output, second.output, *store.objects().values(), *cached)


def test_a_live_job_keeps_its_lease_and_stops_writing_once_it_has_lost_it(store, data):
    url, endless = f"{store.url}/run", {"max_steps": 10**6, "save_steps": 10**5, "eval_steps": 0}

    def training():
        job = start(data, url, faults=[store.machines("first")], **endless)
        wait_until(lambda: "tokens/s" in job.output, "a step")
        return job

    job = training()
    for machine in ("second", "first"):
        start(data, url, faults=[store.machines(machine)], **endless).fail(2, f"another job is training in {url}")
    store.put("run/STOP", b"")
    assert "the STOP file" in job.succeed().output
    assert len(whole_folders(store.objects("run/"))) == 1 and "STOP" not in store.objects("run/")

    job = training()
    store.put("run/.tinyds-lease", b'{"token": "another"}')
    before = store.objects()
    job.fail(1, f"lost its lease on {url}")
    assert store.objects() == before and "Paused" not in job.output


def test_training_outlasts_an_outage_and_is_not_finished_until_it_is_uploaded(store, data, undisturbed):
    url = f"{store.url}/run"
    store.spoil = lambda method, key: 503 if "step-0000000" in key else None
    job = start(data, url, faults=[store.machines("only", patience_seconds=0.1)])
    job.fail(1, "warning: cannot write", "503 (SlowDown)", "step 8/8", "the upload is not complete")
    assert "Finished" not in job.output and not whole_folders(store.objects("run/"))
    assert_no_credentials(job.output)

    store.spoil = lambda method, key: None
    again = start(data, url, faults=[store.machines("only")]).succeed()
    assert "already finished" in again.output and "Waiting" not in again.output
    run = store.download("run")
    assert curve(run) == curve(undisturbed) and saved_steps(run) == [2, 4, 6, 8]
    assert_always_resumable(store.history, "run")


def test_the_store_wins_over_a_stale_mirror_and_damage_follows_the_local_rules(store, data, undisturbed):
    url, machine = f"{store.url}/run", [store.machines("only")]
    assert (
        f"saved in {url}/checkpoints/step-00000006" in start(data, url, faults=machine, stop_at_step=6).succeed().output
    )

    store.delete("run/")
    assert "resuming" not in start(data, url, faults=machine, stop_at_step=1).succeed().output
    assert saved_steps(store.download("run")) == [1]

    store.delete("run/")  # as if the run had gone on elsewhere
    store.upload(undisturbed, "run")
    weights = "run/checkpoints/step-00000008/model.safetensors"
    damaged = store.objects()[weights][:-1] + b"!"
    store.put(weights, damaged)
    store.requests.clear()
    output = start(data, url, faults=machine, max_steps=10).succeed().output
    assert f"{store.url}/{weights} does not match" in output and f"from {url}/checkpoints/step-00000006" in output
    assert ("GET", "run/checkpoints/step-00000004/model.safetensors") not in store.requests
    run = store.download("run")
    assert (run / "checkpoints/step-00000008.damaged/model.safetensors").read_bytes() == damaged
    assert (checkpoint(run, 4) / "model.safetensors").is_file() and saved_steps(run) == [2, 4, 6, 8, 10]
    kept = (run / "final-step-00000008/model.safetensors").read_bytes()
    assert kept == (undisturbed / "final/model.safetensors").read_bytes()
    assert json.loads((run / "train_results.json").read_text())["step"] == 10
    runs.assert_each_step_once(run, 10)


def test_logs_settings_and_results_that_are_damaged_in_the_cache_do_not_replace_the_stores(store, data):
    url, machine = f"{store.url}/run", [store.machines("only")]
    start(data, url, faults=machine, max_steps=4).succeed()
    before = store.objects("run/")
    run = next(store.cache("only").glob("outputs/**/metrics.jsonl")).parent
    damaged = [run / "config.yaml", run / "metrics.jsonl", *run.glob("*_results.json"), *run.glob("tensorboard/*")]
    for path in damaged:
        path.write_bytes(re.sub(rb"(?<=\d\.)\d", b"0", path.read_bytes()) + b" " * path.name.endswith("json"))
    assert "already finished" in start(data, url, faults=machine, max_steps=4).succeed().output
    after = store.objects("run/")
    for path in damaged:
        name = str(path.relative_to(run))
        assert after[name] == before[name] == path.read_bytes()


@pytest.mark.parametrize("answers", [1, 99])
def test_a_404_for_a_listed_object_changes_nothing(answers, store, data, undisturbed):
    url, weights, gets = store.upload(undisturbed, "run"), "step-00000008/model.safetensors", itertools.count()
    before = store.objects("run/checkpoints/")
    store.spoil = lambda method, key: 404 if key.endswith(weights) and next(gets) < answers else None
    job = start(data, url, faults=[store.machines("only", patience_seconds=5)])
    job.succeed() if answers == 1 else job.fail(1, "lists it, but answered 404")
    assert store.objects("run/checkpoints/") == before


def test_a_run_whose_stored_checkpoints_are_gone_is_refused_and_the_caches_copies_are_kept(store, data):
    url, machine = f"{store.url}/run", [store.machines("only")]
    start(data, url, faults=machine, stop_at_step=2).succeed()
    log = store.objects()["run/metrics.jsonl"]
    store.delete("run/checkpoints/")
    start(data, url, faults=machine).fail(2, "--allow lost-checkpoints")
    assert store.objects()["run/metrics.jsonl"] == log and list(store.cache("only").glob("unsent/**/model.safetensors"))


def test_pruning_keeps_the_objects_that_somebody_added(store, data, undisturbed):
    url, name = store.upload(undisturbed, "run"), "model-00001-of-00002.safetensors"
    store.put(f"run/checkpoints/step-00000002/{name}", b"mine")
    start(data, url, faults=[store.machines("only")], max_steps=9, save_total_limit=1).succeed()
    run = store.download("run")
    assert 2 not in saved_steps(run) and (run / "checkpoints/step-00000002.leftovers" / name).read_bytes() == b"mine"


@pytest.mark.parametrize("verb", ["PUT", "DELETE", "GET"])
def test_access_is_checked_before_training(verb, store, data, cli):
    store.spoil = lambda method, key: 403 if method == verb else None
    status, output, errors = cli("train", *runs.words(runs.settings(data, f"{store.url}/run")))
    assert status == 2 and "403 (AccessDenied)" in errors and "AWS_ACCESS_KEY_ID" in errors and not output
    assert_no_credentials(errors)


def test_a_prefix_that_holds_other_files_is_left_alone(store, data, cli):
    store.put("run/config.yaml", b"mine")
    status, _, errors = cli("train", *runs.words(runs.settings(data, f"{store.url}/run")))
    assert status == 2 and f"{store.url}/run is not a tinyds run" in errors
    assert store.objects() == {"run/config.yaml": b"mine"}


def test_the_commands_open_urls_as_they_do_folders(store, data, undisturbed, stock_model, cli, tmp_path):
    data_url, url = store.upload(data, "data"), store.upload(undisturbed, "run")
    stock_url = store.upload(stock_model, "stock")

    def results(*words):
        status, output, errors = cli(*words)
        assert status == 0, errors
        assert str(store.cache("here")) not in output
        return output

    plan = json.loads(results("plan", "--json", *runs.words(runs.settings(data_url, url))))
    assert plan["steps_done"] == 8
    assert plan["data_cache_bytes"] == sum(path.stat().st_size for path in data.glob("*.npy"))
    assert results("generate", url, "--seed", 1) == results("generate", undisturbed, "--seed", 1)
    assert [key for _, key in store.requests if key.endswith(".safetensors")] == ["run/final/model.safetensors"]

    step = "checkpoints/step-00000004"
    for stored, local in [(f"{url}/{step}", undisturbed / step), (stock_url, stock_model)]:
        theirs = json.loads(results("eval", local, "--json", "--data", data))
        assert json.loads(results("eval", stored, "--json", "--data", data_url)) == theirs | {"model": stored}
    for stored, local in [(data_url, data), (f"{url}/{step}", undisturbed / step), (f"{url}/", undisturbed)]:
        assert results("inspect", stored) == results("inspect", local).replace(str(local), stored.rstrip("/"))
    results("export", url, "--best", "--out", tmp_path / "export")
    assert (tmp_path / "export/model.safetensors").is_file()
    assert {method for method, _ in store.requests} == {"GET", "HEAD"}

    store.delete("run/")
    for missing, message in [(url, "does not exist"), (store.url, "is something else")]:
        status, _, errors = cli("generate", missing)
        assert status == 2 and f"{missing} {message}" in errors


def test_a_run_may_start_from_urls_and_records_them(store, data, other_data, undisturbed):
    parent = store.upload(undisturbed, "parent")
    mixture = {store.upload(data, "data"): 3, str(other_data): 1}
    changes = {"model": {"model.pretrained": parent}, "data.eval_path": store.upload(other_data, "more/held-out")}
    for machine, stop in (("first", 1), ("second", 2)):
        job = start(mixture, f"{store.url}/run", faults=[store.machines(machine)], stop_at_step=stop, **changes)
        assert "model.pretrained was" not in job.succeed().output
        store.delete("parent/final/")  # which a resume does not need
    run = store.download("run")
    assert "eval/loss/held-out" in runs.rows(run)[0] and saved_steps(run) == [1, 2]
    assert f"pretrained: {parent}/final" in (run / "config.yaml").read_text()
    assert "cache-of" not in (checkpoint(run, 2) / "trainer_state.json").read_text()


@pytest.mark.slow
def test_a_diverged_runs_way_back_works_on_another_machine(store, data):
    url = f"{store.url}/run"
    poison = faults.poisoned_steps(*range(6, 9))
    job = start(data, url, faults=[store.machines("first"), poison], max_skipped_steps=3).fail(3, "diverged")
    _, *command = shlex.split(job.output.splitlines()[-1])
    assert command[:3] == ["train", "--config", f"{url}/config.yaml"]
    output = Job(*command, faults=[store.machines("second")]).succeed().output
    assert f"from {url}/checkpoints/step-00000004" in output
    assert "final/" in whole_folders(store.objects("run-retry/"))


@pytest.mark.slow
def test_a_users_own_model_is_opened_and_trained_further_from_its_url(store, data):
    def train(out, machine, model, **changes):
        return start(data, f"{store.url}/{out}", faults=[store.machines(machine)], model=model, **changes).succeed()

    train("parent", "first", {"model.module": f"{ROOT}/examples/encoder_lm.py:EncoderLM"}, max_steps=2)
    further = {"model.pretrained": f"{store.url}/parent", "model.trust_remote_code": True}
    train("run", "second", further, stop_at_step=1)
    assert "step-00000001" in train("run", "third", further, max_steps=2).output
    loss = json.loads(store.objects()["run/eval_results.json"])["loss"]
    assert tinyds.evaluate(f"{store.url}/run", trust_remote_code=True)["loss"] == pytest.approx(loss, abs=1e-4)


@pytest.mark.slow
def test_deleting_the_cache_under_a_job_deletes_nothing_in_the_store(store, data, tmp_path):
    hold = Fault("after a step", [3], faults.waits_for(tmp_path / "go"))
    job = start(data, f"{store.url}/run", faults=[store.machines("only"), hold])
    wait_until(
        lambda: is_committed(store, 2) and not any(".tinyds-partial" in key for key in store.objects()), "an upload"
    )
    shutil.rmtree(store.cache("only"), ignore_errors=True)
    (tmp_path / "go").touch()
    job.fail(1, "was deleted")
    assert whole_folders(store.objects("run/")) == ["checkpoints/step-00000002/"]


@pytest.mark.slow
def test_a_run_survives_a_kill_after_any_number_of_writes_on_any_engine(store, data, undisturbed):
    """Each job is a new set of empty machines, and gets a few more writes than the one before."""
    url, data_url = f"{store.url}/run", store.upload(data, "data")
    layouts = itertools.cycle([("fsdp", "ab"), ("single", "a"), ("z3", "abc"), ("ddp", "aa"), ("z1", "ab")])
    for attempt, allowed in enumerate(range(5, 200, 4)):
        (engine, nodes), writes = next(layouts), itertools.count()
        machines = store.machines(*(f"{node}{attempt}" for node in nodes), lease_seconds=2)
        job = start(data_url, url, engine, len(nodes), [machines], save_total_limit=1)

        def kill(method, key, job=job, writes=writes, allowed=allowed):
            if method in ("PUT", "DELETE") and "lease" not in key and next(writes) == allowed:
                for process in job.processes:
                    process.kill()

        store.spoil = kill
        if set(job.wait().statuses) == {0}:
            break
        assert "error" not in job.output and "damaged" not in job.output, job.output
    assert attempt > 4
    run = store.download("run")
    assert curve(run) == pytest.approx(curve(undisturbed), abs=1e-4)
    runs.assert_each_step_once(run, 8)
    assert_always_resumable(store.history, "run")
    assert not list(run.rglob(".tinyds-partial"))
    assert tinyds.evaluate(url)["loss"] == pytest.approx(tinyds.evaluate(undisturbed)["loss"], abs=1e-4)
