"""Compare, between files, the variables that lack a dimension along which the files are joined.

Such a static variable, as the area of the cells is, may be taken from one file only if the others
agree. Reading it from all of them would make a long series slow to open. So opening compares a
sample, and the rest is compared when the variable is first used.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from dask_sidr.errors import SidrError, SidrValueError
from dask_sidr.io.files import File
from dask_sidr.io.opening import agreement
from dask_sidr.io.opening.coordinates import decode_each, epochs_differ, equal, stored_alike
from dask_sidr.io.opening.grid import Cell, FileGrid
from dask_sidr.io.read.header import Entry, Header, OpenRequest
from dask_sidr.io.read.stored import StoredSource
from dask_sidr.io.recognise.lazy import SourceLayer
from dask_sidr.io.remote.requests import concurrently

# Opening makes about this many reads, of this many bytes, for all static variables together.
_SAMPLED_READS, _SAMPLED_BYTES = 48, 16 << 20
_SLAB_BYTES = 4 << 20


class Static(NamedTuple):
    """The dimensions that a variable gains, and the comparisons that are due before its use."""

    gained: tuple[str, ...]
    check: Callable[[], None] | None


def are_fetched(files: Iterable[File]) -> bool:
    """Return whether all the files are read by requests, which are best made together."""
    return all(file.remote and "store" not in file.options and file.url for file in files)


def compare_statics(
    grid: FileGrid, whole: Header, gained: Mapping[str, tuple[str, ...]], request: OpenRequest
) -> dict[str, Static]:
    """Join each static variable that differs between files, or refuse it by name."""
    lacked = {
        name: [dim for dim in grid.dims if dim not in (*gained[name], *whole.entries[name].dims)]
        for name in agreement.uncompared(grid, whole)
    }
    share = 1 / max(sum(map(len, lacked.values())), 1)
    return {
        name: _compare(grid, whole, name, gained[name], dims, share, request)
        for name, dims in lacked.items()
        if dims
    }


def _compare(
    grid: FileGrid,
    whole: Header,
    name: str,
    gained: tuple[str, ...],
    lacked: Sequence[str],
    share: float,
    request: OpenRequest,
) -> Static:
    holders = [Cell(header, {}, {}) for header in grid.files if name in header.entries]
    everywhere = len(holders) == len(grid.files)
    joinable = everywhere and name not in agreement.locating(whole)
    due = []
    for dim in lacked:
        pairs = list(grid.pairs(dim)) if everywhere else [(holders[0], c) for c in holders[1:]]
        comparison = _Comparison(whole, name, pairs, request)
        sample = comparison.sample(share)
        if not (differing := comparison.first_difference(sample)):
            due += [comparison] if len(sample) < len(comparison) else []
        elif joinable and (grid.has_single_steps(dim) or whole.is_scalar(name)):
            gained += (dim,)
        else:
            raise comparison.refusal(*differing)
        if dim in gained:
            for header in grid.files:
                agreement.check_variable(grid.files[0], header, name, grid.edges, request, True)
                if not grid.has_single_steps(dim):  # Only values in memory can be repeated.
                    header.entries[name].values = header.entries[name].load()

    @functools.cache
    def check() -> None:
        for comparison in due:
            if differing := comparison.first_difference(range(len(comparison))):
                raise comparison.refusal(*differing)

    if due and all(cell.header.entries[name].values is not None for cell in holders):
        check()
    return Static(tuple(dim for dim in grid.dims if dim in gained), check if due else None)


@dataclass
class _Comparison:
    """The comparison of a variable between ``pairs`` of cells, in numbered steps of one slab."""

    whole: Header
    name: str
    pairs: Sequence[tuple[Cell, Cell]]
    request: OpenRequest
    _last_read: dict[tuple[int, int], Entry] = field(default_factory=dict)

    def __post_init__(self) -> None:
        entry = self.whole.entries[self.name]
        layout = entry.layout
        self._bytes = math.prod(layout.shape) * layout.dtype.itemsize
        rows = 1 if entry.scalar else layout.shape[0] // (layout.chunk_shape or (1,))[0]
        self._slabs = max(min(self._bytes // _SLAB_BYTES, rows), 1)
        self._is_bounds = self.name in agreement.bounds_of(self.whole)

    def __len__(self) -> int:
        return len(self.pairs) * self._slabs

    def sample(self, share: float) -> Sequence[int]:
        """Return evenly spaced steps, the last among them, that fit this share of the budget."""
        affordable = min(_SAMPLED_READS, _SAMPLED_BYTES * self._slabs / max(self._bytes, 1))
        count = min(max(int(affordable * share), 1), len(self))
        return [(n + 1) * len(self) // count - 1 for n in range(count)]

    def first_difference(self, steps: Sequence[int]) -> tuple[Cell, Cell] | None:
        fetched = are_fetched(cell.header.file for pair in self.pairs[:1] for cell in pair)
        results = (concurrently if fetched else map)(self._agrees, steps)
        step = next((n for n, agrees in zip(steps, results, strict=True) if not agrees), None)
        self._last_read.clear()
        return None if step is None else self.pairs[step % len(self.pairs)]

    def refusal(self, a: Cell, b: Cell) -> SidrValueError:
        fault = (
            f"{self.name!r} has different values in them, and lacks a dimension along which they "
            "are joined"
        )
        return agreement.mismatch(a.header, b.header, fault, agreement.without(b.header, self.name))

    def _agrees(self, step: int) -> bool:
        slab, number = divmod(step, len(self.pairs))
        first, other = self.pairs[number]
        # Most pairs have the same first cell, which is then read once.
        if (a := self._last_read.get((id(first), slab))) is None:
            a = self._read(first, slab)
            self._last_read = {(id(first), slab): a}
        b = self._read(other, slab)
        if stored_alike(a, b):
            return True
        if epochs_differ(a, b, self.request):
            return False
        x, y = (decode_each([entry], self.name, self.request)[0] for entry in (a, b))
        if self._is_bounds and x.ndim:
            return equal(np.sort(x), np.sort(y), rounded=not a.dated, index=False)
        if x.dtype.kind == y.dtype.kind == "f":
            narrower = min(x.dtype, y.dtype, key=lambda dtype: dtype.itemsize)
            x, y = x.astype(narrower), y.astype(narrower)
        return equal(x, y, rounded=False, index=False)

    def _read(self, cell: Cell, slab: int) -> Entry:
        """Return the cell's entry with the values of one slab, which the file's does not keep."""
        entry = cell.header.entries[self.name]
        sizes = zip(entry.dims, entry.layout.shape, strict=True)
        box = [cell.inside.get(dim, slice(0, size)) for dim, size in sizes]
        if self._slabs > 1:
            start, rows = box[0].start, box[0].stop - box[0].start
            box[0] = slice(*(start + rows * n // self._slabs for n in (slab, slab + 1)))
        part = tuple(box)
        if entry.values is None:
            values = entry.layout.read(part)
        else:
            values = entry.values[part] if part else entry.values
        return replace(entry, values=values, decoded=None)


def checked_on_use(array: da.Array, check: Callable[[], None]) -> da.Array:
    """Return the same array, but call ``check`` before a query or Dask can read from it."""
    plain = array.dask.layers[array.name]
    layer = _CheckedLayer(plain.name, plain.source, plain.chunks)
    layer.check = check
    graph = HighLevelGraph({array.name: layer}, {array.name: set()})
    return da.Array(graph, array.name, array.chunks, dtype=array.dtype)


class _CheckedLayer(SourceLayer):
    """A layer that calls ``check`` before it gives out its source."""

    check: Callable[[], None]

    @property
    def source(self) -> StoredSource:
        self.check()
        return self._source

    @source.setter
    def source(self, source: StoredSource) -> None:
        self._source = source

    def __getstate__(self) -> dict[str, object]:
        """Pickle the outcome of the check, and not the headers of all the files."""
        refusal = None
        try:
            self.check()
        except SidrError as error:
            refusal = error
        return vars(self) | {"check": functools.partial(_raise_if_any, refusal)}


def _raise_if_any(refusal: SidrError | None) -> None:
    if refusal:
        raise refusal
