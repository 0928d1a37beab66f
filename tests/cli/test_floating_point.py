"""``--expr`` computes in floating point, keeps missing values missing, and reads in place."""

import shlex

import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from dask_sidr.cli.building import build
from dask_sidr.cli.queries import explain

NAN = np.nan


@pytest.fixture(autouse=True)
def cells(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    columns = {
        "nir": np.array([100, 300, 40000], "u2"),
        "red": np.array([300, 100, 40000], "u2"),
        "a": np.array([4, 9, 100], "i1"),
        "tn": np.array([-2, NAN, 3], "f4"),
        "qa": np.array([8, NAN, 5]),
        "flag": np.array([True, False, True]),
        "2T": np.array([1.0, 2, 3]),
        "lambda": np.array([5.0, 6, 7]),
        "sea ice": np.array([0.5, 0, 1]),
    }
    xr.Dataset({name: (("t", "x"), [v, v]) for name, v in columns.items()}).to_netcdf("in.nc")


def built(*words):
    options = explain.make_context("explain", ["in.nc", *words]).params
    del options["workers"], options["threads"], options["memory_limit"]
    return build(**options)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(nir-red)/(nir+red)", [-0.5, 0.5, 0]),
        ("a / (nir-red) + 0 * log(a)", [-0.02, 0.045, NAN]),
        ("log10(flag)", [0, NAN, 0]),
        ("-nir", [-100, -300, -40000]),
        ("a*a + a**-1", [16.25, 81 + 1 / 9, 10000.01]),
        ("(a>1)+(a>5)", [1, 2, 2]),
        ("flag+flag", [2, 0, 2]),
        ("sqrt(a)", [2, 3, 10]),
        ("nir > -1", [1, 1, 1]),
        ("tn<0", [1, NAN, 0]),
        ("tn != 3", [1, NAN, 0]),
        ("a > tn", [1, NAN, 1]),
        ("(tn<0) & (a>50)", [0, NAN, 0]),
        ("(tn<0) | (a>5)", [1, NAN, 1]),
        ("~(tn<0)", [0, NAN, 1]),
        ("tn and a and flag", [1, NAN, 1]),
        ("tn>0 or not a", [0, NAN, 1]),
        ("flag & ~isnan(tn)", [1, 0, 1]),
        ("where(tn<0, 1, 2)", [1, NAN, 2]),
        ("where(isnan(tn), 0, tn)", [-2, 0, 3]),
        ("where(flag, nir, a) - 200", [-100, -191, 39800]),
        ("tn**0 + 1**tn", [2, NAN, 2]),
        ("clip(tn, 0, 1)", [0, NAN, 1]),
        ("qa & 12", [8, NAN, 4]),
        ("a & ~1 | 2", [6, 10, 102]),
        ("~qa & 8", [0, NAN, 8]),
        ("2T*2 + 1e-1*lambda + 'sea ice'", [3, 4.6, 7.7]),
    ],
)
def test_values(text, expected):
    result = built("--expr", f"y={text}", "--over", "t=all", "--op", "max")
    assert sidr.explain(result).direct
    assert result.y.dtype in (np.float32, np.float64)
    np.testing.assert_allclose(result.y.compute(scheduler="sync"), expected)


@pytest.mark.parametrize("ops", ["--op sum", "--op sum --op max", "--op agg:sum,max"])
def test_a_count_of_days_is_missing_where_all_days_are(ops):
    result = built("--expr", "y=tn<0", "--over", "t=all", *shlex.split(ops))
    found = result.get("y", result.get("y_sum"))
    np.testing.assert_array_equal(found.compute(scheduler="sync"), [2, NAN, 0])


def test_the_root_of_bytes_can_be_written(sh):
    assert sh("run in.nc --expr 'y=sqrt(a)' --over t=all --op max -o out.nc").exit_code == 0
    assert xr.load_dataset("out.nc").y.values.tolist() == [2, 3, 10]
