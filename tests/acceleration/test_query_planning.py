"""Dask arrays that are built as expressions get one clear refusal, and are not accelerated."""

import sys
from types import SimpleNamespace

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr


class Foreign(da.Array):
    """Stands for an array of the dask-array package."""

    __module__ = "dask_array._collection"
    __slots__ = ()


@pytest.fixture(params=["setting", "registered", "array"])
def cells(request, monkeypatch):
    data = da.arange(6.0, chunks=2)
    if request.param == "setting":
        monkeypatch.setattr(da, "array_expr_enabled", lambda: True)
    elif request.param == "registered":
        monkeypatch.setitem(
            sys.modules, "dask_array.xarray", SimpleNamespace(isactive=lambda: True)
        )
    else:
        data = Foreign(data.dask, data.name, data.chunks, data.dtype)
    return xr.DataArray(data, dims="x")


def test_query_and_submit_refuse(cells):
    loaded = xr.DataArray(np.ones(6), dims="x")
    for call in (
        lambda: sidr.query(cells, x=2),
        lambda: sidr.query(loaded, x=2).mean(weights=cells),
        lambda: sidr.submit(cells),
    ):
        with pytest.raises(sidr.SidrError, match="query-planning"):
            call()


@pytest.mark.parametrize("cells", ["setting", "registered"], indirect=True)
def test_open_refuses(cells, tmp_path):
    xr.Dataset({"v": ("x", [1.0])}).to_netcdf(tmp_path / "any.nc")
    with pytest.raises(sidr.SidrError, match="query-planning"):
        sidr.open(tmp_path / "any.nc")


def test_accelerate_declines(cells):
    with sidr.accelerate(force=True) as report:
        means = cells.coarsen(x=2).mean()
    assert means.values.tolist() == [0.5, 2.5, 4.5]
    assert "query-planning" in report.declined[0].reason
