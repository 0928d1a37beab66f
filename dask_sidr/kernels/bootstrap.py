"""Compares each step of a baseline with the thresholds of the bootstrap (Zhang et al. 2005).

A *replica* is the baseline with one year replaced by another, the *donor*. No replica is built.
Each group is sorted once, from the end that has the quantile. Replacing a year's few values moves
a rank by a few places at most, so most steps lie beyond all the replicas' thresholds. For the
others, the year's values are taken out of the sorted group, and those of a vector of donors are
merged in at once.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dask_sidr.kernels import network, simd, workspace
from dask_sidr.kernels.compiled import inlined_step, loop, read_only, step, u
from dask_sidr.kernels.network import BLOCK, fill_columns, sort_tile
from dask_sidr.kernels.ranks import Wanted, blend, positions, tail
from dask_sidr.kernels.simd import LANES


class Baseline(NamedTuple):
    """The time steps of a baseline, by group of a cycle and by year.

    Attributes
    ----------
    members, member_ptr
        The steps of group ``g`` that lie in year ``y`` of ``n`` are those of ``members`` from
        ``member_ptr[g * n + y]`` to the next entry.
    judged, judged_ptr
        In the same form, the steps that are compared with each threshold.
    places
        The group of each threshold, or a fraction if it is interpolated between two.
    dates, donors
        The number of each step's date within the year, and each year's step at each date. A year
        without that date has the number of all steps there.
    """

    members: np.ndarray
    member_ptr: np.ndarray
    judged: np.ndarray
    judged_ptr: np.ndarray
    places: np.ndarray
    dates: np.ndarray
    donors: np.ndarray

    @property
    def largest(self) -> int:
        """The number of time steps, over all years, in the largest group (such as 1 January)."""
        return int(np.diff(self.member_ptr[:: self.donors.shape[1]]).max())


class _Job(NamedTuple):
    """What is asked of a baseline, and the working memory for ``LANES`` series.

    Attributes
    ----------
    sign, pairs, few_pairs
        Values are multiplied by ``sign``. The network ``pairs`` then sorts the least of a group,
        and ``few_pairs`` all those of one year.
    ranks, weights, method
        Among ``n`` values, the quantile lies between the two ascending ``ranks[n]``, at
        ``weights[n]``.
    most, side
        A year has at most ``most`` steps in a group. A step passes a threshold if it is the greater
        of the two once both are multiplied by ``side``.
    series, donors, by_date
        The values by step and lane; the place there of each date in each year; and the values
        again by lane, date and year. The years are padded to whole vectors.
    cells, tiles, valid
        The places of a group's steps in ``series``, the sorted group, and by lane its number of
        valid values. Two neighbouring groups are kept, here and below, each in the half that its
        parity gives.
    bounds
        A step times ``side`` passes no replica's threshold if it is at most the first, and all of
        them if it is above the second. The third is the group's own threshold.
    rest, n_rest
        A row of -inf and then the first rows of the sorted group without one year, and by lane the
        number of valid values without that year.
    donated
        The sorted values that a vector of donors bring.
    replicas, sizes, firsts
        For one lane and each vector of donors: the replicas' values near the quantile, how many
        valid values each donor brings, and the first rank that any of their thresholds has.
    """

    sign: int
    pairs: np.ndarray
    few_pairs: np.ndarray
    ranks: np.ndarray
    weights: np.ndarray
    method: int
    most: int
    side: int
    series: np.ndarray
    donors: np.ndarray
    by_date: np.ndarray
    cells: np.ndarray
    tiles: np.ndarray
    valid: np.ndarray
    bounds: np.ndarray
    rest: np.ndarray
    n_rest: np.ndarray
    donated: np.ndarray
    sizes: np.ndarray
    replicas: np.ndarray
    firsts: np.ndarray


@inlined_step
def _between(low: float, high: float, weight: float) -> float:
    """Interpolate from ``low`` to ``high`` by ``weight``; if one is NaN, return the other."""
    if math.isnan(low):
        return high
    return low if math.isnan(high) or low == high else (high - low) * weight + low


@inlined_step
def _quantile(job: _Job, tile: np.ndarray, k: int, n: int) -> float:
    """Return the quantile that ``job`` asks for, of the ``n`` values in column ``k`` of ``tile``.

    The column holds them times ``job.sign``, sorted. The result is NaN if ``n`` is 0.
    """
    a, b = tile[u(job.ranks[u(n), 0]), u(k)], tile[u(job.ranks[u(n), 1]), u(k)]
    a, b = (a, b) if job.sign > 0 else (-b, -a)
    return blend(a, b, job.weights[u(n)], job.method) if n else np.nan


@inlined_step
def _span(base: Baseline, g: int, year: int, n_years: int) -> slice:
    """Return the slice of ``base.members`` that lists some years' time steps in group ``g``.

    Those are ``n_years`` consecutive years of the baseline period, from number ``year`` on.
    """
    entry = g * base.donors.shape[1] + year
    return slice(base.member_ptr[u(entry)], base.member_ptr[u(entry + n_years)])


@step
def _sort_group(base: Baseline, job: _Job, g: int) -> None:
    """Sort the baseline values of group ``g`` (such as a day of the year) for 16 series at once.

    The sorted values go to ``job.tiles``. ``job.bounds`` gets each series' quantile, and how far
    replacing one year by another can move that either way.
    """
    steps, half = base.members[_span(base, g, 0, base.donors.shape[1])], g % 2
    tile, cells = job.tiles[half], job.cells[: len(steps)]
    for i in range(u(len(steps))):
        cells[i] = steps[i] * LANES
    fill_columns(job.series, 0, cells, job.sign, tile, 0, job.valid[half])
    sort_tile(tile, LANES, len(steps), job.pairs)
    for k in range(LANES):
        n = job.valid[half, k]
        near, far = job.ranks[n, 0] - job.most, job.ranks[n, 1] + job.most
        a = (tile[u(near), k] if near >= 0 else -np.inf) * job.sign * job.side
        b = (tile[u(far), k] if far < n else np.inf) * job.sign * job.side
        # Where one year may hold all the values, a replica may have no threshold at all.
        job.bounds[half, 0, k] = min(a, b) if n > job.most else -np.inf
        job.bounds[half, 1, k] = max(a, b) if n > job.most else np.inf
        job.bounds[half, 2, k] = _quantile(job, tile, k, n)


@inlined_step
def _leave_out(base: Baseline, job: _Job, g: int, year: int) -> None:
    """Remove one year's values from the sorted group ``g``, for a bootstrap of its quantile.

    The least of the remaining values go to ``job.rest``, for 16 series at once, and ``job.n_rest``
    gets how many valid values each series has left.
    """
    half, steps = u(g % 2), base.members[_span(base, g, year, 1)]
    rest, source, counts = job.rest[half, 1:], job.tiles[half], simd.load(job.valid[half], 0)
    for at in range(0, rest.size, LANES):
        simd.store(rest, at, simd.load(source, at))
    for i in range(len(steps)):
        own = simd.multiply(simd.load(job.series, steps[i] * LANES), float(job.sign))
        counts = simd.tally(counts, simd.is_number(own), -1)
        own = simd.minimum(own, np.inf)  # NaN was sorted as infinity.
        for row in range(len(rest) - 1 - i):
            x, below = simd.load(rest, row * LANES), simd.load(rest, (row + 1) * LANES)
            simd.store(rest, row * LANES, simd.where(x, simd.less(x, own), below))
    simd.store(job.n_rest[half], 0, counts)


@inlined_step
def _last_rank(base: Baseline, job: _Job, g: int, year: int, k: int) -> int:
    """Return the highest rank that a bootstrapped quantile of group ``g`` in series ``k`` can use.

    That holds whichever other year replaces ``year``. `_leave_out` must have taken that year out.
    """
    span = _span(base, g, year, 1)
    return job.ranks[u(job.n_rest[u(g % 2), u(k)] + span.stop - span.start), 1]


@inlined_step
def _replicate(base: Baseline, job: _Job, g: int, year: int, k: int) -> None:
    """Put each year in turn in place of ``year``, and find the values around the new quantile.

    This is for group ``g`` (such as a day of the year) of series ``k``, from which `_leave_out`
    must have taken that year out. The sorted values go to ``job.replicas``.
    """
    steps, half, width = base.members[_span(base, g, year, 1)], u(g % 2), job.donors.shape[1]
    rest, n_rest, cells = job.rest[half, :, u(k)], job.n_rest[half, u(k)], job.cells[: len(steps)]
    for i in range(u(len(steps))):
        cells[i] = (k * len(job.donors) + base.dates[u(steps[i])]) * width
    for v in range(width // LANES):
        fill_columns(job.by_date, v * LANES, cells, job.sign, job.donated, 0, job.sizes[half, v])
        sort_tile(job.donated, LANES, len(steps), job.few_pairs)
        fewest = len(steps)
        for donor in range(LANES):
            fewest = min(fewest, job.sizes[half, v, donor])
        first = job.firsts[half, v] = job.ranks[u(n_rest + fewest), 0]
        for rank in range(first, _last_rank(base, job, g, year, k) + 1):
            # Try each way of sharing the values up to this rank between the donor and the rest.
            least = simd.full_like(rest, rest[u(rank + 1)])
            for i in range(min(len(steps), rank + 1)):
                largest = simd.maximum(simd.load(job.donated, i * LANES), rest[u(rank - i)])
                least = simd.minimum(least, largest)
            simd.store(job.replicas[half, v], rank * LANES, least)


@inlined_step
def _limit(job: _Job, g: int, k: int, v: int, donor: int) -> float:
    """Return the quantile of group ``g`` of series ``k`` after one year was replaced by another.

    The year that was put in is number ``16 * v + donor``. `_replicate` must have prepared the
    values.
    """
    size = job.n_rest[u(g % 2), u(k)] + job.sizes[u(g % 2), u(v), u(donor)]
    return _quantile(job, job.replicas[u(g % 2), u(v)], donor, size)


@inlined_step
def _passed(base: Baseline, job: _Job, place: float, year: int, k: int, value: float) -> int:
    """Return how many bootstrapped thresholds a ``value`` of ``year`` in series ``k`` passes.

    Each threshold is a quantile of the baseline with another year in place of that one,
    interpolated at the fractional group number ``place``. It is worked out only if the value lies
    among those that make it. To pass is to be above, or below if ``job.side`` is -1. The count is
    the number of years or more if a threshold is NaN.
    """
    g, h, n_years = math.floor(place), math.ceil(place), base.donors.shape[1]
    count, x = 0, value * np.float32(job.sign)
    for v in range(job.firsts.shape[1]):
        own = (year // LANES == v) << year % LANES
        before = after = donors = (1 << min(n_years - v * LANES, LANES)) - 1 - own
        for group in (g, h):
            replicas, has_rest = job.replicas[u(group % 2), v], job.n_rest[u(group % 2), u(k)] > 0
            first, last = job.firsts[u(group % 2), v], _last_rank(base, job, group, year, k)
            before &= has_rest * simd.greater(simd.load(replicas, first * LANES), x)
            after &= has_rest * simd.less(simd.load(replicas, last * LANES), x)
        count += simd.count_bits(after if job.sign == job.side else before)
        donors ^= before | after
        while donors:
            others = donors & donors - 1
            donor, donors = simd.count_bits((donors ^ others) - 1), others
            limit = _between(_limit(job, g, k, v, donor), _limit(job, h, k, v, donor), place - g)
            count += value * job.side > limit * job.side if limit == limit else n_years
    return count


@step
def _judge(base: Baseline, job: _Job, j: int, counts: np.ndarray) -> None:
    """Count how many bootstrapped versions of threshold ``j`` each of its time steps passes.

    A threshold is a quantile of the baseline period, such as that for one day of the year, and each
    version has another year in place of the step's own. ``counts`` is series x steps. It gets the
    number of years if the step is missing, or if a version is NaN.
    """
    n_years, place = base.donors.shape[1], base.places[j]
    g, h = math.floor(place), math.ceil(place)
    for year in range(n_years):
        entry, is_left_out = u(j * n_years + year), False
        for k in range(len(counts)):
            none = min(job.bounds[g % 2, 0, k], job.bounds[h % 2, 0, k])
            every, is_ready = max(job.bounds[g % 2, 1, k], job.bounds[h % 2, 1, k]), False
            for i in range(base.judged_ptr[entry], base.judged_ptr[entry + u(1)]):
                at = base.judged[u(i)]
                value = job.series[u(at * LANES + k)]
                x = value * np.float32(job.side)
                count = (n_years - 1) * (x > every) if x == x else n_years
                if (x > none) & (x <= every):
                    for group in range(g, g if is_left_out else h + 1):
                        _leave_out(base, job, group, year)
                    is_left_out, is_late = True, True
                    # The other years alone may sort the step after every replica's quantile.
                    for group in (g, h):
                        row = _last_rank(base, job, group, year, k) + 1
                        is_late &= value * job.sign > job.rest[u(group % 2), u(row), u(k)]
                    count = (n_years - 1) * (job.sign == job.side)
                    if not is_late:
                        for group in range(g, g if is_ready else h + 1):
                            _replicate(base, job, group, year, k)
                        count, is_ready = _passed(base, job, place, year, k, value), True
                counts[u(k), u(at)] = min(count, n_years)


@loop
def _walk(
    values: np.ndarray, base: Baseline, job: _Job, limits: np.ndarray, counts: np.ndarray
) -> None:
    """Compute quantile thresholds and bootstrapped exceedance counts for each column of ``values``.

    This is the compiled loop of `compare`, which describes the results ``limits`` and ``counts``.
    It takes 16 columns (series) at a time, and ``job`` has its settings and scratch arrays.
    """
    for lane in range(0, values.shape[1], LANES):
        ready, width = -1, job.donors.shape[1]
        for at in range(len(values)):
            simd.store(job.series, at * LANES, simd.load_until(values[at], lane, values.shape[1]))
        for date in range(len(job.donors) if len(counts) else 0):
            for d in range(0, width, LANES):
                to = job.by_date[date * width + d :]
                simd.transpose(job.series, job.donors[date, d:], to, job.donors.size)
        for j in range(len(base.places)):
            g, h = math.floor(base.places[j]), math.ceil(base.places[j])
            while ready < h:
                ready += 1
                _sort_group(base, job, ready)
            for k in range(min(len(limits) - lane, LANES)):
                low, high = job.bounds[g % 2, 2, k], job.bounds[h % 2, 2, k]
                limits[lane + k, j] = _between(low, high, base.places[j] - g)
            if len(counts):
                _judge(base, job, j, counts[lane : lane + LANES])


def working_bytes(base: Baseline, itemsize: int) -> int:
    """Return about how many bytes of scratch arrays the bootstrap (`compare`) allocates."""
    by_date = base.donors.size + LANES * len(base.donors)
    rows = 6 + 2 * -(-base.donors.shape[1] // LANES)
    return LANES * itemsize * (len(base.dates) + by_date + rows * (base.largest + BLOCK))


def compare(
    values: np.ndarray,
    base: Baseline,
    wanted: Wanted,
    below: bool,
    limits: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Compute quantile thresholds of a baseline period, and how often its own steps exceed them.

    ``values`` is time steps x series. The results have a row for each series, or no rows if they
    are not wanted. ``limits`` gets the thresholds, such as one for each day of the year.

    ``counts`` gets the bootstrap of Zhang et al. (2005): a step's year is replaced by each other
    year in turn, and the count is how many of the resulting thresholds the step is above, or
    ``below``. It is the number of years if the step is missing, or if one of those thresholds is.
    """
    largest, most = max(base.largest, 1), int(np.diff(base.member_ptr).max())
    sign, length = tail(largest, wanted)
    sizes = np.arange(largest + 1)
    ranks, weights = (each[:, 0] for each in positions(sizes, wanted))
    ranks = (ranks if sign > 0 else sizes[:, None] - 1 - ranks[:, ::-1]).clip(0)
    # Replacing a year can bring a value in from ``most`` rows further on.
    n_blocks, n_sorted, n_few = (-(-n // BLOCK) for n in (largest, length + most, max(most, 1)))
    tile_shape = max(n_blocks, n_sorted) * BLOCK, LANES
    donors = np.pad(base.donors, ((0, 0), (0, -base.donors.shape[1] % LANES)))
    n_vectors = donors.shape[1] // LANES
    job = _Job(
        sign=sign,
        pairs=network.selecting(n_blocks, n_sorted),
        few_pairs=network.selecting(n_few, n_few),
        ranks=ranks.copy(),
        weights=weights.copy(),
        method=wanted.method,
        most=most,
        side=-1 if below else 1,
        # The last row stays missing, for the dates that a donor lacks.
        series=workspace.full([(len(values) + 1) * LANES], np.nan, values.dtype),
        donors=donors.astype(np.int64, order="C") * LANES,
        by_date=workspace.empty([donors.size * LANES], values.dtype),
        cells=np.empty(largest, np.int64),
        tiles=workspace.aligned((2, *tile_shape), values.dtype),
        valid=workspace.aligned((2, LANES), np.int32),
        bounds=np.empty((2, 3, LANES)),
        rest=workspace.aligned((2, length + most + 1, LANES), values.dtype),
        n_rest=workspace.aligned((2, LANES), np.int32),
        donated=workspace.aligned((n_few * BLOCK, LANES), values.dtype),
        replicas=workspace.aligned((2, n_vectors, length, LANES), values.dtype),
        sizes=workspace.aligned((2, n_vectors, LANES), np.int32),
        firsts=np.empty((2, n_vectors), np.int64),
    )
    job.rest[:, 0] = -np.inf
    _walk(values, Baseline(*map(read_only, base)), job, limits, counts)
