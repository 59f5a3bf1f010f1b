"""Classifying every voxel, and thresholding stored probabilities."""
