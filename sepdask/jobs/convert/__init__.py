"""Copies of an image of any size, as OME-Zarr or OME-TIFF."""
