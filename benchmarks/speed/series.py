"""Work that needs each cell's whole series, from data stored as maps, with its peers."""

import dask_sidr as sidr
from benchmarks.speed.rows import Peer, Row

_SERIES_CHUNKS = {"time": -1, "lat": 10, "lon": 20}

SERIES = {
    21: Row(
        "daily: rechunk to all time x 10 x 20, into Zarr",
        "daily",
        lambda v: sidr.rechunk(v, _SERIES_CHUNKS),
        {"Dask's `rechunk`": Peer(lambda v: v.chunk(_SERIES_CHUNKS))},
        atol=0,
        into_zarr=True,
    ),
}
