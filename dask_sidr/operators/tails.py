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
from dask_sidr.planner.budget import Needs, Scratch
from dask_sidr.planner.groups import Groups

# With a tail that is a larger share of its group, even two splits would send nearly half.
_LARGEST_SHARE = 1 / 7
_FOLD_SECONDS_PER_BYTE = 5e-10


class TailQuantile(Quantile, Mergeable):
    """Quantiles near 0 or 1, whose mergeable state is the values at that end of each group.

    On whole groups it works as ``Quantile`` does.
    """

    def __init__(self, spec: OperatorSpec, statistic: Statistic, setting: Setting) -> None:
        """Work out which end of each group is needed, and how many of its values."""
        super().__init__(spec, statistic, setting)
        sign, length = ranks.tail(setting.largest, self.wanted)
        # In a huge group, rounding can move a rank one further.
        self.tail = ranks.Tail(sign, length + 1)
        size = self.work_dtype.itemsize
        self.state_bytes = (tails.room_length(self.tail) + 1) * size + 16
        cast = cast_bytes(setting.dtype, self.work_dtype)
        self.fold_scratch = Scratch(cast, per_member=size, per_output=28 + 8 * len(self.q))

    @property
    def needs(self) -> Needs:
        """The memory and time that raw values and kept tails need, for the planner."""
        return replace(
            super().needs,
            scratch=self.scratch,
            fixed_bytes=self.state_bytes,
            raw_fixed_bytes=max(self.fixed_bytes - self.state_bytes, 0),
            fold_seconds_per_byte=_FOLD_SECONDS_PER_BYTE,
        )

    def start(self, shape: tuple[int, ...]) -> State:
        """Return an empty ``tails.Kept`` for each group, as a list of arrays."""
        return list(tails.start(shape, self.tail, self.work_dtype))

    def fold(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        """Add each group's cells to its kept tail."""
        tails.keep(tails.Kept(*state), self.tail, workspace.cast(values, self.work_dtype), groups)

    def join(self, state: State, other: State) -> None:
        """Merge the kept tails of ``other`` into those of ``state``."""
        tails.join(tails.Kept(*state), self.tail, tails.Kept(*other))

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return each group's quantiles from its kept tail."""
        kept = tails.Kept(*state)
        values = tails.quantiles(kept, self.tail, full_sizes(groups), self.wanted)
        return values.reshape(*kept.counts.shape, *self.extra)


def quantile(spec: OperatorSpec, statistic: Statistic, setting: Setting) -> Quantile:
    """Return a ``TailQuantile`` if the tail is far shorter than a group, or else a ``Quantile``."""
    merging = TailQuantile(spec, statistic, setting)
    short = merging.tail.length <= _LARGEST_SHARE * setting.largest
    suits = short and not merging.tiled and setting.window <= 1
    return merging if suits else Quantile(spec, statistic, setting)
