"""Spreads a statistic of groups back over the input's cells, for ``expand``.

Nothing of the input's size is built. The result selects from the statistic through one `Lookup` for
each dimension, which gives every cell's position in the statistic.
"""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.graph.lookups import Lookup, expand_array
from dask_sidr.graph.wide_lookups import paced_by_input
from dask_sidr.inspection import Labelled, bounds_owners, is_longitude
from dask_sidr.labels.frame import Frame
from dask_sidr.labels.matching import in_region, no_match
from dask_sidr.labels.metadata import result_encoding
from dask_sidr.labels.reshaping import joined, unmerged
from dask_sidr.labels.variables import bare
from dask_sidr.planner.budget import Budget
from dask_sidr.rules.alignment import Positions, matched
from dask_sidr.rules.intervals import period_of
from dask_sidr.rules.rule import Grouping, Groupings, flat_dims

_CALENDARS = {"gregorian": "standard", "proleptic_gregorian": "standard", "julian": "standard"}
_CYCLE_KEYS = ("cycle_calendar", "cycle_leap")
# The shortest year of any calendar.
_YEAR = pd.Timedelta(days=360)


def expanded(obj: Labelled, groupings: Groupings, stat: object, budget: Budget) -> Labelled:
    """Return ``stat`` on the grid of ``obj``, so that each cell has the value of its group.

    The result is lazy, and is a DataArray or a Dataset, as ``stat`` is.
    """
    if not isinstance(stat, Labelled):
        raise SidrTypeError(
            f"expand takes a DataArray or Dataset with one value for each group, not "
            f"{checks.shown(stat)}; pass a result of this query, such as its mean()"
        )
    for grouping in groupings.values():
        _check_lone_period(stat, grouping)
    frame = Frame.unchanged(obj, groupings)
    labels = Frame.grouped(obj, groupings).coords

    def spread(name: Hashable, array: xr.DataArray) -> xr.DataArray:
        """Return one variable of the statistic on the dimensions of its input variable."""
        own = frame.inputs.get(obj.name if isinstance(obj, xr.DataArray) else name)
        dims = own.dims if own is not None else _grid_dims(frame, groupings, array)
        return _expanded(obj, dims, groupings, labels, array, budget)

    if isinstance(stat, xr.DataArray):
        return spread(stat.name, stat)
    # Bounds and grid mappings are no statistics, and those of the input are still true.
    passed = {name: obj[name] for name in stat.data_vars if name in frame.others}
    owners = {name: owner for name, owner in bounds_owners(stat).items() if owner in stat.coords}
    arrays = {
        name: passed[name] if name in passed else spread(name, array)
        for name, array in stat.data_vars.items()
        if name in passed or name not in owners
    }
    result = xr.Dataset(arrays, attrs=(obj if isinstance(obj, xr.Dataset) else stat).attrs)
    # The statistic's own bounds stay true only for the coordinates that it alone brings.
    brought = result.coords.keys() - obj.coords.keys()
    return result.assign({n: stat.variables[n] for n in stat.data_vars if owners.get(n) in brought})


def _grid_dims(frame: Frame, groupings: Groupings, stat: xr.DataArray) -> list[Hashable]:
    """Return the dimensions to spread a statistic over if no input variable has its name.

    They are the grouped ones and the statistic's own, in the order of the Dataset's widest
    variable.
    """
    widest = sorted(frame.inputs.values(), key=lambda variable: -variable.ndim)
    ordered = dict.fromkeys(
        [*(dim for variable in widest for dim in variable.dims), *frame.obj.dims]
    )
    return [dim for dim in ordered if dim in groupings or dim in stat.dims]


def _expanded(
    obj: Labelled,
    dims: Sequence[Hashable],
    groupings: Groupings,
    labels: Mapping[Hashable, xr.Variable],
    stat: xr.DataArray,
    budget: Budget,
) -> xr.DataArray:
    """Return one array ``stat`` spread over the dimensions ``dims`` of ``obj``.

    ``labels`` holds the coordinates that a result of these groupings would have. Dimensions that
    only the statistic has, such as ``quantile``, come last.
    """
    checks.unwrapped("the statistic", stat.variable)
    if not isinstance(stat.dtype, np.dtype) or stat.dtype.kind not in "biufcmM":
        raise SidrTypeError(
            f"expand takes numbers, dates or durations, not {stat.dtype}; convert them"
        )
    for grouping in groupings.values():
        for dim, own in grouping.labels.items():
            theirs = stat.coords[dim].attrs if dim in stat.coords else {}
            check_days("the statistic", own.attrs, theirs)
        if len(grouping.labels) > 1:
            stat = _with_parts_joined(stat, grouping)
    outer = [g.dim for g in groupings.values() if not set(g.merged).isdisjoint(dims)]
    flat = flat_dims(dict.fromkeys([*dims, *outer]), groupings.values())
    found = _positions(obj, flat, groupings, labels, stat)
    lookups = [_lookup(obj.sizes[dim], dim, groupings.get(dim), stat, found) for dim in flat]
    used = {stat.dims[each.axis] for each in lookups if each.axis is not None}
    added = [dim for dim in stat.dims if dim not in used]
    for dim in (dim for dim in added if dim in dims or (dim in obj.coords and obj[dim].ndim)):
        raise SidrValueError(
            f"the statistic has the dimension {dim!r}, which the groups do not; pass one value "
            "for each group, or rename that dimension"
        )
    lookups += [Lookup(stat.sizes[dim], stat.dims.index(dim)) for dim in added]
    data = expand_array(bare(stat.variable, budget), lookups, budget)
    cells = obj if isinstance(obj, xr.DataArray) else obj.get(stat.name)
    if added and cells is not None and list(cells.dims) == flat:
        data = paced_by_input(data, bare(cells.variable, budget), budget)
    variable = unmerged(xr.Variable([*flat, *added], data), groupings, obj.sizes)
    variable = variable.transpose(*dims, ...)
    variable.attrs, variable.encoding = stat.attrs, result_encoding(stat.variable, data.dtype)
    grid = obj.coords.to_dataset()
    grid = grid.drop_dims([dim for dim in grid.dims if dim in added or dim not in variable.dims])
    extra = {n: c.variable for n, c in stat.coords.items() if c.dims and set(c.dims) <= set(added)}
    coords = grid.drop_vars([*extra, *added], errors="ignore").assign_coords(extra).coords
    result = xr.DataArray(variable, coords)
    result.name, result.encoding = stat.name, variable.encoding
    return result


def _with_parts_joined(stat: xr.DataArray, grouping: Grouping) -> xr.DataArray:
    """Return the statistic of a two-part cycle, such as month by hour, along one dimension.

    That dimension has the first part's name, and one position for each of the grouping's groups.
    """
    parts = tuple(grouping.labels)
    if not set(parts) <= set(stat.indexes):
        raise SidrValueError(
            f"the statistic needs labelled dimensions {checks.listed(parts)}, along which the "
            f"groups of {grouping.dim!r} lie; compute it with the same rule"
        )
    stat = stat.reindex({dim: labels.values for dim, labels in grouping.labels.items()})
    coords = {n: c.variable for n, c in stat.coords.items() if set(c.dims).isdisjoint(parts)}
    return xr.DataArray(joined(stat.variable, parts), coords, name=stat.name, attrs=stat.attrs)


def _positions(
    obj: Labelled,
    dims: Sequence[Hashable],
    groupings: Groupings,
    labels: Mapping[Hashable, xr.Variable],
    stat: xr.DataArray,
) -> Positions:
    """Return, by dimension, where each group or ungrouped cell lies in the statistic, or -1.

    A dimension is left out if the positions are the same in both. Raise if the statistic is not of
    these groups.
    """
    sizes = {dim: obj.sizes[dim] for dim in dims if dim not in groupings}
    grouped = [groupings[d] for d in dims if d in groupings and groupings[d].dimension != "dropped"]
    for grouping in grouped:
        if grouping.out_dim not in stat.dims:
            raise SidrValueError(
                f"the statistic lacks the dimension {grouping.out_dim!r}, along which the groups "
                f"of {grouping.dim!r} lie; it has {checks.listed(stat.dims)}. Compute it with the "
                "same rule, or rename one"
            )
        sizes[grouping.out_dim] = grouping.stretch_to or grouping.axis.n_out
    # A coordinate that also spans a grouped dimension is not in the result, but still places cells.
    relabelled = {grouping.dim for grouping in grouped if grouping.out_dim == grouping.dim}
    placing = {
        name: coordinate
        for name, coordinate in obj.coords.variables.items()
        if coordinate.ndim > 1 and relabelled.isdisjoint(coordinate.dims)
    }
    positions = matched("the statistic", stat, {**placing, **labels}, sizes)
    for grouping in grouped:
        dim = grouping.out_dim
        if dim not in positions or dim not in stat.indexes or dim not in labels:
            continue
        ours = grouping.labels.get(dim, labels[dim]).to_index()
        if grouping.dimension == "kept" and not is_longitude(dim, labels[dim]):
            _check_frequency(dim, ours, stat.indexes[dim], positions[dim], obj.indexes[dim])
        elif stat[dim].attrs.get("cycle_leap") == "interpolate" and 366 not in stat.indexes[dim]:
            # Days that were not stretched end on the year's last day, which is then day 366 too.
            positions[dim][ours == 366] = stat.indexes[dim].get_indexer([365])
    return positions


def check_days(what: str, ours: Mapping[Hashable, str], theirs: Mapping[Hashable, str]) -> None:
    """Refuse ``what`` if its labels' attributes number days of the year unlike the rule's."""
    recorded = all(key in attrs for key in _CYCLE_KEYS for attrs in (ours, theirs))
    if recorded and _numbering(ours) != _numbering(theirs):
        said, due = (
            f"leap={attrs['cycle_leap']!r} in the {attrs['cycle_calendar']} calendar"
            for attrs in (theirs, ours)
        )
        raise SidrValueError(
            f"{what} numbers its days by {said}, and this query by {due}, so one number "
            "means different dates; give both cycles the same leap. If the calendars differ, "
            "pass leap='date' to both, or call convert_calendar on one record first"
        )


def _numbering(attrs: Mapping[Hashable, str]) -> str:
    """Return the calendar whose days of the year a ``dayofyear`` coordinate's numbers follow."""
    calendar = attrs["cycle_calendar"]
    if attrs["cycle_leap"] == "date" and calendar != "360_day":
        return "all_leap"
    return _CALENDARS.get(calendar, calendar)


def _check_frequency(
    dim: Hashable, ours: pd.Index, theirs: pd.Index, found: np.ndarray, cells: pd.Index
) -> None:
    """Refuse a statistic of longer or shorter bins than ours, some of which share our labels.

    ``found`` has the position of each of our labels among theirs, or -1. ``cells`` has the labels
    of the input.
    """
    if not (found >= 0).any() or not ours.is_monotonic_increasing:
        return
    step = ours.freq if isinstance(ours, pd.DatetimeIndex) else None
    spare = theirs[np.setdiff1d(np.arange(len(theirs)), found)]
    # A bin may be labelled by either of its ends, so the input's own labels show how far it goes.
    low, high = min(ours[0], cells.min()), max(ours[-1], cells.max())
    shorter = ((spare > low) & (spare < high)).any()
    neighbours = ((found[1:] >= 0) & (found[:-1] >= 0)).any()
    if not neighbours and step is not None:
        neighbours = theirs.isin([ours[0] - step, ours[-1] + step]).any()
    # Only among several of our groups, or of theirs at a known step, can a longer one be told.
    telling = len(ours) > 1 or (step is not None and len(theirs) > 1)
    longer = telling and not neighbours and not _is_one_of_our_bins(ours, theirs)
    if shorter or longer:
        raise SidrValueError(
            f"the statistic seems to be of {'shorter' if shorter else 'longer'} groups along "
            f"{dim!r} than the rule's; expand it with the rule that made it. If it is a selection "
            "from a result of this rule, reindex it to that result's labels"
        )


def _is_one_of_our_bins(ours: pd.Index, theirs: pd.Index) -> bool:
    """Return whether a statistic's labels ``theirs`` may be a single one of the bins ``ours``.

    A lone label may if it records our frequency. If it records none, it is trusted only for bins of
    a year or more, since the statistic of a year could otherwise pass for that of its January.
    """
    if len(theirs) > 1 or not isinstance(ours, pd.DatetimeIndex | xr.CFTimeIndex):
        return False
    if theirs.freq is not None:
        return bool(theirs.freq == ours.freq)
    return bool(ours[1] - ours[0] >= _YEAR)


def _check_lone_period(stat: Labelled, grouping: Grouping) -> None:
    """Refuse a statistic with one time label if it covers more than one bin of a year or longer.

    A 30-year normal can have the label of its first year, so its metadata must tell: its bounds,
    the middle of them that ``sidr.open`` noted, or else CF's marks of a climatology.
    """
    dim, labels = grouping.dim, grouping.labels.get(grouping.out_dim)
    if labels is None or labels.size < 2 or stat.sizes.get(dim) != 1:
        return
    ours = labels.to_index()
    if not isinstance(ours, pd.DatetimeIndex | xr.CFTimeIndex) or ours[1] - ours[0] < _YEAR:
        return
    period = period_of(stat, dim)
    if period is None and _is_climatology(stat, dim):
        period = 2 * _YEAR
    # Years differ in length, and the steps at a bin's ends may hang over it.
    if period is not None and period > 1.1 * (ours[1] - ours[0]):
        raise SidrValueError(
            f"the statistic has one label along {dim!r}, and its bounds or attributes say that it "
            "covers more than one of the rule's bins. To give every step its value, drop that "
            f"dimension with squeeze({dim!r}, drop=True) and expand with the rule ... for {dim!r}"
        )


def _is_climatology(stat: Labelled, dim: Hashable) -> bool:
    """Return whether CF attributes say that a statistic was taken over several years."""
    arrays = [stat] if isinstance(stat, xr.DataArray) else stat.data_vars.values()
    over_years = any("over years" in str(array.attrs.get("cell_methods")) for array in arrays)
    return over_years or "climatology" in {*stat[dim].attrs, *stat[dim].encoding}


def _lookup(
    length: int, dim: Hashable, grouping: Grouping | None, stat: xr.DataArray, found: Positions
) -> Lookup:
    """Return where in the statistic each of the ``length`` cells along ``dim`` finds its value.

    ``found`` has the statistic's positions of the groups, and of the cells of other dimensions.
    """
    if grouping is None and dim in stat.dims:
        return Lookup(length, stat.dims.index(dim), found.get(dim))
    if grouping is None or grouping.dimension == "dropped":
        return Lookup(length)
    name, owners = grouping.out_dim, grouping.owners()
    if name in found:
        owners = np.append(found[name], -1)[owners]
    return Lookup(len(owners), stat.dims.index(name), owners)


def baseline_cells(obj: Labelled, baseline: object) -> dict[Hashable, np.ndarray]:
    """Return the ascending positions that an anomaly's baseline selects, by dimension.

    ``baseline`` maps dimensions or 1-d coordinates to labels or slices. None gives an empty dict.
    """
    if baseline is None:
        return {}
    if not isinstance(baseline, Mapping):
        raise SidrTypeError(
            f"baseline is {checks.shown(baseline)}, but a region maps dimensions to labels or "
            "slices; write it like {'time': slice('1961', '1990')}"
        )
    cells: dict[Hashable, np.ndarray] = {}
    for name, label in baseline.items():
        if name not in obj.sizes and (name not in obj.coords or obj[name].ndim != 1):
            raise SidrValueError(
                f"baseline names {name!r}{checks.suggestion(name, obj.sizes)}, which is not a "
                f"dimension of the input; choose from {checks.listed(obj.sizes)}"
            )
        (dim,) = obj[name].dims
        labels = obj[name].to_index() if name in obj.coords else obj.sizes[dim]
        found = np.unique(in_region(labels, label))
        cells[dim] = np.intersect1d(cells.get(dim, found), found)
        if not cells[dim].size:
            raise no_match("baseline", name, label, labels, "input")
    return cells
