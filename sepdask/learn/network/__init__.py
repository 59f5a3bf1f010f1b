"""Trains multi-scale separable networks end to end, on the workers and without PyTorch."""
