"""Images and labels in, OME-Zarr out."""
