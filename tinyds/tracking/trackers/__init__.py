"""Weights & Biases and MLflow. Each client runs in a process of its own, where it cannot hold training up."""
