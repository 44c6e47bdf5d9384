"""--limit: stops reading the training sources after some documents."""

import numpy as np

from tinyds.preprocess.documents import Documents
from tinyds.preprocess.pipeline import Stage
from tinyds.preprocess.settings import PrepSettings


class Limit(Stage):
    @classmethod
    def is_wanted(cls, settings: PrepSettings) -> bool:
        return settings.limit is not None

    def apply(self, documents: Documents, split: str) -> Documents:
        if split != "train":
            yield from documents
            return
        memory, vocabulary = self.memory, self.context.vocabulary
        remaining: int = memory.get("remaining", self.context.settings.limit or 0)
        if remaining <= 0:
            return
        for document in documents:
            if document.packed and vocabulary:  # each EOS ends a document
                ends = np.flatnonzero(document.content == vocabulary.eos_id)
                if len(ends) >= remaining:
                    document.content = document.content[: ends[remaining - 1] + 1]
                    document.last = True
                remaining -= len(ends)
            elif document.last:
                remaining -= 1
            memory["remaining"] = remaining
            yield document
            if remaining <= 0:
                return
