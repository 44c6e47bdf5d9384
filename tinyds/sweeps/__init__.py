"""Many related runs: their grid, running them side by side, and their table, plots and fits."""
