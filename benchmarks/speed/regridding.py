"""Regridding with its peers, and polygons to average over."""

from functools import cache

import dask
import numpy as np
import xarray as xr
from scipy import sparse

import dask_sidr as sidr
from benchmarks.speed.rows import Peer, Row

TARGET = xr.Dataset(coords={"lat": np.arange(-89.0, 90, 2), "lon": np.arange(0.0, 360, 2)})


def _edges(centres):
    half = (centres[1] - centres[0]) / 2
    return np.append(np.array(centres) - half, centres[-1] + half)


def _overlaps(new, old):
    return (np.minimum.outer(new[1:], old[1:]) - np.maximum.outer(new[:-1], old[:-1])).clip(0)


@cache
def _matrix(lat, lon):
    """The areas that old and new cells share. The peer is not timed for making it."""
    sines = (np.sin(np.deg2rad(_edges(each))) for each in (TARGET.lat.values, lat))
    turns = (_overlaps(_edges(TARGET.lon.values) + turn, _edges(lon)) for turn in (0, 360))
    return sparse.kron(sparse.csr_array(_overlaps(*sines)), sparse.csr_array(sum(turns)), "csr")


def _product(chunk, matrix):
    cells = chunk.reshape(-1, matrix.shape[1]).T
    valid = ~np.isnan(cells)
    with np.errstate(invalid="ignore"):
        means = (matrix @ np.where(valid, cells, 0)) / (matrix @ valid)
    return means.T.astype(chunk.dtype).reshape(len(chunk), *TARGET.sizes.values())


def _by_scipy(flow):
    matrix = _matrix(tuple(flow.lat.values), tuple(flow.lon.values))
    # As a key of its own, the matrix goes to each worker once.
    shared = dask.delayed(matrix, pure=True)

    def regridded(v):
        chunks = v.chunks[0], *TARGET.sizes.values()
        return v.dims, v.data.map_blocks(
            _product, shared, chunks=chunks, meta=np.empty((0, 0, 0), v.dtype)
        )

    return xr.Dataset({name: regridded(v) for name, v in flow.items()}, TARGET.coords)


def by_xarray_regrid(flow):
    from xarray_regrid import Regridder

    return Regridder(flow).conservative(TARGET, latitude_coord="lat")


@cache
def tiling_polygons():
    """200 polygons that tile the globe."""
    import geopandas
    import shapely

    globe = shapely.box(-180, -90, 180, 90)
    centres = np.random.default_rng(6).uniform((-180, -90), (180, 90), (200, 2))
    tiles = shapely.voronoi_polygons(shapely.multipoints(centres), extend_to=globe).geoms
    return geopandas.GeoDataFrame(geometry=[tile & globe for tile in tiles], crs=4326)


REGRIDDING = {
    26: Row(
        "flow: conservative regridding of `u` and `v` to 90 x 180, skipping NaN",
        "flow",
        lambda flow: sidr.query(flow, sidr.Weights.regrid(flow, TARGET)).mean(),
        {f"SciPy, {n}-step chunks": Peer(_by_scipy, {"time": n}) for n in (1, 4, 24)},
        cdo="remapcon,r180x90 -setgrid,r720x361",
        atol=1e-5,
    ),
}
