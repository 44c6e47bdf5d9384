"""Removes the training documents that curation has judged, and counts the exact copies among the others."""

from typing import NamedTuple

import numpy as np
import xxhash

from tinyds.core.errors import UserError
from tinyds.preprocess.curation.texts import identity_of
from tinyds.preprocess.documents import Documents
from tinyds.preprocess.pipeline import Stage
from tinyds.preprocess.settings import PrepSettings
from tinyds.preprocess.workspace import Workspace

VERDICTS = "verdicts"  # in the workspace


class Verdicts(NamedTuple):
    workspace: Workspace
    reasons: list[str]
    details: dict[int, str]  # for the documents that will be shown as examples
    first: int  # the pass is over the documents from this one
    end: int  # up to this one

    def codes(self) -> np.ndarray:
        """For each document, an index into `reasons`. 0 keeps it."""
        return self.workspace.load(VERDICTS)


class Curate(Stage):
    prepared: Verdicts

    @classmethod
    def is_wanted(cls, settings: PrepSettings) -> bool:
        return settings.curates

    def apply(self, documents: Documents, split: str) -> Documents:
        return self._kept(documents) if split == "train" else documents

    def _kept(self, documents: Documents) -> Documents:
        verdicts, memory = self.prepared, self.memory
        codes = verdicts.codes().data
        number = memory.get("next", verdicts.first)
        code = 0
        for part in documents:
            if part.first:
                if number == verdicts.end:
                    raise _input_changed()
                code = codes[number]
                if code:
                    self.context.remove(part, verdicts.reasons[code], verdicts.details.get(number, ""))
                number += 1
                memory["next"] = number
            if not code:
                yield part
        if number < verdicts.end:
            raise _input_changed()


def _input_changed() -> UserError:
    return UserError("the input changed while prep was reading it. Let whatever writes it finish, then run prep again.")


class CountCopies(Stage):
    @classmethod
    def is_wanted(cls, settings: PrepSettings) -> bool:
        return settings.dedup is None

    def apply(self, documents: Documents, split: str) -> Documents:
        return self._counted(documents) if split == "train" else documents

    def _counted(self, documents: Documents) -> Documents:
        counter = self.context.copies
        hashed = xxhash.xxh3_64()
        for part in documents:
            if not part.packed:
                hashed.update(identity_of(part))
                if part.last:
                    counter.add(hashed.intdigest())
                    hashed.reset()
            yield part
