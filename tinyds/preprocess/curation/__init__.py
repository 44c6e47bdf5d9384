"""Decides which training documents --filter, --decontaminate and --dedup remove.

`scan.py` reads the input once, and leaves a few numbers for each document on disk. `verdicts.py` judges the documents
by those numbers alone. Later passes only look the verdicts up, in `stages/curate.py`.
"""
