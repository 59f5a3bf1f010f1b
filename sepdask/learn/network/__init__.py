"""Trains a stack of separable stages end to end, on the workers and without PyTorch."""
