"""The right answers, found slowly and obviously: list each group's cells, then ask NumPy.

Nothing here calls dask_sidr. Its rule classes are used only as records of their arguments.
"""

import datetime
import itertools
import math
import warnings
from contextlib import contextmanager

import numpy as np
import xarray as xr

from dask_sidr import Cycle, Repeat, Rolling, Tiles


@contextmanager
def plain_xarray():
    """xarray without its accelerators, and without NumPy's remarks on empty groups."""
    options = xr.set_options(use_flox=False, use_bottleneck=False, use_numbagg=False)
    with options, warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


def tiles(n, rule, boundary):
    """The cells of each tile, or None where ``boundary="exact"`` must refuse."""
    spans = [range(start, start + rule.size) for start in range(rule.offset, n, rule.stride)]
    real = [[cell for cell in span if 0 <= cell < n] for span in spans]
    whole = [cells for cells in real if len(cells) == rule.size]
    if boundary == "pad":
        return [cells for cells in real if cells]
    if boundary == "exact" and set().union(*real) != set().union(*whole):
        return None
    return whole


def windows(n, rule):
    before = rule.size // 2 if rule.center else rule.size - 1
    spans = [range(j - before, j - before + rule.size) for j in range(n)]
    if rule.wrap:
        return [[cell % n for cell in span] for span in spans]
    return [[cell for cell in span if 0 <= cell < n] for span in spans]


def _index(times):
    return times.to_index().rename("time")


def _steps(times):
    """The position of each time that is not missing, in time order."""
    index = _index(times)
    order = sorted(np.flatnonzero(index.notna()), key=lambda position: index[position])
    return xr.DataArray(order, {"time": index[order]}, "time")


def bins(times, rule):
    steps = _steps(times)
    with plain_xarray():
        grouped = steps.resample(time=rule)
        labels = grouped.count().indexes["time"]
        members = {labels.get_loc(label): group.values.tolist() for label, group in grouped}
    return [members.get(j, []) for j in range(len(labels))]


def stretches(times):
    """For each time, the number of jumps before it: steps of over 1.5 times the lower quartile."""
    pairs = list(itertools.pairwise(times))
    lengths = sorted(later - earlier for earlier, later in pairs if later != earlier)
    numbers = [0]
    for earlier, later in pairs:
        step, day = later - earlier, datetime.timedelta(days=1)
        if step > day and (earlier + day).strftime("%m%d") == "0229" and later.day != 29:
            step -= day
        numbers.append(numbers[-1] + bool(step and step > 1.5 * lengths[(len(lengths) - 1) // 4]))
    return numbers


def cycle(times, rule):
    steps = _steps(times)
    index = _index(steps.time)
    local = xr.DataArray(index.tz_localize(None)) if getattr(index, "tz", None) else steps.time
    parts = getattr(local.dt, rule.part).values.tolist()
    order, reach = steps.values.tolist(), rule.window // 2
    members, stretch = {label: [] for label in sorted(set(parts))}, stretches(index)
    for step, label in enumerate(parts):
        window = range(max(step - reach, 0), min(step + reach + 1, len(order)))
        members[label] += [order[near] for near in window if stretch[near] == stretch[step]]
    return list(members.values())


def groups(array, dim, rule, boundary="exact"):
    """For each output position along ``dim``, the input positions behind it."""
    n = array.sizes[dim]
    if rule is ...:
        return [list(range(n))]
    if isinstance(rule, int | Tiles):
        return tiles(n, Tiles(rule) if isinstance(rule, int) else rule, boundary)
    if isinstance(rule, Rolling):
        return windows(n, rule)
    if isinstance(rule, Repeat):
        return [[j // rule.n] for j in range(n * rule.n)]
    return cycle(array[dim], rule) if isinstance(rule, Cycle) else bins(array[dim], rule)


def _members(array, rules, boundary):
    return [
        groups(array, dim, rules[dim], boundary) if dim in rules else [[i] for i in range(n)]
        for dim, n in array.sizes.items()
    ]


def _box(cells):
    return np.ix_(*(np.array(along, dtype=int) for along in cells))


def each_group(array, rules, boundary, func, new_shape=(), *others):
    """``func`` of each group's cells, as float64. ``others`` are cut up in the same way."""
    members = _members(array, rules, boundary)
    kept = tuple(number for number, dim in enumerate(array.dims) if dim not in rules)
    arrays = [np.asarray(each.values, "f8") for each in (array, *others)]
    result = np.empty(tuple(map(len, members)) + new_shape)
    with plain_xarray():
        for index in np.ndindex(*map(len, members)):
            box = _box(along[j] for along, j in zip(members, index, strict=True))
            result[index] = func(*(values[box].squeeze(kept) for values in arrays))
    return result.squeeze(tuple(n for n, dim in enumerate(array.dims) if rules.get(dim) is ...))


def _needed(array, rules, cells):
    """The default of ``min_count``: every cell that the group has if no end cuts its windows."""
    own = [rules[dim] for dim in array.dims if dim in rules]
    windows = [rule.size for rule in own if isinstance(rule, Rolling)]
    if max(windows, default=0) <= 1:
        return max(windows, default=0)
    lengths = zip(own, cells.shape, strict=True)
    return math.prod(rule.size if isinstance(rule, Rolling) else n for rule, n in lengths)


def reduction(array, rules, boundary, name, skipna=True, min_count=None, **options):
    """One of the reductions that NumPy has a function for."""

    def func(cells):
        least = _needed(array, rules, cells) if min_count is None else min_count
        valid = cells[~np.isnan(cells)]
        if not cells.size or valid.size < least or (not skipna and valid.size < cells.size):
            return np.nan
        if name != "sum" and valid.size <= options.get("ddof", 0):
            return np.nan
        return getattr(np, name)(valid, **options)

    return each_group(array, rules, boundary, func, np.shape(options.get("q", 0)))


def count(array, rules, boundary):
    return each_group(array, rules, boundary, lambda cells: np.sum(~np.isnan(cells)))


def histogram(array, rules, boundary, edges):
    def func(cells):
        return np.histogram(cells[~np.isnan(cells)], edges)[0]

    return each_group(array, rules, boundary, func, (len(edges) - 1,))


def sort(array, rules, boundary):
    longest = math.prod(max(map(len, m), default=0) for m in _members(array, rules, boundary))

    def func(cells):
        return np.append(np.sort(cells, axis=None), [np.nan] * (longest - cells.size))

    return each_group(array, rules, boundary, func, (longest,))


def weighted(array, rules, boundary, name, weights):
    def func(cells, factors):
        valid = ~np.isnan(cells)
        if not cells.size or valid.sum() < _needed(array, rules, cells):
            return np.nan
        total, mass = np.sum(cells[valid] * factors[valid]), np.sum(factors[valid])
        return total if name == "sum" else total / mass if mass else np.nan

    spread = weights.broadcast_like(array).transpose(*array.dims)
    return each_group(array, rules, boundary, func, (), spread)


def _own_members(array, rules, boundary):
    """A cycle's window brings cells to a mean, but each is compared with its own day's."""
    plain = {dim: Cycle(r.part) if isinstance(r, Cycle) else r for dim, r in rules.items()}
    return _members(array, plain, boundary)


def anomaly(array, rules, boundary):
    values = np.asarray(array.values, "f8")
    result = np.full(values.shape, np.nan)
    owns, alls = (itertools.product(*f(array, rules, boundary)) for f in (_own_members, _members))
    with plain_xarray():
        for own, box in zip(map(_box, owns), map(_box, alls), strict=True):
            result[own] = values[own] - np.nanmean(values[box])
    return result


def is_disjoint(array, rules, boundary):
    cells = [list(itertools.chain(*along)) for along in _own_members(array, rules, boundary)]
    return all(len(along) == len(set(along)) for along in cells)


def spells(cells, steps, min_length, max_gap):
    """The first and last index of each run. Cells are neighbours if their steps differ by 1."""
    true, runs, found = (cells != 0) & ~np.isnan(cells), [], []
    for i in np.flatnonzero(true):
        if runs and runs[-1][1] == i - 1 and steps[i] - steps[i - 1] == 1:
            runs[-1][1] = i
        else:
            runs.append([i, i])
    for first, last in (run for run in runs if run[1] - run[0] + 1 >= min_length):
        end = found[-1][1] if found else None
        if found and first - end - 1 <= max_gap and steps[first] - steps[end] == first - end:
            found[-1][1] = last
        else:
            found.append([first, last])
    return found


def measure_runs(stat, min_length, max_gap, cells, steps, labels):
    found = spells(cells, steps, min_length, max_gap)
    if stat in ("start", "end"):
        return labels[found[0][0] if stat == "start" else found[-1][1]] if found else np.nan
    lengths = [last - first + 1 for first, last in found]
    return {"longest": max(lengths, default=0), "count": len(lengths), "total": sum(lengths)}[stat]
