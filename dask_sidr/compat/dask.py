"""Dask's undocumented names, and the insides of its layers."""

from typing import Any

import numpy as np

from dask_sidr.compat import need_attribute, needed_function, optional, optional_attributes

getitem = optional("dask.array.chunk:getitem")
collections_to_expr = needed_function("dask.base:collections_to_expr")
_BLOCKWISE = optional("dask.blockwise:Blockwise") or ()
_SLICES = optional("dask.layers:ArraySliceDep") or ()
_GETTER = optional("dask.array.core:getter")


def _applies(layer: Any, function: Any) -> bool:
    return isinstance(layer, _BLOCKWISE) and getattr(layer.task, "func", False) is function


@optional_attributes
def transposed_axes(layer: Any) -> list[int] | None:
    """The order of axes, if ``transpose`` made the layer."""
    if not _applies(layer, np.transpose):
        return None
    return [list(layer.indices[0][1] or ()).index(label) for label in layer.output_indices]


@optional_attributes
def from_array_chunks(layer: Any) -> Any:
    """The chunks, if ``from_array`` made the layer."""
    inputs = layer.io_deps.values() if _applies(layer, _GETTER) else ()
    slices = [each for each in inputs if isinstance(each, _SLICES)]
    return slices[0].chunks if len(slices) == 1 else None


def empty_chunk(array: Any) -> Any:
    """An array of the type that a Dask array's chunks have."""
    return need_attribute(array, "_meta")
