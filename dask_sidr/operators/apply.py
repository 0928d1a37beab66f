"""apply and transform: a user's function of each whole group, of one or several operands."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.kernels import workspace
from dask_sidr.kernels.rows import stacked, unstack
from dask_sidr.operators.compiled_calls import Stacks, call_each, can_loop
from dask_sidr.operators.group_names import GroupNames
from dask_sidr.operators.reducer import Reducer, Setting
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.budget import Scratch
from dask_sidr.planner.gathered import Gathered
from dask_sidr.planner.groups import Groups
from dask_sidr.positions import as_index, outer

USER_BYTES = 32
"""A user's state and temporaries cannot be known, so allow for four float64 arrays of each."""


class _Alike(NamedTuple):
    """Those groups of one axis that have the same length, in each of the input arrays.

    ``places`` has their indexes among the groups at hand, ``outputs`` their numbers on the whole
    axis, and ``cells`` for each input array a row of positions for each group.
    """

    places: np.ndarray
    outputs: np.ndarray
    cells: list[np.ndarray]


class Apply(Reducer):
    """Calls a user's function on the cells of each whole group, which it gets contiguous."""

    def __init__(self, spec: OperatorSpec, statistic: Statistic, setting: Setting) -> None:
        """Set up a user's function of each group: choose the dtype, and estimate the memory."""
        self.name, self.per_cell, self.extra = spec.name, spec.per_cell, statistic.sizes
        self.func, self.vectorized = cast(Callable, statistic.func), statistic.vectorized
        self.min_count, self.is_declared = statistic.min_count, statistic.dtype is not None
        self.names = statistic.group_names or GroupNames()
        self.dtypes = [np.dtype(each) for each in statistic.operand_dtypes] or [setting.dtype]
        self.gathered = {a: r for a, r in enumerate(setting.rules) if isinstance(r, Gathered)}
        # The queried axes, and then the others.
        self.n_queried = sum(setting.queried)
        self.order = sorted(range(len(setting.queried)), key=lambda a: not setting.queried[a])
        default = np.complex128 if setting.dtype.kind == "c" else np.float64
        dtype = np.dtype(default if statistic.dtype is None else statistic.dtype)
        self.dtype = setting.widened(dtype, statistic)
        self.has_gaps = self.per_cell and any(r.has_gaps for r in self.gathered.values())
        if self.has_gaps and dtype.kind in "biu":
            self.dtype = np.dtype(np.float64)
        results = self.dtype.itemsize * self.per_cell
        per_member = 2 * setting.dtype.itemsize + 9 + results + USER_BYTES * self.vectorized
        copies = math.prod(rule.copies for rule in self.gathered.values())
        self.scratch = Scratch(results, per_member * copies, 2 * self.output_bytes + 16)

    def within(self, box: Sequence[range]) -> Reducer:
        """Return a copy for the task that computes one box of the result, with only its labels.

        The labels serve to name a group if the user's function raises an error.
        """
        narrowed = copy.copy(self)
        # A stretch holds many groups, so it keeps the labels of all.
        sides = {a: side for a, side in enumerate(box) if a not in self.gathered}
        narrowed.names = self.names.within(sides)
        return narrowed

    def evaluate(self, values: np.ndarray, groups: Sequence[Groups]) -> np.ndarray:
        """Call the user's function on the cells of each group, and return the results.

        ``groups`` has one entry for each axis of ``values``, which lists the ranges of cells in
        each window, tile or bin along it. The result has one position for each of those, or for
        each cell if the function is a ``transform``. A group with fewer valid cells than
        ``min_count`` gives NaN.
        """
        values = workspace.contiguous(values, values.dtype)
        queried, free = self.order[: self.n_queried], self.order[self.n_queried :]
        shape = [len(along) for along in groups]
        for a, rule in self.gathered.items():
            shape[a] = len(rule.places(groups[a].outputs))
        out = workspace.empty((*shape, *self.extra), self.dtype)
        if self.has_gaps:
            out[...] = self.empty
        by_group = out.transpose(*self.order, *range(values.ndim, out.ndim))
        lanes = [np.arange(shape[a])[:, None] for a in free]
        for box in itertools.product(*(self._alike(a, groups[a]) for a in queried)):
            stacks = []
            for k, dtype in enumerate(self.dtypes):
                cells = [along.cells[k] for along in box]
                stack = stacked(
                    values, _offsets(values, queried, cells), _offsets(values, free, lanes)[:, 0]
                )
                stack = stack if dtype.kind == "c" else stack.real
                lengths = len(stack) * stack.shape[1], *(rows.shape[1] for rows in cells)
                stacks.append(workspace.contiguous(stack, dtype).reshape(lengths))
            outputs = [*(along.outputs for along in box), *(groups[a].outputs for a in free)]
            found = self._results(tuple(stacks), outputs)
            if self.per_cell:
                table = _offsets(out, queried, [along.cells[0] for along in box])
                found = found.reshape(len(table), -1, table.shape[1])
                unstack(found, table, _offsets(out, free, lanes)[:, 0], out)
            else:
                index = outer([as_index(along.places) for along in box])
                by_group[index] = found.reshape(*map(len, outputs), *self.extra)
        return out

    def _alike(self, a: int, groups: Groups) -> Iterator[_Alike]:
        """Yield the groups along axis ``a`` in batches of equal length, which can be stacked.

        Where the plan has put several of the user's groups in each of ``groups``, as it does for
        ``transform``, it is the user's that are yielded.
        """
        each = self.gathered[a].inner(groups.outputs) if a in self.gathered else [groups]
        # Along this axis the operands may all have the same groups.
        each = each * (len(self.dtypes) // len(each))
        lengths = [own.sizes.max(initial=0) + 1 for own in each]
        kinds = np.ravel_multi_index([own.sizes for own in each], lengths)
        for kind in np.unique(kinds):
            index = np.flatnonzero(kinds == kind)
            cells = [own.take(index).members().reshape(len(index), -1) for own in each]
            yield _Alike(index, each[0].outputs[index], cells)

    def _results(self, stacks: Stacks, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Call the user's function on stacked groups, and return a result for each.

        ``stacks`` has for each input array one row per group. The rows are the product of
        ``outputs``, the groups' numbers along each axis in ``self.order``, by which an error gets a
        note that names its group. Groups with fewer than ``min_count`` valid cells give NaN.
        """
        main, counts = stacks[0], tuple(map(len, outputs))
        shape = main.shape[1:] if self.per_cell else self.extra
        found = workspace.empty((len(main), *shape), self.dtype)
        short = np.zeros(len(main), bool)
        if self.min_count:
            short = np.sum(main == main, tuple(range(1, main.ndim))) < self.min_count
        # The first and the last row that the function is working on.
        due, at = np.flatnonzero(~short), np.array([0, len(main) - 1])
        try:
            if not self.vectorized:
                at = at[:1]
                self._call_each(stacks, due, found, at)
            elif len(due):
                self._call_once(stacks, counts, found)
        except Exception as error:
            places = zip(self.order, outputs, np.unravel_index(at, counts), strict=True)
            where = self.names.described({a: along[ends] for a, along, ends in places})
            error.add_note(f"The function of {self.name} was working on {where}.")
            raise
        if short.any():
            found[short] = self.empty
        return found

    def _call_each(
        self, stacks: Stacks, due: np.ndarray, found: np.ndarray, at: np.ndarray
    ) -> None:
        """Call the user's function on each group whose number is in ``due``, and fill ``found``.

        ``stacks`` has for each input array one row per group. ``at[0]`` is kept at the current row,
        for error messages. The first call is made from Python, which checks the type of the result,
        and the others from a compiled loop if numba has compiled the function.
        """
        shape = found.shape[1:]

        def call(rows: np.ndarray) -> None:
            """Call the user's function from Python on these groups, and store the results."""
            for i in rows.tolist():
                at[0] = i
                found[i] = self._checked(self.func(*[stack[i] for stack in stacks]), shape)

        call(due[:1])
        done = 1
        if len(due) > 1 and can_loop(self.func, self.dtype):
            done += call_each(self.func, stacks, due[1:], shape, found.reshape(len(found), -1), at)
        call(due[done:])

    def _call_once(self, stacks: Stacks, counts: tuple[int, ...], found: np.ndarray) -> None:
        """Call the user's vectorized function once on all groups, and fill ``found``.

        ``stacks`` has for each input array one row per group, and ``counts`` the number of groups
        along each axis. The function gets those axes in the input's order, followed by the axes to
        reduce.
        """

        def unfolded(stack: np.ndarray) -> np.ndarray:
            """Return a view with the flat first axis of groups split into one per input axis."""
            stack = stack.reshape(*counts, *stack.shape[1:])
            return stack.transpose(*np.argsort(self.order), *range(len(counts), stack.ndim))

        axis = tuple(range(len(counts), len(counts) + self.n_queried))
        target = unfolded(found)
        target[...] = self._checked(self.func(*map(unfolded, stacks), axis=axis), target.shape)

    def _checked(self, result: object, shape: tuple[int, ...]) -> np.ndarray:
        """Return what the user's function gave as an array, or raise for a wrong shape or dtype."""
        array = np.asarray(result)
        if array.shape != shape:
            hint = "give its new dimensions in sizes"
            raise SidrValueError(
                f"the function of {self.name} returned shape {array.shape} where {shape} is due; "
                + ("return a value for each cell, or use apply" if self.per_cell else hint)
            )
        if not self.is_declared and not np.can_cast(array.dtype, self.dtype, "same_kind"):
            raise SidrTypeError(
                f"the function of {self.name} returned {array.dtype}, which {self.dtype} cannot "
                "hold; pass dtype"
            )
        return array


def _offsets(array: np.ndarray, axes: Sequence[int], cells: Sequence[np.ndarray]) -> np.ndarray:
    """Return the flat offsets in the contiguous ``array`` of each group's cells, a row per group.

    ``cells`` has for each of ``axes`` a row of positions for each group along that axis. The groups
    of the result are all combinations of those.
    """
    table = np.zeros((1, 1), np.int64)
    for a, rows in zip(axes, cells, strict=True):
        both = table[:, None, :, None] + rows[:, None, :] * math.prod(array.shape[a + 1 :])
        table = both.reshape(len(table) * len(rows), table.shape[1] * rows.shape[1])
    return table
