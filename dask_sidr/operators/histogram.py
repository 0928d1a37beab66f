"""histogram: counts per bin, which simply add up."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dask_sidr.kernels import bins, workspace
from dask_sidr.operators.reducer import Mergeable, Setting, State, cast_bytes, exact_float
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.groups import Groups


class Histogram(Mergeable):
    name = "histogram"
    dtype = np.dtype(np.int64)

    def __init__(self, statistic: Statistic, setting: Setting) -> None:
        self.edges = tuple(statistic.edges or ())
        self.extra = (len(self.edges) - 1,)
        self.state_bytes = self.output_bytes
        self.work_dtype = exact_float(setting.dtype)
        self.fold_scratch = Scratch(cast_bytes(setting.dtype, self.work_dtype))

    def start(self, shape: tuple[int, ...]) -> State:
        return [np.zeros((*shape, *self.extra), np.int64)]

    def fold(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        values = workspace.contiguous(values, self.work_dtype)
        bins.count(state[0], values, groups, np.array(self.edges, np.float64))

    def join(self, state: State, other: State) -> None:
        state[0] += other[0]

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        return state[0]
