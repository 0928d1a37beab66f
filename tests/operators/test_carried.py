"""Running sums and events, which carry state from one piece and one split to the next."""

import dask
import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import dask_sidr as sidr
from dask_sidr.cli import main
from tests import oracle
from tests.graph.cases import random_chunks

RULES = [..., 37, sidr.Tiles(9, 14), "MS", "YS", sidr.Cycle("month")]
CALENDARS = ["standard", "360_day", "noleap"]


@pytest.fixture(autouse=True)
def synchronous():
    with dask.config.set(scheduler="sync"):
        yield


def case(seed, folder):
    """A record with gaps, as NumPy values and as they are stored, chunked or left in memory."""
    rng = np.random.default_rng(seed)
    dims = list(rng.permutation(["valid", "a", "b"]))
    times = xr.date_range("2003-11-20", periods=480, calendar=CALENDARS[rng.integers(3)])
    times = times.delete([*rng.integers(0, 480, 4), *range(100, 140)])
    shape = [len(times) if dim == "valid" else int(rng.integers(2, 6)) for dim in dims]
    values = rng.choice([0, 1, 2, -1.5, np.nan], shape, p=[0.2, 0.3, 0.2, 0.2, 0.1])
    array = xr.DataArray(values, {"valid": times}, dims, name="v")
    lazy = [array, array.chunk({d: random_chunks(rng, n) for d, n in array.sizes.items()})][
        seed % 2
    ]
    if rng.random() < 0.5:
        array.chunk(valid=int(rng.integers(10, 50)), a=3).to_zarr(folder / "in.zarr", zarr_format=2)
        lazy = sidr.open(folder / "in.zarr").v
    return array, lazy, RULES[seed % len(RULES)], rng


def running_sums(array, rule):
    series = array.transpose("valid", ...)
    sums = np.full(series.shape, np.nan)
    for cells in oracle.groups(array, "valid", rule, "pad"):
        sums[cells] = np.nancumsum(series.values[cells], axis=0)
    return series.copy(data=sums).transpose(*array.dims)


@pytest.mark.parametrize("seed", range(18))
def test_cumsum_and_what_reads_it(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("dask_sidr.graph.running._SEGMENT_SHARE", 0.01)
    array, lazy, rule, rng = case(seed, tmp_path)
    limits = {"boundary": "pad", "memory": "400KiB", "keyblocks": [None, 7][rng.integers(2)]}
    found, expected = sidr.query(lazy, valid=rule, **limits).cumsum(), running_sums(array, rule)
    xr.testing.assert_equal(found.compute(), expected)
    step = slice(int(rng.integers(400)), None, int(rng.choice([1, 17, -3])))
    for read in lambda x: x.isel(valid=step), lambda x: x.T.diff("valid"):
        tops = sidr.query(read(found), valid=50, **limits).max()
        assert_array_equal(tops, oracle.reduction(read(expected), {"valid": 50}, "pad", "max"))
    last = sidr.query(found.isel(valid=-1), a=...).sum()
    assert_array_equal(last, expected.isel(valid=-1).sum("a"))
    twice = sidr.query(found, valid="YS", **limits).cumsum()
    assert_array_equal(twice, running_sums(expected, "YS"))


def test_cumsum_keeps_integers_exact_and_infinities_lasting(monkeypatch):
    monkeypatch.setattr("dask_sidr.graph.running._SEGMENT_SHARE", 0)
    odd = np.ones(90)
    odd[[9, 10]] = np.inf, -np.inf
    for values in np.full(90, 2**53 + 1), odd, np.ones(90, bool):
        found = sidr.query(xr.DataArray(values, dims="x").chunk(2), x=..., keyblocks=9).cumsum()
        with np.errstate(invalid="ignore"):
            assert_array_equal(found.values, values.cumsum(), strict=True)


@pytest.fixture
def maps(tmp_path):
    times = xr.date_range("2001", periods=4 * 365, calendar="noleap")
    values = np.random.default_rng(0).random((len(times), 20, 30), "f4")
    array = xr.DataArray(values, {"time": times}, ("time", "y", "x"), name="v")
    array.chunk(time=5).to_zarr(tmp_path / "maps.zarr", zarr_format=2)
    return array, sidr.open(tmp_path / "maps.zarr").v


def test_a_query_of_yearly_sums_reads_maps_once(maps):
    array, stored = maps
    sums = sidr.query(stored, time="YS", memory="2MiB").cumsum()
    dates = sidr.query(sums > 100, time="YS", memory="2MiB").runs("start")
    assert array.nbytes <= sidr.explain(dates).bytes_read < 1.01 * array.nbytes
    passed = array.values.astype("f8").reshape(4, 365, 20, 30).cumsum(1).astype("f4") > 100
    days = passed.argmax(1) + 365 * np.arange(4)[:, None, None]
    assert_array_equal(dates, array.time.values[days])


def test_a_whole_record_is_summed_in_small_tasks_and_resumes_under_any_memory(maps, tmp_path):
    array, stored = maps
    sums = sidr.query(stored, time=..., memory="1MiB").cumsum()
    assert sidr.explain(sums).bytes_read <= 2.3 * array.nbytes
    written = sidr.submit(sums, to=tmp_path / "sums.zarr").result()
    assert_allclose(written, array.astype("f8").cumsum("time"), rtol=1e-7)
    again = sidr.query(stored, time=...).cumsum()
    xr.testing.assert_equal(sidr.submit(again, to=tmp_path / "sums.zarr").result(), written)


def listed_events(array, rule, least, gap, of):
    series, rows = array.transpose(..., "valid"), []
    values, times = of.broadcast_like(array).transpose(*series.dims).values, array.valid.values
    steps = np.arange(len(times)) + oracle.stretches(array.indexes["valid"])
    groups = [np.array(cells, int) for cells in oracle.groups(array, "valid", rule, "pad")]
    for place in np.ndindex(series.shape[:-1]):
        for cells in groups:
            for first, last in oracle.spells(series.values[place][cells], steps[cells], least, gap):
                inside = values[place][cells[first : last + 1]]
                inside = inside[~np.isnan(inside)]
                found = (inside.mean(), inside.max()) if len(inside) else (np.nan, np.nan)
                ends = times[cells[first]], times[cells[last]], last - first + 1
                rows.append((*place, *ends, *found, inside.sum()))
    names = *series.dims[:-1], "start", "end", "length", "mean", "max", "sum"
    return dict(zip(names, zip(*sorted(rows), strict=True), strict=True))


@pytest.mark.parametrize("seed", range(18))
def test_events(seed, tmp_path):
    array, lazy, rule, rng = case(seed, tmp_path)
    least, gap = int(rng.integers(1, 5)), int(rng.choice([0, 1, 3, 45]))
    of = array.copy(data=rng.integers(-9, 9, array.shape)).where(rng.random(array.shape) > 0.2)
    of = of.isel(a=0) if rng.random() < 0.3 else of.T.chunk(valid=33)
    query = sidr.query(lazy, valid=rule, boundary="pad", memory="200KiB", keyblocks=5)
    found, expected = (
        query.events(least, gap, of).compute(),
        listed_events(array, rule, least, gap, of),
    )
    assert found.variables.keys() == expected.keys()
    for name, column in expected.items():
        assert_array_equal(found[name], column, name)


@pytest.mark.parametrize("suffix", [".zarr", ".nc"])
def test_events_as_a_job_and_on_the_command_line(suffix, maps, tmp_path):
    array, stored = maps
    events = sidr.query(stored > 0.8, time=..., keyblocks=4).events(4, 2, of=stored)
    assert sidr.explain(events).bytes_read == array.nbytes
    expected = events.compute()
    assert expected.length.sum() == sidr.query(stored > 0.8, time=...).runs("total", 4, 2).sum() > 0
    for blocks in 4, 9:
        events = sidr.query(stored > 0.8, time=..., keyblocks=blocks).events(4, 2, of=stored)
        job = sidr.submit(events, to=tmp_path / f"job{suffix}", overwrite=suffix == ".nc")
        xr.testing.assert_equal(job.result(), expected)
    out = str(tmp_path / f"command{suffix}")
    words = "--expr", "hot=v > 0.8", "--over", "time=all", "--op", "events:4:max_gap=2:of=v"
    done = CliRunner().invoke(main, ["run", str(tmp_path / "maps.zarr"), *words, "-o", out])
    assert done.exit_code == 0, done.output
    with xr.open_dataset(out) as written:
        assert_array_equal(written["max"], expected["max"])


@pytest.mark.parametrize("kind", ["filter", pytest.param("events", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("to", "unit"), [("list.zarr", "chunks"), ("list.nc", "chunksizes")])
def test_a_long_list_is_written_in_chunks(kind, to, unit, maps, tmp_path, monkeypatch):
    monkeypatch.setattr("dask_sidr.cluster.client.result._CHUNK_ROWS", 400)
    names = ("x", np.array([f"site {n**3}" for n in range(30)], object))
    delays = ("y", np.arange(-19, 1).clip(-1).astype("m8[h]") + np.timedelta64(25, "h"))
    cells = maps[1].assign_coords(name=names, delay=delays, height=2.0)
    found = sidr.query(cells, keyblocks=6).filter(above=0.997)
    if kind == "events":
        found = sidr.query(cells > 0.85, time="YS", keyblocks=6).events(3, of=cells)
    expected = found.compute()
    for overwrite in (False, False, True) if to == "list.zarr" else (False,):
        with sidr.submit(found, to=tmp_path / to, overwrite=overwrite).result() as written:
            xr.testing.assert_equal(written, expected)
            assert written.y.encoding[unit] == (400,) < (written.y.size / 5,)


@pytest.mark.parametrize("to", ["list.zarr", "list.nc"])
def test_a_long_list_with_a_missing_model_date_is_refused(to, maps, tmp_path, monkeypatch):
    monkeypatch.setattr("dask_sidr.cluster.client.result._CHUNK_ROWS", 400)
    cells = maps[1]
    sown = np.resize(cells.time.values[:7], cells.shape[1:])
    sown[0, 1::2] = np.nan
    hits = sidr.query(cells.assign_coords(sown=(("y", "x"), sown)), keyblocks=6).filter(above=0.997)
    assert hits.compute().sown.isnull().any()
    with pytest.raises(ValueError, match="'sown' has missing dates"):
        sidr.submit(hits, to=tmp_path / to).result()


def test_a_lone_series_without_events():
    found = sidr.query(xr.DataArray([0, 1, 0], dims="x"), x=...).events(2).compute()
    assert dict(found.sizes) == {"event": 0}
    assert list(found) == ["start", "end", "length"]


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda a: sidr.query(a, x=2, y=2).cumsum(), "one dimension"),
        (lambda a: sidr.query(a, x=sidr.Rolling(2)).cumsum(), "share no cell"),
        (lambda a: sidr.query(a, x=2).runs("count", max_gap=-1), "max_gap"),
        (lambda a: sidr.query(a[0], y=2).events(of=a), "condition lacks"),
        (lambda a: sidr.query(a.rename(y="end"), x=2).events(), "'end'"),
        (lambda a: sidr.query(a.to_dataset(name="a"), x=2).events(), "not a Dataset"),
    ],
)
def test_refusals(ask, message):
    with pytest.raises(sidr.SidrError, match=message):
        ask(xr.DataArray(np.ones((4, 4)), dims=("x", "y")))
