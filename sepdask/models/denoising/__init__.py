"""Dictionaries, sparse codes, noise models and the denoiser."""
