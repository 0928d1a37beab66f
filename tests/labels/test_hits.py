"""A filter's result as a Dask collection, and its labels."""

import dask
import numpy as np
import pytest
import xarray as xr
from distributed import Client

import dask_sidr as sidr
from tests.api.samples import climate, line


@pytest.fixture
def tas():
    tas = climate("noleap").tas
    return tas.assign_coords(area=tas.lat * tas.lon, name=("lat", list("abcd"))).chunk(
        lon=2, time=40
    )


def test_hits_carry_every_coordinate(tas):
    at = np.nonzero(tas.values > 290)
    expected = tas.isel({dim: xr.Variable("hit", i) for dim, i in zip(tas.dims, at, strict=True)})
    hits = sidr.query(tas, keyblocks=6).filter(above=290).compute()
    xr.testing.assert_identical(hits, expected.to_dataset())


def test_unnamed_values_and_dimensions_without_a_coordinate():
    hits = sidr.query(line([5, 1, 7, 3])).filter(above=3).compute()
    xr.testing.assert_identical(
        hits, xr.Dataset({"value": ("hit", [5, 7])}, {"x": ("hit", [0, 2])})
    )


def test_positions_of_named_values_are_named():
    hits = sidr.query(line([5, 1]).assign_attrs(long_name="wind")).filter(above=3).compute()
    assert hits.x.long_name == "position along x"


def test_limits_are_compared_exactly():
    assert sidr.query(line([2**53, 2**53 + 1])).filter(above=2**53).compute().x.values == [1]
    assert sidr.query(line([0.1], "f4")).filter(above=0.1).compute().sizes["hit"] == 1


def test_every_way_of_computing(tas):
    lazy = sidr.query(tas, keyblocks=4).filter(below=270)
    expected = lazy.compute()
    assert dask.base.tokenize(lazy) == dask.base.tokenize(
        sidr.query(tas, keyblocks=4).filter(None, 270)
    )
    xr.testing.assert_identical(dask.compute(lazy, tas.sum())[0], expected)
    xr.testing.assert_identical(lazy.persist().compute(), expected)
    with Client(
        processes=False, n_workers=1, protocol="tcp", host="127.0.0.1", dashboard_address=None
    ) as client:
        xr.testing.assert_identical(client.compute(lazy).result(), expected)
        xr.testing.assert_identical(client.persist(lazy).compute(), expected)
        held = sidr.query(tas.persist()).filter(below=270)
        xr.testing.assert_identical(held.compute(), expected)


def test_events_in_the_groups_of_a_cycle_of_two_parts():
    days = xr.date_range("2001-01-29", periods=6)
    wet = xr.DataArray([False, True, True, True, True, False], {"time": days})
    found = sidr.query(wet, time=sidr.Cycle(("month", "hour"))).events().compute()
    xr.testing.assert_identical(found, sidr.query(wet, time="MS").events().compute())
    assert found.length.values.tolist() == [2, 2]
