"""count, sum, mean, min, max, ptp, var and std: each is some monoids and a last step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_sidr.kernels import monoids, workspace
from dask_sidr.kernels.monoids import LEAST, MOST, SPREAD, TOTAL, Monoid
from dask_sidr.operators.indexing import full_sizes, shape_of
from dask_sidr.operators.reducer import (
    Mergeable,
    Setting,
    State,
    cast_bytes,
    exact_float,
    float_like,
    missing,
)
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.groups import Groups, singles

# Below this overlap, adding each window up afresh is quicker than sliding.
_SLIDE_FROM = 4
_COUNT_DTYPES = np.int8, np.int32, np.int64


class Recipe(NamedTuple):
    """One operator.

    ``value`` gets the count and then the arrays of each monoid's state. ``least`` is the fewest
    valid cells that give a number. ``exact`` keeps integers as integers.
    """

    monoids: tuple[Monoid, ...]
    value: Callable[..., np.ndarray]
    dtype: Callable[[np.dtype], np.dtype]
    least: int = 1
    exact: bool = True


def _sum_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype({"b": np.int64, "i": np.int64, "u": np.uint64}.get(dtype.kind, dtype))


def _range_dtype(dtype: np.dtype) -> np.dtype:
    """A range of signed integers can be twice the largest of them."""
    if dtype.kind == "i":
        return np.dtype(np.int64 if dtype.itemsize < 8 else np.uint64)
    return np.dtype(np.uint8 if dtype.kind == "b" else dtype)


def _range(n: np.ndarray, least: np.ndarray, most: np.ndarray) -> np.ndarray:
    difference = most - least
    return difference.view(np.uint64) if difference.dtype.kind == "i" else difference


def _real_dtype(dtype: np.dtype) -> np.dtype:
    return np.empty(0, float_like(dtype)).real.dtype


RECIPES = {
    "count": Recipe((TOTAL,), lambda n, total: n, lambda _: np.dtype(np.int64), least=0),
    "sum": Recipe((TOTAL,), lambda n, total: total, _sum_dtype, least=0),
    "mean": Recipe((TOTAL,), lambda n, a: np.divide(a, n, out=a), float_like, 0, exact=False),
    "min": Recipe((LEAST,), lambda n, least: least, np.dtype),
    "max": Recipe((MOST,), lambda n, most: most, np.dtype),
    "ptp": Recipe((LEAST, MOST), _range, _range_dtype),
    "var": Recipe((SPREAD,), lambda n, _, m2: m2 / n, _real_dtype, exact=False),
    "std": Recipe((SPREAD,), lambda n, _, m2: np.sqrt(m2 / n), _real_dtype, exact=False),
}


class Algebraic(Mergeable):
    """One of ``RECIPES``. Its state is three arrays for each monoid."""

    def __init__(self, statistic: Statistic, setting: Setting) -> None:
        self.name, self.statistic = statistic.name, statistic
        recipe, dtype = RECIPES[self.name], setting.dtype.newbyteorder("=")
        self.dtype = recipe.dtype(dtype)
        if self.name != "count":
            self.dtype = setting.widened(self.dtype, statistic)
        self.work_dtype = _work_dtype(dtype, recipe.exact)
        self.count_dtype = next(t for t in _COUNT_DTYPES if setting.largest <= np.iinfo(t).max)
        self.state_bytes = sum(array.nbytes for array in self.start((1,)))
        cast, in_place = cast_bytes(setting.dtype, self.work_dtype), self.name in ("sum", "mean")
        self.fold_scratch = Scratch(cast, per_output=10 if in_place else 26)
        self.slides = setting.window >= _SLIDE_FROM
        self.slides_values = sum(setting.queried) == 1 and self.work_dtype.kind not in "mM"
        if self.slides:
            # The suffixes of one window; and unless values are slid, the state of two steps.
            states = 1 if self.slides_values else 3
            self.scratch = Scratch(per_cell=states * self.state_bytes + cast)

    @property
    def empty(self) -> Any:
        return 0 if self.name == "count" else missing(self.dtype)

    @property
    def _monoids(self) -> tuple[Monoid, ...]:
        return RECIPES[self.name].monoids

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

    def fold(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        values = workspace.contiguous(values, self.work_dtype)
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
            cells = [workspace.contiguous(values, self.work_dtype)] * len(self._monoids)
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
        recipe, statistic, count = RECIPES[self.name], self.statistic, state[2]
        if self.name == "count":
            return count
        arrays = [a for m, part in self._parts(state) for a in part[: 1 + (m is SPREAD)]]
        freedom = count - np.float64(statistic.ddof) if statistic.ddof else count
        with np.errstate(all="ignore"):
            values = recipe.value(freedom, *arrays)
        if self.work_dtype.kind in "mM":
            values = values.view(self.work_dtype)
        least = max(recipe.least, statistic.min_count or 0)
        if statistic.ddof:
            least = max(least, int(np.floor(statistic.ddof)) + 1)
        return self._mask(values, count, least, groups)

    def _mask(
        self, values: np.ndarray, count: np.ndarray, least: int, groups: Sequence[Groups]
    ) -> np.ndarray:
        """NaN where a group has too few valid cells."""
        needed = least if self.statistic.skipna else np.maximum(full_sizes(groups), least)
        if not np.any(needed) or self.dtype.kind in "biu":
            return values
        if values.dtype.kind in "iu":
            values = values.astype(self.dtype)
        np.copyto(values, missing(self.dtype), where=count < needed)
        return values


def _work_dtype(dtype: np.dtype, exact: bool) -> np.dtype:
    """The one of the few types that kernels are compiled for which loses nothing."""
    if dtype.kind in "mM":
        return dtype
    if dtype.kind == "c":
        return np.dtype(np.complex128)
    if dtype.kind in "biu" and exact:
        return _sum_dtype(dtype)
    return exact_float(dtype)
