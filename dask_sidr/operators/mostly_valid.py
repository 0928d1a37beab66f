"""``min_valid``: a result only where enough of the weight of a group's cells is valid."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dask_sidr.operators.aggregate import Aggregate
from dask_sidr.operators.reducer import Mergeable, Reducer, State, missing
from dask_sidr.planner.groups import Groups

# A share that is exactly at its limit may be computed as a little beyond it.
_ROUNDING = 1e-9


class MostlyValid(Aggregate):
    """An operator's result, or NaN where less than ``min_valid`` of a group's weight is valid.

    Its members are that operator, and the weighted mean of whether each cell is missing.
    """

    def __init__(self, operator: Reducer, gaps: Reducer, min_valid: float) -> None:
        """Wrap ``operator`` to give NaN where less than ``min_valid`` of a group's weight is valid.

        ``gaps`` is the weighted mean with which the missing share is computed.
        """
        super().__init__([operator, gaps])
        self.name, self.dtype, self.min_valid = operator.name, operator.dtype, min_valid

    @property
    def empty(self) -> np.ndarray:
        """The wrapped operator's result for a group without cells."""
        return np.asarray(self.members[0].empty)

    def fold(
        self, state: State, values: np.ndarray, groups: Sequence[Groups], *weights: np.ndarray
    ) -> None:
        """Accumulate each group's cells for the wrapped operator, and tally its missing weight.

        Both go into ``state``. The missing share is measured by the weights' absolute values.
        """
        (operator, own), (gaps, shares) = self._parts()
        operator.fold(state[own], values, groups, *weights)
        sized = [g if g.weights is None else replace(g, weights=abs(g.weights)) for g in groups]
        gaps.fold(state[shares], np.isnan(values), sized, *map(abs, weights))

    evaluate = Mergeable.evaluate

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return the wrapped operator's results, with NaN where too much of a group is missing.

        That is where less than the share ``min_valid`` of its weight is on valid cells.
        """
        values, gaps = (member.finish(state[part], groups) for member, part in self._parts())
        too_many = gaps > (1 - self.min_valid) * (1 + _ROUNDING)
        return np.where(too_many, missing(self.dtype), values)
