"""The undocumented parts of Dask with which a job's graph is sent, whole or a wave at a time."""

from dask._expr import HLGExpr
from dask.blockwise import Blockwise, optimize_blockwise
from dask.order import order

__all__ = ["Blockwise", "HLGExpr", "optimize_blockwise", "order"]
