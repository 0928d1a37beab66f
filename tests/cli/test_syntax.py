"""Every spelling gives the values that plain xarray gives, or one line that names the mistake."""

import shlex

import numpy as np
import pytest
import xarray as xr

from dask_sidr.cli.building import build
from dask_sidr.cli.queries import explain


def computed(line):
    options = explain.make_context("explain", shlex.split(f"tas_*.nc {line}")).params
    del options["workers"], options["threads"], options["memory_limit"]
    return build(**options).compute(scheduler="sync")


def ring_mean(tas):
    return (tas.roll(lat=1) + tas + tas.roll(lat=-1)) / 3


VALUES = {
    "--over lat=2 --op sum": lambda tas: tas.coarsen(lat=2).sum(),
    "--over ' lat = 2 ' --op ' Sum '": lambda tas: tas.coarsen(lat=2).sum(),
    "--over lat=2/1 --op max": lambda tas: tas.rolling(lat=2).max()[:, 1:],
    "--over lat=3:offset=1 --op min": lambda tas: tas[:, 1:].coarsen(lat=3).min(),
    "--over lat=3 --boundary PAD --op mean": lambda t: t.coarsen(lat=3, boundary="pad").mean(),
    "--over time=MS --over lat=all --op count": lambda t: t.resample(time="MS").count().sum("lat"),
    "--over time=7D:closed=right --op sum": lambda t: t.resample(time="7D", closed="right").sum(),
    "--over time=rolling:5 --op median": lambda tas: tas.rolling(time=5).median(),
    "--over lat=rolling:3:center:wrap --op mean": ring_mean,
    "--over lat=Rolling:3:center=True:wrap=yes --op mean": ring_mean,
    "--over time=rolling:5 --op sum:min_count=2": lambda t: t.rolling(time=5, min_periods=2).sum(),
    "--over time=month --op std:ddof=1": lambda tas: tas.groupby("time.month").std(ddof=1),
    "--over time=season --op var:skipna=false": lambda tas: tas.groupby("time.season").var(),
    "--over time=dayofyear:3 --op count": lambda tas: (
        tas.rolling(time=3, center=True, min_periods=1).count().groupby("time.dayofyear").sum()
    ),
    "--over lat=repeat:2 --op mean": lambda tas: tas.values.repeat(2, axis=1),
    "--over time=all --op ptp": lambda tas: np.ptp(tas.values, axis=0),
    "--over time=all --op quantile:0.95": lambda tas: tas.quantile(0.95, "time"),
    "--over time=all --op 'quantile:0.1, .9:method=nearest'": lambda tas: tas.quantile(
        [0.1, 0.9], "time", method="nearest"
    ).transpose(..., "quantile"),
    "--over time=all --op histogram:-inf,0,inf": lambda tas: np.stack(
        [(tas < 0).sum("time"), (tas >= 0).sum("time")], axis=-1
    ),
    "--over time=MS --op max --then --over time=all --op mean": lambda tas: (
        tas.resample(time="MS").max().mean("time")
    ),
    "--over time=all --op runs:total:min_length=1": lambda tas: (tas != 0).sum("time"),
    "--over time=all --op cov:other=tas": lambda tas: tas.var("time", ddof=1),
    "--over lat=all --op cov:tas:ddof=0:weights=area": lambda t: t.weighted(
        xr.DataArray([1, 2, 0, 4], dims="lat")
    ).var("lat"),
    "--over time=rolling:3D --op sum": lambda tas: tas.rolling(time=3, min_periods=1).sum(),
    "--by size=tas_2003.nc:area --op max": lambda tas: tas.values[:, [0, 1, 3]],
    "--over time=all --op sort": lambda tas: np.sort(tas.transpose(..., "time")),
    "--over time=all --op anomaly": lambda tas: tas - tas.mean("time"),
    "--over lat=all --op mean:weights=area": lambda t: np.average(t, 1, weights=[1, 2, 0, 4]),
    "--op filter:above=-1:below=-0.9": lambda tas: tas.values[((tas > -1) & (tas < -0.9)).values],
    "--sel time=2004 --over time=all --op max": lambda tas: tas[365:].max("time"),
    "--sel time=..2003-02 --over time=all --op max": lambda tas: tas[:59].max("time"),
    "--sel lat=20..50 --over lat=all --op max": lambda tas: tas[:, 1:3].max("lat"),
    "--sel lat=50..20 --over lat=all --op max": lambda tas: tas[:, 1:3].max("lat"),
    "--sel lat=30.. --over lat=all --op max": lambda tas: tas[:, 2:].max("lat"),
    "--sel site=007 --sel lat=0.5 --over time=all --op max": lambda tas: tas[:, 3, 0].max(),
}


@pytest.mark.parametrize("line", VALUES)
def test_values(ds, line):
    with xr.set_options(use_flox=False, use_bottleneck=False, use_numbagg=False):
        expected = np.asarray(VALUES[line](ds.tas))
    actual = computed(f"--var tas {line}").tas.values
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize(
    "ops", ["--op min --op top=quantile:1", "--op agg:min:top=max", "--op MIN --op top=max"]
)
def test_several_statistics(ds, ops):
    result = computed(f"--var pr --over time=all {ops}")
    np.testing.assert_array_equal(result.pr_min, ds.pr.min("time"))
    np.testing.assert_array_equal(result.pr_top, ds.pr.max("time"))


@pytest.mark.parametrize(
    ("variables", "names"),
    [
        ("--var tas", {"tas", "lat_bnds", "crs"}),
        ("--var pr --var area", {"pr", "area", "lat_bnds"}),
        ("--var 'pr, area'", {"pr", "area", "lat_bnds"}),
        ("", {"tas", "pr", "area", "lat_bnds", "crs"}),
    ],
)
def test_variables_bring_their_bounds_and_grid_mapping(ds, variables, names):
    assert set(computed(f"{variables} --over lat=2 --op max").data_vars) == names


MISTAKES = {
    "--over time=MS": "needs an --op",
    "--over time=MS --op mean --frobnicate": "--frobnicate",
    "--over time=MS --op mean --boundary wrap": "'wrap'",
    "--over time=MS --op mean --memory lots": "'lots'",
    "--over time=MS --op mean --var tass": "did you mean 'tas'",
    "--op mean": "add --over",
    "--over time --op mean": "DIM=RULE",
    "--over tiem=MS --op mean": "'tiem'",
    "--over time=MS --over time=D --op mean": "twice",
    "--over time=MS,lat=2 --op mean": "its own --over",
    "--over time=fortnight --op mean": "'fortnight'",
    "--over time=roling:3 --op mean": "rolling",
    "--over time=rolling --op mean": "size",
    "--over time=rolling: --op mean": "empty part",
    "--over time=month:2 --op mean": "odd",
    "--over time=all:3 --op mean": "no arguments",
    "--over time=D:closed=up --op mean": "up",
    "--over lat=0 --op mean": "at least 1",
    "--over lat=2.5 --op mean": "whole number",
    "--over lat=2/ --op mean": "stride",
    "--over lat=3 --op mean": "--boundary trim",
    "--over lat=2 --op maen": "did you mean 'mean'",
    "--over lat=2 --op apply": "'apply'",
    "--over lat=2 --op mean:3": "mean takes",
    "--over lat=2 --op mean:weights=mass": "'mass'",
    "--over lat=2 --op quantile": "'q'",
    "--over lat=2 --op quantile=0.9": "quantile:0.9",
    "--over lat=2 --op quantile:95": "0.95",
    "--over lat=2 --op quantile:0,95": "0.95",
    "--over lat=2 --op quantile:95%": "'95%'",
    "--over lat=2 --op quantile:0.1 --op quantile:0.9": "label them",
    "--op filter:above=3": "pass --var",
    "--over lat=2 --op mean --sel when=2003": "'when'",
    "--over lat=2 --op mean --sel time=1999": "matches nothing",
    "--over lat=2 --op mean --sel time=2003-13..": "matches nothing",
    "--over lat=2 --op mean --sel time=01/02/2003": "YYYY-MM-DD",
    "--over lat=2 --op mean --sel lat=20:60": "START..STOP",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_prints_one_line(ds, sh, line):
    done = sh(f"explain tas_2003.nc {line}")
    assert done.exit_code in (1, 2)
    assert done.stdout == ""
    (message,) = done.stderr.splitlines()
    assert MISTAKES[line] in message
