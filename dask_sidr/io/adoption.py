"""Read in place a local Zarr array that xarray opened, where that provably gives the same values.

xarray reads such an array by its path when it is computed, as we do. An open NetCDF file may since
have lost its path to another, so those are left to xarray. So is anything that is not recognised.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import zarr
from dask.array.core import getter
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph
from dask.layers import ArraySliceDep
from xarray.backends.zarr import ZarrArrayWrapper
from zarr.storage import LocalStore

from dask_sidr.io.decoding import Unpacking, matchable
from dask_sidr.io.files import File
from dask_sidr.io.formats.zarr_store import layout_of
from dask_sidr.io.stored import Part, StoredSource

_TRANSPARENT = {"ImplicitToExplicitIndexingAdapter", "MemoryCachedArray", "CopyOnWriteArray"}


def adopted(graph: HighLevelGraph, name: str) -> tuple[StoredSource, Any] | None:
    """The Source behind a layer that ``from_array`` made for xarray, and the layer's chunks."""
    layer, original = graph.layers[name], f"original-{name}"
    if not isinstance(layer, Blockwise) or getattr(layer.task, "func", None) is not getter:
        return None
    slices = [dep for dep in layer.io_deps.values() if isinstance(dep, ArraySliceDep)]
    if graph.dependencies[name] != {original} or len(slices) != 1:
        return None
    source = _unwrapped(graph.layers[original].get(original))
    return (source, slices[0].chunks) if source else None


def _unwrapped(array: Any) -> StoredSource | None:
    kind = type(array).__name__ if type(array).__module__.startswith("xarray.") else None
    if type(array) is ZarrArrayWrapper:
        return _stored(array.get_array())
    if kind not in (*_TRANSPARENT, "LazilyIndexedArray", "_ElementwiseFunctionArray"):
        return None
    source = _unwrapped(array.array)
    if source is None or kind in _TRANSPARENT:
        return source
    if kind == "_ElementwiseFunctionArray":
        return _decoded(source, array.func)
    basic = all(isinstance(item, slice | int) for item in array.key.tuple)
    return source.select(array.key.tuple) if basic else None


def _stored(array: zarr.Array) -> StoredSource | None:
    if type(array.store) is not LocalStore or not array.store.root.is_absolute():
        return None
    try:
        now = zarr.open_array(array.store, path=array.path, mode="r")
        layout = layout_of(File(str(array.store.root)), array, array.dtype, None)
    except (OSError, ValueError):
        return None
    # The store may have been rewritten since, and then it is for xarray to say what happens.
    if layout.recipe is None or repr(now.metadata) != repr(array.metadata):
        return None
    dtype = layout.native_dtype
    return StoredSource.join([Part(layout, Unpacking(dtype, dtype, (), None, None))], 0, array.ndim)


def _decoded(source: StoredSource, func: Any) -> StoredSource | None:
    """xarray's masking and then its scaling, which are the steps of our own unpacking."""
    step, options = getattr(func, "func", None), getattr(func, "keywords", {})
    name = f"{getattr(step, '__module__', '')}.{getattr(step, '__name__', '')}"
    [part] = source.parts
    before, dtype = part.decoding, np.dtype(options.get("dtype") or object)
    assert isinstance(before, Unpacking)
    if dtype.kind != "f" or before.scale is not None or before.offset is not None:
        return None
    untouched = before.in_place and not before.fills
    if name == "xarray.coding.variables._apply_mask" and untouched:
        if not np.isnan(options["decoded_fill_value"]):
            return None
        after = replace(before, fills=matchable(options["encoded_fill_values"], dtype))
    elif name == "xarray.coding.variables._scale_offset_decoding":
        if not untouched and before.dtype != dtype:
            return None
        after = replace(before, scale=options["scale_factor"], offset=options["add_offset"])
    else:
        return None
    return replace(source, parts=(Part(part.layout, replace(after, dtype=dtype)),), dtype=dtype)
