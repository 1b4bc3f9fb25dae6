"""What `tailrace serve` has loaded, and how that changes while it serves."""
