"""A result as large as its input, written to Zarr and to compressed NetCDF, with its peers."""

import dask_sidr as sidr
from benchmarks.speed.rows import NO_FLOX, Peer, Row, by_period


def _anomalies(v):
    return sidr.query(v, time=sidr.Cycle("month")).anomaly()


def _by_groupby(v):
    months = v.groupby("time.month")
    # Zarr needs equal chunks, which the arithmetic of groups does not keep.
    return (months - months.mean()).chunk(time=max(v.chunksizes["time"]))


def _by_selection(v):
    means = v.groupby("time.month").mean().chunk(month=-1)
    anomalies = v - means.sel(month=v.time.dt.month).chunk(time=v.chunksizes["time"])
    return anomalies.chunk(time=max(v.chunksizes["time"]))


_PEERS = {
    "sel": Peer(_by_selection),
    "sel, aligned": Peer(lambda v: _by_selection(by_period("YS", v))),
    "groupby": Peer(_by_groupby),
    "groupby, no flox": Peer(_by_groupby, options=NO_FLOX),
}

WRITING = {
    27: Row(
        "daily: anomalies by month, into Zarr", "daily", _anomalies, _PEERS, atol=1e-3, into=".zarr"
    ),
    28: Row(
        "the same, into NetCDF4 with zlib 1",
        "daily",
        _anomalies,
        _PEERS,
        atol=1e-3,
        into=".nc",
        encoding={"v": {"zlib": True, "complevel": 1, "shuffle": True}},
    ),
}
