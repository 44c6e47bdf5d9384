"""Engines run optimizer steps: one process, DDP, FSDP2 or ZeRO, behind one interface."""
