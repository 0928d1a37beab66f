"""Zarr's undocumented names."""

from typing import Any

import zarr

from dask_sidr.compat import need, need_attribute


def group_at(array: zarr.Array) -> zarr.Group:
    """A group of the array's format, which exists in memory only."""
    metadata = need("zarr.core.group:GroupMetadata")(zarr_format=array.metadata.zarr_format)
    return zarr.Group(zarr.AsyncGroup(metadata, array.store_path))


def wrapped_store(wrapper: Any) -> Any:
    return need_attribute(wrapper, "_store")
