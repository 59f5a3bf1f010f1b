"""Denoising of stored images and of arrays, by one computation."""
