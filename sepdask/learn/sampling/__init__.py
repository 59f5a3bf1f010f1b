"""Sampling labelled voxels and boxes from images of any size."""
