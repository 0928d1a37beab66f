"""Operands are taken as they are at the call."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

import dask_sidr as sidr
from dask_sidr.expression.snapshots import snapshot
from dask_sidr.expression.sources import InMemory

CALLS = {
    "input": lambda cells, changing: sidr.query(changing, x=2).sum(),
    "anomaly": lambda cells, changing: sidr.query(changing, x=2).anomaly(),
    "weights": lambda cells, changing: sidr.query(cells, x=2).sum(weights=changing),
    "other": lambda cells, changing: sidr.query(cells, x=...).cov(changing),
    "map": lambda cells, changing: sidr.query(cells, zone=changing).sum(),
    "statistic": lambda cells, changing: sidr.query(cells, x=1).expand(changing),
}


def line():
    return xr.DataArray([1.0, 2, 4, 8], dims="x", name="v")


@pytest.mark.parametrize(
    ("role", "expected"),
    [
        ("input", [3, 12]),
        ("anomaly", [-0.5, 0.5, -2, 2]),
        ("weights", [5, 80]),
        ("other", np.var([1, 2, 4, 8], ddof=1)),
        ("map", [1, 2, 4, 8]),
        ("statistic", [1, 2, 4, 8]),
    ],
)
def test_a_later_change_does_not_reach_a_result(role, expected):
    changing = line()
    result = CALLS[role](line().chunk(), changing)
    changing[:] = 7
    np.testing.assert_allclose(result, expected)


def test_accelerated_arithmetic_takes_its_statistic_at_the_call():
    days = xr.date_range("2001", periods=59)
    lazy = xr.DataArray(np.full(59, 280.0), {"time": days}).chunk(time=20)
    normal = xr.DataArray([279.0, 278.0], {"month": [1, 2]})
    with sidr.accelerate(force=True) as report:
        anomaly = lazy.groupby("time.month") - normal
    normal -= 273.15
    assert not report.declined
    assert_array_equal(anomaly, days.month)


def test_an_array_is_copied_once_at_most(tmp_path):
    values = np.arange(6.0)
    assert InMemory(values).array is InMemory(values).array is not values
    assert snapshot(np.broadcast_to(values, (1000, 6))).strides == (0, 8)
    view = values[:]
    view.flags.writeable = False
    assert not np.shares_memory(snapshot(view), values)
    np.save(tmp_path / "values.npy", values)
    mapped = np.asarray(np.load(tmp_path / "values.npy", mmap_mode="r"))
    values.flags.writeable = False
    assert snapshot(values) is values
    assert snapshot(mapped) is mapped


@pytest.mark.parametrize("held", ["loaded", "chunked", "opened"])
def test_a_query_takes_its_input_before_any_operator_is_called(held, tmp_path):
    line().to_netcdf(tmp_path / "line.nc")
    with xr.open_dataarray(tmp_path / "line.nc") as opened:
        changing = {"loaded": line(), "chunked": line().chunk(), "opened": opened}[held]
        pairs = sidr.query(changing, x=2)
        changing[0] = 100
        assert_array_equal(pairs.sum(), [3, 12])
