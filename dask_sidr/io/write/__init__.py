"""Outputs of jobs: Zarr stores that can be resumed, and files that appear when whole."""

from dask_sidr.io.write.opening import is_whole, open_sink, refuse_unfinished
from dask_sidr.io.write.sink import Sink

__all__ = ["Sink", "is_whole", "open_sink", "refuse_unfinished"]
