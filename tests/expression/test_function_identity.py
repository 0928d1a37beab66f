"""Functions that share a name are different steps, and only the libraries' own are known."""

import numba
import numpy as np
import pytest
import scipy.special
import xarray as xr

import dask_sidr as sidr
from dask_sidr.expression.steps import Slot, Step, cast


def times(factor):
    def multiply(value):
        return value * factor

    return numba.vectorize(["f8(f8)"])(multiply).ufunc


@pytest.fixture(scope="module")
def twice_and_eightfold():
    return times(2.0), times(8.0)


@pytest.fixture
def ones():
    return xr.DataArray(np.ones(6), dims="x").chunk()


def test_two_ufuncs_of_one_name_in_one_expression(ones, twice_and_eightfold):
    f, g = twice_and_eightfold
    assert sidr.query(g(ones) - f(ones), x=...).mean().values == 6
    assert sidr.query(xr.concat([f(ones), g(ones)], "x"), x=6).mean().values.tolist() == [2, 8]


def test_two_ufuncs_of_one_name_in_results_computed_together(ones, twice_and_eightfold):
    low, high = (sidr.query(each(ones), x=...).mean() for each in twice_and_eightfold)
    assert (high - low).values == 6


def test_scipy_and_numpy_ufuncs_of_one_name():
    values = np.arange(1, 7, dtype="i1")
    lazy = xr.DataArray(values, dims="x").chunk()
    got = sidr.query(scipy.special.cbrt(lazy) - np.cbrt(lazy), x=1).max()
    np.testing.assert_array_equal(got, scipy.special.cbrt(values) - np.cbrt(values))


def test_only_the_libraries_own_functions_are_known(twice_and_eightfold):
    def is_known(function):
        return Step(function, (Slot(0),), {}, np.dtype("f8")).is_known

    assert all(map(is_known, [np.abs, np.where, np.clip, np.around, scipy.special.erf, cast]))
    assert not any(map(is_known, twice_and_eightfold))
