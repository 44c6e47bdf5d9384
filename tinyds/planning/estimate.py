"""What a plan will need on disk, and what about it looks unwise."""

import math
import shutil

from tinyds.core.formatting import size
from tinyds.planning.checks import rounds_its_alibi_bias
from tinyds.planning.plan import Plan
from tinyds.runs.run_folder import RunFolder

MANY_EPOCHS = 4  # past about this many passes, repeated data is worth much less than new data


def checkpoint_bytes(plan: Plan) -> int:
    return plan.workload.state.weights + plan.workload.state.moments


def disk_bytes(plan: Plan) -> int:
    """The run's most disk: the checkpoints that are kept, the best, the one being written, and the final model."""
    steps = plan.steps - plan.start.position.step
    checkpoints = math.ceil(steps / (plan.training.save_steps or plan.steps))
    if plan.training.save_total_limit:
        checkpoints = min(checkpoints, plan.training.save_total_limit + 2)
    if plan.training.keep_steps:
        checkpoints += steps // plan.training.keep_steps
    return checkpoints * checkpoint_bytes(plan) + plan.workload.state.weights


def data_cache_bytes(plan: Plan) -> int:
    """The disk that each node needs for the data that is in object storage."""
    streams = [(folder, split) for folder in plan.data.corpus.folders for split in folder.shards]
    streams += [(stream.folder, stream.split) for stream in plan.data.held_out.values()]
    return sum(
        folder.mirror.objects[shard.file].size
        for folder, split in streams
        if folder.mirror
        for shard in folder.manifest.splits[split].shards
    )


def warnings_about(plan: Plan) -> list[str]:
    schedule, found = plan.schedule, []
    if schedule.warmup_steps > plan.steps and schedule.lr_scheduler_type != "constant":
        found.append(
            f"the warmup of {schedule.warmup_steps:,} steps is longer than the run of {plan.steps:,}, so the "
            "learning rate never reaches its peak. Lower training.warmup_steps."
        )
    if plan.training.precision == "bf16" and rounds_its_alibi_bias(plan.model):
        found.append(
            f"{plan.model.name} rounds its ALiBi bias to bf16, which blurs attention late in a long sequence. Use "
            "model.model_type=mpt, or training.precision=fp32."
        )
    corpus = plan.data.corpus
    starts = plan.start.position.starts(corpus.identity(), plan.data.seq_len).values()
    for stream, weight, start in zip(corpus.train, corpus.weights, starts, strict=True):
        taken = start.taken + plan.epochs * plan.data.samples * weight / sum(corpus.weights)
        passes = taken / stream.samples(plan.data.seq_len)
        if passes > MANY_EPOCHS:
            found.append(
                f"the run makes {passes:,.1f} passes (epochs) over {stream.folder.path}, so the model may memorize "
                "it. Pack more text, or shorten the run."
            )
    run = RunFolder(plan.training.output_dir)
    nearest = next(path for path in (run.path.absolute(), *run.path.absolute().parents) if path.exists())
    needed = disk_bytes(plan) - len(run.checkpoints.steps()) * checkpoint_bytes(plan)
    if needed > (free := shutil.disk_usage(nearest).free):
        found.append(
            f"checkpoints need {size(needed)} of disk, and {nearest} has {size(free)} free. Free some, or lower "
            "training.save_total_limit."
        )
    return found
