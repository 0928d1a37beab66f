"""The logical form of a query: what is asked, with nothing about how it will run.

A query fixes one thing when it is written: its keyblocks, the boxes of output that become the Dask
chunks of its result. All else is decided later, by ``lowering.lower``.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from dask.tokenize import tokenize

from dask_sidr.expression.nodes import Node, View, find_in
from dask_sidr.expression.sources import DaskChunks
from dask_sidr.expression.storage import main_views, storage_of
from dask_sidr.identity.derivation import Derivation
from dask_sidr.operators.reducer import Reducer, Setting
from dask_sidr.planner.axes import Axis, Regular
from dask_sidr.planner.budget import Budget, Storage
from dask_sidr.planner.groups import spread
from dask_sidr.planner.links import even_edges
from dask_sidr.positions import normalised

Chunks = tuple[tuple[int, ...], ...]
Rules = tuple[Axis | None, ...]
"""For each axis of an array, its groups, or None to leave that axis as it is."""


@dataclass(frozen=True, eq=False)
class GroupedInput:
    """An array divided into groups.

    Attributes
    ----------
    trees
        Expressions for the values, and then for any further operand, such as weights.
    drop
        The axes that have one group, and are left out of the result.
    making_seconds
        The estimated time to compute the results of other queries that the trees read.
    """

    trees: tuple[Node, ...]
    rules: Rules
    drop: tuple[int, ...] = ()
    making_seconds: float = 0
    _storages: dict[int, Storage] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """The groups of every axis. Along one without a rule, each cell is a group."""
        pairs = zip(self.rules, self.trees[0].shape, strict=True)
        return tuple(rule or Regular(length, length) for rule, length in pairs)

    def views(self) -> Iterator[View]:
        """Yield each selection of a stored, in-memory or Dask array that the query reads."""
        return find_in(self.trees, View)

    @cached_property
    def dask_names(self) -> frozenset[str]:
        """The names of the Dask arrays whose computed chunks the query's input reads."""
        return frozenset(v.source.token for v in self.views() if isinstance(v.source, DaskChunks))

    @property
    def on_grid(self) -> bool:
        """Whether the query gives a result for each cell of a group, and not one for the group."""
        return any(axis.on_grid for axis in self.axes)

    @cached_property
    def token(self) -> str:
        """A hash that is equal for two inputs with the same values in the same groups."""
        return tokenize([tree.token for tree in self.trees], self.rules, self.drop)

    def setting(self, budget: Budget) -> Setting:
        """Return the input's dtype, groups and group sizes, for setting up an operator."""
        return Setting(
            dtype=self.trees[0].dtype,
            queried=tuple(rule is not None for rule in self.rules),
            smallest=math.prod(axis.smallest if axis.n_out else 1 for axis in self.axes),
            largest=math.prod(axis.largest for axis in self.axes),
            window=max(axis.overlap for axis in self.axes),
            kernel_bytes=budget.piece_bytes,
            rules=self.rules,
        )

    def storage(self, budget: Budget) -> Storage:
        """Return how the input is chunked, and what reading it costs in time and memory."""
        if budget.memory_bytes not in self._storages:
            found = storage_of(self.trees, budget, self.making_seconds)
            self._storages[budget.memory_bytes] = found
        return self._storages[budget.memory_bytes]

    def used_views(self, budget: Budget) -> Iterator[View]:
        """Yield the selections of arrays that the input reads, less chunks that no group needs."""
        cells = []
        for axis, edges in zip(self.axes, self.storage(budget).edges, strict=True):
            used = axis.used(edges)
            starts, lengths = edges[:-1][used], np.diff(edges)[used]
            cells.append(range(axis.n_in) if used.all() else normalised(spread(starts, lengths)))
        for tree in self.trees if all(map(len, cells)) else ():
            yield from tree.select_within(cells).views()


@dataclass(frozen=True, eq=False)
class Reduction:
    """One operator on the groups of one input, and the Dask array that stands for the result.

    Attributes
    ----------
    derivation
        The query in the form that identifies it, in Dask's names and in stored outputs.
    queries
        The reductions whose results the input reads directly, by name.
    earlier
        The names of all reductions that must run first, including those behind other Dask steps.
    keyblock_shape
        The length of a keyblock along each axis. It is empty until the planner has chosen it.
    bundle_shape
        If set, the array's chunks are boxes of keyblocks of this shape. See ``bundles``.
    seconds
        The estimated time to compute the result, for the plans of queries that read it.
    """

    derivation: Derivation
    input: GroupedInput
    reducer: Reducer
    budget: Budget
    queries: Mapping[str, Reduction]
    earlier: frozenset[str]
    keyblock_shape: tuple[int, ...] = ()
    bundle_shape: tuple[int, ...] = ()
    seconds: float = 0

    @cached_property
    def name(self) -> str:
        """The name of the result's Dask array: a hash of the query and chunks, not of the plan."""
        return (
            f"sidr-reduce-{tokenize(self.derivation.token, self.keyblock_shape, self.bundle_shape)}"
        )

    @cached_property
    def chunks(self) -> Chunks:
        """The result's Dask chunks. Any axes that the operator adds come last, in one chunk."""
        sides = zip(self.input.axes, self.bundle_shape or self.keyblock_shape, strict=True)
        edges = (axis.result_edges(even_edges(axis.n_out, length)) for axis, length in sides)
        lengths = [np.diff(along).tolist() for along in edges]
        kept = (tuple(along) for a, along in enumerate(lengths) if a not in self.input.drop)
        return (*kept, *((length,) for length in self.reducer.extra))

    @property
    def n_chunks(self) -> int:
        """The number of the result's Dask chunks."""
        return math.prod(map(len, self.chunks))

    def walk(self) -> list[Reduction]:
        """Return this query and those whose results it reads, at any depth, each once."""
        found = {self.name: self}
        for query in self.queries.values():
            found |= {each.name: each for each in query.walk()}
        return list(found.values())

    def is_foreign(self, view: View) -> bool:
        """Return whether ``view`` selects from a Dask array that no earlier query makes."""
        return isinstance(view.source, DaskChunks) and view.source.token not in self.queries

    @cached_property
    def needs_foreign_input(self) -> bool:
        """Whether the main input of this query, or an earlier one, comes from Dask's own tasks."""
        return any(
            each.is_foreign(view)
            for each in self.walk()
            for tree in each.input.trees
            if tree.size == each.input.trees[0].size
            for view in main_views(tree)
        )
