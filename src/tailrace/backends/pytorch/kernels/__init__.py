"""Triton's kernels. Each has a twin in plain torch, which says what it must compute."""
