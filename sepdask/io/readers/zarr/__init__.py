"""Readers for zarr and OME-Zarr."""
