"""The parts of `run_locked`: how it waits, runs a program or a management command, and exits."""
