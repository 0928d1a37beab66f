"""Running sums and events, which carry state from one piece and one split to the next."""

import dask
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import dask_sidr as sidr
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
    assert sidr.explain(dates).bytes_read == array.nbytes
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


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda a: sidr.query(a, x=2, y=2).cumsum(), "one dimension"),
        (lambda a: sidr.query(a, x=sidr.Rolling(2)).cumsum(), "share no cell"),
        (lambda a: sidr.query(a, x=2).runs("count", max_gap=-1), "max_gap"),
    ],
)
def test_refusals(ask, message):
    with pytest.raises(sidr.SidrError, match=message):
        ask(xr.DataArray(np.ones((4, 4)), dims=("x", "y")))
