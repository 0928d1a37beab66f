"""histogram: counts per bin, which simply add up."""

import math
from collections.abc import Sequence

import numpy as np

from dask_sidr.kernels import bins, workspace
from dask_sidr.operators.reducer import Mergeable, Setting, State, cast_bytes, exact_float
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.groups import Groups

# From here on, float64 cannot tell neighbouring integers apart.
_EXACT_BELOW = 2**53


class Histogram(Mergeable):
    """Counts each group's values in bins. Its state is the counts."""

    dtype = np.dtype(np.int64)

    def __init__(self, spec: OperatorSpec, statistic: Statistic, setting: Setting) -> None:
        """Prepare the edges of the bins for comparison with cells of the input's dtype."""
        self.name, self.edges = spec.name, tuple(statistic.edges or ())
        self.extra = (len(self.edges) - 1,)
        self.work_dtype = exact_float(setting.dtype)
        self.fold_scratch = Scratch(cast_bytes(setting.dtype, self.work_dtype))
        self.work_edges = np.array(self.edges, np.float64)
        large = any(_EXACT_BELOW <= abs(edge) < math.inf for edge in self.edges)
        if large and setting.dtype.kind in "iu" and setting.dtype.itemsize == 8:
            self.work_dtype = setting.native
            self.work_edges = _whole_edges(self.edges, self.work_dtype)

    def start(self, shape: tuple[int, ...]) -> State:
        """Return a count of zero for each group and bin."""
        return [np.zeros((*shape, *self.extra), np.int64)]

    def fold(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        """Add each group's values to its counts by bin in ``state``, in place."""
        values = workspace.contiguous(values, self.work_dtype)
        if len(self.work_edges):
            bins.count(state[0], values, groups, self.work_edges)

    def join(self, state: State, other: State) -> None:
        """Add the counts of ``other`` to those of ``state``."""
        state[0] += other[0]

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return each group's counts by bin, which ``state`` already holds in their final form."""
        return state[0]


def _whole_edges(edges: Sequence[float], dtype: np.dtype) -> np.ndarray:
    """Return edges of the integer ``dtype`` that put its values in the same bins as ``edges`` do.

    The last bins are left out if no value of that dtype can reach them.
    """
    least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    lower = [math.ceil(max(edge, least)) for edge in edges[:-1] if edge <= most]
    if not lower or edges[-1] < least:
        return np.empty(0, dtype)
    return np.array([*lower, math.floor(min(edges[-1], most))], dtype)
