"""Operators that keep the grid: a copy, the sparse filter, and the stretch of a cycle."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from dask_sidr.kernels import workspace
from dask_sidr.operators.reducer import OutputBuffer, Reducer, float_like
from dask_sidr.planner.axes import Listed
from dask_sidr.planner.budget import Budget, Needs, Scratch
from dask_sidr.planner.groups import Groups
from dask_sidr.positions import unravelled

_SPARSE = 0.002


class Copy(Reducer):
    """Returns each cell unchanged, for a result that the input's expression computes in full."""

    def __init__(self, name: str, dtype: np.dtype) -> None:
        """Set up an operator that returns its input unchanged, and that plans show as ``name``."""
        self.name, self.dtype = name, dtype

    def evaluate(self, values: np.ndarray, groups: Sequence[Groups]) -> np.ndarray:
        """Return the values unchanged."""
        return values


class Stretch(Reducer):
    """Linear interpolation of one axis to another length, with the ends kept.

    An output that lies between a missing cell and a valid one takes the valid one's value.
    """

    name = "stretch"
    scratch = Scratch(per_output=48)

    def __init__(self, dtype: np.dtype, axis: int, n_in: int, n_out: int) -> None:
        """Prepare to interpolate ``axis`` from ``n_in`` to ``n_out`` cells, as floats."""
        self.dtype, self.axis, self.n_in, self.n_out = float_like(dtype), axis, n_in, n_out

    def _places(self, outputs: np.ndarray) -> np.ndarray:
        """Return the fractional position on the input axis of each output position."""
        return outputs * (self.n_in - 1) / max(self.n_out - 1, 1)

    def rule(self) -> Listed:
        """Return the one or two input cells that each position of an interpolated axis needs."""
        places = self._places(np.arange(self.n_out))
        return Listed(self.n_in, np.arange(self.n_out + 1), np.floor(places), np.ceil(places) + 1)

    def evaluate(self, values: np.ndarray, groups: Sequence[Groups]) -> np.ndarray:
        """Resample one axis to another length by linear interpolation.

        Each group is the one or two input cells around an output. If one of them is NaN, the output
        takes the other's value.
        """
        along = groups[self.axis]
        low, high = (
            values.take(cells, self.axis).astype(np.result_type(self.dtype, "f8"), copy=False)
            for cells in (along.starts, along.stops - 1)
        )
        weight = (self._places(along.outputs) % 1).reshape(-1, *[1] * (low.ndim - self.axis - 1))
        np.copyto(low, high, where=np.isnan(low))
        level = np.isnan(high) | (low == high)  # Two infinities have no difference.
        with np.errstate(invalid="ignore"):
            high -= low
            high *= weight
            high += low
        np.copyto(high, low, where=level)
        return high


class HitBuffer(OutputBuffer):
    """The output buffer of a filter or a list of events: one flat array of records that grows."""

    def __init__(self, reducer: Reducer, outputs: Sequence[np.ndarray]) -> None:
        """Start an empty list of records, such as cells that pass a filter; ignore ``outputs``."""
        self.values = np.empty(0, reducer.dtype)

    def place(self, a: int, outputs: np.ndarray) -> None:
        """Return None: this buffer appends its records, so outputs have no fixed place in it."""
        return None

    def put_at(self, places: Sequence[object], values: np.ndarray) -> None:
        """Append the records ``values``, such as cells that passed a filter; ignore ``places``."""
        n = len(self.values)
        self.values.resize(n + len(values), refcheck=False)
        self.values[n:] = values

    def put_empty(self, outputs: Sequence[np.ndarray]) -> None:
        """Do nothing, since groups without cells add no records to a sparse result."""

    def block(self, drop: tuple[int, ...]) -> np.ndarray:
        """Return all records so far, such as cells that passed a filter; ignore ``drop``."""
        return self.values


class Filter(Reducer):
    """The operator that lists the flat position and the value of each cell between two limits."""

    name = "filter"
    buffer = HitBuffer

    def __init__(
        self,
        dtype: np.dtype,
        shape: tuple[int, ...],
        above: float | None,
        below: float | None,
        budget: Budget,
    ) -> None:
        """Prepare to filter an array of this dtype and shape; a limit of None is no limit."""
        self.dtype = np.dtype([("index", np.int64), ("value", dtype.newbyteorder("="))])
        self.shape = shape
        self.above, self.below = _limit(above, dtype, -np.inf), _limit(below, dtype, np.inf)
        self.sized_by_user = budget.keyblocks is not None
        self.scratch = Scratch(per_cell=3)
        self.fixed_bytes = budget.piece_bytes // 4
        self.batch = max(self.fixed_bytes // (16 * len(shape) + 24), 1)

    @property
    def needs(self) -> Needs:
        """The memory that the filter needs if every cell passes, for the planner.

        Where the user sized the output chunks, few cells are assumed to pass.
        """
        if self.sized_by_user:
            return replace(super().needs, output_bytes=self.output_bytes * _SPARSE)
        return replace(super().needs, likely_share=_SPARSE)

    def evaluate(self, values: np.ndarray, groups: Sequence[Groups]) -> np.ndarray:
        """Return a record of flat position and value for each cell strictly between the limits."""
        limits = (np.greater, self.above), (np.less, self.below)
        tests: list = [test for test in limits if test[1] is not None] or [(np.equal, values)]
        # Hits are rare as a rule, so the search goes over words of eight cells first.
        words = workspace.empty([-(-values.size // 8)], np.uint64)
        words[-1:] = 0
        inside = words.view(bool)[: values.size].reshape(values.shape)
        tests[0][0](values, tests[0][1], inside)
        for test, limit in tests[1:]:
            inside &= test(values, limit, workspace.empty(values.shape, bool))
        places = np.flatnonzero(words != 0)
        truths = words[places].view(bool)
        hits, n = np.empty(np.count_nonzero(truths), self.dtype), 0
        for start in range(0, len(truths), self.batch):
            found = np.flatnonzero(truths[start : start + self.batch]) + start
            local = tuple(unravelled(8 * places[found >> 3] + (found & 7), values.shape))
            cells = [axis.outputs[index] for axis, index in zip(groups, local, strict=True)]
            some, n = hits[n : n + len(found)], n + len(found)
            some["index"], some["value"] = np.ravel_multi_index(cells, self.shape), values[local]
        return hits


def _limit(limit: float | None, dtype: np.dtype, toward: float) -> ArrayLike | None:
    """Return a filter's threshold converted for ``dtype``, so that exactly the same values pass it.

    ``toward`` is the direction of rounding: -inf for a lower limit, and inf for an upper one. None,
    for no limit, stays None.
    """
    if limit is None:
        return None
    if dtype.kind == "m":
        ticks = np.clip(np.array(limit, object), 1 - 2**63, 2**63 - 1)
        return np.array(ticks, np.int64).view(dtype.newbyteorder("="))
    if dtype.kind in "iu" and isinstance(limit, float) and math.isfinite(limit):
        return math.floor(limit) if toward < 0 else math.ceil(limit)
    if dtype.kind != "f":
        return limit
    with np.errstate(over="ignore"):
        rounded = dtype.type(limit)
    overshoots = float(rounded) > limit if toward < 0 else float(rounded) < limit
    return np.nextafter(rounded, dtype.type(toward)) if overshoots else rounded
