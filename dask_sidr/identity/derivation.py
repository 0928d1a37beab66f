"""The record of how a lazy array was derived from its inputs, whatever plan computes it.

The layer of a query's result holds this record. Its hash names the result in Dask, and
``lineage`` works out from it what identifies a stored output. Neither depends on any plan.
"""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import dask.array as da
import numpy as np
import pandas as pd
from dask.highlevelgraph import HighLevelGraph
from dask.tokenize import tokenize

from dask_sidr.expression.nodes import Node, View
from dask_sidr.expression.sources import DaskChunks
from dask_sidr.expression.tracing import holds_arrays, trace
from dask_sidr.planner.axes import Axis

USERS_OPTIONS = ("func", "mergeable")
"""The options of operators that hold a user's own code."""


@dataclass(frozen=True, eq=False)
class Derivation:
    """An array, as an operator on the groups of some trees or, with no operator, as one tree.

    Attributes
    ----------
    trees
        The values, and then the operator's further operand if it has one.
    behind
        The derivation of each Dask array among the trees' leaves, by name, where one is known.
    rules
        The groups of each axis, or None for an axis that is left as it is.
    drop
        The axes that have one group and are left out of the result.
    operator
        The operator's name, and its options that differ from their defaults.
    labels
        The input's labels along each queried dimension that the result keeps.
    lookup
        If the values are an anomaly or an expansion, the query that made them. Only the
        fingerprint of checkpoint format 2 needs it.
    parted
        If the array is its one tree with an axis unflattened: that axis, and the lengths it became.
    """

    trees: tuple[Node, ...]
    behind: Mapping[str, Derivation]
    rules: tuple[Axis | None, ...] = ()
    drop: tuple[int, ...] = ()
    operator: Mapping[str, object] | None = None
    labels: Mapping[str, pd.Index] = field(default_factory=dict)
    lookup: Derivation | None = None
    parted: tuple[int, tuple[int, ...]] | None = None

    @classmethod
    def of(cls, array: da.Array) -> Derivation:
        """Return the record of how any Dask array was computed, as far as its graph shows that."""
        whole = View.of(DaskChunks.of(array.name, array.dtype, array.chunks, None))
        return cls((whole,), derivations_behind(whole, array.dask))

    @cached_property
    def token(self) -> str:
        """Return a hash of the query's input, groups and operator, to name its result in Dask.

        A user's function can give other values whenever it is called, since it may read a global or
        a file. So a query that calls one gets a random hash.
        """
        options = dict(self.operator or {})
        for name in options.keys() & USERS_OPTIONS:
            options[name] = uuid.uuid4().hex
        return tokenize([tree.token for tree in self.trees], self.rules, self.drop, options)

    def input_labels(self) -> list[tuple[str, pd.Index]]:
        """Return the name and the input's index of each grouped dimension that the result keeps.

        In a chain of queries, the indexes come from the first ones, which read no other query's
        result.
        """
        below = [pair for each in self.behind.values() for pair in each.input_labels()]
        return below or list(self.labels.items())


def note_parting(flat: da.Array, reshaped: da.Array, axis: int, lengths: tuple[int, ...]) -> None:
    """Record in the graph of ``reshaped`` that it is ``flat`` with ``axis`` split into ``lengths``.

    This lets a checkpoint follow the result back to its inputs. Dask's ``reshape`` otherwise counts
    as an unknown step, as it does in users' existing stores.
    """
    source = DaskChunks.of(flat.name, flat.dtype, flat.chunks, None)
    vars(reshaped.dask.layers[reshaped.name])["parting"] = View.of(source), (axis, lengths)


def derivations_behind(tree: Node, graph: HighLevelGraph) -> dict[str, Derivation]:
    """Return, by Dask name, how each Dask array that the expression ``tree`` reads was computed.

    An array whose steps cannot be recovered from ``graph`` is left out.
    """
    sources = {v.source.token: v.source for v in tree.views() if isinstance(v.source, DaskChunks)}
    found = {name: _derivation(graph, source) for name, source in sources.items()}
    return {name: each for name, each in found.items() if each}


def _derivation(graph: HighLevelGraph, array: DaskChunks) -> Derivation | None:
    """Return the record of how a Dask array was computed, or None if ``graph`` does not show that.

    The graph shows it for a query's result, for a reshape that `note_parting` recorded, and for
    Dask steps that dask_sidr recognises, such as slicing and arithmetic.
    """
    layer = getattr(graph, "layers", {}).get(array.token)
    if found := getattr(layer, "derivation", None):
        return found
    if parting := getattr(layer, "parting", None):
        flat, parted = parting
        return Derivation((flat,), derivations_behind(flat, graph), parted=parted)
    if (
        layer is not None
        and holds_arrays(layer)
        and len(layer) > 1
        and not graph.dependencies[array.token]
    ):
        return None  # Tracing would look at every chunk, and find only the array itself.
    chunks = tuple(tuple(np.diff(edges).tolist()) for edges in array.edges)
    tree = trace(graph, array.token, array.dtype, chunks, to_read=False)
    sources = (view.source for view in tree.views())
    if any(isinstance(source, DaskChunks) and source.token == array.token for source in sources):
        return None
    return Derivation((tree,), derivations_behind(tree, graph))
