"""The SIDR paper's two queries on a real file, on each engine."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import dask
import numpy as np
import xarray as xr

import dask_sidr as sidr
from benchmarks.clusters import local_client
from benchmarks.datasets import path_of
from benchmarks.papers import barrier
from benchmarks.papers.timeline import barrier_stream, our_stream, record, stock_stream

PAPER_SHAPE = (7200, 360, 720, 50)
TILES = {"time": 2, "lat": 36, "lon": 36, "lev": 10}
FILTER_TILE, LIMIT = (2, 40, 40, 10), 3
WORKERS = 2


@dataclass(frozen=True)
class Wind:
    """Each query method returns a function that opens the file and starts a Stream."""

    path: Path
    select: tuple[slice, ...] = ()

    def __str__(self):
        array = self._direct()
        shape = " x ".join(map(str, array.shape))
        return f"{shape} float32 ({array.nbytes / 1e9:.2g} GB) in a NetCDF3 file, {WORKERS} workers"

    def _direct(self):
        return sidr.open(self.path).v[self.select]

    def _chunked(self):
        """Chunks that are aligned with the tiles by hand."""
        return xr.open_dataset(self.path, chunks={"time": TILES["time"]}).v[self.select]

    def our_median(self, keyblocks):
        return lambda client: our_stream(
            client, sidr.query(self._direct(), TILES, keyblocks=keyblocks).median()
        )

    def our_filter(self, keyblocks):
        return lambda client: our_stream(
            client, sidr.query(self._direct(), keyblocks=keyblocks).filter(above=LIMIT)
        )

    def stock_median(self):
        return lambda client: stock_stream(
            client, self._chunked().coarsen(TILES).reduce(np.median).data.to_delayed().ravel()
        )

    def stock_filter(self):
        return lambda client: stock_stream(
            client, map(dask.delayed(_hits), self._chunked().data.to_delayed().ravel())
        )

    def barrier_median(self, reducers, key=barrier.tile_numbers):
        tile = tuple(TILES.values())
        return lambda client: barrier_stream(
            client, barrier.reduce_tiles(self._chunked().data, tile, np.median, reducers, key)
        )

    def barrier_filter(self, reducers):
        return lambda client: barrier_stream(
            client, barrier.filter_above(self._chunked().data, FILTER_TILE, LIMIT, reducers)
        )


def _hits(chunk):
    return chunk.ravel()[np.flatnonzero(chunk > LIMIT)]


@contextmanager
def warm_cluster(session):
    """A client and the input, with imports, compilation and the page cache out of the way."""
    wind = Wind(path_of("wind", session.data, session.size(1.0, 0.1)))
    corner = Wind(wind.path, np.s_[:8, :360, :360, :10])
    with local_client(WORKERS, processes=not session.quick) as client:
        for start in (corner.stock_median(), corner.barrier_median(4), wind.our_filter(22)):
            record(client, start)
        for start in (wind.our_median(22), corner.our_median(8)):
            record(client, start)
        yield client, wind
