"""--limit: stops reading the training sources after some documents."""

import numpy as np

from tinyds.preprocess.documents import Documents, ReadContext
from tinyds.preprocess.pipeline import Pipeline, Stage


class Limit(Stage):
    resumes_from_cursor = True

    @classmethod
    def is_wanted(cls, pipeline: Pipeline) -> bool:
        return pipeline.settings.limit is not None

    def apply(self, documents: Documents, split: str, context: ReadContext) -> Documents:
        if split != "train":
            yield from documents
            return
        memory = self.memory(context)
        remaining: int = memory.get("remaining", context.settings.limit or 0)
        if remaining <= 0:
            return
        for document in documents:
            if document.packed and context.vocabulary:  # each EOS ends a document
                ends = np.flatnonzero(document.content == context.vocabulary.eos_id)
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
