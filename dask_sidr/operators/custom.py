"""reduce: a mergeable operator made of a user's own functions."""

import math
from collections.abc import Sequence

import numpy as np

from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.operators.apply import USER_BYTES
from dask_sidr.operators.indexing import stacks
from dask_sidr.operators.reducer import Mergeable, Setting, State, cells_needed
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.groups import Groups
from dask_sidr.positions import Index, outer


def _checked(what: str, result: object, shape: tuple[int, ...], hint: str) -> np.ndarray:
    """Return what the user's function ``what`` gave as an array, which must be of ``shape``.

    If it is not, raise an error that ends with ``hint``.
    """
    array = np.asarray(result)
    if array.shape != shape:
        raise SidrValueError(f"{what} returned shape {array.shape} where {shape} is due; {hint}")
    return array


class UserMergeable(Mergeable):
    """Runs a user's ``Operator``, which is the functions ``partial``, ``combine`` and ``finish``.

    Its partial results are each group's number of cells so far, how many were valid, and the user's
    arrays.
    """

    state_bytes = 16 + USER_BYTES
    has_fixed_state = False

    def __init__(self, spec: OperatorSpec, statistic: Statistic, setting: Setting) -> None:
        """Set up a user's ``Operator``: choose the result's dtype, and estimate the memory."""
        self.name, self.statistic = spec.name, statistic
        self.queried, self.user = setting.queried, statistic.mergeable
        self.dtype = setting.widened(np.dtype(self.user.dtype), statistic)
        per_member = setting.dtype.itemsize + 9 + USER_BYTES
        per_member += 4 * self.state_bytes / max(setting.largest, 1) ** 0.5
        self.fold_scratch = Scratch(0, per_member, 4 * self.state_bytes)

    def start(self, shape: tuple[int, ...]) -> State:
        """Return the initial partial results of groups of ``shape``: no cells seen, and none valid.

        The arrays of the user's own ``Operator`` are added by the first merge.
        """
        return [np.zeros(shape, np.int64), np.zeros(shape, np.int64)]

    def fold(self, state: State, values: np.ndarray, groups: Sequence[Groups]) -> None:
        """Call the user's ``partial`` on each group's cells, and merge that into ``state``."""
        n = values.ndim
        for index, stack in stacks(values, groups):
            cells = stack.squeeze(tuple(n + a for a in range(n) if not self.queried[a]))
            axis = tuple(range(n, cells.ndim))
            valid = np.sum(cells == cells, axis)
            seen = np.full(valid.shape, math.prod(cells.shape[n:]))
            own = self._arrays("partial", self.user.partial(cells, axis), valid.shape)
            self.merge(state, index, [seen, valid, *own])

    def merge(self, state: State, index: Sequence[Index], other: State) -> None:
        """Merge the partial results ``other`` into those of the groups at ``index`` in ``state``.

        ``state`` gains any of the user's arrays that it lacks, and their dtypes are widened as
        needed.
        """
        n, where = state[0].ndim, outer(index)
        # An Operator has no empty state, so its arrays are made when the first partial arrives.
        state += [np.zeros(state[0].shape + a.shape[n:], a.dtype) for a in other[len(state) :]]
        part = [array[where].copy() for array in state]
        self.join(part, other)
        for i, merged in enumerate(part):
            state[i] = state[i].astype(merged.dtype, copy=False)
            state[i][where] = merged

    def join(self, state: State, other: State) -> None:
        """Merge the partial results ``other`` into those of the same groups in ``state``.

        The user's ``combine`` is called for the groups of which both have seen cells.
        """
        first, both = (state[0] == 0) & (other[0] > 0), (state[0] > 0) & (other[0] > 0)
        updates = [(first, [array[first] for array in other[2:]])]
        if both.any():
            pair = (tuple(array[both] for array in side[2:]) for side in (state, other))
            merged = self._arrays("combine", self.user.combine(*pair), (int(both.sum()),))
            updates.append((both, merged))
        for where, arrays in updates:
            for i, array in enumerate(arrays, start=2):
                state[i] = state[i].astype(np.result_type(state[i], array), copy=False)
                state[i][where] = array
        state[0] += other[0]
        state[1] += other[1]

    def finish(self, state: State, groups: Sequence[Groups]) -> np.ndarray:
        """Return the user's ``finish`` of the partial results, or NaN for too few valid cells."""
        result = self.user.finish(tuple(state[2:]))
        hint = "it must give one value for each group"
        values = _checked("the Operator's finish", result, state[0].shape, hint).astype(self.dtype)
        if self.dtype.kind not in "biu":
            values[state[1] < cells_needed(self.statistic, groups)] = self.empty
        return values

    def _arrays(self, step: str, result: object, shape: tuple[int, ...]) -> list[np.ndarray]:
        """Check what a user's ``partial`` or ``combine`` (named by ``step``) gave; return a list.

        It must be a tuple of arrays whose shapes begin with ``shape``.
        """
        if not isinstance(result, tuple | list) or not result:
            raise SidrTypeError(
                f"the Operator's {step} returned {type(result).__name__}; it must return a "
                "tuple of arrays, such as (total,)"
            )
        hint = "each array of the state has one entry for each group"
        return [
            _checked(f"the Operator's {step}", array, shape + np.shape(array)[len(shape) :], hint)
            for array in result
        ]
