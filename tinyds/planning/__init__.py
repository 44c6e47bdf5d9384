"""Turns settings into a frozen plan, checks it, and estimates what it needs."""
