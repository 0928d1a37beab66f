"""Several files become one dataset, or are refused by name."""

import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from tests.io.samples import assert_same, by_xarray, loaded, read_in_place, weather, write

SMALL = (5, 4, 3)


def year(n, **options):
    return weather(f"{n}-01-01", SMALL, seed=n, **options)


def test_each_file_has_its_own_format_packing_and_time_units(tmp_path):
    packed = {"dtype": "i2", "add_offset": 280.0, "_FillValue": -1}
    paths = [
        write(year(2002), tmp_path / "a.nc", "classic", **packed, scale_factor=0.01),
        write(year(2000), tmp_path / "b.nc", "offset64", **packed, scale_factor=0.5),
        write(year(2001), tmp_path / "c.nc", "tiny-chunks", _FillValue=1e20, chunksizes=(2, 2, 2)),
    ]
    write(year(2003).isel(time=slice(0)), tmp_path / "empty.nc")
    expected = xr.concat([by_xarray(path) for path in paths], "time").sortby("time")
    dataset = sidr.open(tmp_path / "*.nc")
    assert_same(dataset, expected)
    np.testing.assert_array_equal(read_in_place(dataset.tas), expected.tas)
    assert "scale_factor" not in dataset.tas.encoding


@pytest.mark.parametrize(("dim", "layout"), [("y", "contiguous"), ("x", "classic")])
def test_joined_along_the_dimension_that_differs(tmp_path, dim, layout):
    data = weather()
    for name, span in ("b", slice(20)), ("a", slice(20, 21)), ("c", slice(21, None)):
        write(data.isel({dim: span}), tmp_path / name, layout)
    assert_same(sidr.open(str(tmp_path / "?")), data)


def test_records_without_a_coordinate_follow_the_numbers_in_the_names(tmp_path):
    parts = {n: year(n + 2000).drop_vars("time") for n in (2, 10)}
    for n, part in parts.items():
        write(part, tmp_path / f"run{n}.nc")
    assert_same(sidr.open(tmp_path / "run*.nc"), xr.concat(parts.values(), "time"))


def test_bounds_text_and_scalars_as_xarray(tmp_path):
    for n in 2000, 2001:
        data = year(n).assign_coords(height=2.0, run=n).assign(area=("x", [1.0, 2, 3]))
        data["bounds"] = ("time", "nv"), np.stack([data.time.values] * 2, 1)
        data["seen"] = ("time", "x"), np.stack([data.time.values] * 3, 1)
        data["note"] = "time", ["é" * (n - 1999)] * 5
        data.time.attrs["bounds"], data.time.encoding["units"] = "bounds", f"days since {n}-01-01"
        write(data, tmp_path / f"{n}.nc", "chunked", chunksizes=SMALL)
    options = {"data_vars": "minimal", "coords": "different", "compat": "equals"}
    with xr.open_mfdataset(sorted(tmp_path.iterdir()), engine="netcdf4", **options) as expected:
        expected = loaded(expected)
    assert_same(sidr.open(tmp_path / "*.nc"), expected.assign(note=expected.note.astype(str)))


def test_a_series_that_outgrows_datetime64(tmp_path):
    parts = [year(n, calendar="standard") for n in (2200, 2300)]
    paths = [write(part, tmp_path / f"{n}.nc") for n, part in enumerate(parts)]
    with pytest.warns(xr.SerializationWarning, match="cftime"):
        assert_same(sidr.open(paths), xr.concat(parts, "time"))


def test_files_of_different_variables_are_merged(tmp_path):
    for n in 2000, 2001:
        year(n).to_netcdf(tmp_path / f"tas{n}.nc")
        year(n).rename(tas="pr").to_netcdf(tmp_path / f"pr{n}.nc")
    expected = xr.concat([year(2000), year(2001)], "time")
    assert_same(sidr.open(tmp_path / "*.nc"), expected.assign(pr=expected.tas))


def with_units(data, units):
    return data.assign(tas=data.tas.assign_attrs(units=units))


def with_grid(data, shift):
    return data.assign_coords(lon=(("y", "x"), np.ones(SMALL[1:]) + shift))


@pytest.mark.parametrize("layout", ["classic", "contiguous"])
@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (lambda: weather("2000-01-05", SMALL), "overlap"),
        (lambda: year(2000), "overlap"),
        (lambda: year(2001).isel(x=slice(2)), "different grids"),
        (lambda: year(2001).assign_coords(x=[0, 2, 5.0]), "grids differ.*'x'"),
        (lambda: year(2001).isel(y=[1, 0, 2, 3]), "grids differ.*'y'"),
        (lambda: year(2001).transpose("time", "x", "y"), "different grids"),
        (lambda: with_grid(year(2001), 1), "grids differ.*'lon'"),
        (lambda: year(2001, calendar="noleap"), "different calendars"),
        (lambda: with_units(year(2001), "degC"), "different units"),
        (lambda: year(2001).assign(pr=lambda d: d.tas), "only.*has 'pr'"),
        (lambda: year(2001).isel(time=[0, 2, 1]), "not sorted"),
        (lambda: year(2001).pipe(lambda d: d.assign_coords(time=d.time.shift(time=1))), "missing"),
    ],
)
def test_refusals_name_the_file_and_the_cause(tmp_path, layout, second, cause):
    write(with_grid(year(2000), 0), tmp_path / "first.nc", layout)
    data = second()
    data.time.encoding["dtype"] = "f8"
    write(data, tmp_path / "second.nc", layout)
    with pytest.raises(sidr.SidrError, match=cause) as refusal:
        sidr.open(tmp_path / "*.nc")
    assert "second.nc" in str(refusal.value)


def test_real_series(data_dir):
    paths = sorted(data_dir.glob("mrsos_day_series/*.nc"))
    options = {"data_vars": "minimal", "coords": "minimal", "compat": "override"}
    with xr.open_mfdataset(paths, engine="netcdf4", **options) as expected:
        assert_same(sidr.open(paths[::-1]), loaded(expected))
