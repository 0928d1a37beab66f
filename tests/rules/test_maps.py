"""Maps of labels, Groupers, cycles of two parts or by date, and windows of a duration."""

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from xarray.groupers import BinGrouper, SeasonGrouper, UniqueGrouper

import dask_sidr as sidr
from tests import oracle
from tests.graph.cases import random_chunks


@pytest.fixture(autouse=True)
def plain():
    with dask.config.set(scheduler="sync"), oracle.plain_xarray():
        yield


def sample(seed=0, freq="7D"):
    rng = np.random.default_rng(seed)
    coords = {
        "when": xr.date_range("1999-12-20", periods=130, freq=freq),
        "row": np.arange(5.0),
        "col": np.arange(6) * 10,
    }
    array = xr.DataArray(rng.normal(size=(130, 5, 6)), coords, name="v")
    array = array.where(rng.random(array.shape) > 0.1).transpose(*rng.permutation(array.dims))
    return array, array.chunk({dim: random_chunks(rng, n) for dim, n in array.sizes.items()}), rng


def assert_same(found, expected):
    xr.testing.assert_allclose(found, expected.transpose(*found.dims))


@pytest.mark.parametrize("seed", range(8))
def test_a_map(seed):
    array, lazy, rng = sample(seed)
    cells = rng.choice([3, 1, 7, np.nan], (6, 5))
    basins = xr.DataArray(cells, {"col": array.col, "row": array.row}, name="basin")
    given = basins.isel(row=slice(None, None, -1))
    query = sidr.query(
        lazy, basin=given.chunk(2) if seed % 2 else given, keyblocks=[None, 4][seed % 2]
    )
    grouped = array.groupby(basins)
    assert_same(query.mean(), grouped.mean())
    assert_same(query.median(), grouped.median())
    members = basins == query.mean().basin
    assert_same(
        query.mean(weights=array.row), array.weighted(members * array.row).mean(["row", "col"])
    )
    own = (grouped.mean() * members).sum("basin", min_count=1).where(basins.notnull())
    filled = array.notnull()
    assert_same(query.expand(query.mean()).where(filled), own.where(filled))
    assert_same(query.anomaly(), array - own)
    yearly = sidr.query(lazy, basin=given, when="YS").max()
    assert_same(yearly, grouped.max().resample(when="YS").max())


def test_labels_along_one_dimension_and_in_a_dataset():
    array, lazy, _ = sample()
    names = xr.DataArray(np.array(["b", "a", None, "b", "a"], object), dims="row")
    found = sidr.query(lazy.to_dataset().assign(side=names), side=names).sum()
    assert found.side.values.tolist() == ["a", "b"]
    assert found.v.dims == tuple("side" if dim == "row" else dim for dim in array.dims)
    assert_same(found.v.sel(side="b", drop=True), array.isel(row=[0, 3]).sum("row"))


@pytest.mark.parametrize(
    ("name", "grouper"),
    [
        ("col", lambda: BinGrouper([-5, 15, 17, 45], labels=["west", "none", "east"])),
        ("when", lambda: SeasonGrouper(["DJF", "MAM", "JJA", "SON"])),
        ("when", lambda: SeasonGrouper(["DJFM", "MAMJ", "SOND"])),
        ("kind", UniqueGrouper),
    ],
)
def test_groupers(name, grouper):
    array, lazy = (each.assign_coords(kind=("row", [2, 0, 2, 5, 0])) for each in sample()[:2])
    found = sidr.query(lazy, {name: grouper()}).mean()
    assert_same(found, array.groupby({name: grouper()}).mean())


def test_a_cycle_of_two_parts():
    array, lazy, _ = sample(freq="30h")
    query = sidr.query(lazy, when=sidr.Cycle(("month", "hour")))
    expected = array.groupby(["when.month", "when.hour"]).mean()
    assert_same(query.mean(), expected)
    own = expected.sel(month=array.when.dt.month, hour=array.when.dt.hour).drop_vars(
        ["month", "hour"]
    )
    assert_same(query.expand(expected), own)
    assert_same(query.anomaly(), array - own)


def test_days_matched_by_date():
    days = xr.date_range("2003", "2004-12-31")
    series = xr.DataArray(100 * days.month + days.day, {"time": days})
    found = sidr.query(series, time=sidr.Cycle("dayofyear", leap="date")).agg(n="count", v="mean")
    assert_array_equal(found.v, series.sel(time="2004"))
    assert_array_equal(found.n, np.where(np.arange(1, 367) == 60, 1, 2))


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("span", ["5h", "24h", "9D"])
def test_a_window_of_a_duration(span, center):
    rng = np.random.default_rng(0)
    times = pd.Timestamp("2000") + pd.to_timedelta(np.cumsum(rng.choice([1, 1, 2, 30], 300)), "h")
    series = pd.Series(np.where(rng.random(300) < 0.1, np.nan, rng.normal(size=300)), times)
    lazy = xr.DataArray(series.values, {"t": times}).chunk(40)
    query = sidr.query(lazy, t=sidr.Rolling(span, center=center))
    for name in "mean", "median":
        assert_allclose(
            getattr(query, name)(), getattr(series.rolling(span, center=center), name)()
        )


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (
            lambda a: {"m": a[0].assign_coords({a.dims[1]: np.arange(a.shape[1]) + 0.5})},
            "each label",
        ),
        (lambda a: {"m": xr.DataArray([1], dims="lat")}, "own grid"),
        (lambda a: {"m": a.row, "row": 5}, "another rule"),
        (lambda a: {"rwo": UniqueGrouper()}, "row"),
        (lambda a: {"when": sidr.Rolling("1MS")}, "fixed"),
    ],
)
def test_refusals(rules, message):
    array = sample()[0].transpose("when", ...)
    with pytest.raises(sidr.SidrError, match=message):
        sidr.query(array, rules(array))


@pytest.mark.parametrize("order", [("t", "y", "x"), ("x", "t", "y")])
def test_chunks_without_labels_are_not_read(tmp_path, order):
    rng = np.random.default_rng(0)
    array = xr.DataArray(rng.normal(size=(3, 12, 20)), dims=("t", "y", "x"), name="v")
    store = tmp_path / "v.zarr"
    array.transpose(*order).chunk(t=3, y=4, x=5).to_zarr(store, consolidated=False)
    regions = xr.full_like(array[0], np.nan).rename("region")
    regions[1:6, 1:4], regions[9:, 12:17] = 5, 2
    for y, x in np.ndindex(3, 4):
        if regions[4 * y : 4 * y + 4, 5 * x : 5 * x + 5].isnull().all():
            place = {"t": 0, "y": y, "x": x}
            store.joinpath("v", "c", *(str(place[dim]) for dim in order)).write_bytes(b"damaged")
    found = sidr.query(sidr.open(store).v - 1, region=regions, keyblocks=2).median()
    assert_same(found, (array - 1).groupby(regions).median())
    plan = sidr.explain(found)
    assert plan.direct and plan.bytes_read == 4 * 3 * 4 * 5 * 8
    assert sidr.explain(found.sel(region=5)).bytes_read == plan.bytes_read / 2


def test_a_map_of_three_dimensions_beside_another():
    rng = np.random.default_rng(0)
    array = xr.DataArray(rng.normal(size=(5, 6, 7, 4, 3)), dims=[*"abcde"])
    first = xr.DataArray(rng.integers(0, 3, (5, 6, 7)), dims=[*"abc"], name="p")
    second = xr.DataArray(rng.integers(0, 2, (3, 4)), dims=[*"ed"], name="q")
    query = sidr.query(array.chunk(2), p=first, q=second)
    assert_same(query.max(), array.groupby(first).max().groupby(second).max())
    cells = array.values[first.values == 0][:, second.T.values == 0]
    assert query.apply(lambda group: group[3, 2])[0, 0] == cells[3, 2]


def test_a_grouper_may_name_a_part_of_a_date_or_a_data_variable():
    array, lazy, _ = sample()
    found = sidr.query(lazy, {"when.year": UniqueGrouper()}).max()
    assert_same(found, array.groupby("when.year").max())
    ds = array.to_dataset().assign(kind=("row", [2, 0, 2, 5, 0]))
    assert_same(sidr.query(ds, kind=UniqueGrouper()).max().v, array.groupby(ds.kind).max())
