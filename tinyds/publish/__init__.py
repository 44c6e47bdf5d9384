"""Handing a model on: export, the model card, the Hub and GGUF."""
