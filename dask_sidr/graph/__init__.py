"""Which Dask tasks exist."""

from dask_sidr.graph import sharing  # noqa: F401  (a scheduler gets its optimiser from this)
