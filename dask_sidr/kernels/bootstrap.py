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
from dask_sidr.kernels.compiled import inlined_step, run, step, u
from dask_sidr.kernels.network import BLOCK, sort_tile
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
        """The most steps that a group has."""
        return int(np.diff(self.member_ptr[:: self.donors.shape[1]]).max())


class _Job(NamedTuple):
    """The quantile, and the end of a group at which it lies.

    Values are sorted after they are multiplied by ``sign``, and only the first ``length`` are in
    order. Among ``n`` of them, the quantile lies between the two ``ranks[n]``, at ``weights[n]``.
    A year has at most ``most`` steps in a group. A step passes a threshold if it is the greater of
    the two once both are multiplied by ``side``. The network ``pairs`` sorts a year's steps.
    """

    ranks: np.ndarray
    weights: np.ndarray
    method: int
    sign: int
    length: int
    most: int
    side: int
    pairs: np.ndarray


class _Room(NamedTuple):
    """The working memory for ``LANES`` series.

    Attributes
    ----------
    series, by_date
        The values by step and lane, and the values times ``sign`` by lane, date and year.
    tile, heads, valid
        A group while it is sorted. Then its first rows between a row of -inf and one of inf, and by
        lane its number of valid values. Two neighbouring groups are kept, here and below, each in
        the half that its parity gives.
    bounds
        A step times ``side`` passes no replica's threshold if it is at most the first, and all of
        them if it is above the second. The third is the group's own threshold.
    cells, dates
        The places of some steps in ``series``, and of one year's dates in ``by_date``.
    rest, own
        The heads without one year, and by lane that year's number of valid values.
    ranked, sizes
        The replicas of a group with one year replaced: by rank and donor their values near the
        quantile, and by donor how many valid values it brings.
    spans
        The first and the last rank in ``ranked``, for each vector of donors.
    """

    series: np.ndarray
    by_date: np.ndarray
    tile: np.ndarray
    heads: np.ndarray
    valid: np.ndarray
    bounds: np.ndarray
    cells: np.ndarray
    dates: np.ndarray
    rest: np.ndarray
    own: np.ndarray
    ranked: np.ndarray
    sizes: np.ndarray
    spans: np.ndarray


@inlined_step
def _between(low: float, high: float, weight: float) -> float:
    """Interpolate the thresholds of two groups. If one is missing, the other stands."""
    if math.isnan(low):
        return high
    return low if math.isnan(high) or low == high else (high - low) * weight + low


@step
def _sort_group(base: Baseline, job: _Job, room: _Room, pairs: np.ndarray, g: int) -> None:
    """Sort group ``g`` of every lane, and note its threshold and the bounds of its replicas'."""
    n_years, half = base.donors.shape[1], g % 2
    first, tile, valid = base.member_ptr[g * n_years], room.tile, room.valid[half]
    size = base.member_ptr[(g + 1) * n_years] - first
    for i in range(size):
        room.cells[u(i)] = base.members[u(first + i)] * LANES
    if size:
        simd.gather_valid(room.series, room.cells[:size], 0, tile, LANES, valid, job.sign)
    for i in range(size * LANES, len(tile)):
        tile[u(i)] = np.inf
    sort_tile(tile, LANES, LANES, size, pairs)
    for i in range(0, job.length * LANES, LANES):
        simd.copy(tile, i, room.heads[half], i + LANES)
    for k in range(LANES):
        n = valid[k] = valid[k] if size else 0
        low, high = job.ranks[n, 0], job.ranks[n, 1]
        a, b = tile[u(low * LANES + k)] * job.sign, tile[u(high * LANES + k)] * job.sign
        room.bounds[half, 2, k] = blend(a, b, job.weights[n], job.method) if n else np.nan
        near, far = min(low, high) - job.most, max(low, high) + job.most
        a = (tile[u(near * LANES + k)] if near >= 0 else -np.inf) * job.sign * job.side
        b = (tile[u(far * LANES + k)] if far < n else np.inf) * job.sign * job.side
        # Where one year may hold all the values, a replica may have no threshold at all.
        room.bounds[half, 0, k] = min(a, b) if n > job.most else -np.inf
        room.bounds[half, 1, k] = max(a, b) if n > job.most else np.inf


@inlined_step
def _leave_out(base: Baseline, job: _Job, room: _Room, g: int, year: int) -> None:
    """Take one year's values out of the sorted group ``g`` of every lane, and note their dates."""
    entry, half = g * base.donors.shape[1] + year, u(g % 2)
    start, n = base.member_ptr[u(entry)], _n_steps(base, g, year)
    for i in range(u(n)):
        at = base.members[u(start) + i]
        room.cells[i], room.dates[half, i] = at * LANES, base.dates[u(at)] * room.sizes.shape[1]
    simd.gather_valid(room.series, room.cells[:n], 0, room.tile, LANES, room.own[half], job.sign)
    for i in range(0, room.rest.shape[1], LANES):
        simd.copy(room.heads[half], i, room.rest[half], i)
    for i in range(n):
        simd.remove(room.rest[half], job.length + 1, room.tile, i * LANES)


@inlined_step
def _n_steps(base: Baseline, g: int, year: int) -> int:
    """Return how many steps a year has in group ``g``."""
    entry = g * base.donors.shape[1] + year
    return base.member_ptr[u(entry + 1)] - base.member_ptr[u(entry)]


@inlined_step
def _n_rest(room: _Room, half: int, k: int) -> int:
    """Return how many valid values a lane's group has without the year that is left out."""
    return room.valid[u(half), u(k)] - room.own[u(half), u(k)]


@inlined_step
def _is_late(base: Baseline, job: _Job, room: _Room, g: int, year: int, k: int, x: float) -> bool:
    """Return whether the other years alone put ``x`` after the quantile of every replica."""
    size = u(_n_rest(room, g % 2, k) + _n_steps(base, g, year))
    last = max(job.ranks[size, 0], job.ranks[size, 1])
    return x > room.rest[u(g % 2), u((last + 1) * LANES + k)]


@inlined_step
def _replicate(base: Baseline, job: _Job, room: _Room, g: int, year: int, k: int) -> None:
    """Note the values near the quantile of group ``g``, with each donor in place of ``year``."""
    half, n, n_rest = u(g % 2), _n_steps(base, g, year), _n_rest(room, g % 2, k)
    tile, width, rest = room.tile, room.sizes.shape[1], room.rest[half, k:]
    last = max(job.ranks[u(n_rest + n), 0], job.ranks[u(n_rest + n), 1])
    for i in range(n * LANES, -(-n // BLOCK) * BLOCK * LANES):
        tile[u(i)] = np.inf
    for d in range(0, width, LANES):
        shift, sizes = k * len(base.donors) * width + d, room.sizes[half, d:]
        simd.gather_valid(room.by_date, room.dates[half, :n], shift, tile, LANES, sizes, 1)
        sort_tile(tile, LANES, LANES, n, job.pairs)
        fewest = n
        while fewest and simd.less(tile, (fewest - 1) * LANES, np.inf) != (1 << LANES) - 1:
            fewest -= 1
        first = min(job.ranks[u(n_rest + fewest), 0], job.ranks[u(n_rest + fewest), 1])
        room.spans[half, u(d // LANES), 0], room.spans[half, u(d // LANES), 1] = first, last
        for rank in range(first, last + 1):
            simd.merged_at(tile, min(n, rank + 1), rest, rank, room.ranked[half], rank * width + d)


@inlined_step
def _limit(job: _Job, room: _Room, half: int, k: int, donor: int) -> float:
    """Return the threshold of one donor's replica."""
    size, width = u(_n_rest(room, half, k) + room.sizes[u(half), u(donor)]), room.sizes.shape[1]
    a = room.ranked[u(half), u(job.ranks[size, 0] * width + donor)] * job.sign
    b = room.ranked[u(half), u(job.ranks[size, 1] * width + donor)] * job.sign
    return blend(a, b, job.weights[size], job.method) if size else np.nan


@inlined_step
def _passed(
    job: _Job, room: _Room, place: float, year: int, n_years: int, k: int, value: float
) -> int:
    """Return how many replicas' thresholds a value passes, or ``n_years`` or more if one has none.

    A threshold is worked out only if the value lies among those that it may be made of.
    """
    g, h, width = math.floor(place), math.ceil(place), room.sizes.shape[1]
    count, x = 0, value if job.sign > 0 else -value
    for d in range(0, n_years, LANES):
        donors = ((1 << min(n_years - d, LANES)) - 1) ^ ((d <= year < d + LANES) << year % LANES)
        before = after = donors
        for half in (u(g % 2), u(h % 2)):
            ranked, has_rest = room.ranked[half], _n_rest(room, half, k) > 0
            before &= has_rest * simd.greater(
                ranked, room.spans[half, u(d // LANES), 0] * width + d, x
            )
            after &= has_rest * simd.less(ranked, room.spans[half, u(d // LANES), 1] * width + d, x)
        count += simd.count_bits(after if job.sign == job.side else before)
        donors ^= before | after
        while donors:
            others = donors & donors - 1
            donor, donors = d + simd.count_bits((donors ^ others) - 1), others
            low, high = _limit(job, room, g % 2, k, donor), _limit(job, room, h % 2, k, donor)
            limit = _between(low, high, place - g) * job.side
            count += value * job.side > limit if limit == limit else n_years
    return count


@step
def _judge(base: Baseline, job: _Job, room: _Room, j: int, lane: int, counts: np.ndarray) -> None:
    """Count how many replicas' thresholds each step of threshold ``j`` passes, from ``lane`` on."""
    n_years, place = base.donors.shape[1], base.places[j]
    g, h = math.floor(place), math.ceil(place)
    for year in range(n_years):
        entry, is_left_out = u(j * n_years + year), False
        for k in range(min(LANES, len(counts) - lane)):
            none = min(room.bounds[g % 2, 0, k], room.bounds[h % 2, 0, k])
            every, is_ready = max(room.bounds[g % 2, 1, k], room.bounds[h % 2, 1, k]), False
            for i in range(base.judged_ptr[entry], base.judged_ptr[entry + u(1)]):
                at = base.judged[u(i)]
                value = room.series[u(at * LANES + k)]
                x = value * np.float32(job.side)
                count = (n_years - 1) * (x > every) if x == x else n_years
                if (x > none) & (x <= every):
                    for group in range(g, g if is_left_out else h + 1):
                        _leave_out(base, job, room, group, year)
                    is_left_out, is_late, signed = True, True, value * np.float32(job.sign)
                    for group in (g, h):
                        is_late &= _is_late(base, job, room, group, year, k, signed)
                    count = (n_years - 1) * (job.sign == job.side)
                    if not is_late:
                        for group in range(g, g if is_ready else h + 1):
                            _replicate(base, job, room, group, year, k)
                        count, is_ready = _passed(job, room, place, year, n_years, k, value), True
                counts[u(lane + k), u(at)] = min(count, n_years)


def _walk(
    values: np.ndarray,
    base: Baseline,
    job: _Job,
    room: _Room,
    pairs: np.ndarray,
    limits: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Fill whichever of ``limits`` and ``counts`` has a row for each series (compiled)."""
    n_steps, n_lanes = values.shape
    for lane in range(0, n_lanes, LANES):
        taken, ready = min(LANES, n_lanes - lane), -1
        for at in range(n_steps):
            for k in range(u(taken)):
                room.series[u(at * LANES) + k] = values[at, u(lane) + k]
        for date in range(len(base.donors) if len(counts) else 0):
            for k in range(taken):
                to = (k * len(base.donors) + date) * room.sizes.shape[1]
                for year in range(u(base.donors.shape[1])):
                    x = room.series[u(base.donors[u(date), year] * LANES + k)]
                    room.by_date[u(to) + year] = x * np.float32(job.sign)
        for j in range(len(base.places)):
            g, h = math.floor(base.places[j]), math.ceil(base.places[j])
            while ready < h:
                ready += 1
                _sort_group(base, job, room, pairs, ready)
            for k in range(taken if len(limits) else 0):
                low, high = room.bounds[g % 2, 2, k], room.bounds[h % 2, 2, k]
                limits[lane + k, j] = _between(low, high, base.places[j] - g)
            if len(counts):
                _judge(base, job, room, j, lane, counts)


def working_bytes(base: Baseline, itemsize: int) -> int:
    """Return about how much memory `compare` takes besides its arguments."""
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
    """Write the thresholds of each series to ``limits``, and its exceedances to ``counts``.

    ``values`` has a column for each series, and the two results have a row for each, or no rows if
    they are not wanted. A step's count is the number of replicas whose threshold it is above, or
    ``below``. It is the number of years if the step is missing, or if a replica has no threshold.
    """
    largest, most = max(base.largest, 1), int(np.diff(base.member_ptr).max())
    sign, length = tail(largest, wanted)
    sizes = np.arange(largest + 1)
    ranks, weights = (each[:, 0].copy() for each in positions(sizes, wanted))
    ranks = (ranks if sign > 0 else sizes[:, None] - 1 - ranks).clip(0)
    n_blocks, side = max(-(-most // BLOCK), 1), -1 if below else 1
    few_pairs = network.selecting(n_blocks, n_blocks)
    job = _Job(ranks, weights, wanted.method, sign, length + most, most, side, few_pairs)
    depth = -(-max(largest, job.length) // BLOCK) * BLOCK
    n_dates, n_years = base.donors.shape
    width = -(-n_years // LANES) * LANES
    room = _Room(
        # The last row stays missing, for the dates that a donor lacks.
        workspace.full([(len(values) + 1) * LANES], np.nan, values.dtype),
        workspace.full([LANES * n_dates * width], 0, values.dtype),
        workspace.aligned(depth * LANES, values.dtype),
        np.full((2, (job.length + 2) * LANES), -np.inf, values.dtype),
        np.empty((2, LANES), np.int32),
        np.empty((2, 3, LANES)),
        np.empty(largest, np.int64),
        np.empty((2, most), np.int64),
        workspace.aligned(2 * (job.length + 2) * LANES, values.dtype).reshape(2, -1),
        np.empty((2, LANES), np.int32),
        workspace.aligned(2 * job.length * width, values.dtype).reshape(2, -1),
        workspace.aligned(2 * width, np.int32).reshape(2, -1),
        np.empty((2, width // LANES, 2), np.int64),
    )
    room.heads[:, -LANES:] = np.inf
    pairs = network.selecting(-(-largest // BLOCK), -(-job.length // BLOCK))
    # Arrays that were sent to a worker may be read-only, which would compile the loop anew.
    run(_walk, values, Baseline(*map(np.array, base)), job, room, pairs, limits, counts)
