"""One row's contest: find the fastest peer, then let all sides take turns."""

import math
import statistics
import sys
from contextlib import closing
from functools import partial

from benchmarks.speed import on_frisky
from benchmarks.speed.sides import check
from benchmarks.speed.stopwatch import timed

# A peer that takes longer than this runs once, since its noise is small beside its time.
_LONG_SECONDS = 30
# If the best formulation is slower than this on Frisky, the others are not tried there.
_CLOSE = 1.25


class Contest:
    """``runs`` has the runs of "peer", of "ours", and of each side named in ``others``.

    ``frisky_seconds`` is the best time of dask-array on Frisky: infinity if it was stopped for
    being slower than the peer, NaN if it failed, and None if it was not tried.
    """

    def __init__(self, client, sides, rounds, others=()):
        with closing(on_frisky.Frisky()) as frisky:
            self._hold(client, frisky, sides, rounds, others)
        times = ", ".join(f"{name} {self.seconds(name):.2f} s" for name in self.runs)
        print(f"row {sides.number} on {sides.path.name}: {times}", file=sys.stderr, flush=True)

    def _hold(self, client, frisky, sides, rounds, others):
        every = {
            "ours": lambda sides: sides.ours(),
            "submit": lambda sides: sides.submitted(client),
            "own object": lambda sides: sides.own_object(),
            "floor": lambda sides: sides.floor(),
        }
        ways = {name: every[name] for name in ("ours", *others)}
        self.winner, first = _fastest_peer(client, sides)
        peer = partial(timed, client, partial(sides.peer, self.winner))
        expected, self.frisky_seconds = first.value, None
        if client and on_frisky.INSTALLED:
            self.frisky_seconds, name, run = _fastest_on_frisky(frisky, sides, self.winner, first)
            if self.frisky_seconds < first.seconds:
                self.winner, first = f"{name}, dask-array on Frisky", run
                peer = partial(frisky.timed, sides, name)
            else:
                frisky.close()
        self.runs = {"peer": [first], **{name: [] for name in ways}}
        for way in ways.values():
            timed(client, partial(way, sides.small()))
        timed(client, sides.ours)
        for turn in range(rounds):
            if turn and first.seconds < _LONG_SECONDS:
                self._keep("peer", peer())
            for name, way in ways.items():
                run = timed(client, partial(way, sides))
                if name != "floor":
                    check(run.value, expected, sides.row.atol)
                self._keep(name, run)

    def _keep(self, name, run):
        self.runs[name].append(run._replace(value=None))

    def seconds(self, name):
        return statistics.median(run.seconds for run in self.runs[name])

    def peak_bytes(self, name):
        return statistics.median(run.peak_bytes for run in self.runs[name])

    def ratio(self, a, b):
        """The median of ``a``'s time over ``b``'s, turn by turn."""
        turns = range(len(self.runs["ours"]))
        times = [[self.runs[x][t % len(self.runs[x])].seconds for x in (a, b)] for t in turns]
        return statistics.median(x / y for x, y in times)


def _fastest_peer(client, sides):
    """Each formulation runs until it has taken as long as the best so far."""
    winner, best = None, None
    timed(client, sides.floor)  # fills the page cache
    for name in sides.row.peers:
        try:
            timed(client, partial(sides.small().peer, name))
            run = timed(client, partial(sides.peer, name), best and best.seconds)
        except (ValueError, NotImplementedError) as error:
            print(f"row {sides.number}: {name} does not work: {error}", file=sys.stderr)
            continue
        if run and (best is None or run.seconds < best.seconds):
            winner, best = name, run
    return winner, best


def _fastest_on_frisky(frisky, sides, winner, best):
    """The seconds, name and run of the fastest formulation there. ``winner`` is tried first."""
    seconds, found = math.nan, (None, None)
    for name in dict.fromkeys([winner, *sides.row.peers]):
        try:
            run = frisky.timed(sides, name, min(_CLOSE * best.seconds, seconds))
        except Exception as error:
            print(f"row {sides.number}: {name} fails on Frisky: {error!r:.200}", file=sys.stderr)
            continue
        if run is None and math.isnan(seconds):
            return math.inf, None, None
        if run and not run.seconds >= seconds:
            seconds, found = run.seconds, (name, run)
    return seconds, *found
