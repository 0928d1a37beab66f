"""Find the dimensions along which several files form one dataset, and each file's position."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd

from dask_sidr.errors import SidrValueError
from dask_sidr.io.opening.agreement import check_variable, mismatch
from dask_sidr.io.opening.comparison import Match, decode_each, rounding, same_values
from dask_sidr.io.opening.grid import FileGrid, Placement, listed
from dask_sidr.io.read.header import Header, OpenRequest


def split_by_variable(headers: list[Header]) -> list[list[Header]]:
    """Divide files into lists that each hold the same data variables, such as 'tas' or 'pr'.

    If two lists would share a variable, one list of all the files is returned instead.
    """
    series = defaultdict(list)
    for header in headers:
        series[header.quantities].append(header)
    disjoint = all(series) and sum(map(len, series)) == len(frozenset().union(*series))
    return list(series.values()) if disjoint else [headers]


def arrange(headers: list[Header], request: OpenRequest) -> FileGrid:
    """Work out along which dimensions the files join, and where each lies in the joined dataset.

    Raise if they leave a hole, or if they overlap and the request has no ``overlap``.
    """
    if len(headers) == 1 and request.concat_dim is None:
        return FileGrid.of(headers, [], request)
    filled = [h for h in headers if all(h.sizes.get(dim, 1) for dim in h.unlimited)]
    headers = filled or headers[:1]
    _check_distinct(headers)
    if dim := _listed_dimension(headers, request):
        grid = _as_listed(headers, dim, request)
    else:
        grid = _by_coordinates(headers, request)
    if request.overlap is None:
        _check_apart(grid)
    if grid.hole is not None:
        raise _incomplete(grid)
    return grid.without_needless_cuts() if grid.clashes else grid


def _listed_dimension(headers: list[Header], request: OpenRequest) -> str | None:
    """Return the dimension along which files must be joined in the order given, or None.

    That is an unlimited dimension or a ``concat_dim`` with no coordinate that tells the files
    apart. None means that coordinates decide where the files go.
    """
    first, dim = headers[0], request.concat_dim
    if dim is None:
        records = sorted(first.unlimited.intersection(first.sizes))
        if len(headers) == 1:
            return next((dim for dim in records if first.sizes[dim]), None)
        if not records or records[0] in first.indexes:
            return None
        labelled = len(records) > 1 and any(_differing_indexes(headers, request))
        return None if labelled else records[0]
    if dim in first.entries and dim not in first.indexes and not first.is_scalar(dim):
        raise SidrValueError(
            f"concat_dim={dim!r} is a variable along {first.entries[dim].dims} in {first.file!r}; "
            "name a dimension, a scalar coordinate or a new dimension"
        )
    if dim not in first.entries:
        return dim
    check_variable(headers, dim, {dim}, request, joined=True)
    return None if dim in first.indexes or _differs(headers, dim, request) else dim


def _as_listed(headers: list[Header], dim: str, request: OpenRequest) -> FileGrid:
    """Return where each file lies in the dataset if they are joined along ``dim`` in list order.

    Only files with the same coordinates follow each other, so they may tile other dimensions too.
    """
    others = [_placed(headers, name, request) for name in _differing_indexes(headers, request)]
    along = listed(dim, headers, others)
    if not others or any(positions[:1].any() for positions in along.positions):
        return FileGrid.of(headers, [along, *others], request)
    # No two files have the same coordinates. If they were to be stacked, that is a mismatch.
    placements = [listed(dim, headers, [])] if request.concat_dim else others
    return FileGrid.of(headers, placements, request)


def _by_coordinates(headers: list[Header], request: OpenRequest) -> FileGrid:
    """Return where each file lies in the joined dataset, judging by its coordinates' values.

    Coordinates are added one by one, the likeliest first, until no two files coincide.
    """
    chosen = [_placed(headers, request.concat_dim, request)] if request.concat_dim else []
    grid, incomplete = FileGrid.of(headers, chosen, request), None
    names = _differing(headers, request)
    while grid.clashes and (name := next(names, None)):
        if name == request.concat_dim:
            continue
        placement = _placed(headers, name, request)
        if all(placement.same(m, n) for m, n in grid.clashes):
            continue
        trial = FileGrid.of(headers, [*grid.placements, placement], request)
        if trial.hole is None:
            grid = trial
        elif not all(placement.same(m, n) for m, n in _twins(grid)):
            incomplete = incomplete or trial
    # Files that coincide but differ in a coordinate are not repeats, whatever `overlap` says.
    if incomplete and any(not incomplete.placements[-1].same(m, n) for m, n in _twins(grid)):
        raise _incomplete(incomplete)
    return grid


def _twins(grid: FileGrid) -> list[tuple[int, int]]:
    """Return the pairs of files, by number, that lie at exactly the same place in the dataset."""
    return [(m, n) for m, n in grid.clashes if all(p.same(m, n) for p in grid.placements)]


def _differing(headers: list[Header], request: OpenRequest) -> Iterator[str]:
    """Yield the names of the coordinates that differ between files: indexes, and then scalars."""
    yield from _differing_indexes(headers, request)
    first = headers[0]
    coordinates = first.coordinates
    scalars = {n: e for n, e in first.entries.items() if n in coordinates and first.is_scalar(n)}
    # A forecast's valid time only repeats what its start and its step say.
    derived = "valid_time" if {"time", "step"} <= first.entries.keys() else None
    for name in sorted(scalars, key=lambda n: (n == derived, not scalars[n].dated, n != "time")):
        everywhere = all(name in h.entries and h.entries[name].scalar for h in headers)
        if everywhere and _differs(headers, name, request):
            yield name


def _differing_indexes(headers: list[Header], request: OpenRequest) -> Iterator[str]:
    """Yield the names of the dimension coordinates that differ between the files.

    Those of unlimited dimensions come first, and then those of dates.
    """
    first = headers[0]
    rank = {d: (d not in first.unlimited, not first.entries[d].dated) for d in first.indexes}
    for dim in sorted(rank, key=rank.__getitem__):
        if any(dim not in h.entries for h in headers) or _differs(headers, dim, request):
            yield dim


def _differs(headers: list[Header], name: str, request: OpenRequest) -> bool:
    """Return whether any file has other values of a coordinate than the first file has."""
    first, *others = (header.entries[name] for header in headers)
    # A lone value has no step to tell a small difference from rounding.
    match: Match = "index" if first.dims == (name,) else "rounded"
    match = match if first.load().size > 1 else "exact"
    return not all(same_values(first, other, name, request, match) for other in others)


def _placed(headers: list[Header], name: str, request: OpenRequest) -> Placement:
    """Return each file's indexes in the joined dataset along the coordinate ``name``.

    The values of all files are sorted, unless ``name`` is the request's ``concat_dim``, whose
    values keep the order of the list of files.
    """
    check_variable(headers, name, {name}, request, joined=True)
    entries = [header.entries[name] for header in headers]
    pieces = [np.atleast_1d(piece) for piece in decode_each(entries, name, request)]
    files = [(h, piece) for h, piece in zip(headers, pieces, strict=True) if piece.size]
    labels = np.concatenate(pieces)
    if labels.dtype.kind == "O" or pd.isna(labels).any():
        for header, piece in files:
            _check_labels(header, name, piece, *files[0])
    stepped = not entries[0].dated and any(piece.size > 1 for piece in pieces)
    ranks = _ranks(labels, rounding(pieces, index=True) if stepped else 0)
    if name == request.concat_dim:
        ranks = pd.factorize(ranks)[0]
    elif _falling(files, name):
        ranks = ranks.max() - ranks
    lengths = [piece.size for piece in pieces]
    positions = _with_repeats(ranks, lengths)
    ordered = np.empty_like(labels)
    ordered[positions] = labels
    by_file = np.split(positions, np.cumsum(lengths[:-1]))
    return Placement(name, name not in entries[0].dims, by_file, ordered)


def _ranks(labels: np.ndarray, slack: float) -> np.ndarray:
    """Return each value's rank among the distinct values. Those within ``slack`` share a rank."""
    distinct, ranks = np.unique(labels, return_inverse=True)
    return np.append(0, np.cumsum(np.diff(distinct) > slack))[ranks] if slack else ranks


def _with_repeats(ranks: np.ndarray, lengths: list[int]) -> np.ndarray:
    """Turn the ranks of several files' coordinate values into indexes in the joined dataset.

    A value that one file repeats gets an index for each repeat, while equal values of different
    files share one. ``lengths`` says how many of the ranks belong to each file.
    """
    if ranks.size == ranks.max(initial=-1) + 1:
        return ranks
    files = np.repeat(np.arange(len(lengths)), lengths)
    repeats = pd.Series(ranks).groupby([files, ranks]).cumcount().to_numpy()
    return np.unique(ranks * (repeats.max() + 1) + repeats, return_inverse=True)[1]


def _falling(files: list[tuple[Header, np.ndarray]], dim: str) -> bool:
    """Return whether the coordinate ``dim`` decreases, given each file's header and values.

    Raise if a file is not sorted in that direction.
    """
    falling = next((bool(v[0] > v[-1]) for _, v in files if v[0:1] != v[-1:]), False)
    for header, values in files:
        if (values[:-1] < values[1:] if falling else values[:-1] > values[1:]).any():
            raise SidrValueError(
                f"{dim!r} is not sorted in {header.file!r}, or runs against the other files; "
                f"sort that file along {dim!r}"
            )
    return falling


def _check_labels(
    header: Header, dim: str, values: np.ndarray, first: Header, first_values: np.ndarray
) -> None:
    """Raise if a file's coordinate has missing values, or another calendar than in ``first``."""
    if pd.isna(values).any():
        raise SidrValueError(
            f"{dim!r} has missing values in {header.file!r}, so the file has no place in the "
            f"series; repair its {dim!r}, or drop those steps from the file"
        )
    if values.dtype.kind == "O" and type(values[0]) is not type(first_values[0]):
        kinds = type(first_values[0]).__name__, type(values[0]).__name__
        raise mismatch(first, header, f"{dim!r} has different calendars, {kinds}")


def _check_distinct(headers: list[Header]) -> None:
    """Refuse a file that is listed twice."""
    seen = set()
    for header in headers:
        if (name := (header.file.path, repr(header.file.selectors))) in seen:
            raise SidrValueError(f"{header.file!r} is listed twice and overlaps itself; drop one")
        seen.add(name)


def _check_apart(grid: FileGrid) -> None:
    """Raise if two files overlap, or if one has coordinate values between those of another."""
    if grid.clashes:
        raise _overlapping(grid, *grid.clashes[0])
    for placement in grid.placements:
        for m, runs in enumerate(placement.runs):
            if len(runs) > 1:
                _, gap, _ = runs[0]
                between = (n for n, steps in enumerate(placement.positions) if gap in steps)
                raise _overlapping(grid, m, next(between, m))


def _overlapping(grid: FileGrid, m: int, n: int) -> SidrValueError:
    """Return the error that files number ``m`` and ``n`` overlap, with the advice that fits."""
    files = f"{grid.files[m].file!r} and {grid.files[n].file!r} overlap"
    for p in grid.placements:
        if p.labels is not None and not p.same(m, n):
            x, y = p.labels[p.positions[m]], p.labels[p.positions[n]]
            return SidrValueError(
                f"{files}: {p.dim!r} runs from {x[0]} to {x[-1]} in one and from {y[0]} to {y[-1]} "
                "in the other; if they are parts of one series, pass overlap='first' or 'last' to "
                "say which file supplies a step that both have, or else open them separately"
            )
    # Without dates, nothing suggests that the files are copies, and overlap= would lose one.
    first = grid.files[m]
    dated = any(first.entries[name].dated for name in first.coordinates)
    copies = "; if they are versions of the same data, overlap='first' or 'last' reads only one"
    return SidrValueError(
        f"{files}: no coordinate tells them apart; pass concat_dim='member' to stack them along "
        f"a new dimension{copies if dated else ''}"
    )


def _incomplete(grid: FileGrid) -> SidrValueError:
    """Return the error that the files leave a gap, which names the coordinates that none has."""
    assert grid.hole is not None
    corner = ((p, grid.hole[p.dim]) for p in grid.placements)
    where = ", ".join(f"{p.dim}={n if p.labels is None else p.labels[n]}" for p, n in corner)
    return SidrValueError(
        f"the {len(grid.files)} files from {grid.files[0].file!r} to {grid.files[-1].file!r} do "
        f"not fill their grid along {grid.dims}: none has {where}; add that file, or open a "
        "part of the grid that is complete"
    )
