"""Getting a model out: the exported folder, its card, and the upload."""
