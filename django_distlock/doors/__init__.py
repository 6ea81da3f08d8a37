"""The ways into the job pipeline."""
