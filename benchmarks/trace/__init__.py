"""One real training step on a dry GPU: a device that has shapes and kernels, but no values.

`dry_gpu.py` makes torch believe in a card, `recorder.py` notes what is launched on it, `step.py` runs tinyds's own
engine there, and `figures.py` adds the launches up. The counts are real. The times are modelled from `cards.py`.
"""
