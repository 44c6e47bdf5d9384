"""GGUF, the format that llama.cpp runs. `support.py` says what converts, and `file.py` writes it."""
