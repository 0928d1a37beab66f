"""No file speaks for the others, and files that differ only in form are joined."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_sidr as sidr
from dask_sidr.io.opening import statics
from dask_sidr.io.opening.units import same_unit
from tests.io.samples import loaded, weather, write

GRID = ("y", "x")


def save(folder, parts, **options):
    paths = [folder / f"part{n}.nc" for n in range(len(parts))]
    for part, path in zip(parts, paths, strict=True):
        part.to_netcdf(path, **options)
    return paths


def pieces(count, steps):
    whole = weather(shape=(count * steps, 3, 4))
    return whole, [whole.isel(time=slice(n * steps, (n + 1) * steps)) for n in range(count)]


def with_area(parts, odd):
    area = np.arange(12.0).reshape(3, 4)
    return [part.assign(area=(GRID, area + (n == odd))) for n, part in enumerate(parts)]


@pytest.mark.parametrize("alone", [True, False])
def test_daily_fields_without_time_are_joined_along_it(tmp_path, alone):
    whole, days = pieces(4, 1)
    days = [day.assign(sst=(GRID, day.tas.values[0])) for day in with_area(days, None)]
    found = sidr.open(
        save(tmp_path, [day.drop_vars("tas") if alone else day for day in days[::-1]])
    )
    np.testing.assert_array_equal(loaded(found.sst), whole.tas)
    highest = sidr.query(found.sst, time=...).max()
    np.testing.assert_array_equal(loaded(highest), whole.tas.max("time"))
    assert sidr.explain(highest).direct
    assert alone or found.area.dims == GRID


@pytest.mark.parametrize("odd", [0, 2, 3])
def test_a_static_variable_that_differs_is_refused_by_name(tmp_path, odd):
    whole, parts = pieces(4, 2)
    paths = save(tmp_path, with_area(parts, odd))
    with pytest.raises(sidr.SidrError, match=f"part{odd}.*drop_variables='area'"):
        sidr.open(paths)
    np.testing.assert_array_equal(loaded(sidr.open(paths, drop_variables="area").tas), whole.tas)


@pytest.mark.parametrize("odd", [None, 1])
def test_what_opening_did_not_compare_is_compared_on_use(tmp_path, monkeypatch, odd):
    monkeypatch.setattr(statics, "_SAMPLED_READS", 1)
    monkeypatch.setattr(statics, "_SLAB_BYTES", 32)
    whole, parts = pieces(4, 2)
    found = sidr.open(save(tmp_path, with_area(parts, odd)))
    np.testing.assert_array_equal(loaded(found.tas), whole.tas)
    for use in (
        lambda area: loaded(area.sum()),
        lambda area: loaded(sidr.query(area, y=..., x=...).sum()),
        lambda area: loaded(pickle.loads(pickle.dumps(area)).sum()),
    ):
        if odd is None:
            assert use(found.area) == 66
        else:
            with pytest.raises(sidr.SidrError, match=r"part1.*'area' has different values"):
                use(found.area)


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_64BIT"])
def test_scalars_that_differ_follow_their_files(tmp_path, kind):
    _, parts = pieces(2, 2)
    parts = [part.assign(gain=1.5 + n, note="ab" * (n + 1), g=9.8) for n, part in enumerate(parts)]
    found = loaded(sidr.open(save(tmp_path, parts, format=kind)))
    assert found.gain.values.tolist() == [1.5, 1.5, 2.5, 2.5]
    assert found.note.values.tolist() == ["ab", "ab", "abab", "abab"]
    assert found.g.dims == ()


def test_a_scalar_coordinate_that_differs_must_be_in_every_file(tmp_path):
    _, (a, b, c) = pieces(3, 2)
    with pytest.raises(sidr.SidrError, match="'height' has different values"):
        sidr.open(save(tmp_path, [a, b.assign_coords(height=2), c.assign_coords(height=10)]))


@pytest.mark.parametrize("stamped", [True, False])
def test_a_flipped_grid_that_is_no_coordinate_is_refused(tmp_path, stamped):
    _, days = pieces(2, 1)
    days = [day.assign(nav_lat=day.y + day.x).drop_vars(["y", "x"]) for day in days]
    days = [day.assign(tas=(GRID, day.tas.values[0])) if stamped else day for day in days]
    with pytest.raises(sidr.SidrError, match="'nav_lat' has different values") as refusal:
        sidr.open(save(tmp_path, [days[0], days[1].isel(y=[2, 1, 0])]))
    assert "drop_variables" not in str(refusal.value)


def test_other_projections_are_refused(tmp_path):
    attrs = [{"grid_mapping_name": "tmerc", "longitude_of_central_meridian": x} for x in (3, 9.0)]
    parts = [p.assign(crs=((), 0, a)) for p, a in zip(pieces(2, 2)[1], attrs, strict=True)]
    with pytest.raises(sidr.SidrError, match="'crs' has longitude_of_central_meridian"):
        sidr.open(save(tmp_path, parts))


@pytest.mark.parametrize("layout", ["classic", "zlib", "v3-zstd"])
@pytest.mark.parametrize("dims", [["y"], ["time", "y", "x"]])
def test_files_that_run_the_other_way_are_put_in_one_order(tmp_path, layout, dims):
    whole = weather(shape=(20, 37, 53))
    whole["area"] = whole.y * 2 + whole.x
    whole["y_bounds"] = ("y", "nv"), np.stack([whole.y + 0.5, whole.y - 0.5], 1)
    whole.y.attrs["bounds"] = "y_bounds"
    late = whole.isel(time=slice(10, None)).isel({d: slice(None, None, -1) for d in [*dims, "nv"]})
    parts = {"a": whole.isel(time=slice(10)), "b": late}
    found = sidr.open([write(part, tmp_path / name, layout) for name, part in parts.items()])
    xr.testing.assert_equal(loaded(found), whole)
    result = sidr.query(found.tas[:, 3:33, 5:], time=5, y=3).max()
    expected = whole.tas[:, 3:33, 5:].coarsen(time=5, y=3).max()
    np.testing.assert_array_equal(loaded(result), expected)
    assert sidr.explain(result).direct


@pytest.mark.parametrize("name", ["x", "station_id"])
def test_no_advice_drops_what_orders_the_rows(tmp_path, name):
    _, parts = pieces(2, 2)
    if name != "x":
        parts = [part.drop_vars("x").assign(station_id=("x", [1, 2, 3, 4])) for part in parts]
    with pytest.raises(sidr.SidrError, match=name) as refusal:
        sidr.open(save(tmp_path, [parts[0], parts[1].isel(x=[1, 0, 3, 2])]))
    assert "drop_variables" not in str(refusal.value)


@pytest.mark.parametrize("overlap", [None, "first"])
@pytest.mark.parametrize("steps", [[0, 1], 0])
def test_undecoded_times_of_different_epochs_are_no_overlap(tmp_path, overlap, steps):
    parts = [
        xr.Dataset({"v": ("t", [n, n])}, {"t": ("t", [0, 1], {"units": f"days since {n}-01-01"})})
        for n in (2001, 2002)
    ]
    paths = save(tmp_path, [part.isel(t=steps) for part in parts])
    with pytest.raises(sidr.SidrError, match="leave out decode_times=False") as refusal:
        sidr.open(paths, decode_times=False, overlap=overlap)
    assert "overlap=" not in str(refusal.value)
    found = loaded(sidr.open(paths))
    np.testing.assert_array_equal(found.v, found.t.dt.year)


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_64BIT"])
@pytest.mark.parametrize("order", [1, -1])
def test_era5_files_of_different_forms_are_joined(tmp_path, kind, order):
    whole, parts = pieces(2, 2)
    forms = [("K", "bnds", "time_bnds"), ("kelvin", "nv", "time_bounds")]
    for n, (units, vertices, name) in enumerate(forms):
        part = parts[n].assign_coords(expver=("time", ["0001", "0005"]) if n else "0001")
        part[name] = ("time", vertices), np.stack([part.time, part.time + pd.Timedelta("1D")], 1)
        part["tas"], part["time"] = part.tas.assign_attrs(units=units), part.time.copy()
        part.time.attrs["bounds"], part.time.encoding["units"] = name, "days since 2000-01-01"
        parts[n] = part.assign_coords(nv=[0, 1]) if n else part
    found = loaded(sidr.open(save(tmp_path, parts, format=kind)[::order]))
    np.testing.assert_array_equal(found.tas, whole.tas)
    np.testing.assert_array_equal(found[found.time.attrs["bounds"]][:, 0], whole.time)
    assert found.expver.values.tolist() == ["0001", "0001", "0001", "0005"]


def test_spellings_of_units():
    same = [("kg m-2 s-1", "kg/m2/s"), ("m s**-1", "metres/second"), ("W m^-2", "W.m-2")]
    same += [("degC", "degrees Celsius"), ("hPa", "millibars"), ("1", "(0 - 1)")]
    other = [("K", "degC"), ("m s-1", "ms-1"), ("mm", "Mm"), ("kg/kg", "g/kg"), ("1", "%")]
    other += [("kg/(m2 s)", "kg/m2 s"), ("m", "0.1 m"), ("m", "m 10"), ("m2", "m2.5")]
    assert [pair for pair in same + other if same_unit(*pair)] == same


def test_files_that_code_their_flags_differently_are_refused(tmp_path):
    _, parts = pieces(2, 3)
    meanings = "land sea", "sea land"
    parts = [
        p.assign(tas=p.tas.assign_attrs(flag_meanings=m))
        for p, m in zip(parts, meanings, strict=True)
    ]
    with pytest.raises(ValueError, match="different flag_meanings"):
        sidr.open(save(tmp_path, parts))
