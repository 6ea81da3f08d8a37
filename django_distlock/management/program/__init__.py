"""The bodies that run_locked runs: any program, or a management command in this process."""
