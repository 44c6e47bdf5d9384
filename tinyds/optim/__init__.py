"""Parameter groups, schedules and Muon."""
