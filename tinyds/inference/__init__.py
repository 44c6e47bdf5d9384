"""Writing text with a saved model: continuing a prompt, and chat."""
