"""Runs a call with and without ``accelerate``."""

import xarray as xr

import dask_sidr as sidr


def both_ways(call):
    """Return the accelerated result and the plain one. At least one call must have been taken."""
    expected = call()
    with sidr.accelerate(force=True) as report:
        found = call()
    assert report.taken and not report.declined, report
    return found, expected


def assert_same(found, expected, rtol=1e-6):
    assert found.dtype == expected.dtype
    xr.testing.assert_allclose(found.compute(), expected.compute(), rtol=rtol, atol=0)
