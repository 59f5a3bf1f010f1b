"""Centrelines, lengths and radii of tubes in an image of any size."""
