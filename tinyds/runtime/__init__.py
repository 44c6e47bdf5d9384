"""The processes of a job: ranks, devices, launchers, sharding and the stall watch."""
