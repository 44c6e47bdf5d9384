"""The filters and the tasks that a job curates by, loaded."""

from dataclasses import dataclass
from pathlib import Path

from tinyds.core.observer import Observer
from tinyds.core.options import option
from tinyds.data.manifest import digest
from tinyds.data.tasks import read_tasks
from tinyds.preprocess.curation.contamination import FEWEST_WORDS, PhraseIndex
from tinyds.preprocess.curation.filters import Filter, load_filters
from tinyds.preprocess.settings import PrepSettings

_VERSION = 1  # raise it with any change to what is removed, so that no old scan or result passes for a new one


@dataclass(frozen=True)
class Criteria:
    filters: list[Filter]
    phrases: PhraseIndex | None

    @property
    def version(self) -> str | None:
        """A digest of all that decides the verdicts. None if a filter is an object, which may hold any state."""
        if any(each.version is None for each in self.filters):
            return None
        filters = [(each.reason, each.version) for each in self.filters]
        return digest([_VERSION, filters, self.phrases and self.phrases.version])


def load_criteria(settings: PrepSettings, observer: Observer) -> Criteria:
    filters = load_filters(settings.filter, Path())
    if not settings.decontaminate:
        return Criteria(filters, None)
    phrases = PhraseIndex([task for source in dict.fromkeys(settings.decontaminate) for task in read_tasks([source])])
    reason = f"have under {FEWEST_WORDS} words of their own, too few to tell a copy from chance"
    if not phrases.findable_items:
        observer.warn(f"{option('decontaminate')} can remove nothing: all the items {reason}.")
    elif phrases.findable_items < phrases.items:
        observer.note(f"{phrases.items - phrases.findable_items:,} of {phrases.items:,} items {reason}.")
    return Criteria(filters, phrases)
