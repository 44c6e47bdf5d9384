"""Tokenizers: opening, training, saving and comparing them. Every form is saved as a plain tokenizer.json."""
