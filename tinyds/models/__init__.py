"""From settings to a `transformers` model, its initial weights, and its loss."""
