"""Loads weights onto a backend and records the forward pass."""
