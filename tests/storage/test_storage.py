"""The mirror, the lease and packed data in object storage, against a real S3 server."""

import hashlib
import io
import itertools
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import runs
from support.store import KEY_ID, SECRET, TOKEN, whole_folders

import tinyds
from tinyds import UserError
from tinyds.data.packed import PackedFolder
from tinyds.runs.run_folder import SettingsFiles
from tinyds.runs.stored import RunOutput
from tinyds.storage import lease
from tinyds.storage.bucket import PART_BYTES, Bucket, StoreError
from tinyds.storage.lease import Lease, LeaseLost
from tinyds.storage.mirror import fetch_matching
from tinyds.storage.output import StoredOutput
from tinyds.storage.urls import StorageUrl


def bucket_at(store, prefix="run"):
    return Bucket(StorageUrl.parse(f"{store.url}/{prefix}"))


def save(output, step, content=b"weights"):
    partial = output.path / f"checkpoints/step-{step:08}.partial"
    partial.mkdir(parents=True)
    (partial / "model.safetensors").write_bytes(content)
    (partial / "config.json").write_bytes(content)
    checksum = hashlib.sha256(content).hexdigest()
    (partial / "checksums.sha256").write_text(f"{checksum}  model.safetensors\n{checksum}  config.json\n")
    return partial.rename(partial.with_suffix(""))


def output_at(store, said=None):
    say = print if said is None else said.append
    return StoredOutput(StorageUrl.parse(f"{store.url}/run"), RunOutput(), say, say)


def test_of_jobs_that_start_together_one_gets_the_lease(store, monkeypatch):
    monkeypatch.setattr(Lease, "_probe", lambda self: None)
    everybody_has_looked = threading.Barrier(4)
    looks = itertools.count()

    def wait_for_the_others(method, key):
        if method == "PUT" and next(looks) < 4:
            everybody_has_looked.wait(60)

    def gets_it(_):
        try:
            Lease(bucket_at(store)).acquire(None, "in use", print)
        except UserError:
            return False
        return True

    store.spoil = wait_for_the_others
    assert sorted(ThreadPoolExecutor(4).map(gets_it, range(4))) == [False, False, False, True]


def test_a_dead_jobs_lease_is_waited_out_and_that_job_can_write_no_more(store, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.5)
    monkeypatch.setattr(Lease, "_probe", lambda self: None)  # or a slow machine would find it dead already
    said, dead, successor = [], Lease(bucket_at(store)), Lease(bucket_at(store))
    dead.acquire(None, "in use", said.append)
    successor.acquire(None, "in use", said.append)
    assert len(said) == 1 and "Waiting up to" in said[0]
    successor.release()
    with pytest.raises(LeaseLost):
        dead.confirm()
    assert store.objects() == {}


def test_a_large_file_goes_in_parts_and_never_appears_if_it_is_called_off(store, tmp_path):
    content = bytes(range(256)) * (PART_BYTES // 256 + 1)

    def loses_the_lease():
        raise LeaseLost("lost")

    with pytest.raises(LeaseLost):
        bucket_at(store).upload("large", io.BytesIO(content).read, len(content), loses_the_lease)
    assert store.objects() == {}
    etag = bucket_at(store).upload("large", io.BytesIO(content).read, len(content), lambda: None)
    assert bucket_at(store).download("large", tmp_path / "large") == etag
    assert (tmp_path / "large").read_bytes() == content


def test_a_checkpoint_that_is_pruned_during_its_upload_still_arrives_whole(store):
    output = output_at(store)

    def prune(method, key):
        if key.endswith("step-00000001/.tinyds-partial") and first.exists():
            save(output, 2)
            shutil.rmtree(first)

    with output.opened("in use"):
        first = save(output, 1)
        store.spoil = prune
        output.wait()
        assert whole_folders(store.objects("run/")) == ["checkpoints/step-00000001/"]
    assert whole_folders(store.objects("run/")) == ["checkpoints/step-00000001/", "checkpoints/step-00000002/"]


def test_results_that_are_written_during_an_upload_wait_for_what_they_vouch_for(store):
    output = output_at(store)

    def finish(method, key):
        if key.endswith("step-00000001/model.safetensors"):
            save(output, 2).rename(output.path / "final")
            (output.path / "train_results.json").write_text("{}")

    with output.opened("in use"):
        save(output, 1)
        store.spoil = finish
        output.wait()
        assert "run/train_results.json" not in store.objects()
    assert "run/train_results.json" in store.objects()


def test_an_outage_is_reported_once_and_so_is_its_end(store, monkeypatch):
    monkeypatch.setattr("tinyds.storage.bucket.RETRY_SECONDS", 0.05)
    monkeypatch.setattr("tinyds.storage.output.RETRY_PAUSE_SECONDS", 0)
    said, refusals = [], itertools.count()
    output = output_at(store, said)
    with output.opened("in use"):
        store.spoil = lambda method, key: 403 if "model" in key and next(refusals) < 3 else None
        save(output, 1)
    assert ["403" in said[0], "Waiting" in said[1], "is back" in said[2], len(said)] == [True, True, True, 3]
    assert whole_folders(store.objects("run/"))


def killed_with_unsent_work(store):
    """Leave step 1 in the store, and step 2 only in the cache."""
    with pytest.raises(KeyboardInterrupt), (dead := output_at(store)).opened("in use"):
        save(dead, 1)
        dead.wait()
        save(dead, 2, b"unsent")
        raise KeyboardInterrupt
    store.delete("run/.tinyds-lease")


@pytest.mark.parametrize("meanwhile", ["a failed retry", "an idle job elsewhere", "no stamps"])
def test_unsent_work_is_uploaded_while_it_continues_the_store(meanwhile, store, monkeypatch):
    killed_with_unsent_work(store)
    with monkeypatch.context() as patch:
        if meanwhile == "a failed retry":
            store.spoil = lambda method, key: None if ".tinyds-" in key else 403
            with pytest.raises(UserError), output_at(store).opened("in use"):
                pass
            store.spoil = lambda method, key: None
        elif meanwhile == "an idle job elsewhere":
            patch.setenv("TINYDS_CACHE", str(store.cache("another")))
            with output_at(store).opened("in use"):
                pass
        else:
            shutil.rmtree(store.cache("here") / "stamps")
    with output_at(store).opened("in use"):
        assert store.objects()["run/checkpoints/step-00000002/model.safetensors"] == b"unsent"


def test_unsent_work_is_set_aside_once_the_run_has_gone_on_elsewhere(store, monkeypatch):
    killed_with_unsent_work(store)
    with monkeypatch.context() as patch:
        patch.setenv("TINYDS_CACHE", str(store.cache("another")))
        with (elsewhere := output_at(store)).opened("in use"):
            save(elsewhere, 2, b"theirs")
    before, said = store.objects(), []
    with (output := output_at(store, said)).opened("in use"):
        assert (output.path / "checkpoints/step-00000002/config.json").read_bytes() == b"theirs"
    aside = Path(said[0].rpartition("They are in ")[2].removesuffix("."))
    assert [path.read_bytes() for path in aside.rglob("model.safetensors")] == [b"unsent"]
    assert store.objects() == before


@pytest.mark.parametrize("harm", [shutil.rmtree, lambda folder: (folder / "model.safetensors").write_bytes(b"w")])
def test_a_checkpoint_that_is_harmed_before_its_upload_is_not_reported_as_stored(harm, store):
    with pytest.raises(tinyds.TinydsError, match="step-00000001 was deleted or changed"):  # noqa: SIM117
        with (output := output_at(store)).opened("in use"), output.store():  # which holds the upload back
            folder = save(output, 1)
            output.upload_soon("checkpoints/step-00000001/")
            harm(folder)
    assert not whole_folders(store.objects())


def test_the_stores_log_keeps_its_rows_when_the_cache_loses_them(store):
    rows = [f'{{"step": {step}, "train/loss": 1.5}}\n' for step in range(1, 7)]
    with (output := output_at(store)).opened("in use"):
        (output.path / "metrics.jsonl").write_text("".join(rows[:4]))
        save(output, 4)
        output.wait()
        (output.path / "metrics.jsonl").write_text("".join([rows[0], rows[1][:9], *rows[4:]]))
    assert store.objects()["run/metrics.jsonl"].decode() == "".join(rows)


def test_a_jobs_own_uploads_outlast_damage_to_its_cache_before_any_checkpoint(store):
    rows = [f'{{"step": {step}, "train/loss": 1.5}}\n' for step in range(1, 7)]
    with (output := output_at(store)).opened("in use"):
        (output.path / "trackers").mkdir()
        (output.path / "trackers/wandb.json").write_text('{"id": "a"}')
        (output.path / "metrics.jsonl").write_text("".join(rows[:4]))
        SettingsFiles(output.path / "config.yaml", output.path / "ds_config.json").write("a: 1\n", "")
        output.wait()
        before = store.objects("run/")
        (output.path / "trackers/wandb.json").write_text("{}")
        (output.path / "metrics.jsonl").write_text("".join(rows[4:]))
        (output.path / "config.yaml").write_bytes(before["config.yaml"] + b"\0\0")
    after = store.objects("run/")
    assert after["metrics.jsonl"].decode() == "".join(rows)
    assert all(after[name] == before[name] for name in ("config.yaml", "trackers/wandb.json"))


def test_each_jobs_settings_reach_the_store_with_no_warning(store):
    said = []
    for job, ds_config in enumerate(['{"stage": 2}', '{"stage": 1}', "", '{"stage": 3}']):
        with (output := output_at(store, said)).opened("in use"):
            (output.path / ".tinyds-run").write_text(f"job {job}")
            SettingsFiles(output.path / "config.yaml", output.path / "ds_config.json").write(f"a: {job}\n", ds_config)
        assert store.objects("run/").get("ds_config.json", b"").decode() == ds_config
        assert store.objects("run/")["config.yaml"].endswith(f"a: {job}\n".encode())
    assert not said


def test_a_slow_part_that_fails_is_tried_again(store, monkeypatch):
    monkeypatch.setattr("tinyds.storage.bucket.RETRY_SECONDS", 0.1)
    content, puts = bytes(PART_BYTES + 1), itertools.count()
    store.spoil = lambda method, key: (time.sleep(0.3) or 503) if method == "PUT" and next(puts) == 0 else None
    bucket_at(store).upload("large", io.BytesIO(content).read, len(content), lambda: None)
    assert store.objects() == {"run/large": content}


@pytest.mark.parametrize("answer", [None, 501])
def test_a_store_with_no_conditional_writes_is_refused_by_name(answer, store, monkeypatch):
    def without_conditions(environ):
        conditions = [environ.pop(name, None) for name in ("HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH")]
        return answer if any(conditions) else None

    monkeypatch.setattr("tinyds.storage.bucket.RETRY_SECONDS", 0.05)
    store.vet = without_conditions
    with pytest.raises(UserError, match="--allow no-conditional-writes"), output_at(store).opened("in use"):
        pass
    assert store.objects() == {}
    with (output := output_at(store)).opened("in use", ["no-conditional-writes"]):
        save(output, 1)
    with output_at(store).opened("in use"):  # a run that has begun goes on
        assert whole_folders(store.objects())


def test_a_skewed_clock_is_named(store, cli):
    store.spoil = lambda method, key: (403, "RequestTimeTooSkewed")
    for command in (["inspect", f"{store.url}/run"], ["plan", "--config", f"{store.url}/a.yaml"]):
        status, _, errors = cli(*command)
        assert status == 2 and "clock" in errors and "AWS_ACCESS_KEY_ID" not in errors


@pytest.mark.parametrize("profile", ["default", "lab"])
def test_a_profile_gives_the_keys_the_region_and_the_endpoint(profile, store, tmp_path, monkeypatch):
    endpoint, signatures = store.environment("here")["AWS_ENDPOINT_URL"], []
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text(f"[{profile}]\naws_access_key_id = mine\naws_secret_access_key = hush\n")
    (tmp_path / ".aws/config").write_text(f"[profile {profile}]\nregion = eu-west-2\nendpoint_url = {endpoint}\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name)
    monkeypatch.delenv("AWS_SHARED_CREDENTIALS_FILE")
    monkeypatch.delenv("AWS_CONFIG_FILE")
    if profile != "default":
        monkeypatch.setenv("AWS_PROFILE", profile)
    with monkeypatch.context() as patch:  # no request is made while the endpoint is only the profile's
        patch.delenv("AWS_ENDPOINT_URL")
        assert bucket_at(store)._client().config["endpoint"] == endpoint
    store.vet = lambda environ: signatures.append(environ["HTTP_AUTHORIZATION"])
    bucket_at(store).listing()
    assert re.search(r"Credential=mine/\d+/eu-west-2/", signatures[0])


@pytest.mark.parametrize("key", ["corpus/../../../../../escaped.txt", "corpus//escaped.txt", "corpus/./escaped.txt"])
def test_no_key_leads_out_of_the_mirror(key, store, tmp_path):
    store.put("corpus/a.txt", b"a")
    store.put(key, b"b")
    with pytest.raises(UserError, match=r"escaped\.txt', which no file can be named"):
        fetch_matching(StorageUrl.parse(f"{store.url}/corpus"))
    assert not list(tmp_path.parent.rglob("escaped.txt"))


@pytest.mark.parametrize("url", ["s3://me:hush/hush@bucket/a", "az://bucket/a?sv=1&sig=hush", "https://me:hush@host/a"])
def test_credentials_in_a_url_are_refused_and_never_repeated(url, store, cli):
    settings = ["data.path", "data.eval_path", "model.pretrained", "model.config", "training.output_dir"]
    commands = [["train", f"{key}={url}"] for key in settings] + [["train", "--config", url], ["train", url]]
    commands += [["train", f"data.path={{'{url}': 1}}"], ["prep", url], ["prep", "--out", url]]
    for command in [*commands, ["inspect", url], ["generate", url], ["export", "model", "--out", url]]:
        status, output, errors = cli(*command)
        assert status == 2 and "hush" not in output + errors, command
    assert not store.requests


def test_missing_credentials_and_buckets_are_named(store, cli, monkeypatch):
    status, _, errors = cli("inspect", "s3://no-such-bucket/run")
    assert status == 2 and "NoSuchBucket" in errors
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    status, _, errors = cli("inspect", f"{store.url}/run")
    assert status == 2 and "no credentials" in errors and not store.requests


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_each_scheme_uses_its_own_variables_and_quotes_none(scheme, store, monkeypatch):
    monkeypatch.setattr("tinyds.storage.bucket.RETRY_SECONDS", 0.05)
    store.spoil = lambda method, key: 500
    with pytest.raises(StoreError, match=f"cannot list {scheme}://{store.name}/run: the store answered 500") as caught:
        Bucket(StorageUrl.parse(f"{scheme}://{store.name}/run")).listing()
    assert caught.value.exit_status == 1 and not re.search(f"{KEY_ID}|{SECRET}|{TOKEN}", str(caught.value))


def test_shards_are_verified_and_a_cached_one_gives_way_to_the_stores(store, data, other_data):
    url, expected = store.upload(data, "data"), PackedFolder(data).stream("train").read(0, 100).tolist()

    def tokens():
        folder = PackedFolder(url)
        folder.fetch("train")
        return folder.stream("train").read(0, 100).tolist()

    assert tokens() == tokens() == expected
    assert [key for _, key in store.requests if key.endswith(".npy")] == ["data/train-00000.npy"]
    runs.flip_a_byte(next(store.cache("here").rglob("train-00000.npy")))
    assert tokens() == expected

    store.delete("data/")
    with pytest.raises(UserError, match=f"no packed data in {url}"):
        tokens()
    store.upload(other_data, "data")
    assert tokens() == PackedFolder(other_data).stream("train").read(0, 100).tolist()
    store.put("data/train-00000.npy", store.objects()["data/train-00000.npy"][:-1] + b"!")
    with pytest.raises(UserError, match=r"train-00000\.npy has changed since it was packed"):
        tokens()


def test_a_cache_that_is_too_small_says_what_it_needs(store, data, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(1, 1, 0))
    with pytest.raises(tinyds.TinydsError, match=r"needs .* of disk, .* set TINYDS_CACHE"):
        PackedFolder(store.upload(data, "data"))


def test_prep_reads_and_writes_urls_as_it_does_folders(store, data, cli, tmp_path, monkeypatch):
    corpus = tmp_path / "corpus"
    (corpus / "more").mkdir(parents=True)
    for seed, name in enumerate(["a b+é%20.jsonl", "c.jsonl", "more/d.jsonl"]):
        runs.write_jsonl(corpus / name, runs.stories(20, seed))
    source, tokenizer = store.upload(corpus, "text"), store.upload(data / "tokenizer", "tokenizer")
    store.put("text/more/", b"")  # as a console makes for a folder
    store.put("text-of-others/e.jsonl", b"{")
    for number, part in enumerate(["/c.jsonl", "/*.jsonl", "/**/d.*", ""]):
        local = tinyds.prep(f"{corpus}{part}", out=tmp_path / f"local-{number}", tokenizer=data / "tokenizer")
        out = tinyds.prep(f"{source}{part}", out=f"{store.url}/packed/{number}", tokenizer=tokenizer)
        assert out == f"{store.url}/packed/{number}"
        expected = {str(path.relative_to(local)): path.read_bytes() for path in local.rglob("[!.]*.*")}
        assert store.objects(f"packed/{number}/") == expected

    def prep(*words):
        status, output, errors = cli("prep", "--tokenizer", tokenizer, *words)
        return status, output + errors

    monkeypatch.setenv("TINYDS_CACHE", str(store.cache("another")))
    assert f"{out} is up to date" in prep(source, "--out", out)[1]
    store.delete("text/c.jsonl")
    store.put("packed/3/notes.txt", b"mine")
    for words, message in [
        ([source, "--out", out], f"{out} already holds packed data, and the input changed"),
        ([source, "--out", source], "both a source and --out"),
        ([source, "--out", f"{store.url}/text-of-others"], "files that prep did not write, such as e.jsonl"),
        ([f"{source}/*.txt", "--out", out], f"no object or folder matches {source}/*.txt"),
        ([f"{store.url}/text-of-others", "--out", tmp_path / "x"], f"{store.url}/text-of-others/e.jsonl"),
    ]:
        status, text = prep(*words)
        assert status == 2 and message in text

    store.history.clear()
    assert prep(source, "--out", out, "--overwrite")[0] == 0
    before, after = (state["packed/3/manifest.json"] for state in (store.history[0], store.history[-1]))
    assert before != after and store.objects()["packed/3/notes.txt"] == b"mine"
    for state in store.history:  # wherever it had been cut off, a manifest would have had its own shards
        if manifest := state.get("packed/3/manifest.json"):
            assert hashlib.sha256(state["packed/3/train-00000.npy"]).hexdigest().encode() in manifest
