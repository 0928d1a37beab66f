"""The reducer of operators that are some monoids and a last step, such as a mean."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dask_sidr.kernels import masking, monoids, workspace
from dask_sidr.kernels.monoids import SPREAD, TOTAL, Monoid
from dask_sidr.operators import reducer
from dask_sidr.operators.indexing import full_sizes, shape_of
from dask_sidr.operators.reducer import Mergeable, Setting, State, cast_bytes, missing
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.groups import Groups, singles

# Below this overlap, adding each window up afresh is quicker than sliding.
_SLIDE_FROM = 4
# For each cell: itself as float64, one temporary, and what a transform returns.
_TRANSFORM_BYTES = 24
_COUNT_DTYPES = np.int8, np.int16, np.int32, np.int64


def sum_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype({"b": np.int64, "i": np.int64, "u": np.uint64}.get(dtype.kind, dtype))


def mean(n: np.ndarray, total: np.ndarray) -> np.ndarray:
    return np.divide(total, n, out=total)


class Algebraic(Mergeable):
    """Its state is three arrays for each monoid."""

    def __init__(self, spec: OperatorSpec, statistic: Statistic, setting: Setting) -> None:
        self.name, self.statistic, self.spec = spec.name, statistic, spec
        dtype = setting.dtype.newbyteorder("=")
        self.dtype = spec.dtype(dtype)
        if spec.empty is None:
            self.dtype = setting.widened(self.dtype, statistic)
        self.work_dtype = np.dtype(np.float64) if spec.transform else work_dtype(dtype, spec.exact)
        self.count_dtype = next(t for t in _COUNT_DTYPES if setting.largest <= np.iinfo(t).max)
        self.state_bytes = sum(array.nbytes for array in self.start((1,)))
        cast = _TRANSFORM_BYTES if spec.transform else cast_bytes(setting.dtype, self.work_dtype)
        self.fold_scratch = Scratch(cast, per_output=10 if spec.in_place else 26)
        self.slides = setting.window >= _SLIDE_FROM
        self.slides_values = sum(setting.queried) == 1 and self.work_dtype.kind not in "mM"
        if self.slides:
            # Sliding holds the suffixes of one window. Where it slides over states and not
            # over values, it also holds the states before and after each axis.
            states = 1 if self.slides_values else 3
            self.scratch = Scratch(per_cell=states * self.state_bytes + cast)

    @property
    def empty(self) -> Any:
        return missing(self.dtype) if self.spec.empty is None else self.spec.empty

    @property
    def _monoids(self) -> tuple[Monoid, ...]:
        return self.spec.monoids

    def _parts(self, state: State) -> list[tuple[Monoid, monoids.State]]:
        triples = zip(state[::3], state[1::3], state[2::3], strict=True)
        return list(zip(self._monoids, triples, strict=True))

    def _start(self, monoid: Monoid, shape: tuple[int, ...]) -> monoids.State:
        dtype = np.dtype(np.int64) if self.work_dtype.kind in "mM" else self.work_dtype
        if monoid in (TOTAL, SPREAD) and dtype.kind == "f":
            dtype = np.dtype(np.float64)
        first = workspace.full(shape, monoids.identity(monoid, dtype), dtype)
        second = workspace.full(shape if monoid is SPREAD else (*shape, 0), 0, np.float64)
        return first, second, workspace.full(shape, 0, self.count_dtype)

    def start(self, shape: tuple[int, ...]) -> State:
        return [array for monoid in self._monoids for array in self._start(monoid, shape)]

    def counts(self, state: State) -> np.ndarray:
        """Return the number of valid cells that each group has taken in."""
        return state[2]

    def _numbers(self, values: np.ndarray) -> np.ndarray:
        """The numbers that are folded in place of these cells."""
        if values.dtype.kind in "mM" and self.work_dtype.kind not in "mM":
            values = reducer.as_floats(values)
        if self.spec.transform is None:
            return values
        with np.errstate(all="ignore"):
            return self.spec.transform(values.astype(np.float64))

    def fold(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        self._fold_numbers(state, self._numbers(values), groups)

    def _fold_numbers(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        if values.dtype.kind == "b" and self._monoids == (TOTAL,):
            values = values.view(np.uint8)  # Counted without widening.
        else:
            values = workspace.cast(values, self.work_dtype)
        for monoid, part in self._parts(state):
            monoids.fold(monoid, part, values, groups)

    def join(self, state: State, other: State) -> None:
        for (monoid, part), (_, more) in zip(self._parts(state), self._parts(other), strict=True):
            monoids.merge(monoid, part, more)

    def evaluate(self, values: np.ndarray, groups: Sequence[Groups]) -> np.ndarray:
        sliding = [a for a, axis in enumerate(groups) if axis.sliding and self.slides]
        if not sliding:
            return super().evaluate(values, groups)
        cells: list[Any]  # for each monoid, its state or the values
        if self.slides_values:
            numbers = workspace.cast(self._numbers(values), self.work_dtype)
            cells = [numbers] * len(self._monoids)
        else:
            rest = [singles(values.shape[a]) if a in sliding else g for a, g in enumerate(groups)]
            state = self.start(shape_of(rest))
            self.fold(state, values, rest)
            cells = [part for _, part in self._parts(state)]
        for a in sliding:
            runs = groups[a].runs(values.shape[a])
            cells = [
                monoids.slide(monoid, functools.partial(self._start, monoid), part, a, runs)
                for monoid, part in zip(self._monoids, cells, strict=True)
            ]
        return self.finish([array for part in cells for array in part], groups)

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        spec, statistic, count = self.spec, self.statistic, self.counts(state)
        arrays = [a for m, part in self._parts(state) for a in part[: 1 + (m is SPREAD)]]
        least = max(spec.least, statistic.min_count or 0)
        if statistic.ddof:
            least = max(least, int(np.floor(statistic.ddof)) + 1)
        if spec.value is mean and self._masks_in_one_pass(arrays[0]):
            return self._masked(arrays[0], count, least, divided=True)
        freedom = count - np.float64(statistic.ddof) if statistic.ddof else count
        with np.errstate(all="ignore"):
            values = spec.value(freedom, *arrays)
        return self._mask(values, count, least, groups)

    def _masks_in_one_pass(self, values: np.ndarray) -> bool:
        floats = values.dtype.char in "fd" and self.dtype.char in "fd"
        return floats and bool(self.statistic.skipna)

    def _masked(self, values: np.ndarray, count: np.ndarray, least: int, divided: bool) -> Any:
        out = workspace.empty(values.shape, self.dtype)
        masking.mask_few(values, count, least, divided, out)
        return out

    def _mask(
        self, values: np.ndarray, count: np.ndarray, least: int, groups: Sequence[Groups]
    ) -> np.ndarray:
        """The values as dates or durations if those are due, with NaN for too few valid cells."""
        if self.dtype.kind in "mM":
            floats = values.dtype.kind == "f"
            values = reducer.as_times(values, self.dtype) if floats else values.view(self.dtype)
        needed = least if self.statistic.skipna else np.maximum(full_sizes(groups), least)
        if not np.any(needed) or self.dtype.kind in "biu":
            return values
        if values.dtype != self.dtype and self._masks_in_one_pass(values):
            return self._masked(values, count, least, divided=False)
        if values.dtype.kind in "iu":
            values = values.astype(self.dtype)
        if (few := count < needed).any():
            np.copyto(values, missing(self.dtype), where=few)
        return values


class Truth(Algebraic):
    """any or all: whether the largest or the smallest magnitude of a group is above zero."""

    def __init__(self, spec: OperatorSpec, statistic: Statistic, setting: Setting) -> None:
        numbers = setting.dtype if setting.dtype.kind == "f" else np.dtype(np.float32)
        super().__init__(spec, statistic, replace(setting, dtype=numbers))
        self.dtype = np.dtype(np.float64 if statistic.min_count else bool)
        self.scratch = Scratch(self.scratch.per_cell + 16)
        self.fold_scratch = Scratch(16, per_output=26)

    @property
    def empty(self) -> Any:
        return np.nan if self.statistic.min_count else self.spec.empty

    def _numbers(self, values: np.ndarray) -> np.ndarray:
        return abs(values) if values.dtype.kind == "f" and self.statistic.skipna else values != 0

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        least = self.statistic.min_count
        return np.where(state[2] < least, np.nan, state[0] > 0) if least else state[0] > 0


class Divisor(Algebraic):
    """A standard deviation to divide by, which is NaN where a group has no spread.

    The mean of a constant may be off by a rounding error, and that error over zero is infinite.
    """

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        spread = super().finish(state, groups)
        spread[spread == 0] = np.nan
        return spread


def work_dtype(dtype: np.dtype, exact: bool) -> np.dtype:
    """The one of the few types that kernels are compiled for which loses nothing."""
    if dtype.kind in "mM":
        return dtype
    if dtype.kind == "c":
        return np.dtype(np.complex128)
    if dtype.kind in "biu" and exact:
        return sum_dtype(dtype)
    return reducer.exact_float(dtype)
