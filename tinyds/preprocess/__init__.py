"""Data preparation: sources -> documents -> tokens -> shards.

Start at `job.pack`. Nothing here imports torch, and only `display.py` prints.
"""
