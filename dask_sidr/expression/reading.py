"""Reads what some trees need of their sources, each cell once, and evaluates the trees on it."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from dask_sidr.errors import SidrRuntimeError
from dask_sidr.expression.nodes import Cellwise, Concat, Flat, Node, View
from dask_sidr.expression.retyping import as_declared, retyped
from dask_sidr.expression.sources import AnySource, DaskChunks, part
from dask_sidr.expression.steps import Slot
from dask_sidr.io.read.buffers import borrow_buffers
from dask_sidr.io.read.source import Box, Read
from dask_sidr.positions import (
    Positions,
    as_indexer,
    equal,
    located,
    picked,
    shifted,
    span,
    union,
)

Reads = dict[tuple[int, int], tuple[AnySource, list[Positions], list[View]]]
"""The reads of one turn, each under its source and its number among that source's."""


def slab_size(node: Cellwise, piece_bytes: int) -> tuple[int, int]:
    """How many cells the steps run on at a time, so as to stay in cache, and the bytes needed."""
    # A step that is no ufunc makes its result once more, and so does a selection by a list.
    dtypes = [each.dtype for each in node.operands] + [step.dtype for step in node.steps]
    per_cell = 2 * sum(dtype.itemsize for dtype in dtypes)
    cells = max(piece_bytes // max(per_cell, 32), 1)
    return cells, cells * per_cell


def cropped(trees: Sequence[Node]) -> list[Node]:
    """The same trees on the least of each source, which they share. A task carries these."""
    sources = {}
    for token, views in _by_source(trees).items():
        box = tuple(map(span, zip(*(view.positions for view in views), strict=True)))
        sources[token] = views[0].source.crop(box), box

    def moved(view: View) -> View:
        source, box = sources[view.source.token]
        pairs = zip(view.positions, box, strict=True)
        return View(source, tuple(shifted(p, -at.start) for p, at in pairs), view.axes)

    return [tree.with_views(moved) for tree in trees]


def _by_source(trees: Sequence[Node]) -> dict[str, list[View]]:
    views = defaultdict(list)
    for tree in trees:
        for view in tree.views():
            views[view.source.token].append(view)
    return views


def dask_keys(trees: Sequence[Node]) -> list[tuple]:
    """The Dask chunks that the trees need."""
    views = (view for tree in trees for view in tree.views())
    keys = (v.source.keys(v.positions) for v in views if isinstance(v.source, DaskChunks))
    return list(dict.fromkeys(itertools.chain.from_iterable(keys)))


def reads(trees: Sequence[Node]) -> Iterator[tuple[AnySource, list[Positions], list[View]]]:
    """For each read that the trees take: its source, its positions and the views that it serves."""
    by_source = defaultdict(list)
    for tree in trees:
        for view in tree.views():
            by_source[id(view.source)].append(view)
    for views in by_source.values():
        together = _covering(views)
        # Views that differ along two axes have corners between them that neither needs.
        if len(views) == 1 or math.prod(map(len, together)) <= sum(view.size for view in views):
            yield views[0].source, together, views
        else:
            yield from ((view.source, _covering([view]), [view]) for view in views)


def _numbered_reads(trees: Sequence[Node]) -> Reads:
    counts = defaultdict[int, Iterator[int]](itertools.count)
    return {(id(read[0]), next(counts[id(read[0])])): read for read in reads(trees)}


def _covering(views: Sequence[View]) -> list[Positions]:
    return [union(along) for along in zip(*(view.positions for view in views), strict=True)]


class TreeReader(ExitStack):
    """A run of reads on one thread. ``given`` has the Dask chunks that the trees need.

    ``fetch`` some trees, and then ``evaluate`` each. Values are valid until the next call.
    """

    def __init__(self, given: Mapping[tuple, Any], piece_bytes: int) -> None:
        super().__init__()
        self._given, self._piece_bytes = given, piece_bytes
        self._readers: dict[tuple[int, int], tuple[Read, ExitStack]] = {}
        self._latest: dict[tuple[int, int], tuple[list[Positions], np.ndarray]] = {}
        self._fetched: dict[int, tuple[np.ndarray, list[Positions]]] = {}
        self._buffers = self.enter_context(borrow_buffers())
        self._roles = itertools.count()
        self._expected: deque[Reads] = deque()
        self._ahead_bytes = 0
        # Whether some Dask chunk has turned out to have another dtype than it declares.
        self._misdeclared = False

    def expect(self, turns: Sequence[Sequence[Node]], ahead_bytes: int) -> None:
        """Say which trees the next calls of ``fetch`` get, so that their bytes are asked for."""
        self._expected.extend(map(_numbered_reads, turns))
        remote = (sum(read[0].fetched for read in turn.values()) for turn in self._expected)
        self._ahead_bytes = ahead_bytes // max(1, *remote)

    def fetch(self, trees: Sequence[Node]) -> None:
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

    def _read(
        self, key: tuple[int, int], source: AnySource, positions: list[Positions]
    ) -> np.ndarray:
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

    def _to_come(self, key: tuple[int, int]) -> tuple:
        """The reads of a reader that is being opened, until it is closed, and its allowance."""
        coming: list[list[Positions]] = []
        for turn in itertools.takewhile(lambda turn: key in turn, self._expected):
            if not (coming and all(map(equal, coming[-1], turn[key][1]))):
                coming.append(turn[key][1])
        return (
            ([tuple(map(as_indexer, each)) for each in coming], self._ahead_bytes) if coming else ()
        )

    def evaluate(self, trees: Sequence[Node]) -> list[np.ndarray]:
        self._roles = itertools.count()
        with np.errstate(all="ignore"):
            if not self._misdeclared:
                return [self._values(tree) for tree in trees]
            actual = [retyped(tree, self._as_fetched) for tree in trees]
            pairs = zip(trees, actual, strict=True)
            return [as_declared(self._values(real), tree, real) for tree, real in pairs]

    def _as_fetched(self, view: View) -> View:
        """Return the view with the dtype that its values turned out to have."""
        values, _ = fetched = self._fetched[id(view)]
        if isinstance(view.source, DaskChunks) and values.dtype != view.dtype:
            view = replace(view, source=replace(view.source, dtype=values.dtype))
            self._fetched[id(view)] = fetched
        return view

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return self._buffers.array(f"step {next(self._roles)}", shape, dtype)

    def _values(self, node: Node) -> np.ndarray:
        if isinstance(node, View):
            values = self._of_view(node, tuple(slice(0, n) for n in node.shape))
            return values if values.shape == node.shape else np.broadcast_to(values, node.shape)
        if isinstance(node, Flat):
            shape = (*node.shape[: node.axis], -1, *node.shape[node.axis + 1 :])
            index: Any = (*[slice(None)] * node.axis, as_indexer(node.positions))
            return self._values(node.parts[0]).reshape(shape)[index]
        return self._fill(node, self._empty(node.shape, node.dtype))

    def _fill(self, node: Node, out: np.ndarray) -> np.ndarray:
        if isinstance(node, Cellwise):
            self._run(node, out)
        elif isinstance(node, Concat):
            for each, (low, high) in zip(node.parts, itertools.pairwise(node.edges), strict=True):
                # The parts take turns with the same temporaries.
                self._roles = itertools.count(first := next(self._roles))
                self._fill(each, out[(slice(None),) * node.axis + (slice(low, high),)])
                self._roles = itertools.count(first)
        else:
            out[...] = self._values(node)
        return out

    def _of_view(self, view: View, box: Box) -> np.ndarray:
        """Part of a view. It has length 1 along an axis where it repeats one position."""
        values, positions = self._fetched[id(view)]
        index: list[Any] = [as_indexer(along) for along in positions]
        for a, at in zip(view.axes, box, strict=True):
            if a is not None:
                along = picked(positions[a], range(at.start, at.stop))
                repeats = not isinstance(along, range) and along.min() == along.max()
                index[a] = as_indexer(range(along[0], along[0] + 1) if repeats else along)
        values = part(values, [i if isinstance(i, slice) else slice(None) for i in index])
        for a, along in enumerate(index):
            values = values if isinstance(along, slice) else values.take(along, a)
        shown = [a for a in view.axes if a is not None]
        values = values.transpose(*shown, *(a for a in range(values.ndim) if a not in shown))
        lengths = iter(values.shape)
        return values.reshape([1 if a is None else next(lengths) for a in view.axes])

    def _is_gathered(self, node: Node) -> bool:
        """Whether it is a selection by a list, which is a copy and so is taken slab by slab."""
        positions = self._fetched[id(node)][1] if isinstance(node, View) else ()
        return not all(isinstance(along, range) for along in positions)

    def _run(self, node: Cellwise, out: np.ndarray) -> None:
        """A slab at a time. What is broadcast over the slabs is computed for the first alone."""
        whole = [None if self._is_gathered(o) else self._values(o) for o in node.operands]
        cells = min(slab_size(node, self._piece_bytes)[0], node.size)
        n_operands = len(node.operands)
        buffers = [self._empty((cells,), step.dtype) for step in node.steps]
        values: list[Any] = [None] * (n_operands + len(node.steps))
        boxes: list[Box | None] = [None] * n_operands
        for slab in _slabs(node.shape, cells):
            changed = set()
            for n, (operand, array) in enumerate(zip(node.operands, whole, strict=True)):
                box = tuple(
                    s if k > 1 else slice(0, 1) for s, k in zip(slab, operand.shape, strict=True)
                )
                if box != boxes[n]:
                    values[n] = self._of_view(operand, box) if array is None else part(array, box)  # type: ignore[arg-type]
                    boxes[n] = box
                    changed.add(n)
            target = part(out, slab)
            for n, (step, buffer) in enumerate(zip(node.steps, buffers, strict=True), n_operands):
                slots = [a.number for a in step.arguments if isinstance(a, Slot)]
                if changed.intersection(slots):
                    shape = np.broadcast(*(values[slot] for slot in slots)).shape
                    last = n == len(values) - 1 and shape == target.shape
                    values[n] = target if last else buffer[: math.prod(shape)].reshape(shape)
                    step.run(values, values[n])
                    changed.add(n)
            if values[-1] is not target:
                target[...] = values[-1]


def _slabs(shape: tuple[int, ...], cells: int) -> Iterator[Box]:
    """Boxes of at most so many cells, each in one stretch of a C-ordered array."""
    spans = []
    for length in reversed(shape):
        step = max(min(cells, length), 1)
        spans.append([slice(low, min(low + step, length)) for low in range(0, length, step)])
        cells //= length
    return itertools.product(*reversed(spans))
