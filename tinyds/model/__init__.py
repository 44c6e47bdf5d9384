"""From settings to a `transformers` model, and the fused head and loss."""
