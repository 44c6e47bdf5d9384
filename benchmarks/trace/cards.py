"""The cards that can be traced: what CUDA says of each, and the rates from which its times are modelled."""

from dataclasses import dataclass

LAUNCH_SECONDS = 2e-6  # the gap between two kernels
RANKS_PER_NODE = 8


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    memory_bytes: int
    multiprocessors: int
    threads_per_multiprocessor: int
    shared_memory_bytes: int  # the most that a block of threads may ask for
    # Assumptions about what good kernels sustain. Two traces can be compared only if these stay the same.
    product_flops: float
    attention_flops: float
    bytes_per_second: float


CARDS = {
    "h100": Card(
        name="NVIDIA H100 80GB HBM3",
        capability=(9, 0),
        memory_bytes=81_559 << 20,
        multiprocessors=132,
        threads_per_multiprocessor=2048,
        shared_memory_bytes=232_448,
        product_flops=680e12,
        attention_flops=330e12,
        bytes_per_second=2.7e12,
    ),
    "t4": Card(
        name="Tesla T4",
        capability=(7, 5),
        memory_bytes=15_360 << 20,
        multiprocessors=40,
        threads_per_multiprocessor=1024,
        shared_memory_bytes=65_536,
        product_flops=25e12,
        attention_flops=10e12,
        bytes_per_second=0.24e12,
    ),
}
