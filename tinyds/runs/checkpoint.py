"""One checkpoint: a `transformers` folder in fp32, with optimizer state, trainer state and checksums beside it."""

import contextlib
import json
from collections.abc import Collection, Iterator
from pathlib import Path

import torch
from safetensors import safe_open

from tinyds import migrations
from tinyds.core.errors import UserError
from tinyds.core.files import inside, unused_path
from tinyds.runs.checksums import CHECKSUMS, Damaged, damage_to, fetch_missing, read_checksums
from tinyds.runs.state import FORMAT_VERSION, TrainerState

STATE = "trainer_state.json"
OPTIMIZER_PREFIX = "optimizer"


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path

    def state(self) -> TrainerState:
        """Read and verify the trainer state. That costs little, unlike verifying the tensors."""
        self._refuse_newer_format()
        if problem := damage_to(self.path, STATE, self._checksums()[STATE]):
            raise Damaged(problem)
        try:
            fields = json.loads((self.path / STATE).read_bytes())
            return TrainerState.model_validate(migrations.upgrade_trainer_state(fields))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Damaged(f"{self.path / STATE} is not a trainer state") from error

    def damage(self, rank: int = 0, ranks: int = 1) -> list[str]:
        """Verify this rank's share of the files, and say what is wrong with them."""
        fetch_missing(self.path, last=STATE)
        try:
            self.state()
            share = sorted(self._checksums().items())[rank::ranks]
        except Damaged as error:
            return [str(error)]
        return [problem for name, checksum in share if (problem := damage_to(self.path, name, checksum))]

    def tensors(
        self, parameters: Collection[str], buffers: Collection[str] = ()
    ) -> Iterator[tuple[str, str | None, torch.Tensor]]:
        """Yield (parameter, moment or None, whole tensor) for each of `parameters`, and any of `buffers` that it has.

        Each tensor is memory-mapped, so a rank loads only the piece that it keeps.
        """
        unseen = set(parameters)
        for name in (name for name in self._checksums() if name.endswith(".safetensors")):
            with safe_open(self.path / name, "pt") as file:
                keys = file.keys()
            for key in keys:
                parameter, moment = key, None
                if _is_optimizers(name):
                    parameter, _, moment = key.rpartition(".")
                if parameter in parameters or parameter in buffers:  # a tied layer's copy is not
                    with safe_open(self.path / name, "pt") as file:  # anew, to let go of the last tensor's pages
                        yield parameter, moment, file.get_tensor(key)
                if moment is None:
                    unseen.discard(parameter)
        if unseen:
            raise UserError(f"{self.path} has no {min(unseen)}. Resume with the transformers release that wrote it.")

    def model_checksums(self) -> dict[str, str]:
        """The checksums of the files that make up the model, without the state of its training."""
        checksums = self._checksums().items()
        return {name: each for name, each in checksums if name != STATE and not _is_optimizers(name)}

    def set_aside(self) -> Path:
        """Rename a damaged checkpoint, so that it is kept but not used."""
        return self.path.rename(unused_path(self.path.with_suffix(".damaged")))

    def remove(self) -> None:
        """Delete the files that were written. If somebody has added others, the folder is renamed and kept."""
        names = [*self._checksums(), CHECKSUMS]
        pruned = self.path.rename(self.path.with_suffix(".pruned"))  # a half-deleted one must not look damaged
        for name in names:
            if (pruned / name).parent.resolve().is_relative_to(pruned.resolve()):
                (pruned / name).unlink(missing_ok=True)
        for folder in sorted({parent for name in names for parent in Path(name).parents[:-1]}, reverse=True):
            with contextlib.suppress(OSError):  # it holds something else
                (pruned / folder).rmdir()
        if any(pruned.iterdir()):
            pruned.rename(unused_path(self.path.with_suffix(".leftovers")))
        else:
            pruned.rmdir()

    def _checksums(self) -> dict[str, str]:
        return read_checksums(self.path, last=STATE)

    def _refuse_newer_format(self) -> None:
        try:
            version = json.loads(inside(self.path, STATE).read_bytes())["format_version"]
        except (OSError, ValueError, KeyError, TypeError):
            return  # the checksum will name it
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(
                f"{self.path} is in format {version}, and this tinyds reads up to {FORMAT_VERSION}. Upgrade tinyds."
            )


def _is_optimizers(name: str) -> bool:
    return name.startswith(OPTIMIZER_PREFIX) and name.endswith(".safetensors")
