"""The record of how a lazy array was derived from its inputs, whatever plan computes it.

A query leaves this record on the Dask layer of its result. Dask names differ from plan to plan
and this record does not, so an output that was begun under one plan can be finished under another.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import dask.array as da
import numpy as np
import pandas as pd
from dask.highlevelgraph import HighLevelGraph

from dask_sidr.expression.nodes import Node, View
from dask_sidr.expression.sources import DaskChunks
from dask_sidr.expression.tracing import trace
from dask_sidr.planner.axes import Axis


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
    """

    trees: tuple[Node, ...]
    behind: Mapping[str, Derivation]
    rules: tuple[Axis | None, ...] = ()
    drop: tuple[int, ...] = ()
    operator: Mapping[str, object] | None = None
    labels: Mapping[str, pd.Index] = field(default_factory=dict)
    lookup: Derivation | None = None

    @classmethod
    def of(cls, array: da.Array) -> Derivation:
        """Return the derivation of any Dask array, as far as its graph shows it."""
        whole = View.of(DaskChunks.of(array.name, array.dtype, array.chunks, None))
        return cls((whole,), derivations_behind(whole, array.dask))

    def views(self) -> Iterator[View]:
        """Yield the leaves of this derivation's own trees."""
        for tree in self.trees:
            yield from tree.views()

    def walk(self) -> list[Derivation]:
        """Return this derivation and every one that it builds on, each once."""
        found = [self]
        for each in found:
            found += [below for below in each.behind.values() if below not in found]
        return found


def mark(array: da.Array, derivation: Derivation, role: str = "derivation") -> da.Array:
    """Leave a derivation on the layer of a new array, and return the array."""
    array.dask.layers[array.name].collection_annotations[f"sidr_{role}"] = derivation
    return array


def marked(graph: HighLevelGraph, name: str, role: str = "derivation") -> Derivation | None:
    """Return the derivation that `mark` left on a layer, or None."""
    layer = getattr(graph, "layers", {}).get(name)
    return (getattr(layer, "collection_annotations", None) or {}).get(f"sidr_{role}")


def derivations_behind(tree: Node, graph: HighLevelGraph) -> dict[str, Derivation]:
    """Return the derivation of each Dask array that a tree reads, where one can be found."""
    sources = {v.source.token: v.source for v in tree.views() if isinstance(v.source, DaskChunks)}
    found = {name: _derivation(graph, source) for name, source in sources.items()}
    return {name: each for name, each in found.items() if each}


def _derivation(graph: HighLevelGraph, array: DaskChunks) -> Derivation | None:
    if found := marked(graph, array.token):
        return found
    chunks = tuple(tuple(np.diff(edges).tolist()) for edges in array.edges)
    tree = trace(graph, array.token, array.dtype, chunks)
    sources = (view.source for view in tree.views())
    if any(isinstance(source, DaskChunks) and source.token == array.token for source in sources):
        return None
    return Derivation((tree,), derivations_behind(tree, graph))
