"""Queries of real files, against xarray and xclim in memory."""

import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from tests import oracle

SST = "20170605120000-UKMO-L4_GHRSST-SSTfnd-OSTIAanom-GLOB-v02.0-fv02.0.nc"
SNOW = "snw_day_CanESM5_historical_r1i1p1f1_gn_19910101-20101231.nc"
CITIES = "daily_surface_cancities_1990-1993.nc"
ICE = "sic_SImon_CCCma-CanESM5_ssp245_r13i1p2f1_2020.nc"
OCEAN = "tos_Omon_IITM-ESM_1pctCO2_r1i1p1f1_gn_193001-193412.nc"
RADAR = "T_PAGZ35_C_ENMI_20170421090837.hdf"
SWEEP = "dataset1/data1"

# File: its main variable, tiles that divide nothing, and calendar bins if it has dates.
FILES = {
    SST: ("analysed_sst", {"lat": 23, "lon": 31}, None),
    "SMALL_total_column_co2.nc": ("tcco2", {"time": 4, "latitude": 11, "longitude": 9}, "D"),
    "mrsos_day_series/*.nc": ("mrsos", {"time": 77}, "QS-DEC"),
    "small_FC_167_mon_19601101.nc": ("tas", {"latitude": 7, "longitude": 10}, None),
    "A1B_north_america.nc": ("air_temperature", {"time": 7, "latitude": 5}, "25YS"),
    SNOW: ("snw", {"time": 31, "lon": 2}, "YS"),
    CITIES: ("tas", {"time": 7}, "ME"),
    OCEAN: ("tos", {"time": 7, "x": 3}, "YS"),
    ICE: ("siconc", {"j": 10, "i": 7}, "QS"),
    RADAR: ("data", {"phony_dim_0": 13, "phony_dim_1": 17}, None),
    "xcube_demo_level2.zarr": ("conc_chl", {"lat": 9, "lon": 13}, "2D"),
    "era5-2mt-2019-03-uk.grib": ("t2m", {"time": 25, "latitude": 4}, "W"),
    "lambert.grib2": ("t2m", {"y": 20, "x": 30}, None),
    "gc_2mass_k.fits": ("image", (13, 17), None),
}

pytestmark = pytest.mark.filterwarnings("ignore:dropped from the result")


def open_plainly(folder, name):
    """The file as xarray, or for FITS astropy, reads it."""
    path = folder / name
    if "*" in name:
        files = sorted(folder.glob(name))
        return xr.open_mfdataset(files, data_vars="minimal", coords="minimal", compat="override")
    if name.endswith(".fits"):
        return xr.Dataset(
            {"image": (("y", "x"), pytest.importorskip("astropy.io.fits").getdata(path))}
        )
    if "grib" in name:
        pytest.importorskip("cfgrib")
        return xr.open_dataset(path, engine="cfgrib", indexpath="")
    if name == RADAR:
        return xr.open_dataset(path, engine="h5netcdf", group=SWEEP, phony_dims="sort")
    return xr.open_dataset(path, engine="zarr" if name.endswith(".zarr") else None)


@pytest.fixture(scope="module", params=FILES, ids=lambda name: name[:12])
def real(request, data_dir):
    """A file's main variable in float64, the file opened in two ways, and rules for it."""
    name = request.param
    variable, tiles, frequency = FILES[name]
    with open_plainly(data_dir, name) as plain:
        plain = plain.load()
    opened = sidr.open(data_dir / name, group=SWEEP if name == RADAR else None)
    plain = plain.rename_dims(
        {a: b for a, b in zip(plain[variable].dims, opened[variable].dims, strict=True) if a != b}
    )
    awkward = plain.chunk({dim: n // 3 + 2 for dim, n in plain[variable].sizes.items()})
    if not isinstance(tiles, dict):
        tiles = dict(zip(opened[variable].dims, tiles, strict=True))
    inputs = [ds[[variable]] if name == CITIES else ds for ds in (opened, awkward)]
    return plain[variable].astype("f8"), inputs, tiles, frequency


def check(inputs, expected, rules, operator, *args):
    for ds in inputs:
        result = getattr(sidr.query(ds, rules, boundary="trim"), operator)(*args).compute()
        result = result[expected.name]
        assert result.dims == expected.dims
        np.testing.assert_allclose(result, expected, rtol=2e-7, atol=1e-9)
        for dim in expected.indexes:
            assert result.indexes[dim].equals(expected.indexes[dim])


@pytest.mark.parametrize("operator", ["mean", "median"])
@pytest.mark.slow
def test_tiles(real, operator):
    plain, inputs, tiles, _ = real
    with oracle.plain_xarray():
        expected = getattr(plain.coarsen(tiles, boundary="trim"), operator)()
    check(inputs, expected, tiles, operator)


@pytest.mark.slow
def test_the_whole_of_a_dimension(real):
    plain, inputs, tiles, _ = real
    dim = next(iter(tiles))
    with oracle.plain_xarray():
        check(inputs, plain.std(dim), {dim: ...}, "std")


@pytest.mark.slow
def test_calendar_rules(real):
    plain, inputs, _, frequency = real
    if frequency is None:
        pytest.skip("the file has no series of dates")
    with oracle.plain_xarray():
        check(inputs, plain.resample(time=frequency).sum(), {"time": frequency}, "sum")
        check(
            inputs, plain.groupby("time.season").median(), {"time": sidr.Cycle("season")}, "median"
        )
        check(
            inputs, plain.rolling(time=3, center=True).max(), {"time": sidr.Rolling(3, True)}, "max"
        )


@pytest.mark.slow
def test_monthly_quantile_of_a_series(data_dir):
    with open_plainly(data_dir, "mrsos_day_series/*.nc") as plain, oracle.plain_xarray():
        expected = plain.mrsos.load().astype("f8").resample(time="MS").quantile(0.95)
    result = sidr.query(sidr.open(data_dir / "mrsos_day_series/*.nc"), time="MS").quantile(0.95)
    np.testing.assert_allclose(result.mrsos, expected, rtol=1e-12)
    assert [str(edge)[:10] for edge in result.time_bnds.values[0]] == ["2005-12-01", "2006-01-01"]


@pytest.mark.slow
def test_an_ocean_grid_across_the_seam(data_dir):
    ds = sidr.open(data_dir / ICE)
    result = sidr.query(ds, i=4).mean()
    # Away from the poles, a tile's longitude is within a few degrees of its first cell's.
    apart = (result.longitude.values - ds.longitude.values[:, ::4] + 180) % 360 - 180
    assert np.abs(apart[:200]).max() < 2
    assert "vertices_longitude" not in result
    assert "bounds" not in result.longitude.attrs


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "variable"), [(CITIES, "tas"), (SNOW, "snw")])
@pytest.mark.slow
def test_xclims_percentile_doy(data_dir, name, variable):
    calendar = pytest.importorskip("xclim.core.calendar")
    with xr.open_dataset(data_dir / name) as plain:
        expected = calendar.percentile_doy(plain[variable].load().astype("f8"), window=5, per=90)
    rule = sidr.Cycle("dayofyear", window=5, leap="interpolate")
    query = sidr.query(sidr.open(data_dir / name)[variable], time=rule)
    result = query.quantile(0.9, method="median_unbiased")
    expected = expected.squeeze("percentiles").transpose(*result.dims)
    np.testing.assert_array_equal(result.dayofyear, expected.dayofyear)
    np.testing.assert_allclose(result, expected, rtol=1e-9, atol=1e-9)
