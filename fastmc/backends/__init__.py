"""Runs kernels' blocks, and whole jobs, on threads, a Dask cluster or a GPU."""
