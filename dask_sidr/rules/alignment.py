"""Matches the cells of an operand (weights, a map, a variable or a statistic) to the data's.

Cells are matched by every coordinate that the two share along their common dimensions. Floats need
agree only to float32 precision, and longitudes are compared on the circle. A dimension is matched
by its index if both have one, else by the other coordinates along it, and else by position.

Throughout, ``ours`` belongs to the data and ``theirs`` to the operand, ``circular`` says that the
values are longitudes, and ``what`` is the operand's name in error messages.
"""

from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr.compat.xarray import unread_data
from dask_sidr.errors import SidrValueError
from dask_sidr.inspection import Labelled, is_longitude, load_here

_ROUNDING = float(np.finfo(np.float32).eps)
_TURN = 360.0

Positions = dict[Hashable, np.ndarray]
"""Along each dimension, every cell's position in the operand, or -1 if the operand lacks it.

A dimension is left out if each cell is in its own place.
"""


class _Shared(NamedTuple):
    """One coordinate in two versions: the data's (``ours``) and a second array's (``theirs``)."""

    ours: xr.Variable
    theirs: xr.Variable
    circular: bool

    @property
    def dims(self) -> set[Hashable]:
        """Return the dimensions that a coordinate has in the data or in the array matched to it."""
        return {*self.ours.dims, *self.theirs.dims}


def aligned(what: str, array: xr.DataArray, obj: Labelled) -> xr.DataArray:
    """Return ``array`` reordered to the grid of ``obj``, or raise if it lacks some of its cells.

    ``what`` names the array in errors.
    """
    positions = matched(what, array, obj.coords.variables, obj.sizes)
    for dim, found in positions.items():
        if (found < 0).any():
            raise SidrValueError(
                f"{what} must have each label of {dim!r} once, which fails at "
                f"{obj.get_index(dim)[np.argmax(found < 0)]}; reindex them to the data's grid"
            )
    return array.isel(positions)


def matched(
    what: str,
    array: xr.DataArray,
    coords: Mapping[Hashable, xr.Variable],
    sizes: Mapping[Hashable, int],
) -> Positions:
    """Return, by dimension, the position in ``array`` of each cell of a grid, matched by label.

    The grid is given by its ``coords`` and ``sizes``. A cell that ``array`` lacks gets -1, and a
    dimension that needs no reordering may be left out. Raise, calling the array ``what``, if
    lengths differ with no coordinate to match by, or if a shared coordinate contradicts the match.
    """
    sizes = {dim: sizes[dim] for dim in array.dims if dim in sizes}
    shared = {
        name: _Shared(ours, theirs, is_longitude(name, ours) or is_longitude(name, theirs))
        for name, theirs in array.coords.variables.items()
        if (ours := coords.get(name)) is not None
        and all(sizes.keys() & set(each.dims) for each in (ours, theirs))
        and not _is_same_array(ours, theirs)
    }
    positions: Positions = {}
    indexed = [dim for dim in sizes if dim in array.indexes and dim in coords]
    for dim in indexed:
        if dim in shared:
            positions |= _by_index(what, dim, shared.pop(dim))
    others = {
        name: _Shared(_loaded(ours, sizes), _loaded(theirs, sizes), circular)
        for name, (ours, theirs, circular) in shared.items()
    }
    loose = sizes.keys() - indexed
    for widest in sorted(others.values(), key=lambda each: -len(each.dims)):
        if widest.dims <= loose:
            loose -= widest.dims
            along = [each for each in others.values() if each.dims <= widest.dims]
            own = {dim: sizes[dim] for dim in sizes if dim in widest.dims}
            positions |= _by_values(along, own, {dim: array.sizes[dim] for dim in own})
    for dim in (d for d in sizes if d not in positions and array.sizes[d] != sizes[d]):
        raise SidrValueError(
            f"{what} cannot be matched: length {array.sizes[dim]} along {dim!r} where {sizes[dim]} "
            "is due, with no coordinates that match the data's; give one value for each position"
        )
    for name in (name for name, each in others.items() if not _agrees(each, positions)):
        raise SidrValueError(
            f"the coordinate {name!r} of {what} contradicts the data's; put both on one grid. If "
            f"{name!r} does not say which cell is which, remove it with drop_vars({name!r})"
        )
    return positions


def _is_same_array(ours: xr.Variable, theirs: xr.Variable) -> bool:
    """Return whether two coordinates are known to be equal without being read."""
    a, b = unread_data(ours), unread_data(theirs)
    same_graph = isinstance(a, da.Array) and isinstance(b, da.Array) and a.name == b.name
    return ours.dims == theirs.dims and (a is b or same_graph)


def _by_index(what: str, dim: Hashable, index: _Shared) -> Positions:
    """Return ``{dim: positions}``: where the data's labels are in a second array's index, or -1.

    ``index`` holds both indexes, and the result is empty if they are equal. Raise, calling the
    second array ``what``, if it repeats a label or lies on another grid than the data.
    """
    ours, theirs = index.ours.to_index(), index.theirs.to_index()
    if ours.equals(theirs):
        return {}
    if not theirs.is_unique:
        raise SidrValueError(
            f"{what} must have each label of {dim!r} once, but {theirs[theirs.duplicated()][0]} "
            "is there twice; keep one of each"
        )
    found = _positions_in(ours, theirs, index.circular)
    lacking = found < 0
    apart = lacking.size and lacking.all() and len(theirs)
    if apart or (lacking.any() and _interleave(ours, theirs, found, index.circular)):
        raise SidrValueError(
            f"{what} must have each label of {dim!r} once, which fails at {ours[lacking][0]}: the "
            f"labels there run from {theirs[0]} to {theirs[-1]} on another grid than the data's; "
            "interpolate to the data's grid, or use the same rule for both"
        )
    return {dim: found}


def _loaded(coordinate: xr.Variable, dims: Collection[Hashable]) -> xr.Variable:
    """Load a coordinate's values along ``dims``, at the first position of its other dimensions."""
    first = {dim: 0 for dim, n in coordinate.sizes.items() if dim not in dims and n}
    coordinate = coordinate.to_base_variable().isel(first)
    return xr.Variable(coordinate.dims, load_here(coordinate))


def _by_values(
    coords: list[_Shared], ours: Mapping[Hashable, int], theirs: Mapping[Hashable, int]
) -> Positions:
    """Return where the data's cells are in a second array, matched by non-index coordinates.

    The positions are given by dimension, with -1 for no match. ``coords`` holds both versions of
    each coordinate, and ``ours`` and ``theirs`` are the sizes of the data and of that array. One
    grid must be a selection of the other's rows and columns, in any order. Otherwise, or if the
    grids are the same, the result is empty.
    """
    if ours == theirs and all(_agrees(each, {}) for each in coords):
        return {}
    codes = [
        _common_codes(a.set_dims(ours).values.ravel(), b.set_dims(theirs).values.ravel(), circular)
        for a, b, circular in coords
    ]
    wanted, offered = (pd.MultiIndex.from_arrays(side) for side in zip(*codes, strict=True))
    if not offered.is_unique:
        return {}
    cells = offered.get_indexer(wanted).reshape(tuple(ours.values()))
    found = cells >= 0
    if not found.any() or found.sum() < min(len(wanted), len(offered)):
        return {}
    places = np.unravel_index(cells[found], tuple(theirs.values()))
    positions = {dim: np.full(length, -1) for dim, length in ours.items()}
    for along, own, place in zip(positions.values(), found.nonzero(), places, strict=True):
        along[own] = place
    return positions


def _agrees(coordinate: _Shared, positions: Positions) -> bool:
    """Return whether a coordinate has the same values in the data and in a second array.

    ``positions`` gives each cell's place in that array, by dimension. Cells that it lacks, and
    missing values, are not compared.
    """
    found = {dim: positions[dim] for dim in coordinate.dims & positions.keys()}
    ours = coordinate.ours.isel({d: at >= 0 for d, at in found.items()}, missing_dims="ignore")
    theirs = coordinate.theirs.isel(
        {dim: at[at >= 0] for dim, at in found.items()}, missing_dims="ignore"
    )
    sizes = {**ours.sizes, **theirs.sizes}
    return _are_equal(
        ours.set_dims(sizes).values, theirs.set_dims(sizes).values, coordinate.circular
    )


def _positions_in(ours: pd.Index, theirs: pd.Index, circular: bool) -> np.ndarray:
    """Return the position in ``theirs`` of each label of ``ours``, or -1 if it is not there.

    ``theirs`` must be distinct. Floats that differ only by rounding match. With ``circular``, the
    labels are longitudes, and are compared modulo 360.
    """
    found = theirs.get_indexer(ours)
    if (found >= 0).all() or not _are_inexact(ours, theirs, circular) or not theirs.notna().any():
        return found
    wanted, offered = ours.to_numpy("f8"), theirs.to_numpy("f8")
    nearest, distance = _nearest(wanted, offered, circular)
    # A label near zero has no size of its own, so the grid's step stands in. However dense the
    # labels are, none may take its neighbour's match.
    distinct, places = np.unique(wanted, return_inverse=True)
    gaps = np.r_[np.inf, np.diff(distinct), np.inf]
    steps = np.fmin(gaps[:-1], gaps[1:])[places]
    own = np.maximum(_ROUNDING * (_TURN if circular else abs(wanted)), steps / 1000)
    slack = np.minimum(np.minimum(own, _slack(wanted, offered, circular)), steps / 4)
    return np.where((found < 0) & (distance <= slack), nearest, found)


def _interleave(ours: pd.Index, theirs: pd.Index, found: np.ndarray, circular: bool) -> bool:
    """Return whether two indexes are of different, offset grids, and not two parts of one grid.

    They are if an unmatched label of ``ours`` lies well within a step of an unmatched one of
    ``theirs``. ``found`` has the position of each of ``ours`` in ``theirs``, or -1, and
    ``circular`` marks longitudes. Uneven whole numbers are taken for names, and give False.
    """
    spare = np.setdiff1d(np.arange(len(theirs)), found)
    if not spare.size or not _are_numbers(ours, theirs):
        return False
    wanted, offered = ours.to_numpy("f8"), theirs.to_numpy("f8")
    gaps = [np.diff(np.unique(each)) for each in (wanted, offered)]
    step = np.concatenate(gaps).min(initial=np.inf)
    uneven = any(len(np.unique(each)) > 1 for each in gaps)
    if not np.isfinite(step) or (uneven and not (np.r_[wanted, offered] % 1).any()):
        return False
    _, distance = _nearest(wanted[found < 0], offered[spare], circular)
    return bool((distance < 0.75 * step).any())


def _are_equal(ours: np.ndarray, theirs: np.ndarray, circular: bool) -> bool:
    """Return whether two arrays of one shape are equal wherever neither has a missing value.

    Floats need agree only to float32 precision and, if ``circular``, modulo 360.
    """
    known = ~(pd.isna(ours) | pd.isna(theirs))
    ours, theirs = ours[known], theirs[known]
    if not _are_inexact(ours, theirs, circular):
        return np.array_equal(*_common_codes(ours, theirs, circular))
    differs = ours != theirs
    distance = _distance(ours[differs].astype("f8"), theirs[differs].astype("f8"), circular)
    return bool((distance <= _slack(ours, theirs, circular)).all())


def _common_codes(
    ours: np.ndarray, theirs: np.ndarray, circular: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Factorize two arrays together, and return the integer codes of each.

    Values get the same code if they agree to float32 precision and, if ``circular``, modulo 360.
    """
    if _are_inexact(ours, theirs, circular):
        slack = _slack(ours, theirs, circular)
        both = np.concatenate([ours, theirs], dtype="f8")
        both = (both + 2 * slack) % _TURN if circular else both
        distinct, places = np.unique(both, return_inverse=True)
        codes = np.r_[0, np.cumsum(~(np.diff(distinct) <= slack))][places]
    else:
        codes, _ = pd.Index(ours).append(pd.Index(theirs)).factorize()
    return codes[: len(ours)], codes[len(ours) :]


def _are_numbers(ours: pd.Index | np.ndarray, theirs: pd.Index | np.ndarray) -> bool:
    """Return whether both arrays hold integers or floats."""
    return ours.dtype.kind in "iuf" and theirs.dtype.kind in "iuf"


def _are_inexact(
    ours: pd.Index | np.ndarray, theirs: pd.Index | np.ndarray, circular: bool
) -> bool:
    """Return whether two arrays of labels must be compared with a tolerance.

    They must if both hold numbers, and either has floats or they are longitudes (``circular``).
    """
    return _are_numbers(ours, theirs) and (circular or "f" in ours.dtype.kind + theirs.dtype.kind)


def _slack(ours: np.ndarray, theirs: np.ndarray, circular: bool) -> float:
    """Return the tolerance for comparing two arrays: float32's rounding at their largest value.

    For longitudes (``circular``), that value is 360.
    """
    if circular:
        return _ROUNDING * _TURN
    return _ROUNDING * max(float(abs(a[np.isfinite(a)]).max(initial=0)) for a in (ours, theirs))


def _distance(a: np.ndarray, b: np.ndarray, circular: bool) -> np.ndarray:
    """Return the absolute differences of two arrays; if ``circular``, the short way round 360."""
    return abs((a - b + _TURN / 2) % _TURN - _TURN / 2 if circular else a - b)


def _nearest(
    wanted: np.ndarray, offered: np.ndarray, circular: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the position of the offered value nearest to each wanted one, and its distance.

    With ``circular``, the values are longitudes, and are compared modulo 360.
    """
    if circular:
        wanted, offered = wanted % _TURN, offered % _TURN
    order = np.argsort(offered)[: max(np.count_nonzero(offered == offered), 1)]
    after = np.searchsorted(offered[order], wanted)
    neighbours = order[np.stack([after - 1, after]) % len(order)]
    distances = _distance(wanted, offered[neighbours], circular)
    return np.choose(distances.argmin(0), neighbours), distances.min(0)
