"""What holds for every kind of output."""

import os

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from dask_sidr.api.outputs import is_complete
from dask_sidr.errors import SidrError
from tests.io.write.driver import blocks, fill, load, snapshot, start, ten_blocks, values_of, write


@pytest.fixture(params=["format 2", "format 3", "nc"])
def out(request, tmp_path, monkeypatch):
    if request.param == "nc":
        return tmp_path / "résultat [1] {a}?.nc"
    monkeypatch.setattr("tests.io.write.driver.LAYOUT", request.param)
    return tmp_path / "résultat [1] {a}?.zarr"


def every_dtype():
    numbers = np.arange(15).reshape(5, 3)
    dates = np.datetime64("2001-01-01", "ns") + numbers * np.timedelta64(10**15 + 1, "ns")
    dates[1, 1] = np.datetime64("NaT", "ns")
    noleap = xr.date_range("2000-02-27", periods=15, calendar="noleap", use_cftime=True)
    arrays = {
        **{kind: numbers.astype(kind) for kind in ["i1", "u1", "i2", "u8", "f4", "f8"]},
        "big_endian": numbers.astype(">f4"),
        "huge": numbers + 2**53,
        "flag": numbers % 2 == 0,
        "date": dates,
        "span": dates - dates[0, 0],
        "noleap": noleap.values.reshape(5, 3),
        "text": np.char.add("é", numbers.astype(str)),
        "objects": numbers.astype(str).astype(object),
    }
    dataset = xr.Dataset({name: (("y", "x"), a) for name, a in arrays.items()})
    dataset = dataset.assign_coords(lon=(("y", "x"), numbers / 7), name=("x", ["a", "bb", ""]))
    dataset = dataset.chunk(y=2, x=2).assign_coords(height=2.0)
    return dataset.assign(total=((), da.from_array(np.array(4.5))), empty=("none", da.ones(0)))


def test_every_dtype_comes_back(out):
    template = every_dtype()
    sink = start(out, template)
    assert {name for name, _ in fill(sink, template)} <= set(template.data_vars)
    for committed in (False, True):
        assert is_complete(out) == committed
        for block in blocks(template):
            np.testing.assert_array_equal(sink.read(*block), values_of(template, *block))
        sink.commit()
    stored = load(out)
    xr.testing.assert_identical(stored, template.compute())
    assert all(stored[name].dtype == template[name].dtype for name in ["u1", "f4", "flag", "huge"])
    with sink.open() as lazy:
        assert lazy.f4.chunks == template.f4.chunks


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
@pytest.mark.parametrize("units", ["days since 1850-01-01", None])
def test_cf_metadata(out, calendar, units):
    edges = xr.date_range("2000-01-01", periods=5, freq="MS", calendar=calendar).values
    middles = edges[:-1] + (edges[1:] - edges[:-1]) / 2
    template = xr.Dataset(
        {
            "tas": ("time", np.arange(4.0), {"units": "K", "grid_mapping": "crs"}),
            "time_bnds": (("time", "bnds"), np.stack([edges[:-1], edges[1:]], axis=1)),
        },
        {
            "time": ("time", middles, {"bounds": "time_bnds"}),
            "lat": ("lat", [1.0], {"bounds": "gone"}),
        },
        {"title": "Test"},
    ).chunk(time=3)
    template["crs"] = ((), 0, {"grid_mapping_name": "latitude_longitude"})
    if units:
        template.time.encoding = {"units": units, "calendar": calendar, "dtype": "i4"}
    before = dict(template.time.encoding)
    write(out, template.assign_coords(height=2.0))
    del template.lat.attrs["bounds"]
    xr.testing.assert_identical(load(out), template.assign_coords(height=2.0).compute())
    raw = load(out, decode_cf=False)
    assert raw.time.units == (units or raw.time.units)
    assert raw.time_bnds.attrs.get("units", raw.time.units) == raw.time.units
    assert "_FillValue" not in {*raw.lat.attrs, *raw.time.attrs, *raw.time_bnds.attrs}
    assert "coordinates" not in {*raw.time_bnds.attrs, *raw.crs.attrs}
    assert template.time.encoding == before


@pytest.mark.parametrize("gap", [0, 2])
def test_a_gap_in_a_model_s_dates_is_refused_by_name(out, gap):
    dates = xr.date_range("2000-02-28", periods=3, calendar="360_day").values.copy()
    dates[gap] = np.nan
    with pytest.raises(SidrError, match="'peak' has missing dates in the 360_day calendar"):
        write(out, xr.Dataset({"peak": ("x", dates)}).chunk(2))
    assert not out.exists()


def test_times_that_the_units_would_round_stay_exact(out):
    time = pd.date_range("2020-01-01", periods=4, freq="1234567ns")
    template = xr.Dataset({"a": ("time", da.ones(4))}, {"time": time})
    template.time.encoding["units"] = "days since 1850-01-01"
    write(out, template)
    np.testing.assert_array_equal(load(out).time, time)


def test_inherited_packing_and_chunks_are_dropped(out):
    template = ten_blocks() / 1000
    template.tas.encoding = {
        "dtype": "i2",
        "scale_factor": 0.5,
        "add_offset": 400,
        "chunks": (5, 4),
    }
    write(out, template)
    xr.testing.assert_identical(load(out), template.compute())


def test_attributes_from_json_are_kept(out):
    write(out, ten_blocks().assign_attrs(simple=True, nothing=None, nested={"a": [1]}))
    as_json = {"simple": "true", "nothing": "null", "nested": '{"a": [1]}'}
    as_is = {"simple": True, "nothing": None, "nested": {"a": [1]}}
    assert load(out).attrs == (as_json if out.suffix == ".nc" else as_is)


@pytest.mark.parametrize("n_hits", [0, 3])
def test_sparse(out, n_hits):
    template = ten_blocks()
    sink = start(out, template, sparse=True)
    found = np.array([(i, i / 2) for i in range(n_hits)], [("index", "i8"), ("value", "f4")])
    for name, position in blocks(template):
        sink.writer(name)(position, found[: n_hits * (position == (0, 0))])
    assert not is_complete(out)
    hits = xr.Dataset(
        {"tas": ("hit", found["value"])}, {"time": ("hit", template.time.values[:n_hits])}
    )
    sink.set_hits(hits)
    sink.commit()
    assert is_complete(out)
    np.testing.assert_array_equal(sink.read("tas", (0, 0)), found)
    xr.testing.assert_identical(load(out), hits)


def test_commit_refuses_missing_blocks(out):
    sink = start(out, ten_blocks())
    fill(sink, ten_blocks(), 9)
    with pytest.raises(SidrError, match="lacks 1 of its 10 blocks"):
        sink.commit()
    sink.abort()
    assert not is_complete(out)


def test_a_block_of_the_wrong_shape_is_refused(out):
    sink = start(out, ten_blocks())
    with pytest.raises(SidrError, match=r"shape \(1, 4\)"):
        sink.writer("tas")((0, 0), np.ones((1, 4)))
    assert not sink.finished()
    sink.abort()


def test_another_query_needs_overwrite(out):
    write(out, ten_blocks())
    other = ten_blocks().rename(tas="pr")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        start(out, other, query="query-2")
    xr.testing.assert_identical(load(out), ten_blocks().compute())
    write(out, other, query="query-2", overwrite=True)
    xr.testing.assert_identical(load(out), other.compute())


def test_a_foreign_file_needs_overwrite(out):
    out.write_text("notes")
    assert not is_complete(out)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        start(out, ten_blocks())
    assert out.read_text() == "notes"
    write(out, ten_blocks(), overwrite=True)
    assert is_complete(out)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda ds: ds.rename(tas="a/b"),
        lambda ds: ds.assign_attrs(bad=object()),
        lambda ds: ds.stack(cell=["time", "x"]),
    ],
)
def test_a_result_that_cannot_be_stored_destroys_nothing(out, spoil):
    write(out, ten_blocks())
    before = snapshot(out.parent)
    with pytest.raises(SidrError, match="cannot be stored"):
        start(out, spoil(ten_blocks()), overwrite=True)
    assert snapshot(out.parent) == before


@pytest.mark.parametrize("how", ["same", "relative", "link", "inside", "around", "encoding"])
def test_an_input_is_never_overwritten(out, how, monkeypatch):
    write(out, ten_blocks())
    monkeypatch.chdir(out.parent)
    os.symlink(out, "link")
    before, template = snapshot(out.parent), ten_blocks()
    paths = {"same": out, "relative": out.name, "link": "link", "inside": out / "a.nc"}
    inputs = {str({**paths, "around": out.parent}.get(how, "elsewhere.nc"))}
    if how == "encoding":
        template.tas.encoding["source"] = str(out)
    with pytest.raises(SidrError, match="overlaps the input"):
        start(out, template, inputs=inputs, overwrite=True)
    assert snapshot(out.parent) == before


def test_an_unwritable_path_is_refused_at_once(out):
    out.write_text("a file, not a folder")
    with pytest.raises(SidrError, match=r"cannot write output .*(Not a directory|File exists)"):
        start(out / out.name, ten_blocks())


@pytest.mark.parametrize(
    ("to", "message"),
    [
        ("out.txt", "end it in .zarr"),
        ("", "end it in .zarr"),
        (3, "path or URL"),
        ("memory://out.nc", "only be written to a local path"),
        ("nowhere://out.zarr", "unknown protocol"),
    ],
)
def test_bad_destinations(to, message):
    with pytest.raises(SidrError, match=message):
        start(to, ten_blocks())


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for to in ["~/new/a.zarr/", "~/new/b.NC", f"file://{tmp_path}/new/c.zarr"]:
        write(to, ten_blocks())
        assert is_complete(to)
    assert sorted(os.listdir(tmp_path / "new")) == ["a.zarr", "b.NC", "c.zarr"]


def test_a_store_may_lie_at_the_root_of_its_protocol():
    write("memory://at-the-root.zarr", ten_blocks())
    assert is_complete("memory://at-the-root.zarr")
