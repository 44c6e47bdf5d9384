"""Data preparation: sources -> `readers/` -> `stages/` -> `encoders/` -> `writer.py`.

Start at `job.pack`. Nothing here imports torch, and only `display.py` prints.
"""
