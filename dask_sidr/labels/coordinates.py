"""Computes a result's coordinates along tiles, by averaging, and along repeats, by subdividing.

The *seam* is where longitudes jump by 360 degrees, and a *turn* is 360 degrees.
"""

from collections.abc import Hashable, Sequence
from functools import partial

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr.errors import SidrValueError
from dask_sidr.inspection import first_date, is_longitude
from dask_sidr.labels.metadata import like
from dask_sidr.labels.variables import to_dates, to_spans, transformed
from dask_sidr.planner.axes import Axis
from dask_sidr.rules.rule import Grouping

MAX_LABELS = 200_000_000
"""Limits the labels of a dimension that its rule makes longer, since they are held in memory."""

_GATHER_CELLS = 2**22

Steps = Sequence[tuple[int, Grouping]]
"""The groupings to apply, each with the number of its axis."""


def relabelled(name: Hashable, variable: xr.Variable, groupings: Sequence[Grouping]) -> xr.Variable:
    """Return the input's coordinate ``name``, of numbers or dates, recomputed for a result's grid.

    ``groupings`` says how its dimensions are divided into groups. Values are averaged over tiles,
    longitudes on the circle, and interpolated where cells are repeated. The result is lazy if the
    coordinate is.
    """
    if isinstance(variable.dtype, pd.DatetimeTZDtype):
        # Means are taken in UTC, where no hour is skipped or repeated.
        utc = pd.DatetimeIndex(variable.data).tz_convert(None).to_numpy()
        new = relabelled(name, xr.Variable(variable.dims, utc), groupings).values
        local = pd.DatetimeIndex(new, tz="UTC").tz_convert(variable.dtype.tz)
        return like(variable, variable.dims, local)
    steps = [(variable.dims.index(grouping.dim), grouping) for grouping in groupings]
    lengths = {grouping.dim: grouping.axis.n_out for grouping in groupings}
    for dim, length in lengths.items():
        if length > max(MAX_LABELS, variable.sizes[dim]):
            raise SidrValueError(
                f"the rule would give {dim!r} {length:,} labels, past the limit of "
                f"{MAX_LABELS:,}; ask for fewer positions, or drop the coordinates along it"
            )
    dtype = _label_dtype(variable.dtype, groupings)
    if variable.ndim > 1 and is_longitude(name, variable):
        func, lengths = partial(_on_circle, steps, dtype), {**variable.sizes, **lengths}
    elif is_longitude(name, variable):
        func = partial(_across_seam, steps, dtype)
    elif variable.dtype.kind in "mMO":
        func = partial(_of_times, steps, dtype, first_date(variable))
    else:
        func = partial(_of_numbers, steps, dtype)
    return like(variable, variable.dims, transformed(variable, func, lengths, dtype))


def _label_dtype(dtype: np.dtype, groupings: Sequence[Grouping]) -> np.dtype:
    """Return the dtype that a coordinate of type ``dtype`` has on a result's grid.

    Integers and booleans become float64. Times get microseconds or finer if cells are subdivided.
    """
    if dtype.kind in "mM" and any(grouping.coords == "subdivided" for grouping in groupings):
        return np.promote_types(dtype, f"{dtype.kind}8[us]")
    return np.dtype("f8") if dtype.kind in "biu" else dtype.newbyteorder("=")


def _of_numbers(steps: Steps, dtype: np.dtype, values: np.ndarray) -> np.ndarray:
    """Return a numeric coordinate's values for a result's grid, as ``dtype``.

    ``steps`` pairs each array axis that changes with its groups. Values are averaged over tiles,
    skipping NaN, and then interpolated where cells are repeated.
    """
    # Floats are summed in their own precision, so that labels align with those of coarsen.
    values = values.astype(dtype)
    tiles = [(number, each.axis) for number, each in steps if each.coords == "averaged"]
    if tiles:
        missing = np.isnan(values)
        total, count = np.where(missing, 0, values), (~missing).astype(np.int64)
        for number, axis in tiles:
            total, count = _tile_sums(total, number, axis), _tile_sums(count, number, axis)
        with np.errstate(invalid="ignore"):
            values = total / count
    for number, grouping in steps:
        if grouping.coords == "subdivided":
            values = _subdivided(values, number, grouping.axis)
    return values.astype(dtype, copy=False)


def _tile_sums(values: np.ndarray, number: int, axis: Axis) -> np.ndarray:
    """Return the sum of ``values`` over each tile, along the array axis ``number``.

    A tile is a range of neighbouring cells, and ``axis`` lists them. Tiles may overlap, so their
    cells are gathered a batch at a time, to bound the memory.
    """
    rows = np.moveaxis(values, number, -1)
    sums = np.zeros((*rows.shape[:-1], axis.n_out), values.dtype)
    if not sums.size:
        return np.moveaxis(sums, -1, number)
    within = np.arange(axis.largest)
    batch = max(1, _GATHER_CELLS * axis.n_in // (values.size * axis.largest))
    for lo in range(0, axis.n_out, batch):
        tiles = axis.groups(lo, min(lo + batch, axis.n_out))
        cells = rows.take(tiles.starts[:, None] + within, axis=-1, mode="clip")
        sums[..., lo : lo + batch] = np.where(within < tiles.sizes[:, None], cells, 0).sum(-1)
    return np.moveaxis(sums, -1, number)


def _subdivided(values: np.ndarray, number: int, axis: Axis) -> np.ndarray:
    """Return the coordinate ``values`` of an up-sampled grid: the centres of each cell's parts.

    Cells are cut into equal parts along the array axis ``number``, which gets the length
    ``axis.n_out``. The centres are interpolated linearly, and extrapolated at the ends.
    """
    if axis.n_in < 2:
        return np.repeat(values, axis.n_out, axis=number)
    rows = np.moveaxis(values, number, -1).astype(np.result_type(values, "f8"))
    times = axis.n_out // axis.n_in
    shift, gaps = (2 * np.arange(times) + 1 - times) / (2 * times), np.diff(rows)
    gaps = np.concatenate([gaps[..., :1], gaps, gaps[..., -1:]], axis=-1)[..., None]
    parts = np.where(shift < 0, gaps[..., :-1, :], gaps[..., 1:, :])
    parts *= shift
    parts += rows[..., None]
    return np.moveaxis(parts.reshape(*rows.shape[:-1], axis.n_out), -1, number)


def _of_times(
    steps: Steps, dtype: np.dtype, origin: cftime.datetime | None, values: np.ndarray
) -> np.ndarray:
    """Return a coordinate of dates or durations for a result's coarser or finer grid.

    ``steps`` pairs each array axis that changes with its groups. Values are averaged over tiles,
    and interpolated where cells are repeated. For cftime dates, ``origin`` is any one of them. For
    NumPy's times it is None.
    """
    if origin is not None:
        spans = _of_times(steps, np.dtype("m8[us]"), None, to_spans(values, origin))
        return to_dates(spans, origin)
    values = values.astype(dtype)
    valid = values[~np.isnat(values)]
    start = valid.min() if valid.size else np.zeros((), dtype)
    tick = np.ones((), f"m8[{np.datetime_data(dtype)[0]}]")
    ticks = _of_numbers(steps, np.dtype("f8"), (values - start) / tick)
    # Means are cut to whole ticks, as xarray cuts them.
    tiled = all(grouping.coords == "averaged" for _, grouping in steps)
    return start + (ticks if tiled else ticks.round()).astype(tick.dtype)


def _on_circle(steps: Steps, dtype: np.dtype, degrees: np.ndarray) -> np.ndarray:
    """Return multidimensional longitudes averaged or interpolated to a result's grid.

    They are treated as unit vectors, so a jump of 360 degrees does no harm. ``steps`` pairs each
    array axis that changes with its groups.
    """
    points = np.exp(1j * np.radians(degrees, dtype="f8"))
    angles = np.angle(_of_numbers(steps, points.dtype, points), deg=True)
    return _wrapped(angles, degrees).astype(dtype)


def _wrapped(angles: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """Return ``angles`` in the range that the longitudes ``degrees`` use.

    That range begins at 0, at -180, or at their lowest value if that is further west.
    """
    lowest = np.min(degrees, initial=0, where=np.isfinite(degrees))
    west = 0 if lowest == 0 else min(lowest, -180)
    return (angles - west).round(10) % 360 + west


def seam_turns(degrees: np.ndarray) -> np.ndarray:
    """Return the multiples of 360 degrees that would remove the jumps from 1-d longitudes.

    The result counts whole turns, one number for each longitude, and is NaN where that is missing.
    """
    valid = np.isfinite(degrees)
    known = degrees[valid].astype("f8")
    turns = np.zeros(len(degrees))
    # Numbers that span more than the circle have been unwrapped already, or are not degrees.
    if known.size and np.ptp(known) <= 360:
        turns[valid] = -np.cumsum(np.round(np.diff(known, prepend=known[0]) / 360))
    return np.where(valid, turns, np.nan)


def _across_seam(steps: Steps, dtype: np.dtype, degrees: np.ndarray) -> np.ndarray:
    """Return 1-d longitudes, which may jump by 360 degrees, for a result's coarser or finer grid.

    ``steps`` pairs the array's axis with its groups. Means are those of ``coarsen``, except that a
    group with cells on both sides of such a jump is unwrapped first.
    """
    plain, turns = _of_numbers(steps, dtype, degrees), seam_turns(degrees)
    if not np.nan_to_num(turns).any():
        return plain
    crossing = _of_numbers(steps, turns.dtype, turns) % 1 > 0
    unwrapped = _of_numbers(steps, turns.dtype, degrees + 360 * turns)
    return np.where(crossing, _wrapped(unwrapped, degrees), plain).astype(dtype)
