"""Zarr's undocumented names."""

from typing import Any

import zarr
from zarr.abc.buffer import Buffer
from zarr.storage import MemoryStore

from dask_sidr.compat import need, need_attribute


def group_at(array: zarr.Array) -> zarr.Group:
    """A group of the array's format, which exists in memory only."""
    metadata = need("zarr.core.group:GroupMetadata")(zarr_format=array.metadata.zarr_format)
    return zarr.Group(zarr.AsyncGroup(metadata, array.store_path))


def wrapped_store(wrapper: Any) -> Any:
    return need_attribute(wrapper, "_store")


def get_bytes(store: Any, key: str, part: Any) -> Any:
    """An object of a store, or None. Stores are bound to the event loop that Zarr runs."""
    prototype = need("zarr.core.buffer:default_buffer_prototype")()
    buffer = need("zarr.core.sync:sync")(store.get(key, prototype, part))
    return None if buffer is None else buffer.as_numpy_array()


def memory_contents(store: MemoryStore) -> dict[str, Buffer]:
    return need_attribute(store, "_store_dict")
