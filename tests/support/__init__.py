"""What the tests share: real ranks, faults, and independent references."""

from benchmarks import wheels

wheels.use_where_not_installed()  # as on a GPU machine with no network
