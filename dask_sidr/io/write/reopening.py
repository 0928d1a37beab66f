"""Opens a finished output lazily, with its values as they were computed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.array.utils import meta_from_array
from dask.tokenize import tokenize
from zarr.storage import LocalStore

from dask_sidr.io.files import File
from dask_sidr.io.formats.zarr_objects import UrlObjects
from dask_sidr.io.read.decoding import PACKING
from dask_sidr.io.recognise.lazy import lazy_array, stored_layer
from dask_sidr.io.trees import Tree, nodes_of
from dask_sidr.io.write.output_path import LocalOutputPath, OutputPath
from dask_sidr.io.write.record import COMPLETE, Record, require_owner


def open_store(location: OutputPath, header: Tree, record: Record) -> Tree:
    """Open a finished Zarr output lazily, as a Dataset or DataTree.

    ``header`` has the groups and dtypes that were written, and ``record`` is the store's
    checkpoint. The Dask arrays get names that no earlier store at that path had, and they refuse to
    read a store that replaces this one.
    """
    # Zarr takes a string for a URL, and would cut a local name at "?" or "#".
    local, file = isinstance(location, LocalOutputPath), File(location.url, location.options)
    store = LocalStore(location.url, read_only=True) if local else UrlObjects(file).store()
    token = tokenize(location.name, record.owner, location.get(COMPLETE))
    check = partial(_if_unchanged, location, record.owner)

    def open_node(group: str | None, **decoding: Any) -> xr.Dataset:
        """Open one group of the store as a Dataset, with one Dask chunk per Zarr chunk."""
        node = xr.open_zarr(store, group, chunks=None, zarr_format=record.zarr.number, **decoding)
        node.encoding["source"] = location.name
        for name in node.variables.keys() - node.xindexes.keys():
            variable = node.variables[name]
            chunks = variable.encoding.get("preferred_chunks", {})
            lazy = xr.Dataset({"": variable}).chunk(chunks, token=tokenize(token, group, name))
            data = lazy[""].data
            variable.data = (
                _tied_to_version(data, check) if variable.ndim and variable.size else data
            )
        return node

    return open_nodes(open_node, header)


def _tied_to_version(array: da.Array, check: Callable) -> da.Array:
    """Return an equal Dask array whose computation fails if its store has been overwritten.

    This package's own readers notice that by themselves. For any other array, ``check`` is applied
    to each chunk.
    """
    if stored := stored_layer(array.dask, array.name):
        return lazy_array(*stored)
    return array.map_blocks(check, name=f"open-{array.name}", meta=meta_from_array(array))


def _if_unchanged(location: OutputPath, owner: str, block: np.ndarray) -> np.ndarray:
    """Return a chunk that was read from a Zarr output, or raise if the store has been replaced.

    ``owner`` is the hash that the store's checkpoint had when the store was opened.
    """
    require_owner(location, owner)
    return block


def open_nodes(open_node: Callable[..., xr.Dataset], header: Tree) -> Tree:
    """Open each group of a written output, and return them as a Dataset or DataTree.

    ``header`` has the groups and dtypes that were written. ``open_node`` opens one group, given
    ``group=`` and xarray's options for decoding.
    """
    headers = nodes_of(header).items()
    nodes = {path: open_node(group=path or None, **decoding_of(node)) for path, node in headers}
    if isinstance(header, xr.Dataset):
        return nodes[""]
    tree = xr.DataTree.from_dict({f"/{path}": n for path, n in nodes.items()}, name=header.name)
    for path, node in nodes.items():
        (tree[path] if path else tree).set_close(node.close)
    return tree


def decoding_of(node: xr.Dataset) -> dict[str, Any]:
    """Return the decoding options with which xarray reads a written Dataset back as it was.

    They undo only what writing did, so numbers that the user kept undecoded stay numbers.
    """
    variables = node.variables
    dated = {name: variable.dtype.kind in "MO" for name, variable in variables.items()}
    return {
        "decode_times": any(dated.values()) and dated,
        "decode_timedelta": {name: v.dtype.kind == "m" for name, v in variables.items()},
        "mask_and_scale": {n: v.attrs.keys().isdisjoint(PACKING) for n, v in variables.items()},
    }
