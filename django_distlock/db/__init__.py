"""Database access that does not share the fate of the caller's transaction."""
