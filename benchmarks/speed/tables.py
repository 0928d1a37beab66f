"""The eleven rows, also at a tenth of the length and on other layouts, and whole analyses."""

import math
import statistics

import dask_sidr as sidr
from benchmarks.clusters import local_client
from benchmarks.datasets import path_of
from benchmarks.report import table
from benchmarks.speed.analyses import ANALYSES, BASELINE, tx90p
from benchmarks.speed.contest import Contest
from benchmarks.speed.regridding import by_xarray_regrid, tiling_polygons
from benchmarks.speed.rows import ROWS
from benchmarks.speed.series import SERIES, bootstrapped_tx90p
from benchmarks.speed.sides import EVERY_ROW, Sides
from benchmarks.speed.stopwatch import timed
from benchmarks.speed.writing import WRITING

WORKERS = 2
_BESIDE_SECONDS = 45
_VARIANTS = {
    "packed": "int16, packed, in NetCDF4",
    "time-last": "time as the last axis",
    "long-chunks": "chunks of all time x 15 x 20",
    "small-files": "1,000 files of one day",
}
_VARIANT_ROWS = (2, 3, 4, 7, 8)


def _sides(session, number, scale, dataset=None):
    dataset = dataset or EVERY_ROW[number].dataset
    return Sides(number, path_of(dataset, session.data, scale))


def _cost(contest, name):
    return f"{contest.seconds(name):.2f} s, {contest.peak_bytes(name) / 1e9:.2f} GB"


def _speed_up(contest, name="ours"):
    return f"{contest.ratio('peer', name):.1f}"


def _beside(seconds, stopped=f"over {_BESIDE_SECONDS} s"):
    if seconds is None or math.isnan(seconds):
        return "" if seconds is None else "fails"
    return stopped if math.isinf(seconds) else f"{seconds:.1f} s"


def _headline(contests):
    header = ["#", "Query", "Peer", "dask-sidr", "Speed-up", "Floor", "Ours / floor"]
    lines = [
        [
            *(n, ROWS[n].title, _cost(contest, "peer"), _cost(contest, "ours")),
            _speed_up(contest),
            *(f"{contest.seconds('floor'):.2f} s", f"{contest.ratio('ours', 'floor'):.2f}"),
        ]
        for n, contest in contests.items()
    ]
    mean = statistics.geometric_mean(c.ratio("peer", "ours") for c in contests.values())
    return f"{table(header, lines)}\n\nThe geometric mean of the speed-ups is {mean:.1f}."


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
                    _speed_up(contest, "own object"),
                    _beside(sides.cdo_seconds(_BESIDE_SECONDS)),
                    _beside(contest.frisky_seconds, "slower"),
                ]
            )
    header = ["#", "Fastest peer", "`submit` / `compute`", "Speed-up on xarray's own object"]
    return f"{_headline(contests)}\n\n{table([*header, 'CDO', 'dask-array on Frisky'], lines)}"


def _plain(contest):
    return [contest.winner, _cost(contest, "peer"), _cost(contest, "ours"), _speed_up(contest)]


_PLAIN_HEADER = ["#", "Fastest peer", "Peer", "dask-sidr", "Speed-up"]


def analyses(session):
    return _with_reads(session, session.size(ANALYSES, [12]))


def series(session):
    return _with_reads(session, session.size(SERIES, [21]))


def writing(session):
    return _with_reads(session, session.size(WRITING, [28]))


def bootstrap(session):
    """Row 14 without and with the bootstrap, in turns. The first turn only warms up."""
    sides = _sides(session, 14, session.size(1, 0.1))
    ways = tx90p, lambda v: bootstrapped_tx90p(v, BASELINE)
    with local_client(WORKERS, processes=True) as client:
        _, *turns = [
            [timed(client, lambda way=way: way(sides.direct()).compute()) for way in ways]
            for _ in range(session.size(4, 2))
        ]
    seconds = (statistics.median(run.seconds for run in runs) for runs in zip(*turns, strict=True))
    ratio = statistics.median(boot.seconds / plain.seconds for plain, boot in turns)
    reads = turns[-1][1].bytes_read / turns[-1][0].bytes_read
    line = [*(f"{each:.2f} s" for each in seconds), f"{ratio:.2f}", f"{reads:.2f}"]
    return table(["Row 14", "With the bootstrap", "Ratio of times", "Ratio of reads"], [line])


def weights(session):
    return f"{_regridding(session)}\n\n{_polygons(session)}"


def _regridding(session):
    """Row 26, with xarray-regrid and CDO beside it."""
    sides, days = _sides(session, 26, session.size(1, 0.1)), {"time": 24}
    with local_client(WORKERS, processes=True) as client:
        contest = Contest(client, sides, session.size(3, 1), ["floor"])
        timed(client, lambda: sides.small().other(by_xarray_regrid, days))
        run = timed(client, lambda: sides.other(by_xarray_regrid, days), _BESIDE_SECONDS)
    beside = run.seconds if run else math.inf, sides.cdo_seconds(_BESIDE_SECONDS)
    line = [26, sides.row.title, *_plain(contest), f"{contest.seconds('floor'):.2f} s"]
    header = ["#", "Query", *_PLAIN_HEADER[1:], "Floor", "xarray-regrid", "CDO"]
    return table(header, [[*line, *map(_beside, beside)]])


def _polygons(session):
    """Row 18 and the means of 200 polygons, in turns. The first turn only warms up."""
    sides = _sides(session, 18, session.size(1, 0.1))
    polygons = sidr.Weights.polygons(sides.direct(), tiling_polygons())
    ways = sides.ours, lambda: sidr.query(sides.direct(), polygons).mean().compute()
    with local_client(WORKERS, processes=True) as client:
        _, *turns = [[timed(client, way) for way in ways] for _ in range(session.size(6, 2))]
    seconds = (statistics.median(run.seconds for run in runs) for runs in zip(*turns, strict=True))
    ratio = statistics.median(second.seconds / first.seconds for first, second in turns)
    line = [*(f"{each:.2f} s" for each in seconds), f"{ratio:.2f}"]
    return table(["Row 18", "200 polygons, with fractions of cells", "Ratio of times"], [line])


def _with_reads(session, numbers):
    lines = []
    for number in numbers:
        sides = _sides(session, number, session.size(1, 0.1))
        stored = sum(file.stat().st_size for file in sides.path.rglob("*") if file.is_file())
        with local_client(WORKERS, processes=True) as client:
            contest = Contest(client, sides, session.size(3, 1), ["floor"])
        reads = (contest.runs[name][-1].bytes_read / stored for name in ("peer", "ours"))
        lines.append(
            [
                *(number, sides.row.title, *_plain(contest)),
                *(f"{contest.seconds('floor'):.2f} s", f"{contest.ratio('ours', 'floor'):.2f}"),
                ", ".join(f"{share:.2f}" for share in reads),
            ]
        )
    return table(["#", "Analysis", *_PLAIN_HEADER[1:], "Floor", "Ours / floor", "Reads"], lines)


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
                contest = Contest(client, sides, 1)
                lines.append([title, number, *_plain(contest)])
    return table(["Variant", *_PLAIN_HEADER], lines)


def threads(session):
    """Some of the rows on Dask's threaded scheduler, with no cluster."""
    lines = []
    for number in session.size(_VARIANT_ROWS, [3]):
        sides = _sides(session, number, session.size(1, 0.1))
        contest = Contest(None, sides, session.size(3, 1), ["floor"])
        floor = f"{contest.seconds('floor'):.2f} s", f"{contest.ratio('ours', 'floor'):.2f}"
        lines.append([number, *_plain(contest), *floor])
    return table([*_PLAIN_HEADER, "Floor", "Ours / floor"], lines)
