"""Decide what becomes of variables that lack a dimension along which the files are joined.

Such a *static* variable, as the area of the cells is, may be taken from one file only if the others
agree. If they do not, it *gains* the dimension, or the files are refused.

Coordinates and labels are compared in full on opening. Reading the other static variables from all
files would make a long series slow to open. So opening compares a sample of those, and the rest is
compared when the variable is first used.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from dask_sidr.errors import SidrValueError
from dask_sidr.io.opening import agreement
from dask_sidr.io.opening.agreement import check_variable, mismatch
from dask_sidr.io.opening.comparison import Match, decode_each, differences, equal
from dask_sidr.io.opening.grid import FileGrid, Pair
from dask_sidr.io.recognise.lazy import Check

# Opening makes about this many reads, of this many bytes, for all static variables together.
_SAMPLED_READS, _SAMPLED_BYTES = 48, 16 << 20
_SLAB_BYTES = 4 << 20


def gained_dims(grid: FileGrid) -> tuple[dict[str, tuple[str, ...]], dict[str, Check]]:
    """Find the dimensions that each variable gains when files are joined. Raise if they disagree.

    Return two dicts by variable: the dimensions that it lacks in the files and has in the dataset,
    and, if only a sample was compared between the files, a function that compares the rest and must
    pass before the variable is read.
    """
    whole = grid.whole
    bounds, mappings = agreement.bounds_of(whole), agreement.grid_mappings(whole)
    read = {name for name in whole.coordinates if _is_loaded(grid, name)}
    compared = read | agreement.labels_of(whole)
    constant = compared | bounds.keys() | mappings | set(grid.new)
    gained = dict.fromkeys(whole.entries, _stacked_dims(grid))
    gained |= dict.fromkeys(agreement.locating(whole), grid.new)
    gained |= dict.fromkeys(constant & whole.entries.keys(), ())
    for name in whole.entries:
        check_variable(grid.files, name, grid.edges, grid.request, joined=bool(gained[name]))
    for name in whole.entries:
        if name in grid.edges:
            gained[name] = (name,) if name in grid.new else ()
        elif name in compared:
            gained[name] = _varying_dims(grid, name)
        elif name in constant or not grid.new:
            _check_not_reordered(grid, name)
    for name in bounds.keys() & whole.entries.keys() - read:
        gained[name] = tuple(dim for dim in gained[bounds[name]] if dim in grid.new)
        check_variable(grid.files, name, grid.edges, grid.request, joined=bool(gained[name]))
    for name in mappings & whole.entries.keys():
        agreement.check_projection(grid.files, name)
    # The value of a grid mapping means nothing. The corners of a 2-d grid's cells are taken to
    # agree, since their centres do.
    corners = {name for name, owner in bounds.items() if whole.entries[owner].dims[1:]}
    settled = compared | mappings | corners | grid.edges.keys()
    lacked = {
        name: [dim for dim in grid.dims if dim not in (*gained[name], *entry.dims)]
        for name, entry in whole.entries.items()
        if name not in settled
    }
    share = 1 / max(sum(map(len, lacked.values())), 1)
    checks: dict[str, Check] = {}
    for name, dims in lacked.items():
        if dims:
            varying = _compare_sample(grid, name, dims, share, checks)
            gained[name] = tuple(dim for dim in grid.dims if dim in (*gained[name], *varying))
    return gained, checks


def _is_loaded(grid: FileGrid, name: str) -> bool:
    """Return whether a variable's values are in memory, from every file that has it."""
    return all(h.entries[name].values is not None for h in grid.files if name in h.entries)


def _stacked_dims(grid: FileGrid) -> tuple[str, ...]:
    """Return the dimensions that every data variable has in the dataset, but not in the files.

    These are the ones along which the files are stacked, and any along which each file has one step
    and no data, since such a coordinate applies to the whole file, as a scalar does.
    """
    used = {dim for name in grid.whole.quantities for dim in grid.whole.entries[name].dims}
    stamps = (dim for dim in grid.dims if dim not in used and grid.has_single_steps(dim))
    return tuple(dict.fromkeys((*grid.new, *stamps))) if used else grid.new


def _compare_in_full(grid: FileGrid, name: str) -> dict[str | None, Iterator[Pair]]:
    """Compare all of a variable between files, along each joined dimension that it lacks.

    Return for each such dimension a lazy iterator over the pairs of files that differ. A variable
    that must be the same in all files has the one key None.
    """
    entry = grid.whole.entries[name]
    lacked = [dim for dim in grid.dims if dim not in entry.dims]
    if grid.dims and not lacked:
        return {}
    may_vary = len(lacked) < len(grid.dims) or entry.scalar or (entry.dated and grid.new)
    match: Match = "index" if entry.dims == (name,) else "rounded"
    if not (may_vary and grid.all_have(name)):
        return {None: differences(name, grid.file_pairs(name), match, grid.request)}
    match = "exact" if entry.scalar else match
    return {dim: differences(name, grid.pairs(dim), match, grid.request) for dim in lacked}


def _varying_dims(grid: FileGrid, name: str) -> tuple[str, ...]:
    """Return the joined dimensions along which the coordinate ``name`` differs between files.

    Only a scalar may differ, or dates between stacked files, as a forecast's valid times do. Any
    other difference means that the files have different grids, and raises an error. Variables that
    label rows are treated as coordinates.
    """
    varying = []
    for dim, differing in _compare_in_full(grid, name).items():
        for a, b in itertools.islice(differing, 1):
            is_valid_time = grid.whole.entries[name].dated and dim in grid.new
            if not (grid.whole.is_scalar(name) or is_valid_time):
                fault = f"their grids differ in the values of {name!r}"
                way_out = "put the files on one grid, in one order, or open them separately"
                raise mismatch(a.header, b.header, fault, way_out)
            check_variable(grid.files, name, grid.edges, grid.request, joined=True)
            varying.append(dim)
    return tuple(dim for dim in grid.dims if dim in varying)


def _check_not_reordered(grid: FileGrid, name: str) -> None:
    """Refuse files in which a 1-d variable has the same values in different orders.

    Along a dimension that has no coordinate, nothing else shows that the rows are reordered.
    """
    dims = grid.whole.entries[name].dims
    if not grid.whole.is_column(name) or dims[0] in grid.whole.indexes:
        return
    for a, b in itertools.chain(*_compare_in_full(grid, name).values()):
        x, y = decode_each([a.header.entries[name], b.header.entries[name]], name, grid.request)
        if equal(np.sort(x), np.sort(y), "exact"):
            fault = f"{name!r} shows {dims[0]!r} in different orders"
            way_out = "sort the rows of each file into one order, or open the files separately"
            raise mismatch(a.header, b.header, fault, way_out)


def _compare_sample(
    grid: FileGrid, name: str, lacked: Sequence[str], share: float, checks: dict[str, Check]
) -> list[str]:
    """Compare a sample of a variable between files, along the joined dimensions that it lacks.

    Return those of the ``lacked`` dimensions along which it differs, and refuse the files if it
    cannot be joined along one of them. Each dimension's sample takes this ``share`` of the reads
    that opening may make. If the samples leave values unread, a function that compares them all is
    added to ``checks``.
    """
    entry, everywhere = grid.whole.entries[name], grid.all_have(name)
    joinable = everywhere and name not in agreement.locating(grid.whole)
    match: Match = "bounds" if name in agreement.bounds_of(grid.whole) else "narrowest"
    nbytes = math.prod(entry.layout.shape) * entry.layout.dtype.itemsize
    rows = 1 if entry.scalar else entry.layout.shape[0] // (entry.layout.chunk_shape or (1,))[0]
    slabs = max(min(nbytes // _SLAB_BYTES, rows), 1)
    affordable = min(_SAMPLED_READS, _SAMPLED_BYTES * slabs / max(nbytes, 1))
    varying, due = [], []
    for dim in lacked:
        pairs = grid.pairs(dim) if everywhere else grid.file_pairs(name)
        total = len(pairs) * slabs
        count = min(max(int(affordable * share), 1), total)
        sample = [(n + 1) * total // count - 1 for n in range(count)]
        if differing := next(differences(name, pairs, match, grid.request, slabs, sample), None):
            if not (joinable and (grid.has_single_steps(dim) or grid.whole.is_scalar(name))):
                raise _refusal(name, differing)
            check_variable(grid.files, name, grid.edges, grid.request, joined=True)
            varying.append(dim)
        elif count < total:
            due.append(pairs)
    if not all(map(grid.has_single_steps, varying)):  # Only values in memory can be repeated.
        for header in grid.files:
            header.entries[name].values = header.entries[name].load()

    @functools.cache
    def check() -> None:
        """Compare all of a variable between files that were only sampled; raise if it differs."""
        for pairs in due:
            if differing := next(differences(name, pairs, match, grid.request, slabs), None):
                raise _refusal(name, differing)

    if _is_loaded(grid, name):
        check()
    elif due:
        checks[name] = check
    return varying


def _refusal(name: str, pair: Pair) -> SidrValueError:
    """Return the error that a variable which must be equal in two files differs between them.

    It advises dropping the variable, unless that is a coordinate, latitude or longitude, which
    shows that the files' cells are in other places.
    """
    a, b = pair
    way_out = agreement.SEPARATELY
    if name not in agreement.locating(b.header):
        way_out = f"{agreement.dropping(name)}; or else {way_out}"
    fault = "has different values in them, and lacks a dimension along which they are joined"
    return mismatch(a.header, b.header, f"{name!r} {fault}", way_out)
