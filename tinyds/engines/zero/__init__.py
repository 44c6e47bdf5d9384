"""The DeepSpeed ZeRO engine. Start at `internals.py`, which describes the round trip of a step."""
