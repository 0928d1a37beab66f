"""Under ``accelerate``, xarray's calls give what they give without it."""

import subprocess
import sys
import threading

import dask
import numpy as np
import pytest
import xarray as xr
from xarray.core.resample import DataArrayResample

import dask_sidr as sidr
from dask_sidr.acceleration import session


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    rng, days = np.random.default_rng(0), xr.date_range("2003-12-20", periods=170, freq="3D")
    values = np.where(rng.random((3, 170, 4)) < 0.1, np.nan, rng.normal(9, 3, (3, 170, 4)))
    values[0, :40] = np.nan
    dims = ("y", "when", "x")
    variables = {
        "a": (dims, values.astype("f4"), {"units": "K"}),
        "n": (dims[1:], rng.integers(0, 9, (170, 4), "i2")),
        "area": ("y", [1.0, 2, 0]),
    }
    coords = {"when": days, "y": [5.0, 3, 1], "height": 2.0, "kind": (("x", "y"), np.eye(4, 3))}
    path = tmp_path_factory.mktemp("accelerate") / "in.nc"
    xr.Dataset(variables, coords, {"title": "t"}).to_netcdf(path)
    with xr.open_dataset(path, chunks={"when": 50}) as opened:
        yield opened.assign_coords(kind=opened.kind.compute())


def gapped(obj):
    return obj.isel(when=np.r_[:20, 90:170])


def anomalies(obj):
    return obj.groupby("when.month") - obj.groupby("when.month").mean()


CALLS = {
    "resample": lambda ds: ds.resample(when="MS").mean(),
    "spread": lambda ds: ds.a.resample(when="QS").std(ddof=1, keep_attrs=False),
    "gapped sum": lambda ds: gapped(ds[["a", "n"]]).resample(when="MS").sum(),
    "gapped count": lambda ds: gapped(ds.a).resample(when="MS").count(),
    "min_count": lambda ds: ds.a.resample(when="MS").sum(min_count=10),
    "truth": lambda ds: (ds.a > 14).resample(when="MS").any(),
    "last": lambda ds: ds.a.resample(when="MS").last(),
    "seasons": lambda ds: ds.a.groupby("when.season").max(["x", "when"], skipna=False),
    "map": lambda ds: ds.a.groupby("kind").mean(),
    "bins": lambda ds: ds.a.groupby_bins("y", [0, 2, 2.5, 9]).min(),
    "grouped quantile": lambda ds: ds.a.chunk(when=-1).resample(when="YS").quantile([0.1, 0.9]),
    "rolling": lambda ds: ds.rolling(when=4, center=True, min_periods=2).mean(),
    "rolling count": lambda ds: ds.a.rolling(when=3, x=2).count(),
    "wettest": lambda ds: ds.a.rolling(when=5).sum(skipna=False).resample(when="YS").max(),
    "coarsen": lambda ds: ds.coarsen(
        when=7, x=3, boundary="pad", side={"when": "right", "x": "left"}
    ).sum(),
    "weighted": lambda ds: ds.a.weighted(ds.area.compute()).mean(["y", "x"]),
    "weighted spread": lambda ds: ds.n.weighted(ds.area.compute()).std(),
    "time mean": lambda ds: ds.mean("when"),
    "zonal spread": lambda ds: ds.a.std(["x", "y"], ddof=1, keep_attrs=False),
    "total": lambda ds: np.sum(ds.n),
    "enough": lambda ds: ds.a.sum("x", min_count=4),
    "peak": lambda ds: ds.a.max("x", skipna=False),
    "valid": lambda ds: ds.count(["when", "x"]),
    "truth of NaN": lambda ds: (ds.a * 0).any("x"),
    "date of peak": lambda ds: ds.a.idxmax("when").dt.dayofyear,
    "place of least": lambda ds: ds[["n"]].argmin("when"),
    "place of peak": lambda ds: ds.a.argmax("when"),
    "running sum": lambda ds: ds.cumsum("when"),
    "yearly running sum": lambda ds: ds.a.resample(when="YS").cumsum(),
    "seasonal running sum": lambda ds: ds[["a"]].groupby("when.season").cumsum(),
    "median": lambda ds: ds.median("when"),
    "quantile": lambda ds: ds.a.chunk(when=-1).quantile(0.3, "when", method="hazen"),
    "anomalies": lambda ds: anomalies(ds[["a", "n"]]),
    "comparison": lambda ds: (
        ds.a.groupby("when.month") > ds.a[:, :50].groupby("when.month").max().compute()
    ),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Dask's own, of groups that are all NaN
@pytest.mark.parametrize("flox", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_results_are_xarrays(ds, name, flox):
    if flox:
        pytest.importorskip("flox")
    with xr.set_options(use_flox=flox, use_bottleneck=False):
        expected = CALLS[name](ds)
        with sidr.accelerate(force=True) as report:
            found = CALLS[name](ds)
    assert report.taken and not report.declined
    assert sidr.explain(found).n_splits
    xr.testing.assert_identical(xr.zeros_like(found), xr.zeros_like(expected))
    for ours, theirs in zip(*(arrays_of(each) for each in (found, expected)), strict=True):
        assert (ours.dims, ours.dtype, ours.encoding) == (
            theirs.dims,
            theirs.dtype,
            theirs.encoding,
        )
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


def arrays_of(obj):
    return [obj] if isinstance(obj, xr.DataArray) else list(obj.data_vars.values())


def test_a_chain_is_one_plan_that_reads_in_place(ds):
    with sidr.accelerate(force=True):
        result = anomalies(ds.a - 273).resample(when="YS").max()
    plan = sidr.explain(result)
    assert plan.direct and plan.bytes_read == 2 * ds.a.nbytes


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda ds: ds.a.compute().coarsen(x=2).mean(), "not backed by Dask"),
        (lambda ds: (ds.a * 1j).coarsen(x=2).mean(), "real numbers"),
        (lambda ds: ds.a.rolling(when=3).std(ddof=1), "option ddof"),
        (lambda ds: ds.a.groupby("when.month").mean("x"), "along its groups"),
        (lambda ds: ds.a.weighted(ds.area[:2]).sum("y"), "aligned along 'y'"),
    ],
)
def test_declined_calls_are_xarrays(ds, call, reason):
    with sidr.accelerate(force=True) as report:
        found = call(ds)
    ((place, given),) = report.declined
    assert reason in given and "test_xarray.py" in place and not report.taken
    assert dask.tokenize.tokenize(found) == dask.tokenize.tokenize(call(ds))


def test_plain_calls_that_dask_does_as_fast_are_declined(ds, monkeypatch):
    monkeypatch.setattr("dask_sidr.acceleration.calls._LEAST_CELLS", 0)
    with sidr.accelerate() as report:
        ds.a.idxmax("when"), ds.a.argmax("x"), ds.a.persist().max("when")
    last, computed = (reason for _, reason in report.declined)
    assert len(report.taken) == 1 and "last dimension" in last and "anyway" in computed


def test_a_selection_from_a_plain_reduction_needs_few_chunks(ds, monkeypatch):
    monkeypatch.setattr("dask_sidr.acceleration.engine._LEAST_BYTES_OF_BLOCK", 1)
    with sidr.accelerate(force=True):
        found = ds.a.mean("x")
    assert found.chunks == ds.a.mean("x").chunks
    xr.testing.assert_allclose(found, ds.a.compute().mean("x"))


def test_xarrays_refusals_stay(ds):
    with sidr.accelerate(force=True), pytest.raises(ValueError, match="Could not coarsen"):
        ds.a.coarsen(x=3).mean()


def test_nesting_and_threads_leave_nothing(ds):
    before = [dict(vars(each)) for each in (DataArrayResample, xr.DataArray)], list(sys.meta_path)
    entered, left, reports = threading.Event(), threading.Event(), []

    def other():
        with sidr.accelerate(force=True) as report:
            entered.set()
            left.wait(60)
            ds.a.median("x")
        reports.append(report)

    thread = threading.Thread(target=other)
    with sidr.accelerate() as outer:
        thread.start()
        entered.wait(60)
        with sidr.accelerate(force=True) as inner:
            ds.a.median("x")
        ds.a.median("x")
    left.set()
    thread.join()
    assert [len(each.taken) for each in (outer, inner, *reports)] == [1, 1, 1]
    assert [reason for _, reason in outer.declined] == ["it is too small to gain"]
    after = [dict(vars(each)) for each in (DataArrayResample, xr.DataArray)], list(sys.meta_path)
    for each in (*before[0], *after[0]):
        each.pop("__slotnames__", None)  # Python's own note on a class that was copied
    assert after == before


def test_other_internals_are_declined_with_one_warning(ds, monkeypatch):
    session._warn_of_change.cache_clear()
    monkeypatch.setattr("dask_sidr.compat.hooks.tiles_of", lambda receiver: receiver.renamed)
    with sidr.accelerate(force=True) as report, pytest.warns(UserWarning) as caught:
        found = [ds.a.coarsen(x=2).mean() for _ in range(2)]
    assert len(caught) == 1 and len(report.declined) == 2
    xr.testing.assert_identical(found[0], ds.a.coarsen(x=2).mean())


def test_the_command_runs_a_script_and_a_small_one_loads_no_engine(tmp_path):
    (tmp_path / "beside.py").write_text("N = 2")
    (tmp_path / "script.py").write_text(
        "import sys, xarray as xr, beside\n"
        "print(xr.DataArray([1, 3]).chunk().coarsen(dim_0=beside.N).mean().values)\n"
        "print(sys.argv[1:], 'dask_sidr.graph' in sys.modules)\n"
        "open('absent')"
    )
    command = [sys.executable, "-m", "dask_sidr", "accelerate", tmp_path / "script.py", "-h", "x"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "[2.]\n['-h', 'x'] False\n")
    assert "FileNotFoundError" in done.stderr
    assert "declined coarsen.mean at script.py:2: it is too small" in done.stderr


@pytest.mark.parametrize("windows", [{}, {"when": 5}])
def test_a_median_does_not_make_numbagg_compile(ds, monkeypatch, windows):
    numbagg, calls = pytest.importorskip("numbagg"), []
    monkeypatch.setattr(numbagg, "nanmedian", lambda *args, **options: calls.append(args))
    with sidr.accelerate(force=True) as report:
        ds.a.coarsen(windows).median() if windows else ds.a.median("when")
    assert (len(report.taken), calls) == (1, [])
    assert dask.array.reductions.numbagg is numbagg
