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
from dask_sidr.kernels.ranks import Wanted, blend, mirrored, position, tail
from dask_sidr.kernels.simd import LANES, gather_valid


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
    order. A year has at most ``most`` steps in a group. A step passes a threshold if it is the
    greater of the two once both are multiplied by ``side``.
    """

    q: float
    method: int
    sign: int
    length: int
    most: int
    side: int


class _Room(NamedTuple):
    """The working memory for ``LANES`` series, which lie side by side.

    Two neighbouring groups are sorted at a time, each in the half that its parity gives. Where a
    step times ``side`` is at most the first of ``bounds`` it passes no replica's threshold, and
    where it is above the second it passes all. The third is the group's own threshold.
    """

    series: np.ndarray
    tiles: np.ndarray
    valid: np.ndarray
    bounds: np.ndarray
    cells: np.ndarray
    rest: np.ndarray
    few: np.ndarray
    votes: np.ndarray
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
def _ranks(n: int, job: _Job, sign: int) -> tuple[int, int, float]:
    """Return the quantile's ``position`` among ``n`` values (at least one) times ``sign``."""
    n = max(n, 1)
    low, high, weight = position(n, job.q, job.method)
    return mirrored(low, n, sign), mirrored(high, n, sign), weight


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
    first, tile, valid = base.member_ptr[g * n_years], room.tiles[half], room.valid[half]
    size = base.member_ptr[(g + 1) * n_years] - first
    for i in range(size):
        room.cells[u(i)] = base.members[u(first + i)] * LANES
    if size:
        gather_valid(room.series, room.cells[:size], 0, tile, LANES, valid, job.sign)
    for i in range(size * LANES, len(tile)):
        tile[u(i)] = np.inf
    sort_tile(tile, LANES, LANES, size, pairs)
    ranked, low, high, weight = -1, 0, 0, 0.0
    for k in range(LANES):
        n = valid[k] = valid[k] if size else 0
        if n != ranked:
            ranked, (low, high, weight) = n, _ranks(n, job, job.sign)
        a, b = tile[u(low * LANES + k)] * job.sign, tile[u(high * LANES + k)] * job.sign
        room.bounds[half, 2, k] = blend(a, b, weight, job.method) if n else np.nan
        near, far = min(low, high) - job.most, max(low, high) + job.most
        a = (tile[u(near * LANES + k)] if near >= 0 else -np.inf) * job.sign * job.side
        b = (tile[u(far * LANES + k)] if far < n else np.inf) * job.sign * job.side
        # Where one year may hold all the values, a replica may have no threshold at all.
        room.bounds[half, 0, k] = min(a, b) if n > job.most else -np.inf
        room.bounds[half, 1, k] = max(a, b) if n > job.most else np.inf


@inlined_step
def _vote(base: Baseline, job: _Job, room: _Room, g: int, year: int, k: int, x: float) -> None:
    """Add 1 to a donor's votes if ``x`` surely passes group ``g`` of its replica, or -1 if not.

    That is sure unless ``x`` lies between the same two values as the quantile does.
    """
    n_years, half, side = base.donors.shape[1], g % 2, np.float32(job.side)
    start, stop = base.member_ptr[g * n_years + year], base.member_ptr[g * n_years + year + 1]
    n_rest, turn = room.valid[half, k], np.float32(job.sign * job.side)
    ordered = min(job.length, n_rest)
    lesser = n_rest - ordered if turn < 0 else 0
    for i in range(ordered):
        lesser += room.tiles[half, u(i * LANES + k)] * turn < x
    for i in range(start, stop):
        value = room.series[u(base.members[u(i)] * LANES + k)] * side
        room.cells[u(i - start)] = base.dates[u(base.members[u(i)])]
        n_rest, lesser = n_rest - (value == value), lesser - (value < x)
    ranked = n_rest + stop - start
    low, high, _ = _ranks(ranked, job, job.side)
    vote = int(lesser > max(low, high)) - int(lesser + stop - start <= min(low, high))
    if vote or not n_rest:
        for donor in range(u(n_years if n_rest else 0)):
            room.votes[donor] += vote
        return
    for donor in range(u(n_years)):
        n, n_lesser = n_rest, lesser
        for i in range(u(stop - start)):
            value = room.series[u(base.donors[u(room.cells[i]), donor] * LANES + k)] * side
            n, n_lesser = n + (value == value), n_lesser + (value < x)
        if n != ranked:
            ranked, (low, high, _) = n, _ranks(n, job, job.side)
        room.votes[donor] += int(n_lesser > max(low, high)) - int(n_lesser <= min(low, high))


@inlined_step
def _replicas(
    base: Baseline, job: _Job, room: _Room, g: int, year: int, k: int, donors: np.ndarray
) -> None:
    """Note the threshold of group ``g`` in lane ``k``, with each donor in the place of ``year``."""
    n_years, half, sign = base.donors.shape[1], g % 2, np.float32(job.sign)
    start, stop = base.member_ptr[g * n_years + year], base.member_ptr[g * n_years + year + 1]
    series, rest, few = room.series, room.rest, room.few
    n_own = 0
    for i in range(start, stop):
        x = series[u(base.members[u(i)] * LANES + k)] * sign
        room.cells[u(i - start)] = base.dates[u(base.members[u(i)])]
        if x == x:
            _insert(few, n_own, x)
            n_own += 1
    few[n_own] = np.nan
    n_rest, dropped = room.valid[half, k] - n_own, 0
    for i in range(job.length):
        x = rest[u(i - dropped)] = room.tiles[half, u(i * LANES + k)]
        dropped += x == few[u(dropped)]
    # No value beyond this one can be among the two that a replica's quantile lies between.
    low, high, weight = _ranks(n_rest + stop - start, job, job.sign)
    ranked, cut = n_rest + stop - start, rest[u(max(low, high))]
    for donor in donors:
        n, n_few = n_rest, 0
        for i in range(stop - start):
            x = series[u(base.donors[u(room.cells[u(i)]), u(donor)] * LANES + k)] * sign
            n += x == x
            if x < cut:
                _insert(few, n_few, x)
                n_few += 1
        if n != ranked:
            ranked, (low, high, weight) = n, _ranks(n, job, job.sign)
        a, b = _merged_at(rest, few, n_few, low) * sign, _merged_at(rest, few, n_few, high) * sign
        room.limits[half, u(donor)] = blend(a, b, weight, job.method) if n else np.nan


@inlined_step
def _settle(
    base: Baseline, job: _Job, room: _Room, g: int, h: int, year: int, k: int, x: float, steps: int
) -> tuple[int, int]:
    """Return how many replicas of groups ``g`` to ``h`` ``x`` surely passes, and how many are open.

    The open ones' donors are listed in ``room.votes``, and their thresholds are noted. If ``x`` is
    one of several ``steps`` of its year, all replicas stay open, so that the steps can share them.
    """
    votes, passed, n_open = room.votes, 0, 0
    for donor in range(u(len(votes))):
        votes[donor] = 0
    for group in range(g, h + 1 if steps == 1 else g):
        _vote(base, job, room, group, year, k, x)
    for donor in range(len(votes)):
        vote, votes[u(n_open)] = votes[u(donor)], donor
        passed += (vote > h - g) & (donor != year)
        n_open += (abs(vote) <= h - g) & (donor != year)
    for group in range(g, h + 1 if n_open else g):
        _replicas(base, job, room, group, year, k, votes[:n_open])
    return passed, n_open


@step
def _judge(base: Baseline, job: _Job, room: _Room, j: int, lane: int, counts: np.ndarray) -> None:
    """Count how many replicas' thresholds each step of threshold ``j`` passes, from ``lane`` on."""
    n_years, place = base.donors.shape[1], base.places[j]
    g, h = math.floor(place), math.ceil(place)
    for k in range(min(LANES, len(counts) - lane)):
        none = min(room.bounds[g % 2, 0, k], room.bounds[h % 2, 0, k])
        every = max(room.bounds[g % 2, 1, k], room.bounds[h % 2, 1, k])
        for year in range(n_years):
            entry, passed, n_open = u(j * n_years + year), 0, -1
            start, stop = base.judged_ptr[entry], base.judged_ptr[entry + u(1)]
            for i in range(start, stop):
                at = base.judged[u(i)]
                x = room.series[u(at * LANES + k)] * np.float32(job.side)
                count = (n_years - 1) * (x > every) if x == x else n_years
                if (x > none) & (x <= every):
                    if n_open < 0:
                        passed, n_open = _settle(base, job, room, g, h, year, k, x, stop - start)
                    count = passed
                    for donor in room.votes[:n_open]:
                        low, high = room.limits[g % 2, u(donor)], room.limits[h % 2, u(donor)]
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
    return LANES * itemsize * (len(base.dates) + 3 * (base.largest + BLOCK))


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
    job = _Job(float(wanted.q[0]), wanted.method, sign, length + most, most, -1 if below else 1)
    depth = -(-max(largest, job.length) // BLOCK) * BLOCK
    room = _Room(
        # The last row stays missing, for the dates that a donor lacks.
        workspace.full([(len(values) + 1) * LANES], np.nan, values.dtype),
        workspace.aligned(2 * depth * LANES, values.dtype).reshape(2, -1),
        np.empty((2, LANES), np.int32),
        np.empty((2, 3, LANES)),
        np.empty(largest, np.int64),
        np.empty(job.length, values.dtype),
        np.empty(most + 1, values.dtype),
        np.empty(base.donors.shape[1], np.int64),
        np.empty((2, base.donors.shape[1])),
    )
    pairs = network.selecting(-(-largest // BLOCK), -(-job.length // BLOCK))
    # Arrays that were sent to a worker may be read-only, which would compile the loop anew.
    run(_walk, values, Baseline(*map(np.array, base)), job, room, pairs, limits, counts)
