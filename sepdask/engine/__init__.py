"""Plans blockwise work and runs it on Dask."""
