"""A few coarse operations on weights, activations and the cache."""
