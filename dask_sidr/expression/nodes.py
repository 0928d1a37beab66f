"""The kinds of node: a view of a source, a cell-wise program, a concatenation, a flattening.

Selecting from a node or rearranging its axes gives a node of the same kinds, since both are pushed
down to the views. So a view always says which cells of its source are needed, and no others.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from dask.tokenize import tokenize

from dask_sidr import positions as axis_positions
from dask_sidr.expression.sources import AnySource
from dask_sidr.expression.steps import Slot, Step
from dask_sidr.positions import Positions, as_array, normalised, picked, shifted

Axes = Sequence[int | None]
"""For each new axis, the old one that it is, or None for one of length 1."""

OfSource = Callable[[AnySource], object]
OfStep = Callable[[Step], object]


class Node(ABC):
    """A lazy array."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @abstractmethod
    def select(self, index: Sequence[Positions]) -> "Node":
        """The product of these positions along each axis. None of them is empty."""

    @abstractmethod
    def arrange(self, axes: Axes) -> "Node":
        """Reorder the axes, add some of length 1, and leave out any of length 1."""

    @abstractmethod
    def views(self) -> Iterator["View"]:
        """The leaves."""

    @abstractmethod
    def with_views(self, change: Callable[["View"], "Node"]) -> "Node":
        """The same tree, with each leaf replaced."""

    @abstractmethod
    def description(self, of_source: OfSource, of_step: OfStep = Step.description) -> Any:
        """Plain data that depends on no chunking. Unfinished outputs hold its hash."""

    @cached_property
    def token(self) -> str:
        described = self.description(lambda source: source.token, Step.identity)
        return described if isinstance(described, str) else tokenize(described)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def select_within(self, index: Sequence[Positions]) -> "Node":
        """The part that broadcasts against a selection from a larger array."""
        return self.select(
            [i if n > 1 else range(1) for i, n in zip(index, self.shape, strict=True)]
        )

    def take(self, axis: int, positions: Positions) -> "Node":
        return self.select([positions if a == axis else range(n) for a, n in enumerate(self.shape)])


@dataclass(frozen=True, eq=False)
class View(Node):
    """``positions`` along each axis of a source. ``axes`` says which of those each own axis is."""

    source: AnySource
    positions: tuple[Positions, ...]
    axes: tuple[int | None, ...]

    @classmethod
    def of(cls, source: AnySource) -> "View":
        return cls(source, tuple(map(range, source.shape)), tuple(range(len(source.shape))))

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(1 if a is None else len(self.positions[a]) for a in self.axes)

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.source.dtype

    @property
    def is_whole(self) -> bool:
        whole = zip(self.positions, map(range, self.source.shape), strict=True)
        in_order = self.axes == tuple(range(len(self.positions)))
        return in_order and all(isinstance(ours, range) and ours == all_ for ours, all_ in whole)

    def select(self, index: Sequence[Positions]) -> Node:
        positions = list(self.positions)
        for a, chosen in zip(self.axes, index, strict=True):
            if a is not None:
                positions[a] = picked(positions[a], chosen)
        return broadcast(View(self.source, tuple(positions), self.axes), tuple(map(len, index)))

    def arrange(self, axes: Axes) -> "View":
        return replace(self, axes=tuple(None if a is None else self.axes[a] for a in axes))

    def views(self) -> Iterator["View"]:
        yield self

    def with_views(self, change: Callable[["View"], Node]) -> Node:
        return change(self)

    def description(self, of_source: OfSource, of_step: OfStep = Step.description) -> Any:
        if self.is_whole:
            return of_source(self.source)
        positions = list(map(axis_positions.description, self.positions))
        return {"source": of_source(self.source), "positions": positions, "axes": self.axes}


@dataclass(frozen=True, eq=False)
class Cellwise(Node):
    """``steps`` applied in order. Slots number the operands, and then the steps' results.

    The last slot is the value. An operand has length 1 along the axes over which it is broadcast.
    """

    operands: tuple[Node, ...]
    steps: tuple[Step, ...]
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return (self.steps or self.operands)[-1].dtype

    def select(self, index: Sequence[Positions]) -> Node:
        operands = tuple(operand.select_within(index) for operand in self.operands)
        return _simplest(Cellwise(operands, self.steps, tuple(map(len, index))))

    def arrange(self, axes: Axes) -> Node:
        shape = tuple(1 if a is None else self.shape[a] for a in axes)
        return Cellwise(
            tuple(operand.arrange(axes) for operand in self.operands), self.steps, shape
        )

    def views(self) -> Iterator[View]:
        return itertools.chain.from_iterable(operand.views() for operand in self.operands)

    def with_views(self, change: Callable[[View], Node]) -> Node:
        return replace(self, operands=tuple(each.with_views(change) for each in self.operands))

    def description(self, of_source: OfSource, of_step: OfStep = Step.description) -> Any:
        operands = [operand.description(of_source, of_step) for operand in self.operands]
        steps = list(map(of_step, self.steps))
        return {"operands": operands, "steps": steps, "shape": self.shape}


@dataclass(frozen=True, eq=False)
class Concat(Node):
    """Parts of one dtype, end to end along an axis."""

    parts: tuple[Node, ...]
    axis: int

    @cached_property
    def edges(self) -> np.ndarray:
        return np.cumsum([0, *(part.shape[self.axis] for part in self.parts)])

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        first = self.parts[0].shape
        return (*first[: self.axis], int(self.edges[-1]), *first[self.axis + 1 :])

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.parts[0].dtype

    def select(self, index: Sequence[Positions]) -> Node:
        along, parts = index[self.axis], []
        cuts, owners = axis_positions.chunk_runs(along, self.edges)
        for owner, low, high in zip(owners.tolist(), cuts, cuts[1:], strict=False):
            inside = shifted(along[low:high], -int(self.edges[owner]))
            parts.append(
                self.parts[owner].select([*index[: self.axis], inside, *index[self.axis + 1 :]])
            )
        return parts[0] if len(parts) == 1 else Concat(tuple(parts), self.axis)

    def arrange(self, axes: Axes) -> Node:
        return Concat(tuple(part.arrange(axes) for part in self.parts), list(axes).index(self.axis))

    def views(self) -> Iterator[View]:
        return itertools.chain.from_iterable(part.views() for part in self.parts)

    def with_views(self, change: Callable[[View], Node]) -> Node:
        return replace(self, parts=tuple(part.with_views(change) for part in self.parts))

    def description(self, of_source: OfSource, of_step: OfStep = Step.description) -> Any:
        return {
            "parts": [part.description(of_source, of_step) for part in self.parts],
            "axis": self.axis,
        }


@dataclass(frozen=True, eq=False)
class Flat(Node):
    """The cells at ``positions`` of ``count`` axes of one part, laid end to end from ``axis``."""

    parts: tuple[Node]
    axis: int
    count: int
    positions: Positions

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        whole = self.parts[0].shape
        return (*whole[: self.axis], len(self.positions), *whole[self.axis + self.count :])

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.parts[0].dtype

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.parts[0].shape[self.axis + 1 : self.axis + self.count]

    def select(self, index: Sequence[Positions]) -> Node:
        chosen, row = picked(self.positions, index[self.axis]), math.prod(self.row_shape)
        span = axis_positions.span([chosen])
        rows = range(span.start // row, -(-span.stop // row))
        part = self.parts[0].select(
            [*index[: self.axis], rows, *map(range, self.row_shape), *index[self.axis + 1 :]]
        )
        return replace(self, parts=(part,), positions=shifted(chosen, -rows.start * row))

    def arrange(self, axes: Axes) -> Node:
        place, extra = list(axes).index(self.axis), self.count - 1
        own = [a if a is None or a <= self.axis else a + extra for a in axes]
        own[place : place + 1] = range(self.axis, self.axis + self.count)
        return replace(self, parts=(self.parts[0].arrange(own),), axis=place)

    def views(self) -> Iterator[View]:
        return self.parts[0].views()

    def with_views(self, change: Callable[[View], Node]) -> Node:
        return replace(self, parts=(self.parts[0].with_views(change),))

    def description(self, of_source: OfSource, of_step: OfStep = Step.description) -> Any:
        cells = self.axis, self.count, axis_positions.description(self.positions)
        return {"flat": self.parts[0].description(of_source, of_step), "cells": cells}


def broadcast(node: Node, shape: tuple[int, ...]) -> Node:
    """``node`` repeated along its axes of length 1. It has as many axes as ``shape``."""
    if node.shape == shape:
        return node
    return (
        replace(node, shape=shape) if isinstance(node, Cellwise) else Cellwise((node,), (), shape)
    )


def _simplest(node: Cellwise) -> Node:
    only = node.operands[-1]
    return only if not node.steps and only.shape == node.shape else node


def cellwise(function: Callable, *arguments: Any, **options: Any) -> Node:
    """``function`` of nodes, which have equally many axes, and of scalars.

    The arguments' own programs are merged into one, in which nothing is computed twice.
    """
    nodes = [argument for argument in arguments if isinstance(argument, Node)]
    operands = {o.token: o for n in nodes for o in (n.operands if isinstance(n, Cellwise) else [n])}
    slots = {token: Slot(number) for number, token in enumerate(operands)}
    steps: list[Step] = []

    def slot_of(step: Step) -> Slot:
        if (token := tokenize(step.identity())) not in slots:
            slots[token] = Slot(len(slots))
            steps.append(step)
        return slots[token]

    def included(node: Node) -> Slot:
        if not isinstance(node, Cellwise):
            return slots[node.token]
        own = [slots[operand.token] for operand in node.operands]
        for step in node.steps:
            own.append(slot_of(step.renumbered(own)))
        return own[-1]

    given = [included(each) if isinstance(each, Node) else each for each in arguments]
    dtypes = [*(o.dtype for o in operands.values()), *(step.dtype for step in steps)]
    steps.append(Step.of(function, given, options, dtypes))
    shape = np.broadcast_shapes(*(node.shape for node in nodes))
    return Cellwise(tuple(operands.values()), tuple(steps), shape)


def concat(parts: Sequence[Node], axis: int) -> Node:
    """Parts of one dtype end to end. Those that read the same source become one view of it."""
    flat = [
        p for n in parts for p in (n.parts if isinstance(n, Concat) and n.axis == axis else [n])
    ]
    flat = [part for part in flat if part.shape[axis]] or flat[:1]
    if len(flat) == 1:
        return flat[0]
    return _one_view(flat, axis) or _one_program(flat, axis) or Concat(tuple(flat), axis)


def _one_view(parts: Sequence[Any], axis: int) -> View | None:
    if not all(isinstance(part, View) for part in parts) or (a := parts[0].axes[axis]) is None:
        return None

    def along(view: View, positions: Positions) -> View:
        return replace(view, positions=(*view.positions[:a], positions, *view.positions[a + 1 :]))

    if any(part.source.token != parts[0].source.token for part in parts):
        return None
    if len({along(part, range(1)).token for part in parts}) > 1:
        return None
    return along(parts[0], normalised(np.concatenate([as_array(p.positions[a]) for p in parts])))


def _one_program(parts: Sequence[Any], axis: int) -> Cellwise | None:
    """The same steps on each part are those steps on the concatenated operands."""
    if not all(isinstance(part, Cellwise) for part in parts):
        return None
    programs = {
        tokenize([step.identity() for step in part.steps], [o.dtype for o in part.operands])
        for part in parts
    }
    if len(programs) > 1:
        return None
    operands = []
    for same in zip(*(part.operands for part in parts), strict=True):
        others = {(*each.shape[:axis], *each.shape[axis + 1 :]) for each in same}
        if same[0].shape[axis] == 1 and len({each.token for each in same}) == 1:
            operands.append(same[0])
        elif len(others) == 1 and all(
            o.shape[axis] == p.shape[axis] for o, p in zip(same, parts, strict=True)
        ):
            operands.append(concat(same, axis))
        else:
            return None
    return Cellwise(tuple(operands), parts[0].steps, Concat(tuple(parts), axis).shape)
