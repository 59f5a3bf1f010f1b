"""Fits the classifiers that take one voxel's responses."""
