"""Under ``accelerate``, xarray's outputs that compute piece by piece read a shared input once."""

import pandas as pd
import pytest
import xarray as xr
from xarray import save_mfdataset

import dask_sidr as sidr
from tests.graph.test_sharing import counted, store  # noqa: F401

# netCDF4 says this of any coordinate that Zarr has read.
pytestmark = pytest.mark.filterwarnings("ignore:endian-ness of dtype")


@pytest.fixture
def results(store):  # noqa: F811
    years = sidr.query(sidr.open(store).t, date="YS")
    return xr.Dataset({name: getattr(years, name)() for name in ("min", "max", "count", "ptp")})


def test_a_dataframe_reads_once(results):
    results["plain"] = results.x * 2
    expected, alone = counted(lambda: results.to_dataframe(["x", "date", "y"]))
    with sidr.accelerate():
        found, together = counted(lambda: results.to_dataframe(["x", "date", "y"]))
    assert (set(alone.values()), set(together.values())) == ({4}, {1})
    pd.testing.assert_frame_equal(found, expected, check_exact=True)
    assert results["min"].chunks is not None


@pytest.mark.parametrize(("options", "reads"), [({}, 1), ({"compute": False}, None)])
def test_several_files_read_once(results, tmp_path, options, reads):
    plain = xr.Dataset({"plain": results.x * 2}).chunk()
    datasets = [plain, *(results[[name]] for name in results), results[["min"]]]
    paths = [tmp_path / f"{number}.nc" for number in range(len(datasets))]
    with sidr.accelerate():
        later, opened = counted(lambda: save_mfdataset(datasets, paths, **options))
    assert max(opened.values(), default=None) == reads
    if later is not None:
        later.compute()
    for dataset, path in zip(datasets, paths, strict=True):
        xr.testing.assert_equal(xr.load_dataset(path), dataset.compute())


def test_appends_keep_their_order_and_the_hooks_end_with_the_block(results, tmp_path):
    path, before = tmp_path / "one.nc", (save_mfdataset.__code__, xr.Dataset.to_dataframe)
    low, high = (results[name].to_dataset(name="t") for name in ("min", "max"))
    low.to_netcdf(path)
    with sidr.accelerate():
        save_mfdataset([low, high], [path, path], mode="a")
    xr.testing.assert_equal(xr.load_dataset(path), high.compute())
    assert before == (save_mfdataset.__code__, xr.Dataset.to_dataframe)
