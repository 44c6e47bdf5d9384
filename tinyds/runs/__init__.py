"""The run folder: its checkpoints, final model and metrics. This package sees named tensors, never an engine."""
