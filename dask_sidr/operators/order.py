"""median, quantile, sort and mode: operators that need every value of a group."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from dask_sidr.kernels import network, ordered, ranks, rows, selection, simd, sliding, workspace
from dask_sidr.kernels.stencil import laid_out
from dask_sidr.operators.indexing import shape_of, stacks
from dask_sidr.operators.reducer import Reducer, Setting, cast_bytes, exact_float, missing
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.axes import Regular
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.groups import Groups
from dask_sidr.positions import Index, outer

# The sizes at which one kernel becomes quicker than another.
_TILE_UP_TO_CELLS = 768
_SLIDE_FROM_WINDOW = 80
_SORT_FROM_QUANTILES = 6


class Quantile(Reducer):
    """The operator for exact quantiles and medians, which picks an algorithm to suit the groups."""

    def __init__(self, spec: OperatorSpec, statistic: Statistic, setting: Setting) -> None:
        """Set up quantiles or a median for one input: choose the dtypes and the algorithm."""
        self.name, self.setting = spec.name, setting
        self.is_time = setting.dtype.kind in "mM"
        self.dtype = setting.native if self.is_time else spec.dtype(setting.native)
        self.work_dtype = self.dtype if self.is_time else exact_float(setting.dtype)
        median = statistic.q is None
        q = np.array(0.5 if median else statistic.q, float)
        self.extra, self.q = q.shape, tuple(q.ravel().tolist())
        self.method = ranks.METHODS.index("median" if median else statistic.method)
        self.min_count, self.skipna = max(statistic.min_count or 0, 1), bool(statistic.skipna)
        tile_bytes = setting.largest * simd.LANES * self.work_dtype.itemsize
        self.tiled = 4 * tile_bytes <= setting.kernel_bytes and setting.largest <= _TILE_UP_TO_CELLS
        self.kernel = self._choose()
        cast, size = cast_bytes(setting.dtype, self.work_dtype), self.work_dtype.itemsize
        self.scratch = Scratch(cast, per_output=8 * len(self.q))
        if self.kernel == "slide":
            cross = setting.largest / setting.window if sum(setting.queried) > 1 else 1
            self.scratch = Scratch(cast + cross * (2 * size + 32), per_output=16 * len(self.q))
        elif self.kernel == "sort":
            self.scratch = Scratch(cast, 2 * size + 9, 80 * len(self.q))
        if self.tiled or self.kernel == "select":
            self.fixed_bytes = setting.kernel_bytes * 3 // 4 + 2 * size * (setting.largest + 32)

    def _choose(self) -> str:
        """Return the name of the fastest algorithm for quantiles of groups of this size and kind.

        That is "slide" (wide windows), "network" (a sorting network), "sort" (NumPy's) or "select"
        (quickselect).
        """
        if self.is_time:
            return "sort"
        if self.setting.window >= _SLIDE_FROM_WINDOW:
            return "slide"
        if self.tiled:
            return "network"
        return "sort" if len(self.q) >= _SORT_FROM_QUANTILES else "select"

    @property
    def wanted(self) -> ranks.Wanted:
        """Return the quantiles, the method and the rules for NaN, in the form that kernels take."""
        return ranks.Wanted(np.array(self.q, float), self.method, int(self.min_count), self.skipna)

    def from_pairs(
        self, pairs: np.ndarray, counts: np.ndarray, sizes: np.ndarray | int
    ) -> np.ndarray:
        """Return the quantiles, given the two values that each lies between.

        A group has ``counts`` valid cells among ``sizes``. Times are rounded to a tick.
        """
        if not self.is_time:
            return ranks.from_pairs(pairs, counts, sizes, self.wanted)
        ticks = pairs.view(np.uint64).reshape(*counts.shape, -1, 2)
        low, gap = ticks[..., 0], ticks[..., 1] - ticks[..., 0]
        # A float would round the ticks, so only the distance from the lower value is a float.
        step = ranks.from_pairs(ticks - low[..., None], counts, sizes, self.wanted)
        with np.errstate(invalid="ignore"):
            ticks = low + np.where(step >= gap, gap, np.rint(step).astype(np.uint64))
        return np.where(np.isnan(step), missing(self.dtype), ticks.view(self.dtype))

    def evaluate(self, values: np.ndarray, groups: Sequence[Groups]) -> np.ndarray:
        """Return the quantiles of each whole group, along a last axis if there are several."""
        values = workspace.cast(values, self.work_dtype)
        dtype = np.float64 if self.dtype.char in "eg" else self.dtype
        out = workspace.empty((*shape_of(groups), len(self.q)), dtype)
        method = self._sort if self.kernel == "sort" else self._select
        method(values, groups, out)
        return out.reshape(*out.shape[:-1], *self.extra)

    def _select(self, values: np.ndarray, groups: Sequence[Groups], out: np.ndarray) -> None:
        """Write the groups' quantiles to ``out``, by the compiled kernel that suits them."""
        largest = math.prod(int(axis.sizes.max()) for axis in groups)
        abreast = max(self.setting.kernel_bytes // 2 // (largest * values.itemsize), 1)
        flat, layout = laid_out(values, groups)
        if self.tiled and self.setting.window > 1 and network.slides(layout):
            network.sliding_quantiles(flat, layout, largest, abreast, self.wanted, out.ravel())
        elif self.kernel == "slide":
            self._slide(values, groups, out)
        elif self.kernel == "network":
            network.quantiles(flat, layout, largest, abreast, self.wanted, out.ravel())
        else:
            scratch = rows.scratch(flat, layout, largest, abreast)
            work = np.empty_like(scratch[0][0])
            selection.quantiles(flat, layout, self.wanted, scratch, work, out.ravel())

    def _sort(self, values: np.ndarray, groups: Sequence[Groups], out: np.ndarray) -> None:
        """Write the groups' quantiles to ``out``, by sorting each group with NumPy."""
        for index, cells in _sorted_stacks(values, groups):
            counts = np.count_nonzero(cells == cells, axis=-1)
            places = ranks.positions(counts, self.wanted)[0]
            pairs = np.take_along_axis(cells, places.reshape(*counts.shape, -1), axis=-1)
            out[index] = self.from_pairs(pairs, counts, cells.shape[-1])

    def _slide(self, values: np.ndarray, groups: Sequence[Groups], out: np.ndarray) -> None:
        """Write the quantiles of wide rolling windows to ``out``, updating each from the last.

        They slide along the axis on which they are widest.
        """
        n = values.ndim
        a = max(range(n), key=lambda a: groups[a].sliding * int(groups[a].sizes.max()))
        length = values.shape[a]
        runs = groups[a].runs(length)
        line = Regular(length, 1, length, length).groups(0, 1)
        for index, cells in stacks(values, [*groups[:a], line, *groups[a + 1 :]]):
            lines = np.moveaxis(cells, n + a, n).reshape(math.prod(cells.shape[:n]), length, -1)
            found = sliding.quantiles(lines, runs, self.wanted)
            found = found.reshape(*cells.shape[:n], *found.shape[1:]).swapaxes(a, n).squeeze(n)
            out[outer([*index[:a], slice(0, len(groups[a])), *index[a + 1 :]])] = found


class Sort(Reducer):
    """The operator that lists each group's values in order, with NaN last and as padding."""

    def __init__(self, spec: OperatorSpec, statistic: Statistic, setting: Setting) -> None:
        """Set up the sorting of each group. Integers become float64 if groups need padding."""
        ragged = setting.smallest < setting.largest and setting.dtype.kind in "biu"
        self.dtype = np.dtype(np.float64) if ragged else setting.native
        self.name, self.extra = spec.name, (setting.largest,)
        self.scratch = Scratch(0, 2 * setting.dtype.itemsize + 8, self.output_bytes)

    def evaluate(self, values: np.ndarray, groups: Sequence[Groups]) -> np.ndarray:
        """Return each group's sorted values along a new last axis, padded to the largest group."""
        out = np.full((*shape_of(groups), *self.extra), self.empty, self.dtype)
        for index, cells in _sorted_stacks(values, groups):
            out[(*index, slice(cells.shape[-1]))] = cells
        return out


class Mode(Reducer):
    """The operator that gives each group's commonest valid value, or the least if several tie."""

    def __init__(self, spec: OperatorSpec, statistic: Statistic, setting: Setting) -> None:
        """Set up the search for each group's commonest value: choose the dtype, estimate memory."""
        self.name, self.statistic = spec.name, statistic
        self.dtype = setting.widened(setting.native, statistic)
        self.scratch = Scratch(0, 2 * setting.dtype.itemsize + 10, 48)

    def evaluate(self, values: np.ndarray, groups: Sequence[Groups]) -> np.ndarray:
        """Return each group's commonest value, or NaN where too few cells are valid."""
        out = np.full(shape_of(groups), self.empty, self.dtype)
        for index, cells in _sorted_stacks(values, groups):
            repeats, places = cells[..., 1:] == cells[..., :-1], np.empty(cells.shape[:-1], "i8")
            ordered.longest_repeats(repeats.reshape(places.size, repeats.shape[-1]), places.ravel())
            found = np.take_along_axis(cells, places[..., None], -1)[..., 0]
            needed = max(
                self.statistic.min_count or 0, 0 if self.statistic.skipna else cells.shape[-1]
            )
            if needed:
                enough = np.count_nonzero(cells == cells, axis=-1) >= needed
                found = np.where(enough, found.astype(self.dtype), self.empty)
            out[index] = found
        return out


def _sorted_stacks(
    values: np.ndarray, groups: Sequence[Groups]
) -> Iterator[tuple[tuple[Index, ...], np.ndarray]]:
    """Yield the groups in batches of one size: their index in the result, and their sorted cells.

    Each group's cells lie along one last axis.
    """
    for index, stack in stacks(values, groups):
        cells = stack.reshape(*stack.shape[: values.ndim], -1)
        cells.sort(axis=-1)
        yield outer(index), cells
