"""Kernels read a box of a larger array where it lies."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from dask_sidr.kernels.stencil import flattened
from dask_sidr.operators import table
from dask_sidr.operators.reducer import Setting
from dask_sidr.planner.axes import Regular
from dask_sidr.planner.groups import singles
from tests.graph.cases import by_group

STEPS = 900
IN_PLACE = {
    "some rows": np.s_[:, 1:3],
    "some columns": np.s_[:, 1:4, 3:73],
    "one row": np.s_[:, 2:3, 5:],
    "the last corner": np.s_[:, 3:, 9:],
    "every other row": np.s_[:, ::2],
}
COPIED = {
    "narrow": np.s_[:, :, 3:9],
    "backwards": np.s_[::-1, 1:3],
    "thinned": np.s_[:, :2, ::3],
    "one column": np.s_[:, :, 4:5],
}


@pytest.fixture(scope="module")
def whole():
    rng = np.random.default_rng(9)
    values = rng.normal(size=(STEPS, 5, 83)).astype("f4")
    values[rng.random(values.shape) < 0.05] = np.nan
    return values


@pytest.mark.parametrize("box", IN_PLACE | COPIED)
def test_only_a_box_of_short_stretches_is_copied(whole, box):
    values = whole[(IN_PLACE | COPIED)[box]]
    flat, strides = flattened(values)
    assert np.shares_memory(flat, whole) == (box in IN_PLACE)
    assert_array_equal(flat[np.tensordot(strides, np.indices(values.shape), 1)], values)


@pytest.mark.parametrize("box", IN_PLACE | COPIED)
@pytest.mark.parametrize(("size", "stride"), [(STEPS, STEPS), (30, 30), (9, 1), (90, 1)])
@pytest.mark.parametrize("name", ["mean", "var", "median"])
def test_groups_along_the_first_axis(whole, box, size, stride, name):
    n = 3 if size < STEPS else 1
    values = whole[(IN_PLACE | COPIED)[box]][: size + (n - 1) * stride]
    axis = Regular(len(values), n, size, stride)
    setting = Setting(values.dtype, (True, False, False), size, size, axis.overlap, 2**22)
    reducer = table.build(table.statistic_of(name), setting)
    found = reducer.evaluate(values, [axis.groups(0, n), *map(singles, values.shape[1:])])
    function, exact = getattr(np, f"nan{name}"), values.astype("f8")
    expected = [function(exact[g * stride :][:size], axis=0) for g in range(n)]
    assert_allclose(found, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("box", IN_PLACE | COPIED)
@pytest.mark.parametrize("size", [3, 450])
@pytest.mark.parametrize("name", ["sum", "median"])
def test_groups_along_every_axis(whole, box, size, name):
    values = whole[(IN_PLACE | COPIED)[box]][: 2 * size]
    sizes = [min(pair) for pair in zip((size, 2, 20), values.shape, strict=True)]
    axes = [Regular(n, n // k, k, k) for n, k in zip(values.shape, sizes, strict=True)]
    cells = int(np.prod(sizes))
    setting = Setting(values.dtype, (True,) * 3, cells, cells, 1, 2**22)
    reducer = table.build(table.statistic_of(name), setting)
    found = reducer.evaluate(values, [axis.groups(0, axis.n_out) for axis in axes])
    members = [
        [range(g * k, g * k + k) for g in range(axis.n_out)]
        for axis, k in zip(axes, sizes, strict=True)
    ]
    expected = by_group(getattr(np, f"nan{name}"), values.astype("f8"), members)
    assert_allclose(found, expected, rtol=1e-6, atol=1e-6)
