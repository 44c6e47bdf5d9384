"""What a person sees: the console, metrics.jsonl and TensorBoard."""
