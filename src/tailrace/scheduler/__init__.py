"""Decides what each step computes. No I/O, clock or tensors."""
