"""No attribute of a result says anything false, and written results read back as they should."""

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal

import dask_sidr as sidr
from dask_sidr.operators.table import OPERATORS
from tests import oracle
from tests.api.samples import climate, line, series

AIR = {"standard_name": "air_temperature", "long_name": "Air", "units": "K"}
BY_NUMPY = {"count": np.size, "quantile": lambda cells: np.quantile(cells, 0.25)}
STATISTICS = ["count", "sum", "mean", "min", "max", "ptp", "var", "std", "median", "quantile"]


def reread(result, folder, **options):
    result.to_netcdf(folder / "out.nc")
    return xr.load_dataset(folder / "out.nc", **options)


def test_every_operator_has_an_effect():
    methods = {name for name in dir(sidr.Query) if name[0] != "_"}
    assert methods - {"agg", "expand"} == set(OPERATORS)


def test_ranges_mask_nothing(tmp_path):
    limits = {"valid_range": [0.0, 5], "valid_max": 5.0, "actual_range": [1.0, 4]}
    data = line([1.0, 2, 3, 4]).assign_attrs(limits).rename("v")
    data = data.assign_coords(x=("x", [0.0, 1, 2, 5], limits))
    sidr.query(data, x=2).sum().to_netcdf(tmp_path / "sum.nc")
    sidr.query(data, x=sidr.Repeat(2)).max().to_netcdf(tmp_path / "fine.nc")
    with netCDF4.Dataset(tmp_path / "sum.nc") as sums, netCDF4.Dataset(tmp_path / "fine.nc") as up:
        assert sums["v"][:].tolist() == [3, 7]
        assert up["x"][:].tolist()[::7] == [-0.25, 5.75]
    hits = sidr.query(data).filter(above=2).compute()
    assert hits.v.attrs == hits.x.attrs == {}


def test_names_and_units_follow_the_quantity():
    air = series([1.0, 2, 3, 4]).assign_attrs(AIR, GRIB_units="K", source="kept")
    query, hot = sidr.query(air, time=2), sidr.query((air > 2).assign_attrs(air.attrs), time=2)
    cases = [
        (query.max(), "air_temperature", "K", "Air"),
        (query.std(), "air_temperature", "K", "standard deviation of Air"),
        (sidr.query(air, time=...).std(), None, "K", "standard deviation of Air"),
        (query.count(), None, "1", "number of valid values of Air"),
        (query.var(), None, "(K)^2", "variance of Air"),
        (query.anomaly(), None, "K", "anomaly of Air"),
        (query.sum(weights=air), None, None, "weighted sum of Air"),
        (query.apply(np.prod), None, None, "custom statistic of Air"),
        (hot.sum(), None, "1", "sum of a condition on Air"),
        (hot.mean(), None, "1", "mean of a condition on Air"),
        (hot.max(), None, None, "maximum of a condition on Air"),
    ]
    for result, *expected in cases:
        assert [result.attrs.get(k) for k in ("standard_name", "units", "long_name")] == expected
        assert ("GRIB_units" in result.attrs) == (expected[1] == "K")
        assert result.source == "kept"


def test_flags_stay_only_on_values_that_are_flags():
    flags = {"flag_values": np.array([0, 2], "i1"), "flag_meanings": "good bad"}
    query = sidr.query(line([0, 2], "i1").assign_attrs(flags, standard_name="status_flag"), x=2)
    assert query.max().flag_meanings == "good bad"
    assert not query.mean().attrs.keys() & {*flags, "standard_name"}


def test_cell_methods_name_only_cf_methods_and_present_dimensions():
    tas = climate().tas.rename(time="t").assign_attrs(cell_methods="area: t: mean (interval: 1 h)")
    before, area = tas.cell_methods, "area: mean (interval: 1 h)"
    earlier = "mean (interval: 1 h) over t"
    cycle = f"{area} month: minimum (over all times of the same month)"
    cases = [
        (sidr.query(tas, t=2).count(), f"{before} t: sum (number of valid values)", None),
        (sidr.query(tas, t=2).quantile(0.9), area, f"{earlier}; quantile 0.9 over t"),
        (sidr.query(tas, t=2).anomaly(), before, "anomaly over t"),
        (sidr.query(tas, t=..., lat=2).max(), f"{area} lat: maximum", f"{earlier}; maximum over t"),
        (sidr.query(tas, lat=..., lon=...).max(), f"{before} area: maximum", None),
        (sidr.query(tas, t=sidr.Cycle("month")).min(), cycle, earlier),
    ]
    for result, methods, comment in cases:
        assert (result.cell_methods, result.attrs.get("comment")) == (methods, comment)


def test_links_name_only_what_is_still_true():
    ds = climate()
    ds = ds.assign(error=ds.tas, area=ds.lat * ds.lon).assign_coords(day=ds.time.dt.day)
    ds.tas.attrs |= {"ancillary_variables": "error area", "cell_measures": "area: area"}
    ds.tas.attrs["coordinates"] = "day height"
    monthly, coarse = sidr.query(ds, time="MS").mean().tas, sidr.query(ds, lon=2).mean().tas
    assert (monthly.ancillary_variables, monthly.cell_measures) == ("area", "area: area")
    assert (monthly.coordinates, coarse.coordinates) == ("height", "day height")
    for result in coarse, sidr.query(ds.tas, lon=2).mean():
        assert not result.attrs.keys() & {"ancillary_variables", "cell_measures"}
    assert sidr.query(ds.tas, time="MS").mean().cell_measures == "area: area"


@pytest.mark.parametrize(("scale", "offset"), [(0.01, 280), (0.5, 0), (-0.5, 3)])
@pytest.mark.parametrize("name", STATISTICS)
def test_packing_in_attrs_gives_the_true_statistic_or_claims_none(name, scale, offset, tmp_path):
    stored = np.array([-3, 5], "i2")
    packing = {"scale_factor": scale, "add_offset": float(offset), "_FillValue": np.int16(2)}
    data = line(stored).assign_attrs(AIR | packing)
    statistic = ("quantile", 0.25) if name == "quantile" else name
    read = reread(sidr.query(data, x=2).agg(v=statistic), tmp_path).v
    unpacked = name == "count" or (scale > 0 and (name != "sum" or not offset))
    cells = stored * scale + offset if unpacked else stored
    assert_allclose(read, [(BY_NUMPY.get(name) or getattr(np, name))(cells)])
    assert ("units" in read.attrs) == unpacked


def test_a_group_of_fill_values_stays_missing(tmp_path):
    data = line([-9999, -9999, 1, 3], "i2").assign_attrs(_FillValue=np.int16(-9999))
    read = reread(sidr.query(data, x=2).agg(a="mean", b="max"), tmp_path)
    assert_array_equal([read.a, read.b], [[np.nan, 2], [np.nan, 3]])


def test_undecoded_dates(tmp_path):
    data = line([1.0, 5]).assign_attrs(units="days since 2000-01-01", calendar="standard")
    result = sidr.query(data, x=2).agg(n="count", v="var", r="ptp", s="sum", m="mean")
    assert [result[n].attrs.get("units") for n in "nvrs"] == ["1", "(days)^2", "days", None]
    read = reread(result, tmp_path, decode_timedelta=False)
    assert [read[name].item() for name in "nvrs"] == [2, 4, 4, 6]
    assert read.m.values[0] == np.datetime64("2000-01-04")


RULES = [2, sidr.Tiles(3, 2, 1), sidr.Tiles(1, 3), sidr.Repeat(4), sidr.Rolling(2)]


@pytest.mark.parametrize("dims", [("y", "x"), ("x", "y")])
@pytest.mark.parametrize("rule", RULES)
def test_a_transform_gives_the_new_labels(rule, dims):
    crs = ((), 0, {"GeoTransform": "500 10 0 900 0 -20"})
    coords = {"y": 890.0 - 20 * np.arange(6), "x": 505.0 + 10 * np.arange(8), "crs": crs}
    attrs = {"transform": (10, 0, 500, 0, -20, 900), "res": (10, 20)}
    image = xr.DataArray(np.ones((6, 8)), coords, ("y", "x"), attrs=attrs).transpose(*dims)
    result = sidr.query(image, x=rule, y=3, boundary="trim").mean()
    x0, dx, _, y0, _, dy = map(float, result.crs.GeoTransform.split())
    assert_allclose(x0 + dx * (np.arange(result.x.size) + 0.5), result.x)
    assert_allclose(y0 + dy * (np.arange(result.y.size) + 0.5), result.y)
    assert (result.transform, result.res) == ((dx, 0, x0, 0, dy, y0), (dx, -dy))
    for false in sidr.query(image, x=...).mean(), sidr.query(image[2:], x=2).mean():
        assert not {*false.attrs, *false.crs.attrs} & {"transform", "GeoTransform"}
    assert sidr.query(image).filter(above=0).compute().crs.attrs == {}
    assert image.crs.GeoTransform == crs[2]["GeoTransform"]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "cards",
    [
        {"CDELT1": -0.1, "CDELT2": 0.2, "CROTA2": 30.0},
        {"CD1_1": -0.1, "CD1_2": 0.03, "CD2_1": 0.02, "CD2_2": 0.2},
        {"CDELT1": -0.1, "CDELT2": 0.2, "PC1_2": 0.3, "PC2_1": -0.2},
    ],
)
def test_fits_cards_point_at_the_same_sky(rule, cards):
    wcs = pytest.importorskip("astropy.wcs")
    cards = cards | {"CTYPE1": "RA---TAN", "CTYPE2": "DEC--TAN", "CRVAL1": 40.0, "CRVAL2": 10.0}
    cards |= {"CRPIX1": 3.0, "CRPIX2": 1.5}
    image = xr.DataArray(np.ones((6, 8)), {"b": range(6), "a": range(8)}, attrs=cards)
    result = sidr.query(image, a=rule, b=3, boundary="trim").mean()
    new = wcs.WCS({key: value for key, value in result.attrs.items() if key.isupper()})
    assert_allclose(
        new.pixel_to_world_values(np.arange(result.a.size), 1),
        wcs.WCS(cards).pixel_to_world_values(result.a.values, result.b.values[1]),
    )
    assert not sidr.query(image, a=...).mean().attrs.keys() & cards.keys()


def test_attributes_of_the_grid_go_with_their_own_dimensions():
    of_time = {"frequency": "day", "time_coverage_resolution": "P1D"}
    of_area = {"geospatial_lat_max": 60, "nominal_resolution": "100 km", "GRIB_Nx": 6}
    ds = climate("noleap").rename(time="when")
    ds.attrs = of_time | of_area
    assert sidr.query(ds, when="YS").mean().attrs == of_area
    assert sidr.query(ds, lat=2, lon=2).mean().attrs == of_time
    assert sidr.query(ds, lat=sidr.Rolling(2)).mean().attrs == ds.attrs


def around(longitudes):
    lon = np.array(longitudes)
    variables = {"v": ("e", lon * 0), "e_bnds": (("e", "two"), lon[:, None] + [-0.5, 0.5])}
    return xr.Dataset(variables, {"e": ("e", lon, {"units": "degrees_east", "bounds": "e_bnds"})})


@pytest.mark.parametrize(
    ("cells", "size", "labels"),
    [
        ([179.5, -179.5, -178.5, -177.5, -176.5, -175.5], 3, [-179.5, -176.5]),
        ([1.5, 0.5, 359.5, 358.5], 4, [0]),
        ([358.5, 359.5, 0.5, 1.5], 2, [359, 1]),
        ([359.5, 0.5], 2, [0]),
    ],
)
def test_tiles_across_the_seam(cells, size, labels):
    result = sidr.query(around(cells), e=size).mean()
    assert_array_equal(result.e, labels)
    assert_array_equal(result.e_bnds, np.add.outer(labels, [-size / 2, size / 2]))


def test_repeats_across_the_seam():
    result = sidr.query(around([179.5, -179.5]), e=sidr.Repeat(2)).mean()
    assert_array_equal(result.e, [179.25, 179.75, -179.75, -179.25])


def test_tiles_beside_the_seam_keep_the_exact_labels_of_coarsen():
    ds = around(((np.arange(30) * 0.1 + 178.93 + 180) % 360 - 180).astype("f4"))
    with oracle.plain_xarray():
        same = sidr.query(ds, e=3).mean().e.values == ds.v.coarsen(e=3).mean().e.values
    assert np.flatnonzero(~same).tolist() == [3]


@pytest.fixture(scope="module")
def client():
    options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=1, set_as_default=False, **options) as client:
        yield client


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_time_zones_stay_and_are_written_as_utc(client, suffix, tmp_path):
    # The clocks go forward after the second of these.
    hours = pd.date_range("2021-03-28", periods=6, freq="h", tz="Europe/Berlin")
    data = xr.DataArray(np.arange(6.0), {"when": hours}, name="v")
    halves = pd.date_range(hours[0] - pd.Timedelta("15min"), periods=12, freq="30min")
    cases = [
        (sidr.query(data, when=3).mean(), hours[[1, 4]]),
        (sidr.query(data, when="3h").mean(), hours[[0, 3]]),
        (sidr.query(data, when=sidr.Repeat(2)).mean(), halves),
        (sidr.query(data).filter(above=3), hours[4:]),
    ]
    for number, (result, labels) in enumerate(cases):
        kept = pd.DatetimeIndex(result.compute().when.data)
        assert (list(kept), str(kept.tz)) == (list(labels), "Europe/Berlin")
        with sidr.submit(result, client, to=tmp_path / f"{number}{suffix}").result() as written:
            assert_array_equal(written.when, labels.tz_convert(None))


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_durations_are_written(client, suffix, tmp_path):
    steps = pd.to_timedelta(np.arange(4) * 3, "h").to_numpy()
    bounds = (("step", "two"), np.stack([steps, steps + np.timedelta64(3, "h")], 1))
    ds = xr.Dataset({"v": ("step", steps[::-1]), "step_bnds": bounds}, {"step": steps})
    ds.step.attrs["bounds"] = "step_bnds"
    ds.step.encoding = ds.v.encoding = {"units": "hours", "dtype": "i4"}
    result = sidr.query(ds, step=2).max()
    assert_array_equal(result.step, pd.to_timedelta([90, 450], "min"))
    xr.testing.assert_equal(reread(result, tmp_path).v, result.v)
    sidr.submit(result, client, to=tmp_path / f"job{suffix}").result().close()
    xr.testing.assert_equal(xr.load_dataset(tmp_path / f"job{suffix}").v, result.v)
    # Bounds are in the units of their coordinate.
    stored = xr.load_dataset(tmp_path / f"job{suffix}", decode_timedelta=False)
    assert_array_equal(stored.step_bnds / stored.step[0], [[0, 4], [4, 8]])


def test_averaged_cell_areas_and_broken_formulas_lose_their_standard_names():
    level = ("lev", [0.5], {"formula_terms": "ps: ps", "standard_name": "sigma_level"})
    area = ("x", [1.0, 3], {"standard_name": "cell_area"})
    ds = xr.Dataset({"ps": ("x", [5.0, 7], {"cell_measures": "area: area"})})
    query = sidr.query(ds.assign_coords(lev=level, area=area), x=2)
    assert query.mean().area.attrs == {"long_name": "mean of the input's cell area"}
    assert query.mean().lev.attrs == level[2]
    assert query.agg(top="max").lev.attrs == {"long_name": "sigma level"}
