"""What training minimizes: a file for each loss. `base.py` says what a loss is."""
