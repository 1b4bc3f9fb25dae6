"""TabbyAPI's own routes."""
