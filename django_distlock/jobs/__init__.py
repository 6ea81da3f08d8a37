"""One pipeline for every door: controls, lock, tick, run, record, release."""
