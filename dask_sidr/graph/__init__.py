"""Which Dask tasks exist."""
