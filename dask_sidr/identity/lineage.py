"""What each part of a result depends on, so that an update can tell which blocks are out of date.

A *digest* covers a box of a result: the operators, the groups, and the version of every file or
stored chunk behind those cells. Equal digests mean equal values. Stores hold them, so a change to
what goes into them costs users one full update.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.utils import key_split

from dask_sidr.expression import positions as axis_positions
from dask_sidr.expression.nodes import Cellwise, Flat, Node, View
from dask_sidr.expression.positions import Positions, as_array, as_indexer, chunk_runs, normalised
from dask_sidr.expression.sources import DaskChunks, InMemory
from dask_sidr.expression.tracing import trace
from dask_sidr.identity.description import DaskName, plain
from dask_sidr.identity.marks import mark_of
from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.io.read.stored import StoredSource
from dask_sidr.planner.axes import Axis

# Bounds on the work that each output pays, in digests for one axis and in the leaves behind them.
_MOST_DIGESTS, _MOST_LEAVES = 128, 4000
# Beyond this, scattered groups are taken to depend on all that lies between their cells.
_MOST_LISTED_CELLS = 10**6
_SAMPLED_FILES = 64


@dataclass(frozen=True, eq=False)
class Derivation:
    """An array, as an operator on the groups of some trees or, with no operator, as one tree.

    ``behind`` has the derivation of each Dask array among their leaves, where there is one.
    """

    trees: tuple[Node, ...]
    behind: Mapping[str, "Derivation"]
    rules: tuple[Axis | None, ...] = ()
    drop: tuple[int, ...] = ()
    operator: Any = None


def derivations_behind(tree: Node, graph: Any) -> dict[str, Derivation]:
    found = {}
    for source in (view.source for view in tree.views() if isinstance(view.source, DaskChunks)):
        if source.token not in found:
            chunks = tuple(tuple(np.diff(edges).tolist()) for edges in source.edges)
            found[source.token] = _derivation(graph, source.token, source.dtype, chunks)
    return {token: each for token, each in found.items() if each}


def _derivation(graph: Any, name: str, dtype: np.dtype, chunks: tuple) -> Derivation | None:
    if marked := mark_of(getattr(graph, "layers", {}).get(name), "derivation"):
        return marked
    tree = trace(graph, name, dtype, chunks)
    if any(
        view.source.token == name and isinstance(view.source, DaskChunks) for view in tree.views()
    ):
        return None
    return Derivation((tree,), derivations_behind(tree, graph))


class Lineage:
    """The digests of an output's lazy variables, and what tells its query from another."""

    def __init__(
        self, arrays: Mapping[Hashable, da.Array], is_output: Callable[[str], bool]
    ) -> None:
        self._arrays = {str(name): array for name, array in arrays.items()}
        self._is_output, self._leaves = is_output, 0
        self._known: dict[Any, Any] = {}
        self._derivations = {}
        for name, array in self._arrays.items():
            whole = View.of(DaskChunks.of(array.name, array.dtype, array.chunks, None))
            self._derivations[name] = Derivation((whole,), derivations_behind(whole, array.dask))

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def query(self) -> dict[str, Any]:
        """What stays the same when the input grows or is corrected.

        ``selections`` has, for each axis of each stored array, its length, the first position
        that is selected, and a digest of them all. ``files`` names some of the files.
        """
        views: list[View] = []
        outline = {
            name: self._outline(self._derivations[name], views) for name in sorted(self._arrays)
        }
        selections = [
            [
                length,
                int(along[0]) if len(along) else 0,
                fingerprint(axis_positions.description(along)),
            ]
            for view in views
            for length, along in zip(view.source.shape, view.positions, strict=True)
        ]
        parts = (part for view in views for part in view.source.parts[:_SAMPLED_FILES])  # type: ignore[union-attr]
        # A snapshot is a version of its repository, and no name of it.
        names = (part.layout.file for part in parts if "store" not in part.layout.file.options)
        files = sorted({fingerprint(file.name) for file in names})
        return {"steps": fingerprint(outline), "selections": selections, "files": files}

    def _outline(self, each: Derivation, views: list[View]) -> Any:
        def of(node: Node) -> Any:
            if isinstance(node, Cellwise):
                return [[step.description() for step in node.steps], *map(of, node.operands)]
            if not isinstance(node, View):
                return of(node.parts[0])  # type: ignore[attr-defined]
            source = node.source
            if isinstance(source, StoredSource):
                views.append(node)
                return source.parts[0].layout.name
            if source.token in each.behind:
                return self._outline(each.behind[source.token], views)
            name = key_split(source.token) if isinstance(source, DaskChunks) else "constant"
            return "constant" if name.startswith(("constant", "array", "xarray")) else name

        trees = list(map(of, each.trees))
        if each.operator is None:
            return trees[0]
        return [self._operator(each), [rule and rule.spelling for rule in each.rules], *trees]

    def _operator(self, each: Derivation) -> str:
        return self._once(each, lambda: fingerprint(plain(each.operator, None, self._is_output)))

    def digests(self, name: str, edges: Sequence[Sequence[int]], steps: Any = None) -> list[Any]:
        """For each axis: how many blocks along it share a digest, and the digests of such slices.

        ``edges`` are those of the blocks. A block is unchanged if any slice that holds it is.
        """
        array, found = self._arrays[name], []

        def digest(a: int, low: int, high: int) -> str:
            index = list(map(range, array.shape))
            index[a : a + 1] = [range(low, high)] * bool(array.ndim)
            parts = self._of(self._derivations[name], index, array.dask) if array.size else None
            return fingerprint(array.dtype.str, list(map(len, index)), parts)[:16]

        for a, along in enumerate(edges or [[0, 1]]):
            if not (step := steps and steps[a]):
                before, _ = self._leaves, digest(a, along[0], along[1])
                most = min(_MOST_DIGESTS, _MOST_LEAVES // max(self._leaves - before, 1) + 1)
                step = math.ceil((len(along) - 1) / most)
            ends = [*along[:-1:step], along[-1]]
            found.append([step, [digest(a, *pair) for pair in itertools.pairwise(ends)]])
        return found

    def _of(self, each: Derivation, index: Sequence[Positions], graph: Any) -> Any:
        if each.operator is None:
            return self._of_tree(each.trees[0].select(index), each, graph)
        own = iter(index)
        outputs = [range(1) if a in each.drop else next(own) for a in range(len(each.rules))]
        pairs = zip(each.rules, outputs, strict=True)
        cells, groups = zip(*(self._cells(*pair) for pair in pairs), strict=True)
        trees = []
        if all(map(len, cells)):
            values, *others = each.trees
            trees = [values.select(cells), *(tree.select_within(cells) for tree in others)]
        added = list(map(axis_positions.description, own))
        return [self._operator(each), groups, added, [self._of_tree(t, each, graph) for t in trees]]

    def _cells(self, rule: Axis | None, outputs: Positions) -> tuple[Positions, str | None]:
        """The cells behind some outputs of one axis, and a digest of how they are grouped."""
        if rule is None:
            return outputs, None
        listed = outputs if isinstance(outputs, range) else outputs.tobytes()
        return self._once((rule, listed), lambda: _grouped(rule, as_array(outputs)))

    def _of_tree(self, node: Node, each: Derivation, graph: Any) -> Any:
        if isinstance(node, View):
            self._leaves += 1
            return [self._of_view(node, each, graph), node.axes]
        own: list[Any]
        if isinstance(node, Cellwise):
            own, below = [[step.description() for step in node.steps], node.shape], node.operands
        else:
            own, below = [node.axis], node.parts  # type: ignore[attr-defined]
            own += [axis_positions.description(node.positions)] if isinstance(node, Flat) else []
        return [own, *(self._of_tree(child, each, graph) for child in below)]

    def _of_view(self, view: View, each: Derivation, graph: Any) -> Any:
        source, positions = view.source, view.positions
        if isinstance(source, StoredSource):
            edges, versions = self._once(source, source.versions)
            return list(
                _stored(source.ranges_of(list(map(as_indexer, positions))), edges, versions)
            )
        if source.token in each.behind:
            return self._of(each.behind[source.token], positions, graph)
        described = list(map(axis_positions.description, positions))
        if isinstance(source, InMemory):
            with source.reader() as read:
                key = source, fingerprint(described)
                return self._once(key, lambda: fingerprint(read(list(map(as_indexer, positions)))))
        name = DaskName(source.token)
        return [
            self._once(name, lambda: fingerprint(plain(name, graph, self._is_output))),
            described,
        ]


def _grouped(rule: Axis, outputs: np.ndarray) -> tuple[Positions, str]:
    distinct, order = np.unique(outputs, return_inverse=True)
    groups = rule.groups(int(distinct[0]), int(distinct[-1]) + 1).take(distinct - distinct[0])
    if not groups.tally:
        return range(0), fingerprint(order)
    if rule.scattered and groups.tally <= _MOST_LISTED_CELLS:
        cells, groups = normalised(groups.cover), groups.compact
    else:
        cells = range(int(groups.starts.min()), int(groups.stops.max()))
        groups = groups.clip(cells.start, cells.stop)
    return cells, fingerprint(order, groups.ptr, groups.starts, groups.stops)


def _stored(
    positions: Sequence[Positions], edges: Sequence[np.ndarray], versions: np.ndarray
) -> Iterator[Any]:
    """Where the positions lie in the files or chunks that they meet, and the versions of those."""
    met: list[Any] = []
    for along, at in zip(positions, edges, strict=True):
        cuts, numbers = chunk_runs(along, at)
        met.append(numbers)
        if isinstance(along, range):
            yield cuts, along.step, along.start - int(at[numbers[0]])
        else:
            yield cuts, along - np.repeat(at[numbers], np.diff(cuts))
    yield versions[np.ix_(*met)]
