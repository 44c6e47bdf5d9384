"""Loss on held-out data, tasks and samples. Training and `tinyds eval` share this code."""
