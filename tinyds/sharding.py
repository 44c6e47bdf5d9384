"""The one fact that all engines share: a rank holds a contiguous piece of each flattened parameter.

The piece is the whole parameter in one process and under DDP, some rows under FSDP2, and a slice, possibly empty,
under ZeRO. The optimizer, the gradient statistics and checkpoints are written once, against pieces.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist

from tinyds.distributed import World


@dataclass(frozen=True)
class Piece:
    shape: torch.Size  # of the whole parameter
    start: int
    weight: torch.Tensor  # a flat view of the engine's own fp32 master weights

    @property
    def span(self) -> range:
        return range(self.start, self.start + self.weight.numel())

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.reshape(-1)[self.span.start : self.span.stop]


class Sharding:
    """Who holds what, and the moves between pieces and whole tensors. Every rank must make the same calls."""

    def __init__(self, pieces: Mapping[str, Piece], world: World) -> None:
        self.pieces, self.world = pieces, world
        everyone = world.gather({name: piece.span for name, piece in pieces.items()})
        self._spans = {name: [spans[name] for spans in everyone] for name in pieces}
        # Replicas hold the same span. A sum over the ranks counts it on the first only.
        self.counted = {name for name, spans in self._spans.items() if spans.index(spans[world.rank]) == world.rank}

    def balanced_owners(self) -> dict[str, int]:
        """A rank for each parameter, such that all get about the same number of bytes."""
        loads, owners = [0] * self.world.size, {}
        for name, piece in sorted(self.pieces.items(), key=lambda item: -item[1].shape.numel()):
            owners[name] = loads.index(min(loads))
            loads[owners[name]] += piece.shape.numel()
        return owners

    def collect(self, local: Mapping[str, torch.Tensor], owners: Mapping[str, int]) -> dict[str, torch.Tensor]:
        """From every rank's pieces, new whole tensors on their owners."""
        moves = [(name, rank, owners[name], span) for name in local for rank, span in self._holders(name, owners[name])]
        me = self.world.rank
        wholes = {name: local[name].new_empty(self.pieces[name].shape) for name in local if owners[name] == me}
        self._move(
            [(to, local[name]) for name, sender, to, _ in moves if sender == me],
            [(sender, wholes[name].view(-1)[span.start : span.stop]) for name, sender, to, span in moves if to == me],
            among_ranks=any(sender != to for _, sender, to, _ in moves),
        )
        return wholes

    def distribute(
        self, wholes: Mapping[str, torch.Tensor], owners: Mapping[str, int], local: Mapping[str, torch.Tensor]
    ) -> None:
        """The reverse: fill every rank's pieces in `local` from the owners' whole tensors."""
        flat = {name: wholes[name].reshape(-1) for name in local if name in wholes}
        self._move(
            [(to, flat[name][span.start : span.stop]) for name in flat for to, span in enumerate(self._spans[name])],
            [(owners[name], piece) for name, piece in local.items()],
            among_ranks=self.world.size > 1,
        )

    def _holders(self, name: str, owner: int) -> list[tuple[int, range]]:
        """One rank for each distinct span: the owner itself, where it is a replica."""
        spans = self._spans[name]
        holders = {span: rank for rank, span in enumerate(spans) if span} | {spans[owner]: owner}
        return [(rank, span) for span, rank in holders.items()]

    def _move(
        self, outgoing: list[tuple[int, torch.Tensor]], incoming: list[tuple[int, torch.Tensor]], among_ranks: bool
    ) -> None:
        """Send each (rank, tensor) and fill each (rank, buffer). Between two ranks, the two lists pair up in order."""
        me, device = self.world.rank, self.world.device
        own_tensors = [tensor for rank, tensor in outgoing if rank == me]
        for buffer, tensor in zip([buffer for rank, buffer in incoming if rank == me], own_tensors, strict=True):
            buffer.copy_(tensor)
        if not among_ranks:
            return

        def by_rank(entries: list[tuple[int, torch.Tensor]]) -> tuple[list[torch.Tensor], list[int]]:
            sizes = [0] * self.world.size
            remote = sorted((entry for entry in entries if entry[0] != me), key=lambda entry: entry[0])
            for rank, tensor in remote:
                sizes[rank] += tensor.numel()
            return [tensor for _, tensor in remote], sizes

        (tensors, send_sizes), (buffers, receive_sizes) = by_rank(outgoing), by_rank(incoming)
        sent = torch.cat(tensors).to(device) if tensors else torch.empty(0, device=device)
        received = torch.empty(sum(receive_sizes), device=device)
        dist.all_to_all_single(received, sent, receive_sizes, send_sizes)
        for buffer, part in zip(buffers, received.split([buffer.numel() for buffer in buffers]), strict=False):
            buffer.copy_(part)
