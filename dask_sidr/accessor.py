"""The ``.sidr`` accessor of DataArrays, Datasets and DataTrees."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import xarray as xr

import dask_sidr


@xr.register_dataarray_accessor("sidr")
@xr.register_dataset_accessor("sidr")
@xr.register_datatree_accessor("sidr")
class SidrAccessor:
    """Offers `dask_sidr.query` as a method, for chains of calls.

    Examples
    --------
    >>> import xarray as xr, dask_sidr
    >>> xr.DataArray([1, 3, 5, 9], dims="x").sidr.query(x=2).max().values
    array([3, 9])
    """

    def __init__(self, obj: xr.DataArray | xr.Dataset | xr.DataTree) -> None:
        """Keep the xarray object that ``query`` will be called on."""
        self._obj = obj

    def query(self, shape: Mapping[Any, Any] | None = None, **options: Any) -> dask_sidr.Query[Any]:
        """Divide this object into groups, as ``sidr.query(obj, shape, **options)`` does."""
        return dask_sidr.query(self._obj, shape, **options)
