"""Kernels for sparse coding and dictionary learning."""
