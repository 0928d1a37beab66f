"""Zarr's undocumented names."""

import numpy as np
import zarr
from zarr.abc.buffer import Buffer
from zarr.abc.store import ByteRequest, Store
from zarr.core.buffer import default_buffer_prototype
from zarr.core.group import GroupMetadata
from zarr.core.metadata import ArrayV3Metadata as ArrayV3Metadata
from zarr.core.sync import sync
from zarr.storage import MemoryStore, WrapperStore


def group_at(array: zarr.Array) -> zarr.Group:
    """Return a group with the array's path and Zarr format, which exists in memory only."""
    metadata = GroupMetadata(zarr_format=array.metadata.zarr_format)
    return zarr.Group(zarr.AsyncGroup(metadata, array.store_path))


def wrapped_store(wrapper: WrapperStore) -> Store:
    """Return the Zarr store that a ``WrapperStore`` wraps."""
    return wrapper._store


def get_bytes(store: Store, key: str, part: ByteRequest | None) -> np.ndarray | None:
    """Return the bytes of a store's object, or of a part of it, or None if it is absent.

    The read runs on Zarr's event loop, to which stores are bound.
    """
    buffer = sync(store.get(key, default_buffer_prototype(), part))
    return None if buffer is None else buffer.as_numpy_array()


def memory_contents(store: MemoryStore) -> dict[str, Buffer]:
    """Return the objects of an in-memory store by key. Their bytes are not copied."""
    return dict(store._store_dict)
