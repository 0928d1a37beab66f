"""Expansions that are many times larger than their input."""

import dask
import numpy as np
import pytest
import xarray as xr
from dask.callbacks import Callback

import dask_sidr as sidr
from dask_sidr.graph.arrays import Input

MONTHS = sidr.Cycle("month")
RANDOM = np.random.default_rng(0)
CELLS = xr.DataArray(
    RANDOM.random((730, 10, 9)),
    {"time": xr.date_range("2001", periods=730), "y": np.arange(10)},
    ("time", "y", "x"),
)
# Its axes are in another order than the input's, and `y` descends.
TABLE = xr.DataArray(
    RANDOM.random((9, 40, 12, 10)),
    {"month": np.arange(1, 13), "y": np.arange(10)[::-1]},
    ("x", "level", "month", "y"),
)
EXPECTED = TABLE.sel(month=CELLS.time.dt.month, y=CELLS.y).transpose(*CELLS.dims, "level").values


def expanded(cells, table, memory="8MiB"):
    return sidr.query(cells, time=MONTHS, memory=memory).expand(table)


@pytest.mark.parametrize("chunks", [None, {"time": 73}, {"time": -1, "y": 3, "x": 4}])
@pytest.mark.parametrize("table", [TABLE, TABLE.chunk(month=5, x=2, level=30)])
def test_each_cell_has_the_values_of_its_group(chunks, table):
    result = expanded(CELLS.chunk(chunks) if chunks else CELLS, table)
    assert any(name.startswith("sidr-expand") for name in result.data.dask.layers)
    assert "expand" in str(sidr.explain(result))
    np.testing.assert_array_equal(result, EXPECTED)


def test_apply_ufunc_never_holds_much_of_the_expansion(tmp_path):
    CELLS.chunk(time=73).to_dataset(name="cells").to_zarr(tmp_path / "in.zarr", zarr_format=2)
    cells, held = xr.open_zarr(tmp_path / "in.zarr").cells, []
    ranks = xr.apply_ufunc(
        lambda values, levels: (levels < values[..., None]).sum(-1),
        cells,
        expanded(cells, TABLE.chunk() + 0),
        input_core_dims=[[], ["level"]],
        dask="parallelized",
        output_dtypes=[int],
    )

    def note(key, graph, state):
        held.append(sum(getattr(value, "nbytes", 0) for value in state["cache"].values()))

    with Callback(pretask=note), dask.config.set(scheduler="sync"):
        np.testing.assert_array_equal(ranks, (CELLS.values[..., None] > EXPECTED).sum(-1))
    assert max(held) < EXPECTED.nbytes / 5


def test_a_later_query_reads_the_same_tree_as_for_a_small_expansion():
    cells = CELLS.chunk(time=73)
    wide, plain = (Input.of(expanded(cells, TABLE, m).data) for m in ("8MiB", "256MiB"))
    assert (wide.tree.token, wide.lookup.token) == (plain.tree.token, plain.lookup.token)
    highest = sidr.query(expanded(cells, TABLE), time=365).max()
    np.testing.assert_array_equal(highest, EXPECTED.reshape(2, 365, 10, 9, 40).max(1))
