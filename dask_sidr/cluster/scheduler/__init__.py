"""The part of a job that runs in Dask's scheduler."""
