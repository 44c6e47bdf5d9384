"""Packs encoded conversations into whole blocks, and writes them."""
