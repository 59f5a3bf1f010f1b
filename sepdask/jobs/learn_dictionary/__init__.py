"""Learning a dictionary of patches from images."""
