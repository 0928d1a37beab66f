"""The one form of every rule: output position ``j`` draws on these ranges of the input."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property

import numpy as np
from dask.tokenize import tokenize

from dask_sidr.planner.groups import Groups, offsets, spread
from dask_sidr.planner.links import Links, even_edges
from dask_sidr.positions import ascending

# A listed axis remembers so many ways of cutting its ranges.
_CACHED_CUTS = 16
# What only planning needs, and so is not pickled for tasks.
_UNSENT = ("cutters", "_covered", "_shard_cache")


def _within(
    values: np.ndarray | int, least: np.ndarray | int, most: np.ndarray | int
) -> np.ndarray:
    """Return the values clipped to the limits, five times quicker than ``np.clip`` if few."""
    return np.minimum(np.maximum(values, least), most)


class Axis(ABC):
    """How one axis is divided into groups: which input cells each output position draws on."""

    n_in: int
    n_out: int
    # The least and the most cells in a group.
    smallest: int
    largest: int
    # The longest stretch of input that a group spreads over; on a ring, the window.
    span: int
    # Whether no cell is in two groups.
    disjoint: bool
    # Whether the groups are overlapping runs that advance along the axis.
    sliding: bool = False
    # Whether output ``j`` draws on cell ``j`` alone, as along a dimension without a rule.
    is_identity: bool = False
    # Whether groups interleave, as the days of the year do.
    scattered: bool = False
    # Whether each group lists its cells once, in the order of the axis.
    ascending: bool = True
    # How many ranges there are for each cell, beyond one for each group.
    range_density: float = 0.0
    # The rule as the user gave it, which stays the same when the axis grows.
    spelling: str = ""
    # Whether a group gives a result for each of its cells, and the most that one gives.
    on_grid: bool = False
    results_per_group: int = 1
    # If cells have weights, those of the cells of each group in turn.
    weights: np.ndarray | None = None

    @abstractmethod
    def __dask_tokenize__(self) -> tuple:
        """Return the values that define this axis's groups, for Dask to hash."""

    def __getstate__(self) -> dict:
        """Return the attributes to pickle, without the caches that only planning needs."""
        return {name: value for name, value in vars(self).items() if name not in _UNSENT}

    @cached_property
    def cutters(self) -> dict[tuple[bytes, bool], object]:
        """A cache, by input chunking, of the ways of dividing this axis among tasks."""
        return {}

    @abstractmethod
    def description(self) -> dict[str, object]:
        """Return this axis's groups as plain data. Outputs store its hash, so it must stay."""

    @abstractmethod
    def groups(self, lo: int, hi: int) -> Groups:
        """Return the groups of the output positions ``[lo, hi)``."""

    @abstractmethod
    def touching(self, lo: int, hi: int) -> Groups:
        """Return the groups that have cells in ``[lo, hi)``, clipped to that."""

    @abstractmethod
    def links(self, split_edges: np.ndarray, block_length: int) -> Links:
        """Return which input intervals feed which output chunks along this axis, and with how much.

        The input is cut at ``split_edges``, and an output chunk has ``block_length`` groups.
        """

    @abstractmethod
    def group_start(self, positions: np.ndarray) -> np.ndarray:
        """Return the nearest place at or before each position where a group starts."""

    @property
    def density(self) -> float:
        """At most how many groups start per input cell, on average over a long run of cells."""
        return 1.0 if self.sliding else 1 / max(self.smallest, 1)

    @property
    def overlap(self) -> float:
        """How many sliding windows share a cell, or 1 if the groups are not sliding windows."""
        return self.span * self.density if self.sliding else 1.0

    @property
    def weight_bytes(self) -> float:
        """The estimated bytes of weights per input cell in use, or 0 if the groups have none."""
        return 0 if self.weights is None else max(self.weights.nbytes / max(self.n_in, 1), 8)

    def result_edges(self, edges: np.ndarray) -> np.ndarray:
        """Convert group numbers to the indexes in the result at which those groups' values start.

        The two are the same unless a group gives a result for each of its cells.
        """
        return edges

    @property
    def n_results(self) -> int:
        """The length of the result's axis."""
        return int(self.result_edges(np.array([self.n_out]))[0])

    def used(self, edges: np.ndarray) -> np.ndarray:
        """Return for each interval between ``edges`` whether some group has a cell in it."""
        used = np.diff(edges) > 0
        if not self.is_identity:
            used &= np.bincount(self.links(edges, max(self.n_out, 1)).split, None, len(used)) > 0
        return used

    def for_inputs(self, lo: int, hi: int) -> Axis | Groups:
        """Return what to send a map task so that it can find the groups of cells ``[lo, hi)``.

        It is the smallest object that answers ``touching(lo, hi)``: by default, this axis itself.
        """
        return self

    def for_outputs(self, lo: int, hi: int) -> Axis | Groups:
        """Return what to send a reduce task so that it can find the groups of outputs ``[lo, hi)``.

        It is the smallest object that answers ``groups(lo, hi)``: by default, this axis itself.
        """
        return self


class Regular(Axis):
    """Evenly spaced groups along one axis, such as tiles or windows.

    Output ``j`` draws on ``size`` cells from ``offset + j // times * stride``, where they exist.
    All is arithmetic, so the axis may be of any length.
    """

    def __init__(
        self, n_in: int, n_out: int, size: int = 1, stride: int = 1, offset: int = 0, times: int = 1
    ) -> None:
        """Define ``n_out`` evenly spaced groups on an axis of ``n_in`` cells.

        Group ``j`` has ``size`` cells from ``offset + j // times * stride``, clipped to the axis.
        """
        self.n_in, self.n_out = int(n_in), int(n_out)
        self.size, self.stride, self.offset = int(size), max(int(stride), 1), int(offset)
        self.times = int(times)
        # Sizes rise, stay and fall, so the extremes are at the ends and where clipping stops.
        turn = int(self._starting_before(1))
        probes = np.clip([0, turn - 1, turn, n_out - 1], 0, max(n_out - 1, 0))
        sizes = self._stop(probes) - self._start(probes)
        self.smallest, self.largest = int(sizes.min()), int(sizes.max())
        self.span = self.largest
        self.sliding = self.size > self.stride and n_out > 1
        self.disjoint = not self.sliding and times == 1
        self.is_identity = n_in == n_out > 0 and (size, stride, offset, times) == (1, 1, 0, 1)

    def __dask_tokenize__(self) -> tuple:
        """Return the numbers that define these evenly spaced groups, for Dask to hash."""
        return "Regular", self.n_in, self.n_out, self.size, self.stride, self.offset, self.times

    def description(self) -> dict[str, object]:
        """Return the groups' counts, size, stride, offset and repeats, for a result's hash."""
        steps = {"size": self.size, "stride": self.stride, "offset": self.offset}
        return {"cells": self.n_in, "groups": self.n_out, **steps, "repeats": self.times}

    @property
    def density(self) -> float:
        """The mean number of groups that start per input cell."""
        return self.times / self.stride

    def _start(self, outputs: np.ndarray, shift: int = 0) -> np.ndarray:
        """Return each of these groups' first input index plus ``shift``, clipped to the axis."""
        start = self.offset + shift + outputs // self.times * self.stride
        return _within(start, 0, self.n_in)

    def _stop(self, outputs: np.ndarray) -> np.ndarray:
        """Return one past the last cell of the groups of these outputs."""
        return self._start(outputs, self.size)

    def _starting_before(self, position: np.ndarray | int) -> np.ndarray:
        """Return how many groups start before each position."""
        count = -((self.offset - position) // self.stride) * self.times
        return _within(count, 0, self.n_out)

    def _ending_by(self, position: np.ndarray | int) -> np.ndarray:
        """Return how many groups end at or before each position."""
        return self._starting_before(position - self.size + 1)

    def groups(self, lo: int, hi: int) -> Groups:
        """Return the groups of the output positions ``[lo, hi)``."""
        outputs = np.arange(lo, hi)
        starts, stops = self._start(outputs), self._stop(outputs)
        ptr = np.arange(len(outputs) + 1)
        return Groups(outputs, ptr, starts, stops, stops - starts, sliding=self.sliding)

    def touching(self, lo: int, hi: int) -> Groups:
        """Return the groups that have cells in ``[lo, hi)``, clipped to that."""
        return self.groups(int(self._ending_by(lo)), int(self._starting_before(hi))).clip(lo, hi)

    def group_start(self, positions: np.ndarray) -> np.ndarray:
        """Return the nearest place at or before each position where a group starts."""
        return np.maximum(positions - (positions - self.offset) % self.stride, 0)

    def links(self, split_edges: np.ndarray, block_length: int) -> Links:
        """Return which input intervals feed which output chunks along this axis, by arithmetic.

        The input is cut at ``split_edges``, and an output chunk has ``block_length`` groups.
        """
        first, last = self._ending_by(split_edges[:-1]), self._starting_before(split_edges[1:])
        first_block = first // block_length
        fan_out = np.where(last > first, (last - 1) // block_length - first_block + 1, 0)
        fan_out *= np.diff(split_edges) > 0
        split, block = np.repeat(np.arange(len(first)), fan_out), spread(first_block, fan_out)
        lo, hi = split_edges[split], split_edges[split + 1]
        first = np.maximum(first[split], block * block_length)
        last = np.minimum(last[split], (block + 1) * block_length)
        # Groups that hang over the axis's own ends are still whole.
        begin = np.where(lo == 0, first, _within(self._starting_before(lo), first, last))
        end = np.where(hi == self.n_in, last, _within(self._ending_by(hi), begin, last))

        def cells(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            """Return at most how many cells of each input interval lie in the groups ``[a, b)``."""
            extent = np.minimum(self._stop(b - 1), hi) - np.maximum(self._start(a), lo)
            return np.maximum(np.minimum(extent, (b - a) * float(self.size)), 0)

        cut_cells = np.minimum(cells(first, begin) + cells(end, last), hi - lo)
        block_edges = even_edges(self.n_out, block_length)
        whole, cut = end - begin, last - first - (end - begin)
        counts = whole, cut, cells(begin, end), cut_cells
        return Links(split_edges, block_edges, split, block, *counts)


class Listed(Axis):
    """Groups along one axis that are listed as ranges of cells, such as calendar months.

    Output ``j`` draws on the ranges ``ptr[j]`` to ``ptr[j + 1]`` of ``starts, stops``.
    """

    def __init__(
        self,
        n_in: int,
        ptr: np.ndarray,
        starts: np.ndarray,
        stops: np.ndarray,
        sliding: bool = False,
        weights: np.ndarray | None = None,
    ) -> None:
        """Define groups on an axis of ``n_in`` cells by listing their ranges, as CSR lists rows.

        Group ``j`` has the ranges ``ptr[j]`` to ``ptr[j + 1]`` of ``starts, stops``. ``sliding``
        marks overlapping windows, and ``weights`` has one for each cell of each group in turn.
        """
        ptr, starts, stops = (np.asarray(a, np.int64) for a in (ptr, starts, stops))
        self.n_in, self.n_out, self.sliding = int(n_in), len(ptr) - 1, sliding
        self.weights, outputs = weights, np.arange(self.n_out)
        listed = Groups(outputs, ptr, starts, stops, outputs, sliding=sliding)
        listed = listed.with_weights(weights).clip(0, n_in)
        self._all = replace(listed, full=listed.sizes)
        sizes = listed.sizes if self.n_out else np.zeros(1, np.int64)
        self.smallest, self.largest = int(sizes.min()), int(sizes.max())
        self.disjoint = bool((np.sort(listed.starts)[1:] >= np.sort(listed.stops)[:-1]).all())
        self.range_density = max(len(listed.starts) - self.n_out, 0) / max(self.n_in, 1)
        lows, highs = self._all.touching(0, n_in).extents()
        self._lows = ascending(np.append(lows, 0))
        self.span = self.largest if sliding else int((highs - lows).max(initial=0))
        self.scattered = not sliding and bool((lows[1:] < highs[:-1]).any())
        backwards = np.flatnonzero(listed.starts[1:] < listed.stops[:-1]) + 1
        self.ascending = bool(np.isin(backwards, listed.ptr).all())

    def __dask_tokenize__(self) -> tuple:
        """Return the axis's length and a digest of its groups' ranges, for Dask to hash."""
        return "Listed", self.n_in, self.sliding, self._ranges_token

    @cached_property
    def _ranges_token(self) -> str:
        """A hash of the ranges of all the groups, and of any weights."""
        return tokenize(*self._arrays())

    def _arrays(self) -> list[np.ndarray]:
        """Return the arrays that define the groups."""
        weights = [] if self.weights is None else [self.weights]
        return [self._all.ptr, self._all.starts, self._all.stops, *weights]

    @cached_property
    def _shard_cache(self) -> dict[bytes, tuple[np.ndarray, ...]]:
        """A cache of the groups' ranges as cut at map tasks' edges, for a few sets of edges."""
        return {}

    def description(self) -> dict[str, object]:
        """Return the axis's length and all its groups' ranges and weights, for a result's hash."""
        return {"cells": self.n_in, "ranges": self._arrays()}

    def groups(self, lo: int, hi: int) -> Groups:
        """Return the groups of the output positions ``[lo, hi)``."""
        return self._all.groups(lo, hi)

    def touching(self, lo: int, hi: int) -> Groups:
        """Return the groups that have cells in ``[lo, hi)``, clipped to that."""
        return self._all.touching(lo, hi)

    def for_inputs(self, lo: int, hi: int) -> Groups:
        """Return for a map task the groups clipped to ``[lo, hi)``, with only their weights."""
        return self.touching(lo, hi).packed()

    def for_outputs(self, lo: int, hi: int) -> Groups:
        """Return for a reduce task the groups ``[lo, hi)``, less weights, which only maps apply."""
        return self.groups(lo, hi).with_weights(None)

    def group_start(self, positions: np.ndarray) -> np.ndarray:
        """Return the nearest place at or before each position where a group starts."""
        return self._lows[np.searchsorted(self._lows, positions, "right") - 1]

    @cached_property
    def _covered(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The group number, start and stop of each range, with overlaps in a group joined."""
        starts, stops = self._all.starts, self._all.stops
        owners = np.repeat(self._all.outputs, np.diff(self._all.ptr))
        if self.ascending:
            return owners, starts, stops
        opens = np.ones(len(starts), bool)
        apart = (starts[1:] < starts[:-1]) | (starts[1:] > stops[:-1])
        opens[1:] = apart | (owners[1:] != owners[:-1])
        return owners[opens], starts[opens], np.maximum.reduceat(stops, np.flatnonzero(opens))

    def links(self, split_edges: np.ndarray, block_length: int) -> Links:
        """Return which input intervals feed which output chunks along this axis, and with how much.

        The input is cut at ``split_edges``, and an output chunk has ``block_length`` groups.
        """
        block_edges = even_edges(self.n_out, block_length)
        n_blocks = len(block_edges) - 1
        if (key := split_edges.tobytes()) not in self._shard_cache:
            while len(self._shard_cache) >= _CACHED_CUTS:
                self._shard_cache.popitem()
            split, output, lo, hi = self._shards(split_edges)
            pairs, pair = np.unique(split * self.n_out + output, return_inverse=True)
            self._shard_cache[key] = *np.divmod(pairs, max(self.n_out, 1)), pair, lo, hi
        # Each pair of a split and a group that meet, and the pair that each range belongs to.
        split, output, pair, lo, hi = self._shard_cache[key]
        is_cut = np.bincount(output, minlength=self.n_out) > 1
        ordered = split * n_blocks + output // block_length
        opens = np.diff(ordered, prepend=-1) > 0
        rows, row = ordered[opens], np.cumsum(opens) - 1
        kind = 2 * row + is_cut[output]
        kinds = np.bincount(kind, minlength=2 * len(rows))
        cells = self._union_lengths(kind[pair], lo, hi, 2 * len(rows))
        counts = kinds[::2], kinds[1::2], cells[::2], cells[1::2]
        return Links(split_edges, block_edges, rows // n_blocks, rows % n_blocks, *counts)

    def used(self, edges: np.ndarray) -> np.ndarray:
        """Return for each interval between ``edges`` whether some group has a cell in it."""
        _, starts, stops = self._covered
        first, beyond = np.searchsorted(edges, starts, "right") - 1, np.searchsorted(edges, stops)
        changes = np.bincount(first, minlength=len(edges)) - np.bincount(beyond, None, len(edges))
        return (np.cumsum(changes)[:-1] > 0) & (np.diff(edges) > 0)

    def _shards(self, edges: np.ndarray) -> tuple[np.ndarray, ...]:
        """Cut the groups' ranges at ``edges``, and return each part's interval, group, start, stop.

        An array of labels has millions of ranges. If the groups are disjoint only lengths matter,
        so neighbouring parts of one group are added up, and start at 0.
        """
        owners, starts, stops = self._covered
        first = np.searchsorted(edges, starts, "right") - 1
        counts = np.searchsorted(edges, stops) - first
        split, source = spread(first, counts), np.repeat(np.arange(len(starts)), counts)
        lo = np.maximum(starts[source], edges[split])
        hi = np.minimum(stops[source], edges[split + 1])
        output = owners[source]
        if not (self.disjoint and len(split)):
            return split, output, lo, hi
        opens = np.flatnonzero(np.append(True, (np.diff(split) != 0) | (np.diff(output) != 0)))
        return split[opens], output[opens], np.zeros_like(opens), np.add.reduceat(hi - lo, opens)

    def _union_lengths(self, key: np.ndarray, lo: np.ndarray, hi: np.ndarray, n: int) -> np.ndarray:
        """Return for each label below ``n`` how many distinct cells its ranges ``[lo, hi)`` cover.

        ``key`` has the label of each range.
        """
        if self.disjoint:
            return np.bincount(key, hi - lo, n)
        # Laid end to end, the keys' ranges can be merged in one sweep.
        lo, hi = lo + key * (self.n_in + 1), hi + key * (self.n_in + 1)
        order = np.argsort(lo, kind="stable")  # They come in long ascending runs.
        reach = np.maximum.accumulate(hi[order])
        fresh = reach - np.maximum(lo[order], np.concatenate(([0], reach[:-1])))
        return np.bincount(key[order], fresh, n)


def weighted_axis(n_in: int, ptr: np.ndarray, cells: np.ndarray, weights: np.ndarray) -> Listed:
    """Return a weighted group for each row of a CSR matrix with ``n_in`` columns.

    ``ptr``, ``cells`` and ``weights`` are its row pointers, its sorted column indexes and its data.
    """
    opens = np.ones(len(cells) + 1, bool)
    opens[1:-1] = np.diff(cells) != 1
    opens[ptr] = True
    edges = np.flatnonzero(opens)
    starts = cells[edges[:-1]]
    return Listed(n_in, edges.searchsorted(ptr), starts, starts + np.diff(edges), weights=weights)


def ring(n: int, size: int, offset: int) -> Listed:
    """Return ``n`` windows that wrap round an axis of ``n`` cells.

    Window ``j`` has ``size`` cells from ``j + offset``.
    """
    first = (np.arange(n) + offset) % max(n, 1)
    starts = np.stack([first, np.zeros_like(first)], axis=1).ravel()
    stops = np.stack([first + size, first + size - n], axis=1).ravel()
    return Listed(n, offsets(np.full(n, 2)), starts, stops, sliding=size > 1)
