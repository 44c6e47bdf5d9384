"""Check and measure this machine's GPU. With none, the same stages run at a small size on the CPU."""

import argparse
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from benchmarks.card.runner import OUT_OF_TIME, Runner
from benchmarks.card.stage import Context, Figures, Stage
from tinyds.config.layer import parse_overrides
from tinyds.config.resolve import load_config
from tinyds.core.console import say
from tinyds.core.errors import UserError, cause_of
from tinyds.core.files import write_json
from tinyds.core.formatting import counted

_ENGINES = ("single", "ddp", "fsdp", "z1", "z2", "z3", "z2_offload", "z3_offload")
_PREPARE = Stage("prepare", "device:prepare")
_BYTES_FOR_A_CHECK = 10e9  # on the device, and on the host
_SHARE_FOR_CHECKS = 0.45  # of the time, at the most. The rest is for the timed stages
_CLOSING_SECONDS = 2  # kept back for ending the processes and removing the scratch folder
_MOST_MINUTES = 24 * 60


def stages_for(ranks: int) -> list[Stage]:
    return [
        *(
            Stage(f"numerics {path}, heads of {width}", "numerics:against_stock", (width, path))
            for path in ("causal", "FlexAttention", "fallback")
            for width in (64, 128)
        ),
        *(
            Stage(f"engine {engine}", "engines:with_a_resume", (engine,), 1 if engine == "single" else ranks)
            for engine in _ENGINES
        ),
        Stage("speed gpt2-124m", "speed:beside_a_plain_loop", ("gpt2-124m", None), is_timed=True),
        Stage("speed fast, depth 12", "speed:beside_a_plain_loop", ("fast", 12), is_timed=True),
        Stage("speed fast, depth 20", "speed:beside_a_plain_loop", ("fast", 20), is_timed=True),
    ]


class _Report:
    """The JSON file. It is whole at any moment, and a stage that has not ended yet counts as failed."""

    def __init__(self, path: Path, stages: Sequence[Stage]) -> None:
        self.path = path
        self.records = {stage.name: {"name": stage.name, "passed": False, "error": "not finished"} for stage in stages}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._write()
        except OSError as error:
            raise UserError(f"cannot write {path}: {cause_of(error)}. Give --out another file.") from error

    @property
    def machine(self) -> Figures:
        return self.records[_PREPARE.name]

    def add(self, record: Figures) -> None:
        self.records[record["name"]] = record
        self._write()
        verdict = "passed" if record["passed"] else "FAILED"
        remarks = "; ".join(record[key] for key in ("error", "summary") if key in record)
        say(f"{verdict}  {record['name']:<36} {record['seconds']:4.0f} s  {remarks}")

    def _write(self) -> None:
        passed = all(record["passed"] for record in self.records.values())
        stages = list(self.records.values())
        write_json(self.path, {"device": self.machine.get("device"), "passed": passed, "stages": stages})


def main(arguments: Sequence[str]) -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser("python -m benchmarks card", description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="key=value", help="for every run, as training.precision=fp16")
    parser.add_argument("--minutes", type=float, default=10, metavar="M", help="end within this time (default: 10)")
    parser.add_argument("--out", type=Path, default="runs/card.json", metavar="FILE", help="default: %(default)s")
    parser.add_argument("--only", action="append", metavar="TEXT", help="run the stages with this in their names")
    args = parser.parse_intermixed_args(arguments)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(number, signal.default_int_handler)
    try:
        if not 0 < args.minutes <= _MOST_MINUTES:
            raise UserError(f"--minutes must be above 0, and at most {_MOST_MINUTES:,}.")
        stated = parse_overrides(args.settings)
        load_config(overrides=stated)  # so that a mistake in them is named once, and at once
        report = _Report(args.out, [_PREPARE, *_chosen(stages_for(ranks=1), args.only)])
        _run(report, stated, args.only, deadline=started + 60 * args.minutes - _CLOSING_SECONDS)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        say("Stopped.")
    return _conclude(report)


def _chosen(stages: list[Stage], texts: Sequence[str] | None) -> list[Stage]:
    def matching(text: str) -> list[Stage]:
        if found := [stage for stage in stages if text.lower() in stage.name.lower()]:
            return found
        raise UserError(f"no stage has {text!r} in its name. They are: {'; '.join(stage.name for stage in stages)}.")

    wanted = {stage for text in texts or [""] for stage in matching(text)}
    return [stage for stage in stages if stage in wanted]


def _run(report: _Report, stated: Figures, only: Sequence[str] | None, deadline: float) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory(prefix="tinyds-card-", ignore_cleanup_errors=True) as scratch:
        runner = Runner(Context(Path(scratch), stated), deadline)
        try:
            for record in runner.run([_PREPARE], at_once=1):
                report.add(record)
            gpus = report.machine.get("gpus")
            if gpus == 0:
                runner.import_only_once()
            stages = _chosen(stages_for(ranks=1 if gpus == 1 else 2), only)
            checks = [stage for stage in stages if not stage.is_timed]
            timed = [stage for stage in stages if stage.is_timed]
            for record in runner.run(checks, _checks_at_once(report.machine), _SHARE_FOR_CHECKS if timed else 1):
                report.add(record)
            for record in runner.run(timed, at_once=1):
                report.add(record)
        finally:
            runner.stop()


def _checks_at_once(machine: Figures) -> int:
    """A check spends most of its time compiling, on the host."""
    memory_bytes = min(machine.get("memory_bytes", 0), psutil.virtual_memory().available)
    return max(1, min((os.cpu_count() or 1) // 2, math.floor(memory_bytes / _BYTES_FOR_A_CHECK)))


def _conclude(report: _Report) -> int:
    records = report.records.values()
    failed = [record for record in records if not record["passed"]]
    say(f"\n{len(records) - len(failed)} of {counted(len(records), 'stage')} passed. The figures are in {report.path}.")
    if any(record["error"] == OUT_OF_TIME for record in failed):
        say("To give a stage more time, raise --minutes, or choose it with --only.")
    if report.machine.get("gpus") == 0:
        say("There is no GPU here, so the stages ran at a small size on the CPU, and show nothing about a GPU.")
    return 1 if failed else 0
