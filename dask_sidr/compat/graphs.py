"""The undocumented parts of Dask with which a large job's tasks are made a wave at a time."""

from dask.blockwise import Blockwise, optimize_blockwise
from dask.order import order

__all__ = ["Blockwise", "optimize_blockwise", "order"]
