"""Finds the stored data behind a Dask array."""
