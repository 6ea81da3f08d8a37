"""Declaring a job: its options, keys and ticks, and the registry. `runs/` runs it."""
