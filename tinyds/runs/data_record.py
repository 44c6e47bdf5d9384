"""data_order.json: all that decides which samples a run's steps get. It is there before the first checkpoint is."""

from pydantic import BaseModel

from tinyds.data.order import DataPosition
from tinyds.runs.state import Ancestor, TrainerState

DATA_RECORD = "data_order.json"


class DataRecord(BaseModel):
    path: str | dict[str, float]  # as in data.path
    working_directory: str = ""  # which any relative path was in
    fingerprints: list[str]
    removed: list[dict[str, int]] = []  # what prep left out of each source
    seed: int
    seq_len: int
    global_batch_size: int
    mask_documents: bool
    max_steps: int
    left_out_steps: list[int]  # with those of the runs that it is a branch of, and those still to come
    position: DataPosition
    lineage: list[Ancestor]

    @classmethod
    def of(cls, state: TrainerState) -> "DataRecord":
        """What a checkpoint knows of it."""
        settings, progress = state.settings, state.progress
        to_come = [step for step in settings["training.skip_steps"] if step > progress.step]
        return cls(
            path=settings["data.path"],
            fingerprints=[fingerprint for fingerprint, _ in state.data],
            seed=settings["training.seed"],
            seq_len=settings["data.seq_len"],
            global_batch_size=settings["training.global_batch_size"],
            mask_documents=settings["data.mask_documents"],
            max_steps=settings["training.max_steps"],
            left_out_steps=progress.left_out_steps + to_come,
            position=state.position,
            lineage=state.lineage,
        )
