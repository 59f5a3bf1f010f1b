"""Kernels that turn responses into probabilities."""
