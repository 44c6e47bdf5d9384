"""Where a run's figures go: the terminal, TensorBoard, W&B, MLflow and callbacks."""
