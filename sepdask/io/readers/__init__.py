"""A reader for each format besides zarr. Each gives a `RawImage`."""
