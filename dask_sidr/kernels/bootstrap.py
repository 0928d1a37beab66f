"""Compares each step of a baseline with the thresholds of the bootstrap (Zhang et al. 2005).

A *replica* is the baseline with one year replaced by another, the *donor*. No replica is built.
Each group is sorted once, from the end that has the quantile. Replacing a year's few values moves
a rank by a few places at most, so most steps lie beyond all the replicas' thresholds. For the
others, counting the values below the step settles most replicas. Only for those that remain are the
year's values taken out of the sorted group, and the donor's merged in.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dask_sidr.kernels import network, workspace
from dask_sidr.kernels.compiled import inlined_step, run, step, u
from dask_sidr.kernels.network import BLOCK, sort_tile
from dask_sidr.kernels.ranks import Wanted, blend, positions, tail
from dask_sidr.kernels.simd import LANES, at_most, count_bits, gather_valid, greater, less

# A bit for each donor of a vector, and how many such fields a tally has in its 64 bits.
_EVERY, _LEVELS = (1 << LANES) - 1, 64 // LANES
_EACH_LEVEL = sum(1 << LANES * level for level in range(_LEVELS))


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
    the two once both are multiplied by ``side``.
    """

    ranks: np.ndarray
    weights: np.ndarray
    method: int
    sign: int
    length: int
    most: int
    side: int


class _Room(NamedTuple):
    """The working memory for ``LANES`` series.

    Attributes
    ----------
    series, by_date
        The values by step and lane, and the values times ``sign`` by lane, date and year.
    tile, heads, valid
        A group while it is sorted. Then by lane its first values, and its number of valid ones.
        Two neighbouring groups are kept, here and below, each in the half that its parity gives.
    bounds
        A step times ``side`` passes no replica's threshold if it is at most the first, and all of
        them if it is above the second. The third is the group's own threshold.
    cells, rest, few
        Places of a group's values, a sorted group without one year, and a few sorted values.
    sure
        For each vector of donors, a bit where a step surely sorts before the replica's threshold,
        and one where it surely sorts after it.
    unsure, limits
        The other donors, and their replicas' thresholds.
    """

    series: np.ndarray
    by_date: np.ndarray
    tile: np.ndarray
    heads: np.ndarray
    valid: np.ndarray
    bounds: np.ndarray
    cells: np.ndarray
    rest: np.ndarray
    few: np.ndarray
    sure: np.ndarray
    unsure: np.ndarray
    limits: np.ndarray


@inlined_step
def _insert(ordered: np.ndarray, n: int, x: float) -> None:
    """Add ``x`` to the first ``n`` values of an ascending array."""
    while n and ordered[u(n - 1)] > x:
        ordered[u(n)] = ordered[u(n - 1)]
        n -= 1
    ordered[u(n)] = x


@inlined_step
def _merged_at(many: np.ndarray, few: np.ndarray, n_few: int, rank: int) -> float:
    """Return the value of this rank among two ascending arrays, of which ``few`` has ``n_few``."""
    found = many[u(rank)]
    for i in range(min(n_few, rank + 1)):
        found = min(found, few[u(i)] if i == rank else max(few[u(i)], many[u(rank - i - 1)]))
    return found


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
        gather_valid(room.series, room.cells[:size], 0, tile, LANES, valid, job.sign)
    for i in range(size * LANES, len(tile)):
        tile[u(i)] = np.inf
    sort_tile(tile, LANES, LANES, size, pairs)
    for k in range(LANES):
        n = valid[k] = valid[k] if size else 0
        for i in range(u(job.length)):
            room.heads[half, k, i] = tile[i * u(LANES) + u(k)]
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
def _tallied(tally: int, bits: int) -> int:
    """Add 1 to a tally for each donor that has a bit.

    A tally has ``_LEVELS`` fields of a bit for each donor, which is set from a count of 1, of 2,
    and so on.
    """
    return tally | ((tally << LANES | _EVERY) & bits * _EACH_LEVEL)


@inlined_step
def _at_least(tally: int, count: int, unknown: int) -> int:
    """Return a bit for each donor whose tally reaches ``count``.

    A tally stops at ``_LEVELS``. For a higher count, a full tally takes its bit from ``unknown``.
    """
    bits = tally >> LANES * (min(max(count, 1), _LEVELS) - 1) & _EVERY
    return _EVERY if count <= 0 else bits if count <= _LEVELS else bits & unknown


@inlined_step
def _count(base: Baseline, job: _Job, room: _Room, g: int, year: int, k: int, x: float) -> None:
    """Clear the bits in ``room.sure`` that do not hold for ``x`` in the replicas of group ``g``.

    They hold if ``x`` lies beyond both of the values that the quantile lies between.
    """
    entry, half, sign = g * base.donors.shape[1] + year, u(g % 2), np.float32(job.sign)
    start, stop = base.member_ptr[u(entry)], base.member_ptr[u(entry + 1)]
    n_rest, before, upto = room.valid[half, u(k)], 0, 0
    head = room.heads[half, u(k)]
    for i in range(0, len(head), LANES):
        before += count_bits(less(head, i, x))
        upto += count_bits(at_most(head, i, x))
    for i in range(start, stop):
        value = room.series[u(base.members[u(i)] * LANES + k)] * sign
        room.cells[u(i - start)] = base.dates[u(base.members[u(i)])]
        n_rest, before, upto = n_rest - (value == value), before - (value < x), upto - (value <= x)
    low, high = job.ranks[u(n_rest + stop - start), 0], job.ranks[u(n_rest + stop - start), 1]
    n_vectors, has_rest = len(room.sure), _EVERY * (n_rest > 0)
    for v in range(n_vectors):
        early = not_late = 0
        for i in range(u(stop - start)):
            at = ((k * len(base.donors) + room.cells[i]) * n_vectors + v) * LANES
            early = _tallied(early, less(room.by_date, at, x))
            # A missing value lowers the quantile's rank by one at most.
            not_late = _tallied(not_late, greater(room.by_date, at, x) ^ _EVERY)
        room.sure[u(v), 0] &= has_rest & ~_at_least(not_late, min(low, high) + 1 - upto, _EVERY)
        room.sure[u(v), 1] &= has_rest & _at_least(early, max(low, high) + 1 - before, 0)


@inlined_step
def _merge(base: Baseline, job: _Job, room: _Room, g: int, year: int, k: int, n: int) -> None:
    """Note the threshold of group ``g`` with each of ``n`` unsure donors in place of ``year``."""
    entry, half, sign = g * base.donors.shape[1] + year, u(g % 2), np.float32(job.sign)
    start, stop = base.member_ptr[u(entry)], base.member_ptr[u(entry + 1)]
    rest, few, head = room.rest, room.few, room.heads[half, u(k)]
    n_rest, n_few, dropped = room.valid[half, u(k)], 0, 0
    for i in range(start, stop):
        x = room.series[u(base.members[u(i)] * LANES + k)] * sign
        n_rest -= x == x
        if x <= head[u(job.length - 1)]:
            _insert(few, n_few, x)
            n_few += 1
        date = k * len(base.donors) + base.dates[u(base.members[u(i)])]
        room.cells[u(i - start)] = date * len(room.sure) * LANES
    few[u(n_few)] = np.nan
    for i in range(job.length):
        x = rest[u(i - dropped)] = head[u(i)]
        dropped += x == few[u(dropped)]
    # No value beyond this one can be among the two that a replica's quantile lies between.
    cut = rest[u(max(job.ranks[n_rest + stop - start, 0], job.ranks[n_rest + stop - start, 1]))]
    for d in range(u(n)):
        size, n_few = n_rest, 0
        for i in range(u(stop - start)):
            x = room.by_date[u(room.cells[i] + room.unsure[d])]
            size += x == x
            if x < cut:
                _insert(few, n_few, x)
                n_few += 1
        a = _merged_at(rest, few, n_few, job.ranks[u(size), 0]) * job.sign
        b = _merged_at(rest, few, n_few, job.ranks[u(size), 1]) * job.sign
        room.limits[half, d] = blend(a, b, job.weights[u(size)], job.method) if size else np.nan


@inlined_step
def _settle(
    base: Baseline, job: _Job, room: _Room, g: int, h: int, year: int, k: int, x: float, steps: int
) -> tuple[int, int]:
    """Return in how many replicas ``x`` surely passes groups ``g`` to ``h``, and how many are
    unsure. Note the thresholds of those.

    If ``x`` is one of several ``steps`` of its year, all are unsure, and the steps share them.
    """
    passed = n_unsure = 0
    for v in range(u(len(room.sure))):
        room.sure[v, 0] = room.sure[v, 1] = _EVERY * (steps == 1)
    for group in range(g, h + 1 if steps == 1 else g):
        _count(base, job, room, group, year, k, x if job.sign > 0 else -x)
    for v in range(len(room.sure)):
        donors = (1 << min(base.donors.shape[1] - v * LANES, LANES)) - 1
        donors ^= (year // LANES == v) << year % LANES
        passed += count_bits(donors & room.sure[v, int(job.sign == job.side)])
        donors &= ~(room.sure[v, 0] | room.sure[v, 1])
        while donors:
            others = donors & donors - 1
            room.unsure[u(n_unsure)] = v * LANES + count_bits((donors ^ others) - 1)
            donors, n_unsure = others, n_unsure + 1
    for group in range(g, h + 1 if n_unsure else g):
        _merge(base, job, room, group, year, k, n_unsure)
    return passed, n_unsure


@step
def _judge(base: Baseline, job: _Job, room: _Room, j: int, lane: int, counts: np.ndarray) -> None:
    """Count how many replicas' thresholds each step of threshold ``j`` passes, from ``lane`` on."""
    n_years, place = base.donors.shape[1], base.places[j]
    g, h = math.floor(place), math.ceil(place)
    for k in range(min(LANES, len(counts) - lane)):
        none = min(room.bounds[g % 2, 0, k], room.bounds[h % 2, 0, k])
        every = max(room.bounds[g % 2, 1, k], room.bounds[h % 2, 1, k])
        for year in range(n_years):
            entry, passed, n_unsure = u(j * n_years + year), 0, -1
            start, stop = base.judged_ptr[entry], base.judged_ptr[entry + u(1)]
            for i in range(start, stop):
                at = base.judged[u(i)]
                value = room.series[u(at * LANES + k)]
                x = value * np.float32(job.side)
                count = (n_years - 1) * (x > every) if x == x else n_years
                if (x > none) & (x <= every):
                    if n_unsure < 0:
                        passed, n_unsure = _settle(
                            base, job, room, g, h, year, k, value, stop - start
                        )
                    count = passed
                    for d in range(u(n_unsure)):
                        low, high = room.limits[g % 2, d], room.limits[h % 2, d]
                        limit = _between(low, high, place - g) * job.side
                        count += x > limit if limit == limit else n_years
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
                to = (k * len(base.donors) + date) * len(room.sure) * LANES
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
    return LANES * itemsize * (len(base.dates) + by_date + 4 * (base.largest + BLOCK))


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
    ranks = ranks if sign > 0 else sizes.clip(1)[:, None] - 1 - ranks
    job = _Job(ranks, weights, wanted.method, sign, length + most, most, -1 if below else 1)
    depth = -(-max(largest, job.length) // BLOCK) * BLOCK
    n_dates, n_years = base.donors.shape
    n_vectors = -(-n_years // LANES)
    room = _Room(
        # The last row stays missing, for the dates that a donor lacks.
        workspace.full([(len(values) + 1) * LANES], np.nan, values.dtype),
        workspace.empty([LANES * n_dates * n_vectors * LANES], values.dtype),
        workspace.aligned(depth * LANES, values.dtype),
        np.full((2, LANES, -(-job.length // LANES) * LANES), np.inf, values.dtype),
        np.empty((2, LANES), np.int32),
        np.empty((2, 3, LANES)),
        np.empty(largest, np.int64),
        np.empty(job.length, values.dtype),
        np.empty(most + 1, values.dtype),
        np.empty((n_vectors, 2), np.int64),
        np.empty(n_years, np.int64),
        np.empty((2, n_years)),
    )
    pairs = network.selecting(-(-largest // BLOCK), -(-job.length // BLOCK))
    # Arrays that were sent to a worker may be read-only, which would compile the loop anew.
    run(_walk, values, Baseline(*map(np.array, base)), job, room, pairs, limits, counts)
