"""SIDR's partitioning: skew, connections, and what it costs to work them out."""

import math
import time

import dask.array as da
import numpy as np
import xarray as xr

import dask_sidr as sidr
from benchmarks.papers import barrier
from benchmarks.papers.barrier import BARRIER
from benchmarks.papers.early import REDUCERS, record_all
from benchmarks.papers.wind import PAPER_SHAPE, TILES, WORKERS, warm_cluster
from benchmarks.report import table
from benchmarks.trials.runs import OURS, STOCK

TILE = tuple(TILES.values())
# Table 3 of the paper: for each number of reducers, Hadoop's connections and SIDR's.
PAPER_CONNECTIONS = {
    22: (61_182, 2_820),
    66: (183_546, 2_905),
    132: (367_092, 3_031),
    264: (734_184, 3_267),
    528: (1_468_368, 3_760),
    1024: (2_936_736, 5_106),
}
KEYS = {"tile corners": barrier.tile_corners, "tile numbers": barrier.tile_numbers}


def _lazy_wind(steps=PAPER_SHAPE[0]):
    """The paper's array. Chunks of 3 steps come closest to its blocks of 128 MB."""
    shape = steps, *PAPER_SHAPE[1:]
    return xr.DataArray(da.zeros(shape, dtype="f4", chunks=(3, -1, -1, -1)), dims=tuple(TILES))


def _query_1(wind, keyblocks):
    return sidr.query(wind, TILES, keyblocks=keyblocks).median()


def _stock_query_1(wind):
    return wind.coarsen(TILES).reduce(np.median)


def _block_sizes(result):
    return math.prod(np.ix_(*result.chunks)).ravel()


def skew(session):
    wind = _lazy_wind(session.size(PAPER_SHAPE[0], 132))
    tiles = np.arange(wind.size // math.prod(TILE))
    loads = {
        f"modulo, keys are {name}": np.bincount(
            key(tiles, wind.shape, TILE) % REDUCERS, minlength=REDUCERS
        )
        for name, key in KEYS.items()
    }
    loads[f"{OURS} (partition+)"] = _block_sizes(_query_1(wind, REDUCERS))
    loads[STOCK] = _block_sizes(_stock_query_1(wind))
    rows = [
        [name, f"{len(load):,}", (load == 0).sum(), f"{load.max() / load.mean():.2f}"]
        for name, load in loads.items()
    ]
    header = ["Partitioning", "Reducers", "With no data", "Largest load over the mean"]
    counted = f"Counted, for the {len(tiles):,} tiles of Query 1.\n\n{table(header, rows)}"
    return f"{counted}\n\n{_timed_skew(session)}"


def _timed_skew(session):
    with warm_cluster(session) as (client, wind):
        starts = {
            f"{BARRIER}, keys are {name}": wind.barrier_median(WORKERS, key)
            for name, key in KEYS.items()
        }
        timelines = record_all(client, {**starts, OURS: wind.our_median(WORKERS)})
    rows = [[name, f"{timeline.seconds:.2f} s"] for name, timeline in timelines.items()]
    return f"Real: {wind}, a reducer for each.\n\n{table(['Run', 'Time'], rows)}"


def connections(session):
    wind, rows = _lazy_wind(session.size(PAPER_SHAPE[0], 132)), []
    for asked, paper in PAPER_CONNECTIONS.items():
        plan = sidr.explain(_query_1(wind, asked))
        ours = plan.n_splits, plan.n_keyblocks, plan.n_edges
        rows.append([f"{n:,}" for n in (asked, *paper, wind.data.npartitions * asked, *ours)])
    header = ["Reducers asked for", "Paper: Hadoop", "Paper: SIDR", BARRIER.capitalize()]
    header += ["Our splits", "Our keyblocks", "Our connections"]
    stock = _stock_query_1(wind).data
    return (
        f"Counted, for {' x '.join(map(str, wind.shape))} cells in {wind.data.npartitions:,} "
        f"chunks.\n\n{table(header, rows)}\n\nStock xarray cannot be asked for a number of blocks: "
        f"it makes {stock.npartitions:,}, from {len(stock.dask):,} tasks before fusion."
    )


def partitioning(session):
    wind = _lazy_wind(session.size(12_960, 132))
    keys = np.arange(wind.size // math.prod(TILE))
    share = math.ceil(len(keys) / REDUCERS)
    ways = {
        "modulo, key by key in NumPy": lambda: _sorted_by(keys % REDUCERS, keys),
        "partition+, key by key in NumPy": lambda: _sorted_by(keys // share, keys),
        f"{OURS}: planning the query": lambda: _query_1(wind, REDUCERS),
        f"{OURS}: planning, and making every task": lambda: _tasks(_query_1(wind, REDUCERS)),
        f"{STOCK}: making every task": lambda: _tasks(_stock_query_1(wind)),
    }
    runs = session.size(5, 2)
    times = {name: [_cpu_seconds(way) for _ in range(runs)] for name, way in ways.items()}
    rows = [[name, milliseconds(seconds)] for name, seconds in times.items()]
    header = ["Way", "CPU time, mean (standard deviation)"]
    return f"Real: {len(keys):,} keys, {REDUCERS} reducers, {runs} runs.\n\n{table(header, rows)}"


def _sorted_by(owners, keys):
    return keys[np.argsort(owners.astype("u1"), kind="stable")]


def _tasks(result):
    return dict(result.data.dask)


def _cpu_seconds(way):
    start = time.process_time()
    way()
    return time.process_time() - start


def milliseconds(seconds):
    return f"{1e3 * np.mean(seconds):.1f} ms ({1e3 * np.std(seconds, ddof=1):.1f})"
