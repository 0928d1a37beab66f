"""The eleven rows, at full and at a tenth of the length, and some of them on other layouts."""

import math
import statistics

from benchmarks.clusters import local_client
from benchmarks.datasets import path_of
from benchmarks.report import table
from benchmarks.runner import verdict
from benchmarks.speed.contest import Contest
from benchmarks.speed.rows import ROWS
from benchmarks.speed.sides import Sides

WORKERS = 2
_SINGLE_PASS = (2, 3, 5, 7)
_BESIDE_SECONDS = 45
_VARIANTS = {
    "packed": "int16, packed, in NetCDF4",
    "time-last": "time as the last axis",
    "long-chunks": "chunks of all time x 15 x 20",
    "small-files": "1,000 files of one day",
    "daily": "the threaded scheduler",
}
_VARIANT_ROWS = (2, 3, 4, 7, 8)


def _sides(session, number, scale, dataset=None):
    return Sides(number, path_of(dataset or ROWS[number].dataset, session.data, scale))


def _cost(contest, name):
    return f"{contest.seconds(name):.2f} s, {contest.peak_bytes(name) / 1e9:.2f} GB"


def _at_least(ratio, target):
    return f"{ratio:.1f}" if ratio >= target else f"{ratio:.2f} (**missed**)"


def _beside(seconds):
    if seconds is None or math.isnan(seconds):
        return "" if seconds is None else "fails"
    return f"over {_BESIDE_SECONDS} s" if math.isinf(seconds) else f"{seconds:.1f} s"


def _headline(contests):
    header = ["#", "Query", "Peer", "dask-sidr", "Speed-up", "Target", "Floor", "Ours / floor"]
    lines = [
        [
            *(n, ROWS[n].title, _cost(contest, "peer"), _cost(contest, "ours")),
            *(_at_least(contest.ratio("peer", "ours"), ROWS[n].target), ROWS[n].target),
            *(f"{contest.seconds('floor'):.2f} s", f"{contest.ratio('ours', 'floor'):.2f}"),
        ]
        for n, contest in contests.items()
    ]
    mean = statistics.geometric_mean(c.ratio("peer", "ours") for c in contests.values())
    near = all(c.ratio("ours", "floor") <= 1.75 for n, c in contests.items() if n in _SINGLE_PASS)
    leaner = all(c.peak_bytes("ours") < c.peak_bytes("peer") for c in contests.values())
    return (
        f"{table(header, lines)}\n\n"
        f"- Geometric mean of the speed-ups: {mean:.1f} (target 7: {verdict(mean >= 7)}).\n"
        f"- Rows 2, 3, 5 and 7 within 1.75 times the floor: {verdict(near)}.\n"
        f"- Less peak memory than the peer in every row: {verdict(leaner)}."
    )


def rows(session):
    contests, lines = {}, []
    for number in session.size(ROWS, [3]):
        # On shared workers, a row would inherit the imports and the heap of those before it.
        with local_client(WORKERS, processes=True) as client:
            sides = _sides(session, number, session.size(1, 0.1))
            others = "submit", "own object", "floor"
            contest = contests[number] = Contest(client, sides, session.size(3, 1), others)
            lines.append(
                [
                    *(number, contest.winner, f"{contest.ratio('submit', 'ours'):.2f}"),
                    _at_least(contest.ratio("peer", "own object"), 1 if number == 6 else 1.5),
                    _beside(sides.cdo_seconds(_BESIDE_SECONDS)),
                    _beside(sides.dask_array_seconds(client, contest.winner, _BESIDE_SECONDS)),
                ]
            )
    header = ["#", "Fastest peer", "`submit` / `compute`", "Speed-up on xarray's own object"]
    return f"{_headline(contests)}\n\n{table([*header, 'CDO', 'dask-array'], lines)}"


def _plain(contest):
    ratio = contest.ratio("peer", "ours")
    return [contest.winner, _cost(contest, "peer"), _cost(contest, "ours"), _at_least(ratio, 1)]


_PLAIN_HEADER = ["#", "Fastest peer", "Peer", "dask-sidr", "Speed-up"]


def tenth(session):
    with local_client(WORKERS, processes=True) as client:
        lines = [
            [n, *_plain(Contest(client, _sides(session, n, 0.1), session.size(3, 1)))]
            for n in session.size(ROWS, [3])
        ]
    return table(_PLAIN_HEADER, lines)


def variants(session):
    lines = []
    with local_client(WORKERS, processes=True) as client:
        for dataset, title in _VARIANTS.items():
            for number in session.size(_VARIANT_ROWS, [3]):
                sides = _sides(session, number, session.size(1, 0.1), dataset)
                contest = Contest(None if dataset == "daily" else client, sides, 1)
                lines.append([title, number, *_plain(contest)])
    return table(["Variant", *_PLAIN_HEADER], lines)
