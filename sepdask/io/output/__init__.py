"""OME-Zarr outputs that can be resumed and verified."""
