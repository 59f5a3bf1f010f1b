"""Measuring the objects and tubes of a segmentation."""
