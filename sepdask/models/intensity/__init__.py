"""Comparing an image's intensities with those that a model was trained on."""
