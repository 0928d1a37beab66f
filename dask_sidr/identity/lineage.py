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
from dask_sidr.expression.points import Points
from dask_sidr.expression.running import RunningSum
from dask_sidr.expression.sources import DaskChunks
from dask_sidr.expression.steps import Step
from dask_sidr.identity import format2
from dask_sidr.identity.contents import Known, known_about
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
    """Hashes what an output's lazy variables depend on: the query and the versions of its inputs.

    With ``as_format2``, values that lie in a Dask graph count by their Dask name, as they did in
    checkpoint format 2, and every absent chunk is hashed. Otherwise they count by their values, and
    a box that lacks many chunks is hashed by those that exist.
    """

    def __init__(self, arrays: Mapping[str, da.Array], as_format2: bool = False) -> None:
        """Recover from their graphs how the ``arrays`` are computed, to hash their inputs later.

        With ``as_format2``, the hashes are made as the old checkpoint format 2 made them.
        """
        self._arrays, self._as_format2 = arrays, as_format2
        self._graph = HighLevelGraph.merge(*(array.dask for array in arrays.values()))
        self._derivations = {name: Derivation.of(arrays[name]) for name in sorted(arrays)}
        self._cache: dict[Hashable, object] = {}
        # What the digests have met so far: how many leaves, and which placeholders, in words.
        self._leaves = 0
        self._placeholders: set[str] = set()

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what ``make()`` gave for ``key``, calling it only the first time."""
        if key not in self._cache:
            self._cache[key] = make()
        return cast(T, self._cache[key])

    def _known(self, array: DaskChunks) -> Known:
        """Return a hash of the values, or else the inputs, of a Dask array with unknown steps.

        The answer is cached.
        """
        return self._once(("known", array.token), lambda: known_about(array, self._graph))

    @cached_property
    def unknown(self) -> list[str]:
        """Return a phrase for each part of the query that could change without changing its hash.

        Those are users' functions, unrecognised Dask steps, and inputs without a version.
        """
        self.digest()  # It meets every part, and looks up the versions of the stored ones.
        stored = (key for key in self._cache if isinstance(key, StoredSource))
        names = filter(None, (source.unversioned() for source in stored))
        unversioned = {f"the input {name!r}, which has no version" for name in names}
        return sorted(self._placeholders | unversioned)

    def as_format2(self) -> "Lineage":
        """Return a copy that hashes the query and its inputs as the old checkpoint format 2 did."""
        return Lineage(self._arrays, as_format2=True)

    def format2_fingerprint(self, coordinates: xr.Dataset) -> str:
        """Return the hash by which the old checkpoint format 2 identified this filter query.

        ``coordinates`` are those of the filter's input.
        """
        return format2.filter_fingerprint(self._derivations, coordinates)

    def operator_of(self, name: str) -> str | None:
        """Return the name of the operator, such as "mean", whose result is the variable ``name``.

        Return None if the variable's last step is not an operator on groups.
        """
        made = self._derivations[name].behind.get(self._arrays[name].name)
        return str(made.operator["name"]) if made and made.operator and any(made.rules) else None

    def input_labels(self) -> list[tuple[str, pd.Index]]:
        """Return the name and the input's index of each grouped dimension that the output keeps."""
        return [pair for each in self._derivations.values() for pair in each.input_labels()]

    def digest(self) -> str:
        """Return one hash of the query and the input versions behind all the output's variables."""
        return fingerprint([[name, self._of_box(name, {})] for name in self._derivations])

    @cached_property
    def outline(self) -> Outline:
        """Return hashes of the query's steps, its selections and the names of its input files.

        These stay the same when the input grows or is corrected, so an update compares them.
        """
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
        """Return the operators, groupings and expressions that compute an array, as data to hash.

        ``each`` records how the array is computed. The selections from stored arrays that it reads
        are left out, and appended to ``views``.
        """

        def of(node: Node) -> object:
            """Return the operations of one expression as data to hash, without its selections.

            Its selections from stored arrays are appended to the enclosing call's ``views``.
            """
            match node:
                case Cellwise():
                    return [list(map(self._of_step, node.steps)), *map(of, node.parts)]
                case RunningSum():
                    return ["cumsum", of(node.parts[0])]
                case Points():
                    return ["points", of(node.parts[0])]
                case View(source=StoredSource() as stored):
                    views.append(node)
                    return stored.parts[0].layout.name
                case View(source=source) if source.token in each.behind:
                    return self._steps(each.behind[source.token], views)
                case View(source=DaskChunks() as array) if not self._known(array).values:
                    below = self._known(array).derivations
                    return ["unknown", *sorted({fingerprint(self._steps(d, [])) for d in below})]
                case View():
                    return "constant"
            return of(node.parts[0])

        trees = list(map(of, each.trees))
        if each.operator is None:
            return trees[0]
        spellings = [rule and rule.spelling for rule in each.rules]
        return [self._of_operator(each.operator), spellings, *trees]

    def digests(
        self, name: str, chunks: Sequence[Sequence[int]], like: Sequence[AxisDigests] = ()
    ) -> list[AxisDigests]:
        """Return, for each axis of a variable, a hash of what each slice along it depends on.

        A slice is some consecutive chunks, whose lengths are in ``chunks``. With ``like``, each
        slice has as many chunks as in those earlier hashes, so that the two can be compared.
        """
        found = []
        for a, lengths in enumerate(chunks or [[1]]):
            if like:
                step = like[a].blocks
            else:
                before, _ = self._leaves, self._of_box(name, {a: range(lengths[0])})
                most = min(_MOST_DIGESTS, _MOST_LEAVES // max(self._leaves - before, 1) + 1)
                step = math.ceil(len(lengths) / most)
            edges = list(itertools.accumulate(lengths, initial=0))
            spans = itertools.starmap(range, itertools.pairwise([*edges[:-1:step], edges[-1]]))
            found.append(AxisDigests(step, [self._of_box(name, {a: span}) for span in spans]))
        return found

    def _of_box(self, name: str, spans: Mapping[int, range]) -> str:
        """Return a hash of the operations and input versions behind a box of the variable ``name``.

        ``spans`` has the box's range along some axes, by their numbers. Other axes are whole.
        """
        array = self._arrays[name]
        index = [spans.get(a, range(length)) for a, length in enumerate(array.shape)]

        def digest() -> str:
            """Return a hash of the dtype, shape, operations and inputs of one box of a result."""
            parts = self._of(self._derivations[name], index) if array.size else None
            return fingerprint(array.dtype.str, list(map(len, index)), parts)[:16]

        return self._once((name, *index), digest)

    def _of(self, each: Derivation, index: Sequence[Positions]) -> object:
        """Return the operations and input versions behind some cells of an array, as data to hash.

        ``each`` records how the array is computed, and ``index`` has the positions along each axis.
        """
        if each.parted:
            a, lengths = each.parted
            end = a + len(lengths)
            places = np.ravel_multi_index(np.ix_(*map(as_array, index[a:end])), lengths)
            index = [*index[:a], normalised(places.ravel()), *index[end:]]
        if each.operator is None:
            return self._of_tree(each.trees[0].select(index), each)
        own = iter(index)
        outputs = [range(1) if a in each.drop else next(own) for a in range(len(each.rules))]
        cells, groups = zip(*map(self._cells, each.rules, outputs), strict=True)
        trees = []
        if all(map(len, cells)):
            values, *others = each.trees
            trees = [values.select(cells), *(tree.select_within(cells) for tree in others)]
        added = list(map(axis_positions.description, own))
        inputs = [self._of_tree(tree, each) for tree in trees]
        return [self._of_operator(each.operator), groups, added, inputs]

    def _cells(self, rule: Axis | None, outputs: Positions) -> tuple[Positions, str | None]:
        """Return the input positions behind some output positions, and a hash of their grouping.

        ``rule`` divides the axis into groups. If it is None, the axis is not grouped, and the
        result is ``outputs`` and None.
        """
        if rule is None:
            return outputs, None
        listed = outputs if isinstance(outputs, range) else outputs.tobytes()
        find = _gathered if isinstance(rule, Gathered) else _grouped
        return self._once((rule, listed), lambda: find(rule, as_array(outputs)))

    def _of_tree(self, node: Node, each: Derivation) -> object:
        """Return the operations and input versions behind an expression, as data to hash.

        ``each`` is the record of the computation that the expression ``node`` is a part of.
        """
        match node:
            case View():
                self._leaves += 1
                return [self._of_view(node, each), node.axes]
            case RunningSum():
                # Checkpoints depend on memory and chunks, so they are no part of the identity.
                return ["cumsum", node.layout, self._of_tree(node.parts[0], each)]
            case Points():
                if self._as_format2:
                    self._placeholders.add("a selection by points")
                return ["points", node.layout, self._of_tree(node.parts[0], each)]
            case Cellwise():
                own: list[object] = [list(map(self._of_step, node.steps)), node.shape]
            case Flat():
                own = [node.axis, axis_positions.description(node.positions)]
            case Concat():
                own = [node.axis]
        return [own, *(self._of_tree(part, each) for part in node.parts)]

    def _of_view(self, view: View, each: Derivation) -> object:
        """Return data to hash that identifies the cells which ``view`` selects from an input array.

        That is their files' versions, their values, or how they were computed. ``each`` is the
        record of the computation that the selection is a part of.
        """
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
        if isinstance(source, DaskChunks):
            return [self._once(source.token, lambda: self._of_dask_array(source)), described]
        with source.reader() as read:
            return self._once((source, fingerprint(described)), lambda: fingerprint(read(index)))

    def _of_dask_array(self, array: DaskChunks) -> str:
        """Return a hash for a Dask array with unknown steps: of its values, or else of its inputs.

        Values are used if they lie in its graph. Otherwise the array is noted as a part of the
        query that cannot be checked. Checkpoint format 2 hashes only the array's name.
        """
        if not self._as_format2 and (values := self._known(array).values):
            return values
        self._placeholders.add(f"the Dask step {key_split(array.token)!r}")
        if self._as_format2:
            return fingerprint(format2.by_name(array.token))
        known = self._known(array)
        parts = [self._of(d, list(map(range, d.trees[0].shape))) for d in known.derivations]
        parts += [[file.description(), file.listing()] for file in known.files]
        return fingerprint(array.shape, array.dtype.str, sorted(set(map(fingerprint, parts))))

    def _of_operator(self, options: Mapping[str, object]) -> str:
        """Return a hash of an operator's name and options, with placeholders for a user's code."""
        functions = options.keys() & USERS_OPTIONS
        return fingerprint({**options, **{key: self._function(options[key]) for key in functions}})

    def _of_step(self, step: Step) -> object:
        """Return an elementwise operation as data to hash, with "unknown" for a user's function."""
        unknown = {} if step.is_known else {"function": self._function(step.function)}
        return step.description() | unknown

    def _function(self, function: object) -> str:
        """Note that the query calls a user's function, and return "unknown" to hash in its place.

        What such a function does cannot be compared between runs.
        """
        self._placeholders.add(f"the function {funcname(function)!r}")
        return "unknown"


def _grouped(rule: Axis, outputs: np.ndarray) -> tuple[Positions, str]:
    """Return the input positions behind some groups of an axis, and a hash of their grouping.

    ``rule`` cuts the axis into groups, and ``outputs`` are the numbers of the wanted ones.
    """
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
    """Return the input positions behind the result positions ``places``, and a hash of the groups.

    This is for an axis on which ``rule`` makes several result cells from each whole group, as with
    ``transform``.
    """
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
    """Yield plain data that identifies some cells of a stored array, for hashing.

    For each axis that is where the ``positions`` lie within the files or chunks that start at
    ``edges``. Last come the ``versions`` of the files or chunks that they meet.
    """
    met = []
    for along, at in zip(positions, edges, strict=True):
        cuts, numbers = chunk_runs(along, at)
        met.append(numbers)
        if isinstance(along, range):
            yield cuts, along.step, along.start - int(at[numbers[0]])
        else:
            yield cuts, along - np.repeat(at[numbers], np.diff(cuts))
    yield versions[np.ix_(*met)]
