"""Finding, starting and using Dask clusters."""
