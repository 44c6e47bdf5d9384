"""The one fact that all engines share: a rank holds a contiguous piece of each flattened parameter.

The piece is the whole parameter in one process and under DDP, some rows under FSDP2, and a slice, possibly empty,
under ZeRO. The optimizer, the gradient statistics and checkpoints are written once, in terms of pieces.

A replica is a run of consecutive ranks whose pieces make up the whole model once: one rank under DDP, a node under
FSDP2 with shards inside each node, and all the ranks under ZeRO.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist

from tinyds.runtime.distributed import World


@dataclass(frozen=True)
class Piece:
    shape: torch.Size  # of the whole parameter
    start: int  # where the piece begins in the flattened parameter
    weight: torch.Tensor  # a flat view of the engine's own fp32 master weights

    @property
    def span(self) -> range:
        return range(self.start, self.start + self.weight.numel())

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        """The same piece of another tensor of the parameter's shape."""
        return _slice(whole, self.span)


class Collected(NamedTuple):
    """A whole tensor to be assembled."""

    name: str  # of the parameter whose shape and sharding it has
    local: torch.Tensor  # this rank's piece of it
    owner: int  # the rank that gets it


class _Transfer(NamedTuple):
    peer: int  # the rank at the other end
    tensor: torch.Tensor  # what is sent, or the buffer that receives


class Sharding:
    """Which rank holds which piece, and the moves between pieces and whole tensors.

    Every rank must make the same calls, because they are collectives.
    """

    def __init__(self, pieces: Mapping[str, Piece], world: World) -> None:
        self.pieces = pieces
        self.world = world
        spans_by_rank = world.gather({name: piece.span for name, piece in pieces.items()})
        self._spans = {name: [spans[name] for spans in spans_by_rank] for name in pieces}
        self._replica_size = _replica_size(spans_by_rank)
        self.neighbours = _neighbours(self._replica_size, world)
        # Replicas hold the same span, so a sum over the ranks must count it only on the first of them.
        self.counted = {name for name, spans in self._spans.items() if spans.index(spans[world.rank]) == world.rank}
        if world.size > 1 and world.device.type == "cuda":
            # NCCL allocates its all-to-all buffers on first use. At the first save, the card may be too full for them.
            dist.all_to_all_single(*torch.zeros(2, world.size, device=world.device))

    def balanced_owners(self, names: Iterable[str], ranks: range) -> dict[str, int]:
        """Give each parameter to one of `ranks`, largest first, so that all get about the same number of bytes."""
        loads = dict.fromkeys(ranks, 0)
        owners = {}
        for name in sorted(names, key=lambda name: -self.pieces[name].shape.numel()):
            owners[name] = min(ranks, key=loads.__getitem__)
            loads[owners[name]] += self.pieces[name].shape.numel()
        return owners

    def collect(self, tensors: Sequence[Collected]) -> list[torch.Tensor]:
        """Assemble whole tensors on their owners, from every rank's pieces. Returns this rank's, in order."""
        rank = self.world.rank
        wholes, sends, receives = [], [], []
        crosses_ranks = False
        for name, local, owner in tensors:
            if owner == rank:
                wholes.append(local.new_empty(self.pieces[name].shape))
            for span, holder in self._holders(name, owner).items():
                crosses_ranks |= holder != owner
                if holder == rank:
                    sends.append(_Transfer(owner, local))
                if owner == rank:
                    receives.append(_Transfer(holder, _slice(wholes[-1], span)))
        self._exchange(sends, receives, crosses_ranks)
        return wholes

    def distribute(
        self, wholes: Mapping[str, torch.Tensor], owners: Mapping[str, int], local: Mapping[str, torch.Tensor]
    ) -> None:
        """Fill the pieces in `local` from their owners' whole tensors. Each owner must be among `neighbours`."""
        sends = []
        for name in local:
            if name in wholes:
                flat = wholes[name].reshape(-1)
                sends += [_Transfer(rank, _slice(flat, self._spans[name][rank])) for rank in self.neighbours]
        receives = [_Transfer(owners[name], piece) for name, piece in local.items()]
        self._exchange(sends, receives, crosses_ranks=len(self.neighbours) > 1)

    def _holders(self, name: str, owner: int) -> dict[range, int]:
        """The rank in the owner's own replica that holds each span of a parameter. Another may be on another node."""
        spans = self._spans[name]
        holders = {spans[rank]: rank for rank in _run_around(owner, self._replica_size) if spans[rank]}
        holders[spans[owner]] = owner  # every rank holds a scalar whole
        return holders

    def _exchange(self, sends: list[_Transfer], receives: list[_Transfer], crosses_ranks: bool) -> None:
        """Carry out the transfers in one all-to-all. Between two ranks, sends and receives pair up in order."""
        rank, device = self.world.rank, self.world.device
        own_tensors = [send.tensor for send in sends if send.peer == rank]
        own_buffers = [receive.tensor for receive in receives if receive.peer == rank]
        _copy_all(own_buffers, own_tensors)
        if not crosses_ranks:
            return

        tensors, send_sizes = self._remote(sends)
        buffers, receive_sizes = self._remote(receives)
        sent = torch.cat(tensors).to(device) if tensors else torch.empty(0, device=device)
        received = torch.empty(sum(receive_sizes), device=device)
        dist.all_to_all_single(received, sent, receive_sizes, send_sizes)
        _copy_all(buffers, received.split([buffer.numel() for buffer in buffers]))

    def _remote(self, transfers: list[_Transfer]) -> tuple[list[torch.Tensor], list[int]]:
        """The tensors that go to or come from other ranks, in rank order, and each rank's number of elements."""
        remote = sorted((each for each in transfers if each.peer != self.world.rank), key=lambda each: each.peer)
        sizes = [0] * self.world.size
        for peer, tensor in remote:
            sizes[peer] += tensor.numel()
        return [each.tensor for each in remote], sizes


def _replica_size(spans_by_rank: list[dict[str, range]]) -> int:
    """The number of ranks after which the pieces repeat."""
    ranks = len(spans_by_rank)
    return next(size for size in range(1, ranks + 1) if spans_by_rank == spans_by_rank[:size] * (ranks // size))


def _neighbours(replica_size: int, world: World) -> range:
    """The ranks with which this one shares out work on whole tensors: its replica, or under DDP its node.

    Other such groups repeat that work, so that none of it crosses the network. They must get the same bits, or their
    weights would drift apart. So unless all the nodes are alike, the work is done once, by all ranks together.
    """
    if world.device.type == "cuda":
        arithmetic = torch.cuda.get_device_name(world.device)
    else:
        arithmetic = f"{torch.backends.cpu.get_cpu_capability()} on {torch.get_num_threads()} threads"
    nodes_are_alike = len(set(world.gather((arithmetic, world.local_size)))) == 1
    size = replica_size if replica_size > 1 else world.local_size
    if not nodes_are_alike or world.size % size:
        return range(world.size)
    return _run_around(world.rank, size)


def _run_around(rank: int, size: int) -> range:
    """Of the runs of `size` consecutive ranks, the one that holds `rank`."""
    first = rank - rank % size
    return range(first, first + size)


def _copy_all(buffers: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> None:
    if buffers:
        torch._foreach_copy_(list(buffers), list(tensors))


def _slice(whole: torch.Tensor, span: range) -> torch.Tensor:
    return whole.reshape(-1)[span.start : span.stop]
