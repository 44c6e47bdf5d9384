"""What every package may use: errors, refusals, the console, atomic files and locks."""
