"""High and low quantiles of large groups. They need only the values at one end, which merge."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dask_sidr.kernels import ranks, tails, workspace
from dask_sidr.operators.indexing import full_sizes
from dask_sidr.operators.order import Quantile
from dask_sidr.operators.reducer import Mergeable, Setting, State, cast_bytes
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.axes import Regular
from dask_sidr.planner.budget import Needs, Scratch
from dask_sidr.planner.groups import Groups, singles

# For a tail that is a larger share of its group, sending the values themselves is quicker.
_LARGEST_SHARE = 1 / 32
# With less room to spare, a tail would be thinned too often.
_LEAST_SPARE = 16
_FOLD_SECONDS_PER_BYTE = 7e-10


class TailQuantile(Quantile, Mergeable):
    """Its state is a ``tails.Kept``. From raw values it works as any quantile does."""

    def __init__(self, spec: OperatorSpec, statistic: Statistic, setting: Setting) -> None:
        super().__init__(spec, statistic, setting)
        sign, length = ranks.tail(setting.largest, self.wanted)
        # In a huge group, rounding can move a rank one further.
        self.tail = ranks.Tail(sign, length + 1)
        self.room = self.tail.length + max(self.tail.length, _LEAST_SPARE)
        self.state_bytes = (self.room + 1) * self.work_dtype.itemsize + 16
        cast = cast_bytes(setting.dtype, self.work_dtype)
        self.fold_scratch = Scratch(cast, per_output=16 + 120 * len(self.q))

    @property
    def needs(self) -> Needs:
        return replace(
            super().needs,
            scratch=self.scratch,
            fixed_bytes=self.state_bytes + 4096,
            raw_fixed_bytes=self.fixed_bytes,
            fold_seconds_per_byte=_FOLD_SECONDS_PER_BYTE,
        )

    def start(self, shape: tuple[int, ...]) -> State:
        rooms = workspace.full((*shape, self.room), np.inf, self.work_dtype)
        bounds = np.full(shape, np.inf, self.work_dtype)
        return [rooms, np.zeros(shape, np.int64), bounds, np.zeros(shape, np.int64)]

    def fold(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        values = workspace.contiguous(values, self.work_dtype)
        tails.keep(tails.Kept(*state), self.tail, values, groups)

    def join(self, state: State, other: State) -> None:
        kept, more = tails.Kept(*state), tails.Kept(*other)
        counts = kept.counts + more.counts
        groups = [*map(singles, counts.shape), Regular(self.room, 1, self.room).groups(0, 1)]
        tails.keep(kept, self.tail._replace(sign=1), more.rooms, groups)
        kept.counts[...] = counts

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        (rooms, _, _, counts), sign = state, self.tail.sign
        rooms.sort(axis=-1)
        places = ranks.positions(counts, self.wanted)[0].reshape(*counts.shape, -1)
        places = ranks.mirrored(places, np.maximum(counts, 1)[..., None], sign)
        pairs = np.take_along_axis(rooms, places, axis=-1) * sign
        values = self.from_pairs(pairs, counts, full_sizes(groups))
        return values.reshape(*counts.shape, *self.extra)


def quantile(spec: OperatorSpec, statistic: Statistic, setting: Setting) -> Quantile:
    """One that has state, if that is far smaller than a group."""
    merging = TailQuantile(spec, statistic, setting)
    short = merging.tail.length <= _LARGEST_SHARE * setting.largest
    suits = short and not merging.tiled and setting.window <= 1
    return merging if suits else Quantile(spec, statistic, setting)
