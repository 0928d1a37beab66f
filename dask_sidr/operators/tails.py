"""High and low quantiles of large groups. They need only the values at one end, which merge."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dask_sidr.kernels import ranks, rows, tails, workspace
from dask_sidr.kernels.compiled import read_only
from dask_sidr.kernels.simd import LANES
from dask_sidr.kernels.stencil import laid_out
from dask_sidr.operators.indexing import full_sizes
from dask_sidr.operators.order import Quantile
from dask_sidr.operators.reducer import Mergeable, Setting, State, cast_bytes
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.budget import Needs, Scratch
from dask_sidr.planner.groups import Groups

# With a tail that is a larger share of its group, even two splits would send nearly half.
_LARGEST_SHARE = 1 / 7
# A larger room is thinned less often, but is more to hold and to send.
_ROOM_RATIO = 1.375
_FOLD_SECONDS_PER_BYTE = 5e-10


class TailQuantile(Quantile, Mergeable):
    """Quantiles near 0 or 1, whose partial results are the values at that end of each group.

    On groups that lie in one task it works as ``Quantile`` does.
    """

    def __init__(self, spec: OperatorSpec, statistic: Statistic, setting: Setting) -> None:
        """Set up quantiles near 0 or 1: find how many least or greatest values a group needs."""
        super().__init__(spec, statistic, setting)
        sign, length = ranks.tail(setting.largest, self.wanted)
        # In a huge group, rounding can move a rank one further.
        self.tail = ranks.Tail(sign, length + 1)
        self.room, size = int(self.tail.length * _ROOM_RATIO) + 2 * LANES, self.work_dtype.itemsize
        self.state_bytes = (self.room + 1) * size + 16
        cast = cast_bytes(setting.dtype, self.work_dtype)
        self.fold_scratch = Scratch(cast, per_member=size, per_output=28 + 8 * len(self.q))

    @property
    def needs(self) -> Needs:
        """The memory and time that a quantile near 0 or 1 needs, for the planner.

        It covers both sending all of a group's values, and merging only its least or greatest.
        """
        return replace(
            super().needs,
            scratch=self.scratch,
            fixed_bytes=self.state_bytes,
            raw_fixed_bytes=max(self.fixed_bytes - self.state_bytes, 0),
            fold_seconds_per_byte=_FOLD_SECONDS_PER_BYTE,
        )

    def start(self, shape: tuple[int, ...]) -> State:
        """Return empty buffers for the least or greatest values of each group of ``shape``.

        They come with their fill levels, cut-offs and counts of valid cells, as in ``tails.Kept``.
        """
        rooms = workspace.empty((*shape, self.room), self.work_dtype)
        bounds = np.full(shape, np.inf, self.work_dtype)
        return [rooms, np.zeros(shape, np.int64), bounds, np.zeros(shape, np.int64)]

    def _kept(self, state: State) -> tails.Kept:
        """Return the arrays that hold each group's extreme values, viewed with one group axis."""
        return tails.Kept(state[0].reshape(-1, self.room), *(a.reshape(-1) for a in state[1:]))

    def _work(self) -> np.ndarray:
        """Allocate scratch space as long as the buffer for one group's least or greatest values."""
        return np.empty(self.room, self.work_dtype)

    def fold(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        """Update each group's least or greatest values, kept in ``state``, from ``values``."""
        flat, layout = laid_out(workspace.cast(values, self.work_dtype), groups)
        largest = math.prod(int(axis.sizes.max()) for axis in groups)
        scratch = rows.scratch(flat, layout, largest, LANES)
        tails.keep(flat, layout, self.tail, self._kept(state), scratch, self._work())

    def join(self, state: State, other: State) -> None:
        """Merge the least or greatest values that ``other`` keeps of each group into ``state``."""
        new = tails.Kept(*map(read_only, self._kept(other)))
        tails.join(*new, self.tail, self._kept(state), self._work())

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return each group's quantiles, from its least or greatest values, kept in ``state``."""
        sizes = np.broadcast_to(full_sizes(groups), state[1].shape)
        out = np.empty((sizes.size, len(self.q)))
        kept, sign = self._kept(state), self.tail.sign
        tails.quantiles(sizes.ravel(), kept, sign, self.wanted, self._work(), out)
        return out.reshape(*sizes.shape, *self.extra)


def quantile(spec: OperatorSpec, statistic: Statistic, setting: Setting) -> Quantile:
    """Return the operator that computes quantiles or a median of this input's groups.

    If they need only a small share of the least or greatest values of large groups, it is a
    ``TailQuantile``, which keeps only those. Otherwise it is a ``Quantile``.
    """
    merging = TailQuantile(spec, statistic, setting)
    short = merging.tail.length <= _LARGEST_SHARE * setting.largest
    suits = short and not (merging.tiled or merging.is_time) and setting.window <= 1
    return merging if suits else Quantile(spec, statistic, setting)
