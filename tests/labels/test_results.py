"""The labels, bounds, attributes, encodings and dtypes of results."""

import pickle

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dask_sidr as sidr
from tests import oracle
from tests.api.samples import climate, line, refuse_to_compute, series


@pytest.fixture(params=["standard", "standard, chunked", "360_day", "360_day, chunked"])
def ds(request):
    calendar, _, chunked = request.param.partition(", ")
    return climate(calendar).chunk(time=17, lat=3) if chunked else climate(calendar)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4"])
@pytest.mark.parametrize("boundary", ["trim", "pad"])
@pytest.mark.parametrize("size", [3, 7, 20])
def test_tile_labels_align_with_those_of_coarsen(dtype, boundary, size):
    data = series(np.ones(101), freq="7h").expand_dims(x=np.linspace(-89.3, 890, 50).astype(dtype))
    with oracle.plain_xarray():
        expected = data.coarsen(time=size, x=size, boundary=boundary).mean()
    result = sidr.query(data, time=size, x=size, boundary=boundary).mean()
    xr.testing.assert_identical(result.time, expected.time)
    full = slice(50 // size)
    assert_array_equal(result.x.values[full], expected.x.values[full], strict=True)
    assert_allclose(result.x, expected.x, rtol=1e-6)


def test_labels_of_overlapping_and_padded_cftime_tiles():
    data = series(np.ones(5), calendar="noleap")
    result = sidr.query(data, time=sidr.Tiles(3, 2, -1), boundary="pad").sum()
    assert result.time.dt.strftime("%d %H").values.tolist() == ["01 12", "03 00", "04 12"]


def test_repeat_subdivides_labels_and_tiles_undo_it(ds):
    fine = sidr.query(ds.tas, time=sidr.Repeat(4), lat=sidr.Repeat(2)).mean()
    assert_array_equal(fine.lat, [65, 55, 45, 35, 25, 15, 5, -5])
    assert_array_equal(fine.time.dt.hour[:5], [3, 9, 15, 21, 3])
    xr.testing.assert_equal(sidr.query(fine, time=4, lat=2).mean(), ds.tas)


def test_bounds_span_each_group(ds):
    result = sidr.query(ds, time="MS", lat=2).std().compute()
    assert_array_equal(result.lat_bnds, [[70, 30], [30, -10]])
    assert_array_equal(result.time_bnds[:, 0], result.time)
    assert_array_equal(result.time_bnds[:-1, 1], result.time[1:])
    assert result.time_bnds.values[-1, 1] == ds.time_bnds.values[-1, 1]


def test_bounds_of_a_flipped_axis_keep_their_order(ds):
    result = sidr.query(ds.isel(lat=slice(None, None, -1)), lat=2).mean()
    assert_array_equal(result.lat_bnds, [[30, -10], [70, 30]])


def test_bounds_of_windows_and_bounds_as_coordinates(ds):
    result = sidr.query(ds.set_coords("lat_bnds"), lat=sidr.Rolling(2)).mean()
    assert_array_equal(result.coords["lat_bnds"], [[70, 50], [70, 30], [50, 10], [30, -10]])


@pytest.mark.parametrize(
    "rule", [..., sidr.Cycle("month"), sidr.Repeat(2), sidr.Rolling(3, wrap=True)]
)
def test_bounds_with_no_meaning_are_dropped(ds, rule):
    result = sidr.query(ds, time=rule).mean()
    assert list(result.data_vars) == ["tas", "lat_bnds", "crs"]
    assert "time" not in result.coords or "bounds" not in result.time.attrs
    assert ds.time.attrs["bounds"] == "time_bnds"


def test_metadata_stays_and_the_input_is_unchanged(ds):
    before = ds.copy(deep=True)
    result = sidr.query(ds, time="MS").max()
    assert result.attrs == ds.attrs
    assert result.tas.attrs == ds.tas.attrs | {"cell_methods": "area: mean time: maximum"}
    assert result.time.attrs == ds.time.attrs
    for name in "lat", "lon", "height", "lat_bnds", "crs":
        xr.testing.assert_identical(result[name], ds[name])
    for target in result, *result.variables.values():
        target.attrs["touched"] = target.encoding["touched"] = True
    xr.testing.assert_identical(ds, before)
    assert all(ds[name].encoding == before[name].encoding for name in ds.variables)


def test_counts_and_variances_have_their_own_units(ds):
    result = sidr.query(ds.tas, time=...).agg(n="count", h=("histogram", [0, 1]), v="var", s="std")
    assert [result[name].units for name in result] == ["1", "1", "(K)^2", "K"]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("rule", ["MS", 6, "12h"])
def test_a_packed_input_writes_its_result_faithfully(ds, rule, tmp_path):
    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 1000.0, "_FillValue": -32768}
    ds.assign(tas=ds.tas + 720).compute().to_netcdf(tmp_path / "in.nc", encoding={"tas": packing})
    with xr.open_dataset(tmp_path / "in.nc", decode_coords="all") as packed:
        result = sidr.query(packed, time=rule).std()
        result.to_netcdf(tmp_path / "out.nc")
        with xr.open_dataset(tmp_path / "out.nc", decode_coords="all") as written:
            xr.testing.assert_equal(written, result)
            assert written.tas.encoding["grid_mapping"] == "crs"
            for key in "units", "calendar":
                assert written.time.encoding[key] == packed.time.encoding[key]


def test_dimension_order_is_kept_and_new_dimensions_come_last(ds):
    turned = ds.transpose("lon", "time", ...)
    result = sidr.query(turned, time=sidr.Cycle("month")).quantile([0.1, 0.9])
    assert result.tas.dims == ("lon", "month", "lat", "quantile")
    assert_array_equal(result["quantile"], [0.1, 0.9])
    assert result.height.item() == 2


def test_a_scalar_quantile_is_a_scalar_coordinate_until_the_next():
    first = sidr.query(line(range(8)), x=2).quantile(0.5)
    assert first["quantile"].item() == 0.5
    assert sidr.query(first, x=2).quantile(0.25)["quantile"].item() == 0.25
    assert sidr.query(first, x=2).quantile([0, 1]).dims == ("x", "quantile")


def test_auxiliary_coordinates():
    data = series(np.ones(4)).assign_coords(lead=("time", [0, 1, 2, 3]))
    assert_array_equal(sidr.query(data, time=2).sum().lead, [0.5, 2.5])
    assert_array_equal(sidr.query(data, time=sidr.Rolling(2)).sum().lead, data.lead)
    assert "lead" not in sidr.query(data, time="2D").sum().coords


@pytest.mark.parametrize(
    ("cells", "means"), [([357, 1, 3, 5], [359, 4]), ([179, -177, -175, -173], [-179, -174])]
)
def test_2d_longitudes_are_averaged_on_the_circle(cells, means):
    lon = xr.Variable(("j", "i"), [cells, cells], {"units": "degrees_east"})
    grid = xr.DataArray(np.ones((2, 4)), {"x": lon}, ("j", "i"))
    for data in grid, grid.chunk(1):
        assert_allclose(sidr.query(data, j=2, i=2).mean().x, [means])


def test_strings_along_a_queried_dimension_are_dropped_with_a_warning():
    ds = xr.Dataset(
        {"v": ("x", [1, 2]), "note": ("x", ["a", "b"]), "title": "kept"}, {"x": ["p", "q"]}
    )
    with pytest.warns(UserWarning, match="dropped") as caught:
        result = sidr.query(ds, x=2).mean()
    assert list(result.variables) == ["v", "title"]
    assert ["'x'" in str(caught[0].message), "'note'" in str(caught[1].message)] == [True, True]


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
@pytest.mark.parametrize("chunked", [False, True])
def test_dates_as_data(calendar, chunked):
    dates = series(np.zeros(6), calendar=calendar).time.values
    data = line(dates[[3, 0, 1, 5, 4, 2]])
    query = sidr.query(data.chunk(2) if chunked else data, x=3)
    assert_array_equal(query.min(), dates[[0, 2]])
    assert_array_equal(query.max(), dates[[3, 5]])
    assert_array_equal(query.count(), [3, 3])


def test_a_dataset_loses_only_the_variables_that_the_operator_cannot_take():
    ds = xr.Dataset({"v": series([1, 3]), "seen": ("time", pd.date_range("2000", periods=2))})
    with pytest.warns(UserWarning, match="'seen' holds dates, which sum does not take"):
        assert list(sidr.query(ds, time=2).sum()) == ["v"]


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i8", "f4", "f8"])
@pytest.mark.parametrize("name", ["count", "sum", "mean", "min", "max", "var", "std", "median"])
def test_dtypes_are_those_of_unpadded_coarsen(dtype, name):
    with oracle.plain_xarray():
        expected = getattr(line([1, 0, 1, 1], dtype).coarsen(x=2), name)().dtype
    padded = sidr.query(line([1, 0, 1, 1, 0], dtype), x=2, boundary="pad")
    assert getattr(padded, name)().dtype == expected


def test_agg_names_and_forms(ds):
    query = sidr.query(ds, time="MS")
    result = query.agg(p=("quantile", 0.9, "nearest"), s=("std", {"ddof": 1}), top=np.max)
    assert list(result) == ["tas_p", "tas_s", "tas_top", "time_bnds", "lat_bnds", "crs"]
    assert_array_equal(result.tas_p, query.quantile(0.9, method="nearest").tas)
    assert_allclose(result.tas_s, query.std(ddof=1).tas, rtol=1e-6)
    assert_array_equal(result.tas_top, query.max().tas)


def test_anomaly_keeps_the_grid(ds):
    result = sidr.query(ds, time=sidr.Cycle("month")).anomaly()
    xr.testing.assert_identical(result.drop_vars("tas"), ds.drop_vars("tas"))
    assert result.tas.units == "K"


def test_weights_are_matched_by_label_and_broadcast_as_in_xarray():
    ds = climate()[["tas"]]
    ds["zonal"] = ds.tas.mean("lon")
    weights = np.cos(np.radians(ds.lat)) * (1 + ds.lon)
    expected = ds.astype("f8").weighted(weights).sum(["lat", "lon"])
    result = sidr.query(ds, lat=..., lon=...).sum(weights=weights.sortby("lat").T)
    xr.testing.assert_allclose(result, expected)


def test_an_index_of_an_unqueried_dimension_is_kept():
    stacked = climate().tas.stack(cell=["lat", "lon"])
    result = sidr.query(stacked, time="MS").max()
    assert result.indexes["cell"].equals(stacked.indexes["cell"])
    assert_array_equal(
        result.unstack().sel(lat=20), sidr.query(climate().tas, time="MS").max()[:, 2]
    )


def test_building_a_result_computes_nothing(ds):
    with dask.config.set(scheduler=refuse_to_compute):
        query = ds.assign_coords(area=ds.tas[0].drop_vars("time")).sidr.query(time="MS", lat=2)
        results = [query.mean(weights=ds.tas), query.quantile(0.5), query.anomaly()]
    assert all(dask.is_dask_collection(result.tas) for result in results)


def test_a_file_opened_without_dask_stays_unread(tmp_path):
    climate().to_netcdf(tmp_path / "in.nc", encoding={"tas": {"chunksizes": (7, 4, 3)}})
    with xr.open_dataset(tmp_path / "in.nc") as ds:
        result = sidr.query(ds.tas[3:], time=3, memory="64KiB").max()
        assert not ds.tas.variable._in_memory
        xr.testing.assert_equal(result, climate().tas[3:].coarsen(time=3).max())


def test_results_pickle_and_have_stable_names(ds):
    first, second = (sidr.query(ds, time=9).mean() for _ in range(2))
    assert dask.base.tokenize(first) == dask.base.tokenize(second)
    xr.testing.assert_identical(pickle.loads(pickle.dumps(first)), second)


def test_a_dataset_is_the_same_from_other_processes():
    ds = climate("360_day")
    results = [sidr.query(each, time="MS", lat=2).median() for each in (ds, ds.chunk(time=17))]
    xr.testing.assert_identical(
        results[1].compute(scheduler="processes", num_workers=1), results[0]
    )


def test_statistics_of_agg_must_agree_on_a_dimension_that_their_weights_add():
    pairs = sidr.query(line([1.0, 3]), x=2)
    weights = xr.DataArray([1, 10], {"basin": ["north", "south"]})
    found = pairs.agg(a=("sum", {"weights": weights}), b=("sum", {"weights": 2 * weights}))
    assert found.b.sel(basin="south") == 80
    with pytest.raises(sidr.SidrError, match="'basin' different labels"):
        pairs.agg(a=("sum", {"weights": weights}), b=("sum", {"weights": weights[::-1]}))


def test_sorted_groups_of_different_sizes_are_filled_to_the_largest():
    ds = xr.Dataset({"a": (("x", "y"), [[4.0, 1], [3, 2]]), "b": ("x", [7, 5], {"units": "m"})})
    query = sidr.query(ds, x=..., y=...)
    for a, b in query.sort().values(), query.agg(s="sort").values():
        np.testing.assert_array_equal(a, [1, 2, 3, 4])
        np.testing.assert_array_equal(b, [5, 7, np.nan, np.nan])
        assert b.attrs["units"] == "m"
