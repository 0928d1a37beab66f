"""The readers' names from ``dask_sidr.buffers``."""

from dask_sidr.buffers import Buffers, as_bytes, borrow_buffers, shared

__all__ = ["Buffers", "as_bytes", "borrow_buffers"]
_idle = shared.idle
