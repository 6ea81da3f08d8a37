"""Database access on private connections, outside the caller's transaction."""
