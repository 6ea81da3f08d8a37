"""What `run_locked` runs: an external program, or a management command in its own process."""
