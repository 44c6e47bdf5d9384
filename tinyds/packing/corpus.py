"""All the inputs as one repeatable stream of pieces, each with its split."""

from collections.abc import Iterator

from tinyds.errors import UserError
from tinyds.packing.observer import Observer
from tinyds.packing.pieces import Input, Piece, Reading
from tinyds.packing.settings import HELD_OUT, Settings
from tinyds.packing.splits import DEFAULT_FRACTION, Holdout, Share


class Corpus:
    def __init__(
        self, inputs: dict[str, list[Input]], settings: Settings, observer: Observer, vocab_size: int | None
    ) -> None:
        self._inputs, self._settings, self._observer, self._vocab_size = inputs, settings, observer, vocab_size
        self.skipped: dict[str, int] = {}
        shares = self._shares()
        carved = {share.split for share in shares}
        self.split_names = [split for split in ("train", *HELD_OUT) if split in inputs or split in carved]
        self._holdout = Holdout(shares, self._read("train", self._begin("Surveying", [])), observer)

    def training_text(self) -> Iterator[str]:
        for split, piece in self._holdout.route(self._read("train", self._begin("Sampling", ["train"]))):
            if split == "train" and isinstance(piece.content, str):
                yield piece.content

    def pieces(self) -> Iterator[tuple[str, Piece]]:
        reading = self._begin("Packing", list(self._inputs))
        yield from self._holdout.route(self._read("train", reading))
        for split in HELD_OUT:
            if split in self._inputs:
                yield from ((split, piece) for piece in self._read(split, reading))
        self.skipped = dict(reading.skipped)

    def _shares(self) -> list[Share]:
        asked = {split: getattr(self._settings, split) for split in HELD_OUT}
        shares = [Share(split, value) for split, value in asked.items() if isinstance(value, float) and value]
        if asked["validation"] is None and "validation" not in self._inputs:
            shares.append(Share("validation", DEFAULT_FRACTION, capped=True))
        return shares

    def _begin(self, label: str, splits: list[str]) -> Reading:
        """Start a pass that will read the whole of `splits`."""
        sizes = [item.size for split in splits for item in self._inputs[split]]
        known = sizes and None not in sizes and not self._settings.limit
        self._observer.stage(label, sum(size or 0 for size in sizes) if known else None)
        return Reading(self._settings, self._observer, self._vocab_size)

    def _read(self, split: str, reading: Reading) -> Iterator[Piece]:
        documents, limit = 0, self._settings.limit if split == "train" else None
        for item in self._inputs[split]:
            for piece in item.read(reading):
                yield piece
                documents += piece.last
                if documents == limit:
                    return
        if not documents:
            names = ", ".join(item.name for item in self._inputs[split][:3]) or f"--{split}"
            skipped = "".join(f"; {kind}s skipped: {n:,}" for kind, n in reading.skipped.items())
            raise UserError(
                f"no documents in {names} for the {split} split{skipped}. "
                "Check the source, and --text-column or --encoding."
            )
