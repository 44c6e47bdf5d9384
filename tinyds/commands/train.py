"""Train a model. The same command resumes an unfinished run, on any engine and number of ranks."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tinyds.commands import options
from tinyds.config.resolve import load_config
from tinyds.run.result import TrainResult
from tinyds.run.stopping import Interruptions

add_arguments = options.add_settings


def run(args: argparse.Namespace) -> None:
    train(options.overrides_from(args), config=args.config, ds_config=args.ds_config)


def train(
    settings: Mapping[str, Any] | None = None,
    *,
    config: str | Path | Sequence[str | Path] = (),
    ds_config: str | Path | None = None,
) -> TrainResult:
    """Train, or resume. `settings` holds dotted keys, or sections as in YAML, and overrides the files."""
    interruptions = Interruptions()
    with interruptions.catching_signals():
        loaded = load_config([config] if isinstance(config, str | Path) else config, ds_config, settings)
        training = loaded.settings.training
        with options.ranks_joined(training.verbose) as world:
            from tinyds.run.plan import make_plan
            from tinyds.run.session import run_session
            from tinyds.ship import hub

            plan = make_plan(loaded, world.device, world.size, world.local_size)
            name = training.hub_model_id or Path(training.output_dir).resolve().name
            repository = training.push_to_hub and world.on_leader(lambda: hub.writable_repository(name))
            result = run_session(plan, world, interruptions)
    if repository and result.finished and world.leads:
        from tinyds.ship.export import export_and_push

        with options.quiet_libraries(training.verbose):
            export_and_push(result.run, repository, training.hub_private_repo)
    return result
