"""What each part of a result depends on, so that a store can tell which of its blocks are current.

A *digest* is a hash for a box of a result. It covers the operators, the groups, and the version of
every file or stored chunk behind those cells. Users' stores hold digests, so what goes into them
must not change.

Some parts cannot be known: a user's function, a Dask array that is not traced, and an input
without a version. A digest has a placeholder for each, and `Lineage.unknown` names them.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypeVar, cast

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from dask.highlevelgraph import HighLevelGraph
from dask.utils import funcname, key_split

from dask_sidr import positions as axis_positions
from dask_sidr.expression.nodes import Cellwise, Concat, Flat, Node, View
from dask_sidr.expression.points import Points, points_in
from dask_sidr.expression.running import RunningSum
from dask_sidr.expression.sources import DaskChunks, InMemory
from dask_sidr.expression.steps import Step
from dask_sidr.identity import format2
from dask_sidr.identity.contents import Known, known_behind, values_in_graph
from dask_sidr.identity.derivation import USERS_OPTIONS, Derivation
from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.io.read.stored import ObjectVersions, StoredSource
from dask_sidr.io.stores import lasting_name
from dask_sidr.io.write.provenance import AxisDigests, Outline, Selection
from dask_sidr.planner.axes import Axis
from dask_sidr.planner.gathered import Gathered
from dask_sidr.positions import (
    Positions,
    as_array,
    as_indexer,
    chunk_runs,
    chunks_holding,
    normalised,
)

T = TypeVar("T")

# Bounds on the work that each output pays, in digests for one axis and in the leaves behind them.
_MOST_DIGESTS, _MOST_LEAVES = 128, 4000
# Beyond this, scattered groups are taken to depend on all that lies between their cells.
_MOST_LISTED_CELLS = 10**6


class Lineage:
    """The digests of an output's lazy variables, and what tells their query from another.

    With ``as_format2``, values that lie in a Dask graph count by their Dask name, as they did in
    checkpoint format 2, and every absent chunk is hashed. Otherwise they count by their values,
    and a box that lacks many chunks is hashed by those that exist.
    """

    def __init__(self, arrays: Mapping[str, da.Array], as_format2: bool = False) -> None:
        """Find how each of the lazy ``arrays`` was derived. Digests are computed on demand."""
        self._arrays, self._as_format2 = arrays, as_format2
        self._graph = HighLevelGraph.merge(*(array.dask for array in arrays.values()))
        self._derivations = {name: Derivation.of(arrays[name]) for name in sorted(arrays)}
        self._cache: dict[Hashable, object] = {}
        self._leaves = 0

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what ``make()`` gave for ``key``, calling it only the first time."""
        if key not in self._cache:
            self._cache[key] = make()
        return cast(T, self._cache[key])

    @cached_property
    def _all(self) -> list[Derivation]:
        """Return the derivations of the variables, and of every array that they build on."""
        return [below for each in self._derivations.values() for below in each.walk()]

    @cached_property
    def _underived(self) -> dict[str, DaskChunks]:
        """Return, by name, the input Dask arrays whose derivation could not be found."""
        return {
            view.source.token: view.source
            for each in self._all
            for view in each.views()
            if isinstance(view.source, DaskChunks) and view.source.token not in each.behind
        }

    def _values(self, source: DaskChunks) -> str | None:
        """Return a hash of a Dask array's values if they all lie in its graph, or else None."""

        def digest() -> str | None:
            """Hash the array's values, or return None if the graph does not hold them."""
            values = values_in_graph(self._graph, source)
            return None if values is None else fingerprint(values)

        return self._once(("values", source.token), digest)

    def _known_behind(self, source: DaskChunks) -> Known:
        """Return the queries, stored arrays and files that a Dask array is computed from."""
        return self._once(("known", source.token), lambda: known_behind(self._graph, source.token))

    @cached_property
    def unknown(self) -> list[str]:
        """Describe in words each part of the query that may have changed without any sign of it."""
        self.digest()  # That looks up the objects whose versions are judged below.
        found = [
            f"the Dask step {key_split(name)!r}"
            for name, source in self._underived.items()
            if not self._values(source)
        ]
        for each in self._all:
            functions = [(each.operator or {}).get(option) for option in USERS_OPTIONS]
            steps = (step for tree in each.trees for step in _steps_in(tree))
            functions += [step.function for step in steps if not step.is_known]
            found += [f"the function {funcname(f)!r}" for f in functions if f is not None]
            stored = (v.source for v in each.views() if isinstance(v.source, StoredSource))
            names = filter(None, (source.unversioned() for source in stored))
            found += [f"the input {name!r}, which has no version" for name in names]
        return list(dict.fromkeys(found))

    @property
    def has_dask_arrays(self) -> bool:
        """Return whether an input is a Dask array that checkpoint format 2 knew only by its
        name, as it did a selection by points.
        """
        return bool(self._underived) or any(points_in(t) for d in self._all for t in d.trees)

    def as_format2(self) -> "Lineage":
        """Return the lineage whose digests can be compared with those of checkpoint format 2."""
        return Lineage(self._arrays, as_format2=True)

    def format2_fingerprint(self, coordinates: xr.Dataset) -> str:
        """Return the fingerprint that checkpoint format 2 gave this result, if it is a filter."""
        return format2.filter_fingerprint(self._derivations, coordinates)

    def operator_of(self, name: str) -> str | None:
        """Return the name of the operator whose own result a variable is, or None."""
        made = self._derivations[name].behind.get(self._arrays[name].name)
        return str(made.operator["name"]) if made and made.operator and any(made.rules) else None

    def input_labels(self) -> Iterator[tuple[str, pd.Index]]:
        """Yield the labels of the stored input along each queried dimension that is kept."""
        for each in self._all:
            if not any(below.labels for below in each.walk()[1:]):
                yield from each.labels.items()

    def digest(self) -> str:
        """Return one digest of all the values of all the variables."""
        shapes = {name: array.shape for name, array in self._arrays.items()}
        return fingerprint(
            [[n, self._of_box(n, list(map(range, shapes[n])))] for n in sorted(shapes)]
        )

    @cached_property
    def outline(self) -> Outline:
        """Return what stays the same about the query when its input grows or is corrected."""
        views: list[View] = []
        steps = {name: self._steps(each, views) for name, each in self._derivations.items()}
        selections = [
            Selection(
                length,
                int(along[0]) if len(along) else 0,
                fingerprint(axis_positions.description(along)),
            )
            for view in views
            for length, along in zip(view.source.shape, view.positions, strict=True)
        ]
        sources = (cast(StoredSource, view.source) for view in views)
        files = [part.layout.file for source in sources for part in source.parts]
        names = {fingerprint(lasting_name(file)) for file in files}
        return Outline(fingerprint(steps), selections, sorted(names))

    def _steps(self, each: Derivation, views: list[View]) -> object:
        """Return the operators, rules and expressions of a derivation as plain data.

        The selections from stored arrays that it reads are appended to ``views``.
        """

        def of(node: Node) -> object:
            """Return the steps of one expression tree as plain data, without its selections."""
            if isinstance(node, Cellwise):
                return [_described_steps(node), *map(of, node.operands)]
            if isinstance(node, RunningSum):
                return ["cumsum", of(node.parts[0])]
            if isinstance(node, Points):
                return ["points", of(node.parts[0])]
            if isinstance(node, Concat | Flat):
                return of(node.parts[0])
            source = cast(View, node).source
            if isinstance(source, StoredSource):
                views.append(cast(View, node))
                return source.parts[0].layout.name
            if source.token in each.behind:
                return self._steps(each.behind[source.token], views)
            if not isinstance(source, DaskChunks) or self._values(source):
                return "constant"
            below = self._known_behind(source).derivations
            return ["unknown", *sorted({fingerprint(self._steps(d, [])) for d in below})]

        trees = list(map(of, each.trees))
        if each.operator is None:
            return trees[0]
        return [_operator(each), [rule and rule.spelling for rule in each.rules], *trees]

    def digests(
        self, name: str, chunks: Sequence[Sequence[int]], like: Sequence[AxisDigests] = ()
    ) -> list[AxisDigests]:
        """Return the digests of slices of whole blocks along each axis of a variable.

        ``chunks`` has the lengths of the blocks. With ``like``, each slice has as many blocks as
        the slices of those digests have, so that the two can be compared.
        """
        array, found = self._arrays[name], []

        def digest(a: int, low: int, high: int) -> str:
            """Return the digest of the variable's cells from ``low`` to ``high`` along axis
            ``a``.
            """
            index = list(map(range, array.shape))
            index[a : a + 1] = [range(low, high)] * bool(array.ndim)
            return self._of_box(name, index)

        for a, lengths in enumerate(chunks or [[1]]):
            edges = list(itertools.accumulate(lengths, initial=0))
            if like:
                step = like[a].blocks
            else:
                before, _ = self._leaves, digest(a, edges[0], edges[1])
                most = min(_MOST_DIGESTS, _MOST_LEAVES // max(self._leaves - before, 1) + 1)
                step = math.ceil(len(lengths) / most)
            pairs = itertools.pairwise([*edges[:-1:step], edges[-1]])
            found.append(AxisDigests(step, [digest(a, *pair) for pair in pairs]))
        return found

    def _of_box(self, name: str, index: Sequence[range]) -> str:
        """Return the digest of the cells of the variable ``name`` in these ranges."""

        def digest() -> str:
            """Hash the box's dtype and shape, and all that its cells depend on."""
            array = self._arrays[name]
            parts = self._of(self._derivations[name], index) if array.size else None
            return fingerprint(array.dtype.str, list(map(len, index)), parts)[:16]

        return self._once((name, *index), digest)

    def _of(self, each: Derivation, index: Sequence[Positions]) -> object:
        """Return plain data for all that the cells at ``index`` of a derived array depend on."""
        if each.parted:
            a, lengths = each.parted
            end = a + len(lengths)
            places = np.ravel_multi_index(np.ix_(*map(as_array, index[a:end])), lengths)
            index = [*index[:a], normalised(places.ravel()), *index[end:]]
        if each.operator is None:
            return self._of_tree(each.trees[0].select(index), each)
        own = iter(index)
        outputs = [range(1) if a in each.drop else next(own) for a in range(len(each.rules))]
        pairs = zip(each.rules, outputs, strict=True)
        cells, groups = zip(*(self._cells(*pair) for pair in pairs), strict=True)
        trees = []
        if all(map(len, cells)):
            values, *others = each.trees
            trees = [values.select(cells), *(tree.select_within(cells) for tree in others)]
        added = list(map(axis_positions.description, own))
        return [_operator(each), groups, added, [self._of_tree(tree, each) for tree in trees]]

    def _cells(self, rule: Axis | None, outputs: Positions) -> tuple[Positions, str | None]:
        """Return the cells behind some outputs of an axis, and a digest of how they are grouped."""
        if rule is None:
            return outputs, None
        listed = outputs if isinstance(outputs, range) else outputs.tobytes()
        find = _gathered if isinstance(rule, Gathered) else _grouped
        return self._once((rule, listed), lambda: find(rule, as_array(outputs)))

    def _of_tree(self, node: Node, each: Derivation) -> object:
        """Return plain data for all that a tree's cells depend on. ``each`` holds the tree."""
        if isinstance(node, View):
            self._leaves += 1
            return [self._of_view(node, each), node.axes]
        if isinstance(node, Cellwise):
            own: list[object] = [_described_steps(node), node.shape]
            return [own, *(self._of_tree(operand, each) for operand in node.operands)]
        if isinstance(node, RunningSum):
            # Checkpoints depend on memory and chunks, and so are no part of a result's identity.
            return ["cumsum", node.layout, self._of_tree(node.parts[0], each)]
        if isinstance(node, Points):
            return ["points", node.layout, self._of_tree(node.parts[0], each)]
        assert isinstance(node, Concat | Flat)
        own = [node.axis]
        own += [axis_positions.description(node.positions)] if isinstance(node, Flat) else []
        return [own, *(self._of_tree(part, each) for part in node.parts)]

    def _of_view(self, view: View, each: Derivation) -> object:
        """Return plain data that identifies the cells which a view selects from its source."""
        source, positions = view.source, view.positions
        index = list(map(as_indexer, positions))
        if isinstance(source, StoredSource):
            edges, versions = self._once(source, source.versions)
            ranges = source.ranges_of(index)
            if (
                isinstance(versions, ObjectVersions)
                and not self._as_format2
                and (found := versions.sparse(list(map(chunks_holding, ranges, edges))))
            ):
                return ["sparse", *map(axis_positions.description, ranges), *found]
            return list(_stored(ranges, edges, versions))
        if source.token in each.behind:
            return self._of(each.behind[source.token], positions)
        described = list(map(axis_positions.description, positions))
        if isinstance(source, InMemory):
            with source.reader() as read:
                return self._once(
                    (source, fingerprint(described)), lambda: fingerprint(read(index))
                )
        assert isinstance(source, DaskChunks)
        return [self._once(source.token, lambda: self._of_dask_array(source)), described]

    def _of_dask_array(self, source: DaskChunks) -> str:
        """Return a hash of a Dask array's values or else of all that is known behind it."""
        if self._as_format2:
            return fingerprint(format2.by_name(source.token))
        if values := self._values(source):
            return values
        known = self._known_behind(source)
        parts = [self._of(d, list(map(range, d.trees[0].shape))) for d in known.derivations]
        parts += [[file.description(), file.listing()] for file in known.files]
        return fingerprint(source.shape, source.dtype.str, sorted(set(map(fingerprint, parts))))


def _operator(each: Derivation) -> str:
    """Return a hash of a derivation's operator and options, leaving out a user's own code."""
    options = (each.operator or {}).items()
    return fingerprint({k: "unknown" if k in USERS_OPTIONS else v for k, v in options})


def _steps_in(node: Node) -> Iterator[Step]:
    """Yield every cell-wise step of a tree."""
    yield from getattr(node, "steps", ())
    for below in getattr(node, "operands", getattr(node, "parts", ())):
        yield from _steps_in(below)


def _described_steps(node: Cellwise) -> list[object]:
    """Return a node's steps as plain data, without the names of unknown functions."""
    return [s.description() | ({} if s.is_known else {"function": "unknown"}) for s in node.steps]


def _grouped(rule: Axis, outputs: np.ndarray) -> tuple[Positions, str]:
    """Return the input positions behind the groups ``outputs``, and a hash of their grouping."""
    distinct, order = np.unique(outputs, return_inverse=True)
    groups = rule.groups(int(distinct[0]), int(distinct[-1]) + 1).take(distinct - distinct[0])
    if not groups.tally:
        return range(0), fingerprint(order)
    if rule.scattered and groups.tally <= _MOST_LISTED_CELLS:
        cells, groups = normalised(groups.cover), groups.compact
    else:
        cells = range(int(groups.starts.min()), int(groups.stops.max()))
        groups = groups.clip(cells.start, cells.stop)
    weights = [] if rule.weights is None else [groups.member_weights()]
    return cells, fingerprint(order, groups.ptr, groups.starts, groups.stops, *weights)


def _gathered(rule: Axis, places: np.ndarray) -> tuple[Positions, str]:
    """Return what `_grouped` does, for positions of a result whose groups are `Gathered`."""
    assert isinstance(rule, Gathered)
    outputs = np.unique(rule.makers(places))
    cells, grouping = _grouped(rule, outputs)
    inner = [[groups.ptr, groups.starts, groups.stops] for groups in rule.inner(outputs)]
    return cells, fingerprint(grouping, np.searchsorted(rule.places(outputs), places), inner)


def _stored(
    positions: Sequence[Positions],
    edges: Sequence[np.ndarray],
    versions: np.ndarray | ObjectVersions,
) -> Iterator[object]:
    """Yield where the positions lie in the files or chunks that they meet, and their versions."""
    met = []
    for along, at in zip(positions, edges, strict=True):
        cuts, numbers = chunk_runs(along, at)
        met.append(numbers)
        if isinstance(along, range):
            yield cuts, along.step, along.start - int(at[numbers[0]])
        else:
            yield cuts, along - np.repeat(at[numbers], np.diff(cuts))
    yield versions[np.ix_(*met)]
