"""A seeded state machine for the two rules of object storage, on real jobs and a real S3 server.

Only a decision to prune deletes a stored object, and work that has not been uploaded is never deleted. Each action is
a job that meets some trouble, or some harm to a machine's cache. Both rules are checked after every one.
"""

import contextlib
import hashlib
import itertools
import os
import random
import re
import shutil

import pytest
from support.cases import slow
from support.runs import start
from support.store import whole_folders

KEEP_STEPS = 3
MACHINES = ("first", "second")
SPOILT = b"spoilt"


def delete_the_cache(cache, draw):
    shutil.rmtree(cache, ignore_errors=True)


def delete_the_stamps(cache, draw):
    shutil.rmtree(cache / "stamps", ignore_errors=True)


def delete_a_checkpoint(cache, draw):
    for folder in some_of([*cache.glob("outputs/**/step-*"), *cache.glob("outputs/**/final")], draw):
        shutil.rmtree(folder, ignore_errors=True)


def cut_files(cache, draw):
    for path in some_of([path for path in cache.glob("outputs/**/*") if path.is_file()], draw):
        os.truncate(path, path.stat().st_size // 2)


def spoil_files(cache, draw):
    logs = [path for path in cache.glob("outputs/**/*") if path.is_file() and "step-" not in str(path)]
    for path in some_of(logs, draw):
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(SPOILT)


def change_permissions(cache, draw):
    for path in cache.rglob("*"):
        path.chmod(path.stat().st_mode | 0o060)


HARMS = (delete_the_cache, delete_the_stamps, delete_a_checkpoint, cut_files, spoil_files, change_permissions)
TROUBLES = ("none", "kill", "404s", "503s", "outage", "harm", "refused")


def some_of(paths, draw):
    return draw.sample(sorted(paths), min(len(paths), draw.randint(1, 4)))


def step_of(folder):
    found = re.fullmatch(r"checkpoints/step-(\d+)/", folder)
    return int(found[1]) if found else 0


def is_whole(marker):
    entries = [line.partition("  ") for line in marker.read_text().splitlines()]
    files = [(checksum, marker.with_name(name or "?")) for checksum, _, name in entries]
    return any(path.name == "trainer_state.json" for _, path in files) and all(
        path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == checksum for checksum, path in files
    )


class Model:
    """What the store must hold, by all that it has ever held."""

    def __init__(self, store, data, seed):
        self.store, self.data, self.draw = store, data, random.Random(seed)
        self.kept = {}  # the commit marker of each kept checkpoint that the store has had whole
        self.finals = set()
        self.logged = set()  # the steps of the log that a stored checkpoint stands on
        self.files = {}  # the logs, settings and results, as the store last had them
        self.newest = 0
        self.goal = 6

    def act(self):
        machine = self.draw.choices(MACHINES, [3, 1])[0]
        if self.draw.random() < 0.35:
            self.draw.choice(HARMS)(self.store.cache(machine), self.draw)
        else:
            self.run_job(machine, self.draw.choice(TROUBLES))
        self.check_the_store()

    def run_job(self, machine, trouble):
        draw, cache = random.Random(self.draw.random()), self.store.cache(machine)
        if f'"step": {self.goal},'.encode() in self.store.objects().get("run/train_results.json", b""):
            self.goal += 6
        pause, onset, requests = self.newest + draw.randint(1, 5), draw.randint(1, 70), itertools.count()
        work_before = self.kept_work_in(cache)

        def spoil(method, key):
            number = next(requests)
            if trouble == "kill" and number == onset:
                job.processes[0].kill()
            if trouble == "harm" and number == onset:
                with contextlib.suppress(FileNotFoundError):  # the job is at work there
                    draw.choice(HARMS)(cache, draw)
            if trouble == "outage" and number >= onset:
                return 503
            if trouble in ("404s", "503s") and draw.random() < 0.15:
                return int(trouble[:3]) if trouble == "503s" or (method == "GET" and key) else None
            return None

        job = start(
            self.data,
            f"{self.store.url}/run",
            faults=[self.store.machines(machine, lease_seconds=1, patience_seconds=0.1 if trouble != "none" else 60)],
            max_steps=self.goal,
            stop_at_step=pause,
            seed=7 if trouble == "refused" and self.newest else 42,
            **{"save_steps": 1, "keep_steps": KEEP_STEPS, "save_total_limit": 1, "eval_steps": 0},
        )
        self.store.spoil = spoil
        job.wait()
        self.store.spoil = lambda method, key: None
        print(f"--- {machine}, {trouble} at {onset}: {job.statuses}\n{job.output}")
        assert trouble != "none" or job.statuses == [0]
        assert ("Traceback" not in job.output and "set aside as" not in job.output) or trouble == "harm"

        stored = self.store.objects("run/")
        if reported := re.search(r"(?:Paused at step|Finished) (\d+)", job.output):
            assert f"checkpoints/step-{int(reported[1]):08}/" in whole_folders(stored)
        if trouble != "harm":
            assert work_before <= {*stored.values(), *self.kept_work_in(cache)}

    def kept_work_in(self, cache):
        markers = cache.rglob("step-" + "[0-9]" * 8 + "/checksums.sha256")
        return {
            marker.read_bytes()
            for marker in markers
            if int(marker.parent.name[5:]) % KEEP_STEPS == 0 and is_whole(marker)
        }

    def check_the_store(self):
        """Go through every state that it has been in."""
        for state in self.store.history:
            run = {key.removeprefix("run/"): content for key, content in state.items()}
            markers = {folder: run[f"{folder}checksums.sha256"] for folder in whole_folders(run)}
            assert self.kept.items() <= markers.items()
            assert self.finals <= {marker for folder, marker in markers.items() if folder.startswith("final")}
            assert max(map(step_of, markers), default=0) >= self.newest
            assert "train_results.json" not in run or "final/" in markers
            logged = {int(step) for step in re.findall(rb'{"step": (\d+),[^{]*}\n', run.get("metrics.jsonl", b""))}
            assert self.logged <= logged
            self.logged = {step for step in logged if step <= max(map(step_of, markers), default=0)}
            self.kept |= {
                name: marker for name, marker in markers.items() if step_of(name) and not step_of(name) % KEEP_STEPS
            }
            self.finals |= {markers["final/"]} if "final/" in markers else set()
            self.newest = max(map(step_of, markers), default=0)
            self.check_the_files({name: content for name, content in run.items() if "step-" not in name})
        self.store.history.clear()

    def check_the_files(self, files):
        """Damage to the cache may reach what is new in a log, and never what the store already had."""
        for name in files.keys() & self.files.keys() - {".tinyds-lease", ".tinyds-run"}:
            if name.startswith("tensorboard/"):
                assert files[name].startswith(self.files[name])
            elif name != "metrics.jsonl":  # whose rows are checked above
                assert SPOILT not in files[name] or SPOILT in self.files[name]
        self.files = files


@pytest.mark.parametrize(("seed", "actions"), [(0, 10), *slow(*((seed, 25) for seed in range(1, 41)))])
def test_nothing_that_was_stored_or_is_still_to_be_is_ever_lost(seed, actions, store, data):
    model = Model(store, data, seed)
    for _ in range(actions):
        model.act()
    for machine in MACHINES:
        model.run_job(machine, "none")
        model.check_the_store()
    assert model.newest
