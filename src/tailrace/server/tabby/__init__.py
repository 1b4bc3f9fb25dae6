"""What `tailrace serve` has that `router` has not: TabbyAPI's files, switches and routes."""
