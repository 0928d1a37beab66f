"""Expression trees, which describe an array by where its cells come from.

A ``View`` selects cells of a source (a stored variable, a NumPy array or Dask chunks), and is a
leaf. ``Cellwise``, ``Concat`` and ``Flat`` compute from other nodes. Selecting from a node or
rearranging its axes is pushed down to the views, so a view always says which cells of its source
are needed, and no others.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeVar

import numpy as np
from dask.tokenize import tokenize

from dask_sidr import positions as axis_positions
from dask_sidr.expression.sources import AnySource
from dask_sidr.expression.steps import Slot, Step
from dask_sidr.positions import Positions, by_chunk, end_to_end, equal, picked, shifted

Axes = Sequence[int | None]
"""For each new axis, the number of the old axis, or None for a new axis of length 1."""

OfSource = Callable[[AnySource], object]
OfStep = Callable[[Step], object]
Kind = TypeVar("Kind", bound="Node")


class Node(ABC):
    """An immutable lazy array, held as an expression: a tree of operations on source arrays."""

    shape: tuple[int, ...]
    # The direct children.
    parts: tuple["Node", ...]

    @cached_property
    def dtype(self) -> np.dtype:
        """Return the dtype of the expression's values, by default that of its first operand."""
        return self.parts[0].dtype

    @abstractmethod
    def select(self, index: Sequence[Positions]) -> "Node":
        """Return the expression for ``self[np.ix_(*index)]``, without computing anything.

        ``index`` has at least one integer index for each axis.
        """

    @abstractmethod
    def arrange(self, axes: Axes) -> "Node":
        """Return the expression transposed to the order ``axes``.

        None in ``axes`` adds an axis of length 1. An axis that is not listed must have length 1,
        and is dropped.
        """

    def find(self, kind: type[Kind], not_below: type | tuple[()] = ()) -> Iterator[Kind]:
        """Yield this expression's nodes of the class ``kind``, parents first and left to right.

        The children of a node of the class ``not_below`` are not searched.
        """
        if isinstance(self, kind):
            yield self
        for part in () if isinstance(self, not_below) else self.parts:
            yield from part.find(kind, not_below)

    def views(self) -> Iterator["View"]:
        """Yield the expression's leaves, each a selection of a source array, left to right."""
        return self.find(View)

    def with_parts(self, change: Callable[["Node"], "Node"]) -> Self:
        """Return a copy of this node with each direct child replaced by ``change(child)``."""
        return replace(self, parts=tuple(map(change, self.parts)))  # type: ignore[type-var]

    def with_each(self, kind: type[Kind], change: Callable[[Kind], "Node"]) -> "Node":
        """Return the expression with each node of the class ``kind`` replaced by ``change(node)``.

        A node is replaced before its children are.
        """
        node = change(self) if isinstance(self, kind) else self
        return node.with_parts(lambda part: part.with_each(kind, change)) if self.parts else node

    @abstractmethod
    def description(self, of_source: OfSource, of_step: OfStep = Step.description) -> object:
        """Return plain data that identifies the expression's values, whatever their chunking.

        ``of_source`` describes each source array, and ``of_step`` each element-wise operation.
        Output stores record a hash of the result, to tell which query wrote them.
        """

    @cached_property
    def token(self) -> str:
        """Return a hash that expressions with equal sources, selections and operations share."""
        described = self.description(lambda source: source.token, Step.identity)
        return described if isinstance(described, str) else tokenize(described)

    @property
    def size(self) -> int:
        """Return the number of elements in the array that this expression stands for."""
        return math.prod(self.shape)

    def select_within(self, index: Sequence[Positions]) -> "Node":
        """Apply ``index``, a selection from a larger array, to this broadcast operand of it.

        Axes of length 1 are kept whole, so the result broadcasts against the selected cells.
        """
        return self.select(
            [i if n > 1 else range(1) for i, n in zip(index, self.shape, strict=True)]
        )

    def take(self, axis: int, positions: Positions) -> "Node":
        """Return the expression with the indexes ``positions`` selected along one axis."""
        return self.select([positions if a == axis else range(n) for a, n in enumerate(self.shape)])


@dataclass(frozen=True, eq=False)
class View(Node):
    """A lazy selection of a stored or in-memory array, ``source``: a leaf of an expression.

    ``positions`` has the selected indexes along each axis of the source. ``axes`` has the source's
    axis for each of the selection's own, or None for an added axis of length 1.
    """

    source: AnySource
    positions: tuple[Positions, ...]
    axes: tuple[int | None, ...]
    parts = ()

    @classmethod
    def of(cls, source: AnySource) -> "View":
        """Return the expression that selects all of the array ``source``, in its stored order."""
        return cls(source, tuple(map(range, source.shape)), tuple(range(len(source.shape))))

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        """Return the shape of the selected array, after any transposition and added axes."""
        return tuple(1 if a is None else len(self.positions[a]) for a in self.axes)

    @property
    def dtype(self) -> np.dtype:
        """Return the dtype of the array that the cells are selected from."""
        return self.source.dtype

    @property
    def is_whole(self) -> bool:
        """Return whether this selects its entire source array, with cells and axes in order."""
        in_order = self.axes == tuple(range(len(self.positions)))
        return in_order and all(map(equal, self.positions, map(range, self.source.shape)))

    def along(self, axis: int, positions: Positions) -> "View":
        """Return a copy of this selection that takes other indexes along its own ``axis``.

        ``positions`` are indexes into the source array, and replace the present ones.
        """
        changed = (positions if a == self.axes[axis] else p for a, p in enumerate(self.positions))
        return View(self.source, tuple(changed), self.axes)

    def positions_along(self, axis: int) -> Positions:
        """Return the source array's indexes that this selection takes along its own ``axis``.

        For an added axis, which the source lacks, that is ``range(1)``.
        """
        return range(1) if (own := self.axes[axis]) is None else self.positions[own]

    def select(self, index: Sequence[Positions]) -> Node:
        """Return ``self[np.ix_(*index)]`` as a narrower lazy selection of the same source array.

        The result is broadcast if ``index`` repeats an added axis, which the source lacks.
        """
        positions = list(self.positions)
        for a, chosen in zip(self.axes, index, strict=True):
            if a is not None:
                positions[a] = picked(positions[a], chosen)
        return broadcast(View(self.source, tuple(positions), self.axes), tuple(map(len, index)))

    def arrange(self, axes: Axes) -> "View":
        """Return this selection transposed to the order ``axes``; None adds an axis of length 1."""
        return View(
            self.source, self.positions, tuple(None if a is None else self.axes[a] for a in axes)
        )

    def description(self, of_source: OfSource, of_step: OfStep = Step.description) -> object:
        """Return plain data that identifies this selection of an array, for hashing.

        That is ``of_source(source)``, with the indexes and the order of axes unless the whole array
        is selected as it is.
        """
        if self.is_whole:
            return of_source(self.source)
        positions = list(map(axis_positions.description, self.positions))
        return {"source": of_source(self.source), "positions": positions, "axes": self.axes}


@dataclass(frozen=True, eq=False)
class Cellwise(Node):
    """An expression that applies element-wise operations, ``steps``, to the operands ``parts``.

    The operands and then the steps' results are numbered as *slots*, by which steps name their
    arguments. The last slot is the node's value, broadcast to ``shape``. An operand has length 1
    along the axes over which it is broadcast.
    """

    parts: tuple[Node, ...]
    steps: tuple[Step, ...]
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        """Return the dtype of the last element-wise operation or, with none, of the operand."""
        return (self.steps or self.parts)[-1].dtype

    def select(self, index: Sequence[Positions]) -> Node:
        """Return ``self[np.ix_(*index)]`` as the same operations on selections of the operands."""
        operands = tuple(operand.select_within(index) for operand in self.parts)
        shape = tuple(map(len, index))
        if not self.steps and operands[-1].shape == shape:
            return operands[-1]
        return Cellwise(operands, self.steps, shape)

    def arrange(self, axes: Axes) -> Node:
        """Return the same element-wise operations on operands transposed to the order ``axes``.

        None in ``axes`` adds an axis of length 1.
        """
        shape = tuple(1 if a is None else self.shape[a] for a in axes)
        return Cellwise(tuple(operand.arrange(axes) for operand in self.parts), self.steps, shape)

    def description(self, of_source: OfSource, of_step: OfStep = Step.description) -> object:
        """Return plain data that identifies the operands, operations and shape, for hashing."""
        operands = [operand.description(of_source, of_step) for operand in self.parts]
        steps = list(map(of_step, self.steps))
        return {"operands": operands, "steps": steps, "shape": self.shape}


@dataclass(frozen=True, eq=False)
class Concat(Node):
    """An expression that concatenates others of one dtype, ``parts``, along ``axis``."""

    parts: tuple[Node, ...]
    axis: int

    @cached_property
    def edges(self) -> np.ndarray:
        """Return where each concatenated array starts along the joined axis, then the total."""
        return np.cumsum([0, *(part.shape[self.axis] for part in self.parts)])

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        """Return the shape of the concatenated array."""
        first = self.parts[0].shape
        return (*first[: self.axis], int(self.edges[-1]), *first[self.axis + 1 :])

    def select(self, index: Sequence[Positions]) -> Node:
        """Return ``self[np.ix_(*index)]`` as a concatenation of selections of the joined arrays."""
        parts = tuple(
            self.parts[number].select([*index[: self.axis], inside, *index[self.axis + 1 :]])
            for number, _, inside in by_chunk(index[self.axis], self.edges)
        )
        return parts[0] if len(parts) == 1 else Concat(parts, self.axis)

    def arrange(self, axes: Axes) -> Node:
        """Return the concatenation transposed to the order ``axes``; None adds a new axis."""
        return Concat(tuple(part.arrange(axes) for part in self.parts), list(axes).index(self.axis))

    def description(self, of_source: OfSource, of_step: OfStep = Step.description) -> object:
        """Return plain data that identifies the concatenated arrays and the axis, for hashing."""
        return {
            "parts": [part.description(of_source, of_step) for part in self.parts],
            "axis": self.axis,
        }


@dataclass(frozen=True, eq=False)
class Flat(Node):
    """An expression that flattens several axes of its operand into one, as ``reshape`` does.

    They are the ``count`` axes from ``axis`` on. Of the new axis, only the indexes ``positions``
    are kept.
    """

    parts: tuple[Node]
    axis: int
    count: int
    positions: Positions

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        """Return the shape after flattening, with only the selected indexes of the flat axis."""
        whole = self.parts[0].shape
        return (*whole[: self.axis], len(self.positions), *whole[self.axis + self.count :])

    @property
    def row_shape(self) -> tuple[int, ...]:
        """Return the lengths of the axes that are flattened into one, except for the first."""
        return self.parts[0].shape[self.axis + 1 : self.axis + self.count]

    def select(self, index: Sequence[Positions]) -> Node:
        """Return the expression for ``self[np.ix_(*index)]`` of this flattened array.

        The array before flattening is cut down to the whole rows that hold the selected cells.
        """
        chosen, row = picked(self.positions, index[self.axis]), math.prod(self.row_shape)
        span = axis_positions.span([chosen])
        rows = range(span.start // row, -(-span.stop // row))
        part = self.parts[0].select(
            [*index[: self.axis], rows, *map(range, self.row_shape), *index[self.axis + 1 :]]
        )
        return replace(self, parts=(part,), positions=shifted(chosen, -rows.start * row))

    def arrange(self, axes: Axes) -> Node:
        """Return the flattened array transposed to the order ``axes``; None adds a new axis.

        In the array before flattening, the axes that are merged move together.
        """
        place, extra = list(axes).index(self.axis), self.count - 1
        own = [a if a is None or a <= self.axis else a + extra for a in axes]
        own[place : place + 1] = range(self.axis, self.axis + self.count)
        return replace(self, parts=(self.parts[0].arrange(own),), axis=place)

    def description(self, of_source: OfSource, of_step: OfStep = Step.description) -> object:
        """Return plain data that identifies this flattened array, for hashing.

        It describes the operand, which axes are flattened, and which of their cells are kept.
        """
        cells = self.axis, self.count, axis_positions.description(self.positions)
        return {"flat": self.parts[0].description(of_source, of_step), "cells": cells}


def find_in(
    trees: Sequence[Node], kind: type[Kind], not_below: type | tuple[()] = ()
) -> Iterator[Kind]:
    """Yield the nodes of the class ``kind`` in several expressions, parents first.

    The children of a node of the class ``not_below`` are not searched.
    """
    return itertools.chain.from_iterable(tree.find(kind, not_below) for tree in trees)


def broadcast(node: Node, shape: tuple[int, ...]) -> Node:
    """Return an expression broadcast to ``shape``, which has the same number of axes."""
    if node.shape == shape:
        return node
    if isinstance(node, Cellwise):
        return replace(node, shape=shape)
    return Cellwise((node,), (), shape)


def cellwise(function: Callable, *arguments: object, **options: object) -> Cellwise:
    """Return the lazy expression for the element-wise call ``function(*arguments, **options)``.

    The arguments are scalars, or expressions with equally many axes, which are broadcast together.
    The operations of arguments that are element-wise themselves are merged into the new node, so
    that nothing is computed twice.
    """
    nodes = [argument for argument in arguments if isinstance(argument, Node)]
    operands = {o.token: o for n in nodes for o in (n.parts if isinstance(n, Cellwise) else [n])}
    slots = {token: Slot(number) for number, token in enumerate(operands)}
    steps: list[Step] = []

    def slot_of(step: Step) -> Slot:
        """Add an operation to the merged list unless an equal one is there, and return its slot.

        The slot is the number by which later operations refer to the result.
        """
        if (token := tokenize(step.identity())) not in slots:
            slots[token] = Slot(len(slots))
            steps.append(step)
        return slots[token]

    def included(node: Node) -> Slot:
        """Add an argument's element-wise operations to the merged list, and return its slot.

        The slot is the number by which later operations refer to the argument's value.
        """
        if not isinstance(node, Cellwise):
            return slots[node.token]
        own = [slots[operand.token] for operand in node.parts]
        for step in node.steps:
            own.append(slot_of(step.renumbered(own)))
        return own[-1]

    given = [included(each) if isinstance(each, Node) else each for each in arguments]
    dtypes = [*(o.dtype for o in operands.values()), *(step.dtype for step in steps)]
    steps.append(Step.of(function, given, options, dtypes))
    shape = np.broadcast_shapes(*(node.shape for node in nodes))
    return Cellwise(tuple(operands.values()), tuple(steps), shape)


def concat(parts: Sequence[Node], axis: int) -> Node:
    """Return the expression that concatenates others of one dtype, simplified where possible.

    Selections of one array become one selection. Expressions with the same element-wise operations
    become those operations on concatenated operands.
    """
    flat: list[Node] = []
    for part in parts:
        flat += part.parts if isinstance(part, Concat) and part.axis == axis else [part]
    flat = [part for part in flat if part.shape[axis]] or flat[:1]
    if len(flat) == 1:
        return flat[0]
    views = [part for part in flat if isinstance(part, View)]
    if len(views) == len(flat) and (view := one_view(views, axis)):
        return view
    programs = [part for part in flat if isinstance(part, Cellwise)]
    if len(programs) == len(flat) and (program := _one_program(programs, axis)):
        return program
    return Concat(tuple(flat), axis)


def one_view(parts: Sequence[View], axis: int) -> View | None:
    """Return the concatenation of selections of one array as a single selection of that array.

    Return None unless they differ only in their indexes along ``axis``.
    """
    first = parts[0]
    if (own := first.axes[axis]) is None:
        return None
    for part in parts[1:]:
        is_alike = (part.source.token, part.axes) == (first.source.token, first.axes)
        others = (a for a in range(len(first.positions)) if a != own)
        if not (is_alike and all(equal(part.positions[a], first.positions[a]) for a in others)):
            return None
    return first.along(axis, end_to_end([part.positions_along(axis) for part in parts]))


def _one_program(parts: Sequence[Cellwise], axis: int) -> Cellwise | None:
    """Rewrite ``concat([f(a), f(b)])`` as ``f(concat([a, b]))``, for element-wise expressions.

    Return None if their operations differ, or if their operands cannot be concatenated.
    """
    programs = {
        tokenize([step.identity() for step in part.steps], [o.dtype for o in part.parts])
        for part in parts
    }
    if len(programs) > 1:
        return None
    operands = []
    for same in zip(*(part.parts for part in parts), strict=True):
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
