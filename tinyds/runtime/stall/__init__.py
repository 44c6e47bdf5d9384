"""Ends a job in which a rank has hung. Each rank has a watchdog process, and the first rank's judges for all."""
