"""transform, and apply with further queries, against loops over groups that NumPy selects."""

import itertools

import numba
import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from dask_sidr.operators.apply import Apply

# Each rule, with each step's group or -1 for none.
RULES = {
    "all": (..., lambda t: np.zeros(t.size, int)),
    "years": ("YS", lambda t: t.dt.year.values),
    "months": (sidr.Cycle("month"), lambda t: t.dt.month.values),
    "tiles": (
        7,
        lambda t: np.where(np.arange(t.size) < t.size // 7 * 7, np.arange(t.size) // 7, -1),
    ),
}


def record(seed, steps=160, freq="5D", calendar="standard", dtype="f4", shape=(4, 5)):
    rng = np.random.default_rng(seed)
    time = xr.date_range("2001-01-01", periods=steps, freq=freq, calendar=calendar)
    values = (rng.standard_normal((steps, *shape)) * 50).astype(dtype)
    coords = {"time": time, "lat": 10.0 * np.arange(shape[0]), "lon": np.arange(shape[1]) + 0.5}
    return xr.DataArray(values, coords, ("time", "lat", "lon"), "tas")


def shuffled(array, rng):
    array = array.transpose(*map(str, rng.permutation(array.dims)))
    return array.chunk({d: int(rng.integers(n // 4 + 1, n + 1)) for d, n in array.sizes.items()})


def by_loops(func, codes, *arrays):
    """``func`` of each cell's series in each group, on the grid of the first (time, y, x) array."""
    out = np.full(arrays[0].shape, np.nan)
    own = codes(arrays[0].time)
    for code, y, x in itertools.product(np.unique(own[own >= 0]), *map(range, out.shape[1:])):
        out[own == code, y, x] = func(*(a.values[codes(a.time) == code, y, x] for a in arrays))
    return arrays[0].copy(data=out)


def ordered(series, *others):
    """Depends on the order of every operand's cells."""
    out = np.cumsum(np.nan_to_num(series), dtype="f8")
    return out + sum(np.nansum(other * np.arange(other.size)) for other in others)


@pytest.mark.parametrize("seed", range(16))
def test_groups_of_several_arrays_match_loops(seed):
    rng = np.random.default_rng(seed)
    name = list(RULES)[seed % 4]
    (rule, codes), calendar = RULES[name], str(rng.choice(["standard", "noleap", "360_day"]))
    arrays = [record(seed, calendar=calendar)]
    arrays[0].values[rng.random(arrays[0].shape) < 0.05] = np.nan
    for k in range(seed // 4 % 3):
        steps, freq = (160, "5D") if name == "tiles" else [(260, "3D"), (80, "10D")][k]
        arrays.append(record(seed + k + 1, steps, freq, calendar, ["f8", "i2"][k]))
    given = [shuffled(array, rng) for array in arrays]
    given[1:] = [array.isel(lat=slice(None, None, -1)) for array in given[1:]]
    options = {"boundary": "trim", "keyblocks": int(rng.integers(1, 9))}
    first, *others = (sidr.query(array, time=rule, **options) for array in given)
    due = by_loops(ordered, codes, *arrays).transpose(*given[0].dims)
    xr.testing.assert_allclose(first.transform(ordered, *others), due)
    last = first.apply(lambda *groups: ordered(*groups)[-1], *others)
    ends = sidr.query(due, time=rule, boundary="trim").last(skipna=False)
    xr.testing.assert_allclose(last, ends)


def test_each_operand_is_contiguous_and_keeps_its_dtype_and_bits():
    big = record(0, 30, dtype="i8") * 0 + 2**60 + 1

    def check(series, other):
        assert series.flags.c_contiguous
        assert other.flags.c_contiguous
        assert (series.dtype, other.dtype, series.shape, other.shape) == ("f4", "i8", (160,), (30,))
        return other[0] - 2**60

    found = sidr.query(record(1), time=...).apply(check, sidr.query(big, time=...))
    assert (found == 1).all()


def test_other_groups_may_overlap_be_empty_or_lack_a_dimension():
    model = record(0, 730, "D", "noleap", shape=(2, 2))
    index = model.isel(lat=0, lon=0, drop=True)
    days = sidr.query(model, time=sidr.Cycle("dayofyear"))
    windows = sidr.query(index, time=sidr.Cycle("dayofyear", window=5))
    found = days.transform(lambda own, near: own - near.mean(dtype="f8"), windows)
    xr.testing.assert_allclose(found, (model - windows.expand(windows.mean())), atol=1e-4)
    holed = model.sel(time=model.time.dt.month != 3)
    sizes = sidr.query(model, time="MS").apply(lambda a, b: b.size, sidr.query(holed, time="MS"))
    assert sizes.values[:4, 0, 0].tolist() == [31, 28, 0, 30]
    sizes = sidr.query(holed, time="MS").apply(lambda a, b: b.size, sidr.query(model, time="MS"))
    np.testing.assert_array_equal(sizes.values[:4, 0, 0], [31, 28, np.nan, 30])


def test_groups_of_two_dimensions_that_both_differ():
    a, b = record(0).chunk(time=50, lon=2), record(1, 90, shape=(4, 3))
    first, other = (sidr.query(x, time=sidr.Cycle("season"), lon=...) for x in (a, b))
    found = first.transform(lambda own, its: own - its.mean(dtype="f8"), other)
    means = b.groupby("time.season").mean(["time", "lon"]).sel(season=a.time.dt.season)
    np.testing.assert_allclose(found, a - means, atol=1e-4)


def test_a_map_of_labels_leaves_nan_outside_its_regions():
    a = record(0, 6).transpose("lat", "time", "lon")
    regions = xr.DataArray(np.arange(20.0).reshape(4, 5) % 3, dims=("lat", "lon"), name="region")
    regions[0, 0] = np.nan
    query = sidr.query(a, region=regions)
    found = query.transform(lambda own, its: own - its.mean(), query)
    xr.testing.assert_allclose(found, query.anomaly().astype("f8"), atol=1e-4)
    assert query.transform(np.sign, dtype="i1")[0, :, 0].isnull().all()


def test_vectorized_functions_get_the_axes_of_every_operand():
    a, b = record(0).transpose("lat", "time", "lon"), record(1, 100)
    first, other = (sidr.query(x, time=sidr.Cycle("month")) for x in (a, b))
    found = first.transform(
        lambda own, its, axis: own - its.max(axis, keepdims=True), other, vectorized=True
    )
    np.testing.assert_array_equal(found, a - first.expand(other.max()))


def test_datasets_and_trees_pair_variables_by_name():
    ds = xr.Dataset({"a": record(0), "b": record(1), "height": ("lat", np.arange(4))})
    other = xr.Dataset({"b": record(2, 9), "a": record(3, 9)})
    due = ds.assign({name: (ds[name] - other[name].max("time")).astype("f8") for name in "ab"})
    for wrap in (lambda x: x, lambda x: xr.DataTree.from_dict({"run": x})):
        first, second = (sidr.query(wrap(x), time=...) for x in (ds, other))
        found = first.transform(lambda own, its: own - its.max(), second)
        xr.testing.assert_equal(found.compute(), wrap(due))


def test_sizes_may_give_labels():
    period = xr.DataArray([20, 100], attrs={"units": "year"})
    sizes = {"period": period, "end": ["low", "high"], "k": 1}
    found = sidr.query(record(0), time=...).apply(
        lambda s: np.outer([20, 100], [s.min(), s.max()])[..., None], sizes=sizes
    )
    assert found.dims == ("lat", "lon", "period", "end", "k")
    assert found.period.attrs == {"units": "year"}
    np.testing.assert_allclose(found.sel(period=100, end="high", k=0), record(0).max("time") * 100)


@numba.njit
def shifted(series, other):
    if series[0] == 1000:
        raise ZeroDivisionError("bad series")
    return series[: 1 if series[0] == 2000 else series.size] - other[0]


def test_numba_functions_are_called_from_a_compiled_loop(monkeypatch):
    calls, checked = [], Apply._checked
    monkeypatch.setattr(Apply, "_checked", lambda *args: calls.append(1) or checked(*args))
    a, b = record(0), record(1, 9)
    other = sidr.query(b, time=...)
    found = sidr.query(a, time=..., keyblocks=1).transform(shifted, other).compute()
    np.testing.assert_array_equal(found, a.values - b.values[0])
    assert len(calls) == 1
    for mark, error in [(1000, ZeroDivisionError), (2000, ValueError)]:
        a[0, 2, 3] = mark
        with pytest.raises(error, match=r"the group at lat=20\.0, lon=3\.5"):
            sidr.query(a, time=..., keyblocks=1).transform(shifted, other).compute()


@pytest.mark.parametrize(
    ("rule", "label"), [(sidr.Cycle("month"), "month=2"), ("YS", "time=2002-01-01 00:00:00")]
)
@pytest.mark.parametrize("method", ["apply", "transform"])
def test_an_error_names_the_group(method, rule, label):
    a = record(0)
    a.loc["2002-02", 30, 1.5] = 1000

    def fussy(series):
        if series.max() == 1000:
            raise KeyError("mine")
        return series if method == "transform" else 0

    query = sidr.query(a.chunk(time=40, lat=1), time=rule, keyblocks=8)
    with pytest.raises(KeyError, match=rf"{method} .* the group at {label}, lat=30\.0, lon=1\.5"):
        getattr(query, method)(fussy).compute()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda q, a: q.transform(abs, a), "takes further queries"),
        (lambda q, a: q.apply(max, sidr.query(a, time="MS")), "same labels"),
        (lambda q, a: q.apply(max, sidr.query(a[80:], time="YS")), "same labels"),
        (lambda q, a: q.apply(max, sidr.query(a, lat=...)), "same dimensions"),
        (lambda q, a: q.apply(max, sidr.query(a[:, 1:], time="YS")), "each label of 'lat'"),
        (lambda q, a: q.apply(max, sidr.query(a.expand_dims(run=2), time="YS")), "'run'"),
        (lambda q, a: q.apply(max, sidr.query(a.to_dataset(name="b"), time="YS")), "lacks 'tas'"),
        (lambda q, a: q.apply(max, sizes={"k": []}), "flat list of labels"),
        (lambda q, a: q.transform(np.mean).compute(), "a value for each cell"),
        (lambda q, a: sidr.query(a, time=sidr.Rolling(3)).transform(abs), "disjoint"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(sidr.SidrError, match=words):
        call(sidr.query(record(0), time="YS"), record(0))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("maps")
    arrays = record(0, 730, "D", shape=(40, 50)), record(1, 400, "D", shape=(40, 50))
    for k, array in enumerate(arrays):
        array.chunk(time=10 + k).to_zarr(folder / f"{k}.zarr", zarr_format=2)
    return arrays, [sidr.open(folder / f"{k}.zarr").tas for k in range(2)]


def rebased(own, its, axis):
    return own - its.max(axis, keepdims=True)


@pytest.mark.parametrize("rule", [sidr.Cycle("month"), ...])
def test_series_go_through_scratch_and_a_following_query_is_fused(stored, rule):
    (a, b), opened = stored
    first, other = (sidr.query(x, time=rule, memory="1MiB") for x in opened)
    result = first.transform(rebased, other, vectorized=True, dtype="f4")
    plan = sidr.explain(result)
    assert plan.bytes_staged == plan.bytes_read == a.nbytes + b.nbytes
    due = a - sidr.query(a, time=rule).expand(sidr.query(b, time=rule).max()).compute()
    xr.testing.assert_equal(result, due)
    yearly = sidr.query(result, time="YS", memory="1MiB").max()
    assert "max of transform" in str(sidr.explain(yearly))
    xr.testing.assert_equal(yearly, due.resample(time="YS").max())


@pytest.mark.parametrize("rule", [sidr.Cycle("month"), ...])
def test_an_operand_that_is_a_slice_of_another_is_not_read_again(stored, rule):
    (a, b), opened = stored

    def operands(a, b):
        return a, b, a[20:420], b[11:396], (a + 1)[:400]

    first, *others = (sidr.query(x[:, :4], time=rule) for x in operands(*opened))
    codes = RULES["all" if rule is ... else "months"][1]
    due = by_loops(ordered, codes, *(x[:, :4] for x in operands(a, b)))
    result = first.transform(ordered, *others)
    xr.testing.assert_allclose(result, due)
    assert sidr.explain(result).bytes_read == a.nbytes + 2 * b.nbytes
    sums = first.apply(lambda *groups: ordered(*groups)[-1], *others)
    xr.testing.assert_allclose(sums, sidr.query(due, time=rule).last())


def test_a_slice_may_reach_back_before_the_group(stored):
    (a, _), (opened, _) = stored
    earlier = opened[:400, 0].assign_coords(time=a.time[330:])
    first, other = (sidr.query(x, time="YS") for x in (opened[:, 0], earlier))
    found = first.transform(lambda own, its: own - its[0], other)
    np.testing.assert_array_equal(found, a.values[:, 0] - a.values[[0, 35], 0].repeat(365, 0))


def test_maps_beside_series_are_each_read_once(stored, tmp_path):
    (a, b), (maps, _) = stored
    b.chunk(lat=5, lon=5).to_zarr(tmp_path / "series.zarr", zarr_format=2)
    series = sidr.open(tmp_path / "series.zarr").tas
    for given, (own, its) in [((maps, series), (a, b)), ((series, maps), (b, a))]:
        first, other = (sidr.query(x, time=..., memory="2MiB") for x in given)
        result = first.transform(rebased, other, vectorized=True, dtype="f4")
        assert sidr.explain(result).bytes_read == a.nbytes + b.nbytes
        xr.testing.assert_equal(result, own - its.max("time"))


@pytest.mark.parametrize(
    ("between", "is_fused"),
    [
        (lambda x: x > -40, True),
        (lambda x: (x * x - 900).where(x < -10), True),
        (lambda x: x - x.lat, False),
        (lambda x: x[::-1].assign_coords(time=x.time) + x, False),
    ],
)
def test_arithmetic_with_numbers_is_fused_too(stored, between, is_fused):
    (a, _), (opened, _) = stored
    first = sidr.query(opened[:, :8], time=...)
    result = first.transform(rebased, first, vectorized=True, dtype="f4")
    yearly = sidr.query(between(result), time="YS").mean()
    assert ("mean of transform" in str(sidr.explain(yearly))) == is_fused
    due = between((a - a.max("time"))[:, :8]).astype("f8").resample(time="YS").mean()
    xr.testing.assert_allclose(yearly, due, rtol=1e-6)


def test_a_query_across_uneven_stretches_is_fused(stored):
    (a, _), (opened, _) = stored
    result = sidr.query(opened, time="MS").transform(
        rebased, sidr.query(opened, time="MS"), vectorized=True
    )
    seasons = sidr.query(result, time=sidr.Cycle("season"), lon=10).min()
    assert "min of transform" in str(sidr.explain(seasons))
    due = a - sidr.query(a, time="MS").expand(a.resample(time="MS").max()).compute()
    xr.testing.assert_equal(seasons, sidr.query(due, time=sidr.Cycle("season"), lon=10).min())


@pytest.mark.parametrize("rule", [sidr.Cycle("month"), "YS"])
def test_a_job_writes_and_resumes_only_with_the_same_operands(stored, tmp_path, rule):
    _, (a, _) = stored

    def result(other):
        first, second = (sidr.query(x, time=rule, keyblocks=4) for x in (a, other))
        return first.transform(rebased, second, vectorized=True)

    path = tmp_path / "out.zarr"
    xr.testing.assert_equal(sidr.submit(result(a[::2]), to=path).result(), result(a[::2]))
    sidr.submit(result(a[::2]), to=path, resume=True).result()
    with pytest.raises(FileExistsError):
        sidr.submit(result(a[1::2]), to=path, resume=True)
