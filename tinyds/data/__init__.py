"""The packed format, the order of samples, and the loader."""
