"""Dask's undocumented names, and functions that look inside the layers of its graphs."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask._task_spec import convert_legacy_graph
from dask.array._shuffle import _getitem as take_from_chunk
from dask.array._shuffle import concatenate_arrays as concatenate_and_sort
from dask.array.chunk import astype, getitem
from dask.array.core import _enforce_dtype as enforce_dtype
from dask.array.core import _vindex_merge as merge_points
from dask.array.core import _vindex_slice_and_transpose as take_points
from dask.array.core import concatenate_shaped, getter, slices_from_chunks
from dask.blockwise import Blockwise
from dask.core import literal as LITERAL
from dask.highlevelgraph import Layer
from dask.layers import ArrayChunkShapeDep, ArraySliceDep

__all__ = [
    "LITERAL",
    "astype",
    "concatenate_and_sort",
    "concatenate_shaped",
    "convert_legacy_graph",
    "enforce_dtype",
    "getitem",
    "merge_points",
    "slices_from_chunks",
    "take_from_chunk",
    "take_points",
]

Chunks = tuple[tuple[int, ...], ...]


class BlockwiseCall(NamedTuple):
    """The one function call that a Blockwise layer makes for each of its chunks."""

    function: Callable
    # Each is an array's name with the labels of its axes, or a literal value with None.
    arguments: list[tuple[Any, tuple[str, ...] | None]]
    keywords: dict[str, object]
    # The labels of the output's axes.
    labels: tuple[str, ...]


def from_array_chunks(layer: Layer) -> Chunks | None:
    """Return the chunk lengths if ``dask.array.from_array`` made the layer, and otherwise None."""
    if not isinstance(layer, Blockwise) or getattr(layer.task, "func", None) is not getter:
        return None
    slices = [each for each in layer.io_deps.values() if isinstance(each, ArraySliceDep)]
    return slices[0].chunks if len(slices) == 1 else None


def generated_chunks(layer: object) -> Chunks | None:
    """Return the chunk lengths if the layer makes each chunk from its shape alone, or else None.

    ``dask.array.zeros`` and ``full`` make such layers.
    """
    inputs = list(layer.io_deps.values()) if isinstance(layer, Blockwise) else []
    if len(inputs) == 1 and isinstance(inputs[0], ArrayChunkShapeDep):
        return inputs[0].chunks
    return None


def empty_chunk(array: da.Array) -> object:
    """Return an empty array of the type that a Dask array's chunks have."""
    return array._meta


def has_numpy_chunks(array: object) -> bool:
    """Return whether ``array`` is a Dask array whose chunks are plain NumPy arrays."""
    return isinstance(array, da.Array) and type(array._meta) is np.ndarray


def is_dask_array_package(array: object) -> bool:
    """Return whether an array comes from dask-array, a package that is separate from Dask."""
    return type(array).__module__.partition(".")[0] == "dask_array"


def dask_array_package_is_registered() -> bool:
    """Return whether xarray has been told to make its chunked arrays with dask-array."""
    controls = sys.modules.get("dask_array.xarray")
    return controls is not None and controls.isactive()


def blockwise_call(layer: Layer) -> BlockwiseCall | None:
    """Return the function and arguments that a Blockwise layer applies to each chunk.

    Return None for any other layer, and for one that does more than a single call on whole chunks.
    """
    if not isinstance(layer, Blockwise) or layer.new_axes or layer.io_deps:
        return None
    refs = [getattr(argument, "key", None) for argument in getattr(layer.task, "args", ())]
    if not refs or refs != [f"__dask_blockwise__{n}" for n in range(len(layer.indices))]:
        return None
    arguments = [(value, None if own is None else tuple(own)) for value, own in layer.indices]
    task = layer.task
    return BlockwiseCall(task.func, arguments, dict(task.kwargs), tuple(layer.output_indices))
