"""Prep: sources to documents to tokens to shards. Never imports torch."""
