"""Parquet and CSV outputs list what ``to_dataframe`` lists."""

import csv
import os
import pickle
import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
import xarray as xr

import dask_sidr as sidr
from benchmarks.clusters import local_client
from dask_sidr.errors import SidrError
from tests.io.write.driver import blocks, disk_full, fill, start, ten_blocks, values_of, write
from tests.io.write.test_contract import every_dtype


@pytest.fixture(params=["parquet", "csv"])
def out(request, tmp_path):
    return tmp_path / f"résultat [1].{request.param}"


@pytest.fixture(scope="module")
def client():
    with local_client(2) as client:
        yield client


def assert_lists(path, expected):
    """Check a table against a DataFrame, whose text and model dates are compared as text."""
    if path.suffix == ".parquet":
        with path.open("rb") as file:
            found = pd.read_parquet(file)
    else:
        texts = {name: str for name in expected if expected[name].dtype.kind == "O"}
        found = pd.read_csv(path, dtype=texts)
    assert sorted(found) == sorted(expected)
    assert len(found) == len(expected)
    for name, column in expected.items():
        if column.dtype.kind == "O":
            assert list(found[name].fillna("")) == list(map(str, column))
        elif column.dtype.kind == "f" and path.suffix == ".csv":  # pandas may round the last digit.
            np.testing.assert_allclose(found[name].astype(column.dtype), column, rtol=1e-12)
        else:
            parse = {"M": pd.to_datetime, "m": pd.to_timedelta}.get(column.dtype.kind, pd.Series)
            np.testing.assert_array_equal(parse(found[name]).astype(column.dtype), column)


@pytest.mark.parametrize("batch", [2, 7, 100])
def test_every_dtype_in_any_order_of_blocks(out, batch, monkeypatch):
    monkeypatch.setattr("dask_sidr.io.write.rows._BATCH_ROWS", batch)
    template = every_dtype().drop_vars("empty")
    template["turned"] = -template.f8.T.chunk(x=1, y=3) / 7
    template["before"] = -template.span
    sink = start(out, template)
    for block in reversed(blocks(template)):
        sink.writer(block[0])(block[1], values_of(template, *block))
    assert not out.exists()
    sink.commit()
    assert sidr.is_complete(out)
    assert os.listdir(out.parent) == [out.name]
    expected = template.compute()
    assert_lists(out, expected.to_dataframe(["y", "x"]).reset_index())
    for cells in {}, {"y": slice(None, None, -2), "x": 1}, {"y": [4, 0]}, {"y": slice(0)}:
        xr.testing.assert_identical(sink.open().isel(cells).compute(), expected.isel(cells))


def test_dates_print_alike_in_every_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("dask_sidr.io.write.rows._BATCH_ROWS", 1)
    time = pd.date_range("2000-01-01", periods=2, freq="12h")
    template = xr.Dataset({"a": ("time", da.ones(2))}, {"time": time, "day": time[0]})
    write(out := tmp_path / "o.csv", template)
    rows = ["2000-01-01 00:00:00,2000-01-01,1", "2000-01-01 12:00:00,2000-01-01,1"]
    assert out.read_text().splitlines()[1:] == rows


def test_formulas_stay_text_and_negative_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=A1", "\r=A1", "  =A1"]
    names = [*formulas, 'a,"b"\n=c', "Côte d'Ivoire"]
    coords = {"@site": names, "code": ("@site", np.char.encode(names, "utf-8"))}
    template = xr.Dataset({"=x": ("@site", da.full(9, -1.5))}, coords)
    write(tmp_path / "o.csv", template)
    with open(tmp_path / "o.csv", newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["'@site", "code", "'=x"]
    texts = [f"'{name}" if name in formulas else name for name in names]
    assert rows == [[text, text, "-1.5"] for text in texts]
    write(tmp_path / "o.parquet", template)
    assert list(pd.read_parquet(tmp_path / "o.parquet")["@site"]) == names


def test_bounds_do_not_repeat_rows_and_parquet_keeps_units(tmp_path):
    template = ten_blocks().assign(x_bnds=(("x", "bnds"), np.ones((4, 2))))
    template.x.attrs["bounds"] = "x_bnds"
    write(out := tmp_path / "o.parquet", template)
    assert_lists(out, ten_blocks().tas.to_dataframe().reset_index())
    assert pyarrow.parquet.read_schema(out).field("tas").metadata == {b"units": b"K"}


def test_a_stacked_dimension_is_listed_by_its_levels(out):
    write(out, ten_blocks().stack(cell=["time", "x"]))
    assert_lists(out, ten_blocks().tas.to_dataframe().reset_index())


def test_integers_with_gaps_in_a_later_batch(out, monkeypatch):
    monkeypatch.setattr("dask_sidr.io.write.rows._BATCH_ROWS", 1)
    write(out, xr.Dataset({"a": ("x", da.ones(2))}, {"code": ("x", pd.array([-3, None]))}))
    assert_lists(out, pd.DataFrame({"x": [0, 1], "code": [-3, np.nan], "a": 1.0}))


def test_a_scalar_is_one_row(out):
    write(out, ten_blocks().max())
    assert_lists(out, pd.DataFrame({"tas": [115.0]}))


def test_a_table_is_never_whole_in_memory(out, monkeypatch):
    monkeypatch.setattr("dask_sidr.io.write.rows._BATCH_ROWS", 2**13)
    template = xr.Dataset({"a": (("y", "x"), da.ones((500, 1000), chunks=(500, 50)))})
    write(out, template.isel(y=[0]))
    tracemalloc.start()
    try:
        write(out, template, overwrite=True)
        assert tracemalloc.get_traced_memory()[1] < template.nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("written", [0, 10])
def test_a_full_disk_leaves_the_old_table(out, written):
    write(out, ten_blocks())
    with pytest.raises(FileExistsError, match="overwrite=True"):
        start(out, ten_blocks())
    before, sink = out.read_bytes(), start(out, ten_blocks() + 1, overwrite=True)
    fill(sink, ten_blocks() + 1, written)
    with disk_full(after_bytes=100), pytest.raises(SidrError, match="File too large"):
        fill(sink, ten_blocks() + 1), sink.commit()
    sink.abort()
    assert (os.listdir(out.parent), out.read_bytes()) == ([out.name], before)


def test_what_a_table_cannot_hold_is_refused_at_once(out):
    for result in ten_blocks() * 1j, xr.DataTree.from_dict({"a": ten_blocks()}):
        with pytest.raises(SidrError, match="cannot be stored"):
            start(out, result)
    with pytest.raises(SidrError, match="takes no encoding"):
        sidr.submit(ten_blocks(), to=out, encoding={"tas": {"dtype": "f4"}})
    assert not os.listdir(out.parent)


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
@pytest.mark.parametrize("kind", ["mean", "filter", "nothing", "events"])
def test_jobs(client, out, kind, calendar, monkeypatch):
    monkeypatch.setattr("dask_sidr.cluster.client.result._CHUNK_ROWS", 16)
    time = xr.date_range("2000-01-01", periods=90, calendar=calendar)
    values = np.random.default_rng(0).normal(size=(90, 3))
    array = xr.DataArray(values, {"time": time, "site": ["a", "b", "c"]}, name="v").chunk(time=40)
    result = {
        "mean": lambda: sidr.query(array, time="MS").mean(),
        "filter": lambda: sidr.query(array).filter(above=0),
        "nothing": lambda: sidr.query(array).filter(above=99),
        "events": lambda: sidr.query(array > 0, time=90).events(),
    }[kind]()
    expected = result.compute(scheduler="sync")
    found = sidr.submit(result, client, to=out).result()
    xr.testing.assert_equal(pickle.loads(pickle.dumps(found)), expected)
    assert_lists(out, expected.to_dataframe().reset_index(drop=kind != "mean"))
