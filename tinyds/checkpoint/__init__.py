"""Checkpoints: write, verify, find and prune. This package sees named tensors, never an engine."""
