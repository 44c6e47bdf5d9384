"""Checks on what prep packs. They watch the documents go by, and report once all have been read."""
