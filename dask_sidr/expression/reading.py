"""Read the cells that expression trees need from their sources, and compute the trees' values.

Each cell is read once. Element-wise steps run on one *slab* at a time, which is a box of cells
small enough to stay in the processor's cache.
"""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from toolz import groupby

from dask_sidr.buffers import borrow_buffers
from dask_sidr.errors import SidrRuntimeError
from dask_sidr.expression.nodes import Cellwise, Concat, Flat, Node, View, find_in
from dask_sidr.expression.points import Points
from dask_sidr.expression.retyping import as_declared, retyped
from dask_sidr.expression.running import RunningSum
from dask_sidr.expression.sources import AnySource, DaskChunks, part
from dask_sidr.io.read.source import Box, Read
from dask_sidr.positions import (
    Index,
    Positions,
    arranged,
    as_indexer,
    equal,
    located,
    normalised,
    shifted,
    span,
    take_along,
    union,
)

ReadKey = tuple[int, int]
"""The ``id`` of a source, and the number of a read among that source's reads in one turn."""


class NeededRead(NamedTuple):
    """One read of an array, at ascending indexes along each axis, and the selections it serves."""

    source: AnySource
    positions: list[Positions]
    views: list[View]


Turn = dict[ReadKey, NeededRead]
"""The reads that one call of ``TreeReader.fetch`` makes."""


def slab_size(node: Cellwise, piece_bytes: int) -> tuple[int, int]:
    """Return how many cells of an element-wise expression to compute at once, and the bytes used.

    ``piece_bytes`` is the size of one read of the input, which the temporary arrays should not
    exceed.
    """
    # A step that is no ufunc makes its result once more, and so does a selection by a list.
    dtypes = [each.dtype for each in node.parts] + [step.dtype for step in node.steps]
    per_cell = 2 * sum(dtype.itemsize for dtype in dtypes)
    cells = max(piece_bytes // max(per_cell, 32), 1)
    return cells, cells * per_cell


def cropped(trees: Sequence[Node]) -> list[Node]:
    """Return the same expressions with each source array cut down to the box that they use.

    A task carries these, so that it names only the files and chunks that it needs.
    """
    sources, trees = {}, [tree.with_each(RunningSum, RunningSum.from_checkpoints) for tree in trees]
    for token, views in groupby(lambda view: view.source.token, find_in(trees, View)).items():
        box = tuple(map(span, zip(*(view.positions for view in views), strict=True)))
        sources[token] = views[0].source.crop(box), box

    def moved(view: View) -> View:
        """Return a selection of the same cells from the array as cut down to one task's part."""
        source, box = sources[view.source.token]
        pairs = zip(view.positions, box, strict=True)
        return View(source, tuple(shifted(p, -at.start) for p, at in pairs), view.axes)

    return [tree.with_each(View, moved) for tree in trees]


def dask_keys(trees: Sequence[Node]) -> list[tuple]:
    """Return the keys of the Dask chunks that these expressions read, each once."""
    keys = (
        v.source.keys(v.positions) for v in find_in(trees, View) if isinstance(v.source, DaskChunks)
    )
    return list(dict.fromkeys(itertools.chain.from_iterable(keys)))


def reads(trees: Sequence[Node]) -> Iterator[NeededRead]:
    """Yield the reads of source arrays that are needed to compute these expressions.

    Selections of one array share a read if that takes no more cells. Pointwise selections are left
    out, since they are read chunk by chunk as they are evaluated.
    """
    for views in groupby(
        lambda view: id(view.source), find_in(trees, View, not_below=Points)
    ).values():
        together = _covering(views)
        # Views that differ along two axes have corners between them that neither needs.
        if len(views) == 1 or math.prod(map(len, together)) <= sum(view.size for view in views):
            yield NeededRead(views[0].source, together, views)
        else:
            yield from (NeededRead(view.source, _covering([view]), [view]) for view in views)


def _numbered_reads(trees: Sequence[Node]) -> Turn:
    """Return the reads that expressions need, keyed by ``id(source array)`` and a serial number.

    The number counts the reads of that array. So the reads of one file in consecutive calls have
    the same key, and can share an open reader.
    """
    counts = defaultdict[int, Iterator[int]](itertools.count)
    return {(id(read.source), next(counts[id(read.source)])): read for read in reads(trees)}


def _covering(views: Sequence[View]) -> list[Positions]:
    """Return, for each axis of an array, the sorted indexes that any of these selections takes."""
    return [union(along) for along in zip(*(view.positions for view in views), strict=True)]


class TreeReader(ExitStack):
    """Reads the source arrays of expressions and computes the expressions' values, on one thread.

    Call ``fetch`` with some expressions, and then ``evaluate`` with any of them. Files and buffers
    are kept from one such *turn* to the next, until the context exits.
    """

    def __init__(self, given: Mapping[tuple, object], piece_bytes: int) -> None:
        """Prepare to evaluate expressions. Each file is opened when it is first read.

        ``given`` has the computed Dask chunks that the expressions need, by key. ``piece_bytes`` is
        the size of one read of input, and bounds the temporary arrays.
        """
        super().__init__()
        self._given, self._piece_bytes = given, piece_bytes
        self._readers: dict[ReadKey, tuple[Read, ExitStack]] = {}
        self._latest: dict[ReadKey, tuple[list[Positions], np.ndarray]] = {}
        self._fetched: dict[int, tuple[np.ndarray, list[Positions]]] = {}
        self._buffers = self.enter_context(borrow_buffers())
        self._n_scratch = 0
        self._expected: deque[Turn] = deque()
        self._ahead_bytes = 0
        self._tile_reader: TreeReader | None = None
        self._sums: dict[Hashable, np.ndarray] = {}
        # Whether some Dask chunk has turned out to have another dtype than it declares.
        self._misdeclared = False

    def expect(self, turns: Sequence[Sequence[Node]], ahead_bytes: int) -> None:
        """Announce the coming calls of ``fetch``, so that remote data can be requested early.

        ``turns`` has the expressions of each call, in order. All remote arrays together may fetch
        ``ahead_bytes`` ahead.
        """
        self._expected.extend(map(_numbered_reads, turns))
        remote = (sum(read.source.fetched for read in turn.values()) for turn in self._expected)
        self._ahead_bytes = ahead_bytes // max(1, *remote)

    def fetch(self, trees: Sequence[Node]) -> None:
        """Read the input cells that these expressions need, and keep them for ``evaluate``.

        Readers that earlier calls opened are closed if they are no longer used.
        """
        self._fetched.clear()
        wanted = self._expected[0] if self._expected else _numbered_reads(trees)
        # Of a long concatenation, only the files in use are open.
        for key in self._readers.keys() - wanted.keys():
            self._readers.pop(key)[1].close()
            del self._latest[key]
        for key, (source, positions, views) in wanted.items():
            values = self._read(key, source, positions)
            for view in views:
                self._fetched[id(view)] = values, list(map(located, view.positions, positions))
        if self._expected:
            self._expected.popleft()

    def _read(self, key: ReadKey, source: AnySource, positions: list[Positions]) -> np.ndarray:
        """Return an array's values at the indexes ``positions``, one sequence for each axis.

        ``key`` names the reader to use, which is opened if need be. A read that repeats the last
        one under the same key is not made again.
        """
        if key not in self._readers:
            stack = self.enter_context(ExitStack())
            opening = (
                source.reader(self._given)
                if isinstance(source, DaskChunks)
                else source.reader(*self._to_come(key) if source.fetched else ())
            )
            self._readers[key] = stack.enter_context(opening), stack
        # A mask is the same for piece after piece.
        if key not in self._latest or not all(map(equal, self._latest[key][0], positions)):
            self._latest.pop(key, None)
            values = self._readers[key][0](tuple(map(as_indexer, positions)))
            if values.shape != (shape := tuple(map(len, positions))):
                raise SidrRuntimeError(f"a read of shape {shape} returned shape {values.shape}")
            self._latest[key] = positions, values
            self._misdeclared |= isinstance(source, DaskChunks) and values.dtype != source.dtype
        return self._latest[key][1]

    def _to_come(self, key: ReadKey) -> tuple:
        """Return the arguments that let the reader ``key`` of a remote array fetch ahead.

        They are the indexes of its coming reads and the bytes that it may hold, or () if no reads
        were announced.
        """
        coming: list[list[Positions]] = []
        for turn in itertools.takewhile(lambda turn: key in turn, self._expected):
            if not (coming and all(map(equal, coming[-1], turn[key].positions))):
                coming.append(turn[key].positions)
        indexes = [tuple(map(as_indexer, each)) for each in coming]
        return (indexes, self._ahead_bytes) if indexes else ()

    def evaluate(self, trees: Sequence[Node]) -> list[np.ndarray]:
        """Compute the values of expressions whose input the last ``fetch`` has read.

        The arrays reuse memory, so they are valid only until the next call.
        """
        self._n_scratch = 0
        with np.errstate(all="ignore"):
            if not self._misdeclared:
                return [self._values(tree) for tree in trees]
            actual = [retyped(tree, self._as_fetched) for tree in trees]
            pairs = zip(trees, actual, strict=True)
            return [as_declared(self._values(real), tree, real) for tree, real in pairs]

    def _as_fetched(self, view: View) -> View:
        """Return a selection of Dask chunks with their actual dtype in place of the declared one.

        Its values must have been fetched. A selection of any other array is returned as it is.
        """
        values, _ = fetched = self._fetched[id(view)]
        if isinstance(view.source, DaskChunks) and values.dtype != view.dtype:
            view = replace(view, source=replace(view.source, dtype=values.dtype))
            self._fetched[id(view)] = fetched
        return view

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Return an uninitialised array that reuses memory from earlier calls of ``evaluate``."""
        self._n_scratch += 1
        return self._buffers.array(f"step {self._n_scratch}", shape, dtype)

    def _values(self, node: Node) -> np.ndarray:
        """Compute an expression from input that is already read, as a NumPy view where possible."""
        if isinstance(node, View):
            values = self._of_view(node, [slice(None)] * len(node.axes))
            return values if values.shape == node.shape else np.broadcast_to(values, node.shape)
        if isinstance(node, Flat):
            shape = (*node.shape[: node.axis], -1, *node.shape[node.axis + 1 :])
            return take_along(self._values(node.parts[0]).reshape(shape), node.axis, node.positions)
        if isinstance(node, RunningSum):
            parts = list(map(self._values, node.parts))
            return node.evaluate(parts, self._sums, self._empty(parts[0].shape, node.dtype))
        if isinstance(node, Points):
            return self._of_points(node)
        return self._fill(node, self._empty(node.shape, node.dtype))

    def _of_points(self, node: Points) -> np.ndarray:
        """Return the values of a pointwise selection, reading the chunks with points one by one."""
        if self._tile_reader is None:
            self._tile_reader = self.enter_context(TreeReader(self._given, self._piece_bytes))
        reader, out = self._tile_reader, self._empty(node.listed_shape, node.dtype)
        tiles = list(node.tiles(self._piece_bytes // node.dtype.itemsize))
        reader.expect([[tile.cells] for tile in tiles], self._ahead_bytes)
        for cells, points, target in tiles:
            reader.fetch([cells])
            (values,) = reader.evaluate([cells])
            out[target] = values.transpose(*node.indexed, *node.other_axes)[points]
        return node.from_listed(out)

    def _fill(self, node: Node, out: np.ndarray) -> np.ndarray:
        """Compute the values of the expression ``node`` into ``out``, and return ``out``."""
        if isinstance(node, Cellwise):
            self._run(node, out)
        elif isinstance(node, Concat):
            in_use = self._n_scratch
            for each, room in zip(
                node.parts, np.split(out, node.edges[1:-1], node.axis), strict=True
            ):
                self._fill(each, room)
                self._n_scratch = in_use  # The parts take turns with the same temporaries.
        else:
            out[...] = self._values(node)
        return out

    def _of_view(self, view: View, box: Sequence[slice]) -> np.ndarray:
        """Return the part ``box`` of a selection of an array, from values that are already read.

        They are copied only if a list of indexes selects them. They have length 1 along an axis
        where the selection repeats one index.
        """
        values, positions = self._fetched[id(view)]
        spans = dict(zip(view.axes, box, strict=True))
        chosen = [_shortened(along[spans.get(a, slice(None))]) for a, along in enumerate(positions)]
        values = part(values, [i if isinstance(i, slice) else slice(None) for i in chosen])
        for a, index in enumerate(chosen):
            values = values if isinstance(index, slice) else values.take(index, a)
        return arranged(values, view.axes)

    def _operand(self, node: Node) -> Callable[[Box], np.ndarray]:
        """Return a function from a tuple of slices to that part of the values of ``node``.

        A selection by a list of indexes must be copied, so it is taken part by part. Any other
        expression is evaluated once, whole.
        """
        if isinstance(node, View) and not all(
            isinstance(p, range) for p in self._fetched[id(node)][1]
        ):
            return partial(self._of_view, node)
        return partial(part, self._values(node))

    def _run(self, node: Cellwise, out: np.ndarray) -> None:
        """Compute an element-wise expression into ``out``, one cache-sized part at a time.

        An operation whose inputs are the same as for the last part, as broadcast ones are, is not
        run again.
        """
        inputs = [(operand.shape, self._operand(operand)) for operand in node.parts]
        cells = min(slab_size(node, self._piece_bytes)[0], node.size)
        buffers = [self._empty((cells,), step.dtype) for step in node.steps]
        values = [out] * (len(inputs) + len(node.steps))  # The first slab sets every slot.
        boxes: dict[int, Box] = {}
        for slab in _slabs(node.shape, cells):
            changed = set()
            for n, (shape, take) in enumerate(inputs):
                box = tuple([s if k > 1 else slice(0, 1) for s, k in zip(slab, shape, strict=True)])
                if box != boxes.get(n):
                    values[n] = take(box)
                    boxes[n] = box
                    changed.add(n)
            target = part(out, slab)
            for n, (step, buffer) in enumerate(zip(node.steps, buffers, strict=True), len(inputs)):
                if not changed.isdisjoint(step.slots):
                    shape = np.broadcast(*[values[slot] for slot in step.slots]).shape
                    last = n == len(values) - 1 and shape == target.shape
                    values[n] = target if last else buffer[: math.prod(shape)].reshape(shape)
                    step.run(values, values[n])
                    changed.add(n)
            if values[-1] is not target:
                target[...] = values[-1]


def _shortened(positions: Positions) -> Index:
    """Return ``positions`` as a slice or index array, cut to length 1 if they are all equal."""
    if not isinstance(positions, range):
        positions = normalised(positions[:1] if (positions == positions[:1]).all() else positions)
    return as_indexer(positions)


def _slabs(shape: tuple[int, ...], cells: int) -> Iterator[Box]:
    """Cut ``shape`` into boxes of at most ``cells`` cells, each contiguous in a C-ordered array."""
    spans = []
    for length in reversed(shape):
        step = max(min(cells, length), 1)
        spans.append([slice(low, min(low + step, length)) for low in range(0, length, step)])
        cells //= length
    return itertools.product(*reversed(spans))
