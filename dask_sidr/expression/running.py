"""The node of a running sum, which any query can read in place of the sum's own array.

A map task reads its pieces in order, so it carries the sum from one piece to the next. A task that
begins inside a long group starts from a *checkpoint*: a place at which an earlier pass has found
the sum so far, which is called its *carry*.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dask_sidr import positions as axis_positions
from dask_sidr.expression.nodes import Axes, Cellwise, Node, OfSource, OfStep, broadcast
from dask_sidr.expression.sources import DaskChunks
from dask_sidr.expression.steps import Step
from dask_sidr.kernels.running import FROM_ZERO, GOES_ON, accumulate
from dask_sidr.planner.axes import Axis
from dask_sidr.planner.groups import spread
from dask_sidr.positions import (
    Positions,
    arranged,
    as_array,
    located,
    normalised,
    picked,
    take_along,
    union,
)

_NONE = np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class RunningSum(Node):
    """Some cells of the running sums of groups that follow one another along ``axis``.

    Attributes
    ----------
    parts
        The values and, if there are checkpoints, their carries.
    name
        A hash of the whole running sum, which selections keep.
    positions, axes
        As for a `View`: the cells that are wanted along each axis of the values, and their order.
    cells
        The positions along ``axis`` that the values cover: those that the wanted cells add up.
    starts, rows
        Where sums start, and for each the row of the carries that it starts from, or ``FROM_ZERO``.
    checkpoints
        Where else a sum may start. Each has its row of the carries.
    slot
        The key under which a reader keeps the last sums, for the next piece.
    """

    parts: tuple[Node, ...]
    name: str
    dtype: np.dtype = field()
    skipna: bool
    axis: int
    positions: tuple[Positions, ...]
    axes: tuple[int | None, ...]
    cells: Positions
    starts: np.ndarray
    rows: np.ndarray
    checkpoints: np.ndarray
    slot: Hashable = None

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        """Return the shape of the selected part of the cumulative sum."""
        return tuple(1 if a is None else len(self.positions[a]) for a in self.axes)

    @property
    def wanted(self) -> Positions:
        """Return the indexes along the summed axis at which this node gives the running sum."""
        return self.positions[self.axis]

    @property
    def is_unbroken(self) -> bool:
        """Return whether the running sum is asked for at consecutive indexes of the summed axis."""
        return isinstance(self.wanted, range) and (self.wanted.step == 1 or len(self.wanted) == 1)

    def select(self, index: Sequence[Positions]) -> Node:
        """Return the expression for ``self[np.ix_(*index)]`` of this running sum.

        Its input is cut down to the cells that the selected sums add up.
        """
        chosen: list[Positions] = [range(len(along)) for along in self.positions]
        for a, along in zip(self.axes, index, strict=True):
            if a is not None:
                chosen[a] = along
        parts = tuple(
            part.select(
                [range(n) if a == self.axis else chosen[a] for a, n in enumerate(part.shape)]
            )
            for part in self.parts
        )
        positions = tuple(map(picked, self.positions, chosen))
        node = replace(self, parts=parts, positions=positions)._narrowed()
        return broadcast(node, tuple(map(len, index)))

    def _narrowed(self, reached: int = 0) -> "RunningSum":
        """Return the same running sum without the input cells and groups that it does not need.

        Input before the index ``reached`` on the summed axis is left out too, since the task has
        added that up already.
        """
        wanted = as_array(union([self.wanted]))
        owners = np.searchsorted(self.starts, wanted, "right") - 1
        is_last = np.append(owners[1:] != owners[:-1], True)
        starts, rows = self.starts[owners[is_last]], self.rows[owners[is_last]]
        lows = np.maximum(starts, reached)
        if self.is_unbroken:
            cells: Positions = range(int(lows[0]), int(wanted[-1]) + 1)
        else:
            cells = normalised(spread(lows, wanted[is_last] + 1 - lows))
        values = self.parts[0].take(self.axis, located(cells, self.cells))
        return replace(self, parts=(values, *self.parts[1:]), cells=cells, starts=starts, rows=rows)

    def from_checkpoints(self) -> "RunningSum":
        """Return the same running sum, set to start from the nearest checkpoints.

        A checkpoint is an index at which an earlier pass has found the sum so far, so the input
        before it is no longer read.
        """
        if not len(self.checkpoints):
            return self
        firsts = as_array(self.wanted[:1] if self.is_unbroken else self.wanted)
        rows = np.searchsorted(self.checkpoints, firsts, "right") - 1
        own = self.starts[np.searchsorted(self.starts, firsts, "right") - 1]
        rows = np.unique(rows[(rows >= 0) & (self.checkpoints[rows] > own)])
        if not len(rows):
            return self.without_checkpoints()
        starts = np.append(self.starts, self.checkpoints[rows])
        order = np.argsort(starts)
        return replace(
            self,
            parts=(self.parts[0], self.parts[1].take(self.axis, normalised(rows))),
            starts=starts[order],
            rows=np.append(self.rows, np.arange(len(rows)))[order],
            checkpoints=_NONE,
        )._narrowed()

    def without_checkpoints(self) -> "RunningSum":
        """Return the same running sum, set to add up each group from its start.

        It then needs no checkpoints, which are sums so far that an earlier pass must compute.
        """
        return replace(self, parts=self.parts[:1], checkpoints=_NONE)

    def arrange(self, axes: Axes) -> Node:
        """Return the running sum transposed to the order ``axes``; None adds a new axis."""
        return replace(self, axes=tuple(None if a is None else self.axes[a] for a in axes))

    def description(self, of_source: OfSource, of_step: OfStep = Step.description) -> object:
        """Return plain data that identifies this running sum, for hashing.

        It describes the input, where sums start, which are selected, and any precomputed sums that
        they may start from.
        """
        parts = [part.description(of_source, of_step) for part in self.parts]
        return {"running sum": parts, "layout": self.layout, "checkpoints": self.checkpoints}

    @property
    def layout(self) -> list[object]:
        """Return the axes, and the input indexes where sums restart or are selected, to hash."""
        places = (located(at, self.cells) for at in (normalised(self.starts), self.wanted))
        return [self.axis, self.axes, *map(axis_positions.description, places)]

    def evaluate(
        self, parts: Sequence[np.ndarray], kept: dict[Hashable, np.ndarray], out: np.ndarray
    ) -> np.ndarray:
        """Compute the running sum, and return its selected cells.

        ``parts`` has the input values and any precomputed sums to start from. ``kept`` carries the
        last sums from one call to the next, under the node's ``slot``, and is updated. ``out`` is
        scratch memory of the input's shape.
        """
        values, cells = parts[0], as_array(self.cells)
        if self.slot is None or self.slot not in kept:
            dtype = np.float64 if self.dtype.kind == "f" else self.dtype
            kept[self.slot] = np.zeros(values.size // len(cells), dtype)
        restarts, inside = np.full(len(cells), GOES_ON), self.starts >= cells[0]
        restarts[np.searchsorted(cells, self.starts[inside])] = self.rows[inside]
        carries = parts[1] if self.rows[inside].max(initial=FROM_ZERO) >= 0 else _NONE
        # Dask's chunks may hold other values than they declare, which must not be cut to integers.
        values = values.astype(self.dtype, casting="same_kind", copy=False)
        accumulate(values, self.axis, restarts, carries, self.skipna, kept[self.slot], out)
        return arranged(take_along(out, self.axis, located(self.wanted, self.cells)), self.axes)


def running_sums(node: Node) -> list[RunningSum]:
    """Return the nodes of an expression that are running (cumulative) sums."""
    return list(node.find(RunningSum))


def in_one_pass(tree: Node, rules: Sequence[Axis | None]) -> Node:
    """Return a query's input with its running sums added up from each group's start, if that pays.

    ``rules`` has the query's groups along each axis. A running sum normally starts from precomputed
    sums so far, which cost an extra pass over its input. A query that reduces the summed axis keeps
    little for each cell, so one task can take a whole group, and if there are several groups that
    pass is left out.
    """
    if isinstance(tree, Cellwise):
        return tree.with_parts(lambda part: in_one_pass(part, rules))
    if not isinstance(tree, RunningSum) or tree.axis not in tree.axes:
        return tree
    rule = rules[tree.axes.index(tree.axis)]
    reduces = rule and rule.disjoint and not rule.scattered and 8 * rule.n_out <= rule.n_in
    # A task would need all of a group's Dask chunks at once.
    is_read = not any(
        isinstance(view.source, DaskChunks) and view.size == tree.parts[0].size
        for view in tree.parts[0].views()
    )
    is_whole = tree.is_unbroken and len(tree.wanted) == len(tree.cells)
    takes_all = rule and reduces and rule.groups(0, rule.n_out).tally == rule.n_in
    suits = takes_all and is_read and is_whole and len(tree.starts) > 1
    return tree.without_checkpoints() if suits else tree


class Progress:
    """Records how far each running sum of a task has been added up, as the task reads on."""

    def __init__(self) -> None:
        """Start the record of how far a task's running sums have got, with nothing added up yet."""
        self._reached: dict[Hashable, int] = {}

    def resumed(self, number: int, trees: Sequence[Node]) -> list[Node]:
        """Return the expressions of a task's next read, with running sums that continue the last.

        The input cells that earlier reads added up are left out. ``number`` tells apart the boxes
        of input that the task reads. Call this once for each read, in order.
        """
        seen = Counter[Hashable]()

        def resume(node: RunningSum) -> RunningSum:
            """Return a running sum set to continue from the task's last read, if possible.

            The result has the key under which the last totals of the same cells on the other axes
            are kept. How far this read gets is recorded for the next.
            """
            lanes = (p for a, p in enumerate(node.positions) if a != node.axis)
            key = number, node.name, *(p if isinstance(p, range) else p.tobytes() for p in lanes)
            seen[key] += 1
            slot = key, seen[key]
            reached, self._reached[slot] = self._reached.get(slot, 0), int(node.cells[-1]) + 1
            goes_on = node.starts[0] < reached <= as_array(node.wanted).min()
            return replace(node._narrowed(reached) if goes_on else node, slot=slot)

        return [tree.with_each(RunningSum, resume) for tree in trees]
