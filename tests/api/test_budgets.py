"""With ``memory`` near or below the size of the input, every plan gives the same values."""

import re

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_sidr as sidr
from tests import oracle
from tests.api.samples import series

RULES = [
    ...,
    "MS",
    sidr.Tiles(45, 20, -7),
    sidr.Rolling(41, center=True),
    sidr.Rolling(9, wrap=True),
    sidr.Cycle("season"),
    sidr.Cycle("dayofyear", window=5),
]
# Ours, and NumPy's on groups laid out along the last axis with NaN last.
OPERATORS = {
    "mean": ((), lambda cells: np.nanmean(cells, axis=-1)),
    "std": ((), lambda cells: np.nanstd(cells, axis=-1)),
    "max": ((), lambda cells: np.nanmax(cells, axis=-1)),
    "median": ((), lambda cells: (ranked(cells, 0.5, np.floor) + ranked(cells, 0.5, np.ceil)) / 2),
    "quantile": ((0.98, "lower"), lambda cells: ranked(cells, 0.98, np.floor)),
}


def ranked(cells, q, rounding):
    ranks = rounding(q * (np.sum(~np.isnan(cells), axis=-1, keepdims=True) - 1)).astype(int)
    return np.take_along_axis(np.sort(cells), ranks, axis=-1)[..., 0]


@pytest.fixture(scope="module")
def cube():
    rng = np.random.default_rng(0)
    values = (rng.integers(-4000, 4000, (500, 12, 20)) / 16).astype("f4")
    values[rng.random(values.shape) < 0.1] = values[:, :2, :3] = np.nan
    return xr.DataArray(values, series(np.zeros(500)).coords, ("time", "y", "x"), name="v")


@pytest.fixture(scope="module")
def stored(cube, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    cube.to_netcdf(folder / "flat.nc", format="NETCDF3_64BIT")
    cube.to_netcdf(folder / "maps.nc", encoding={"v": {"zlib": True, "chunksizes": (10, 12, 20)}})
    cube.chunk(time=170, y=5, x=7).to_zarr(folder / "boxes.zarr", consolidated=False)
    opened = {path.name: sidr.open(path).v for path in folder.iterdir()}
    return opened | {"dask": cube.chunk(time=37), "numpy": cube}


@settings(max_examples=settings().max_examples // 3)
@given(
    source=st.sampled_from(["flat.nc", "maps.nc", "boxes.zarr", "dask", "numpy"]),
    rule=st.sampled_from(RULES),
    whole_rows=st.booleans(),
    name=st.sampled_from(list(OPERATORS)),
    memory=st.sampled_from(["128KiB", "256KiB", "1MiB"]),
    keyblocks=st.sampled_from([None, 1, 7]),
)
def test_values_do_not_depend_on_the_plan(
    cube, stored, source, rule, whole_rows, name, memory, keyblocks
):
    args, reference = OPERATORS[name]
    rules = {"time": rule, "x": ...} if whole_rows else {"time": rule}

    def within(memory):
        query = stored[source].sidr.query(rules, boundary="pad", memory=memory, keyblocks=keyblocks)
        return getattr(query, name)(*args, min_count=1)

    try:
        result = within(memory)
    except MemoryError as refusal:
        # The size that the refusal advises must be enough.
        result = within(re.search("memory='(.*)'", str(refusal))[1])
    rows = cube.values.astype("f8").transpose(1, 2, 0)
    shape = (12, -1) if whole_rows else (12, 20, -1)
    with oracle.plain_xarray():
        groups = oracle.groups(cube, "time", rule, "pad")
        expected = np.array([reference(rows[..., cells].reshape(shape)) for cells in groups])
    np.testing.assert_allclose(result, expected.reshape(result.shape), rtol=1e-6, atol=1e-9)
