"""Checks and measures this machine's device, in stages that each run in processes of their own.

`command.py` lists the stages, and `runner.py` runs them against the clock. A stage is a generator in `device.py`,
`numerics.py`, `engines.py` or `speed.py`. It yields figures as it gets them, and fails by raising.
"""
