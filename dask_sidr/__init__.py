"""Exact structural queries over huge arrays, on Dask."""
