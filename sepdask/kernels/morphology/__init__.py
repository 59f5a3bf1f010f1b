"""Kernels on masks: components, thinning and widths."""
