"""Dask's undocumented names, and the insides of its layers."""

import sys
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

from dask_sidr.compat import MISSING, need_attribute, needed_function, optional, optional_attributes

getitem = optional("dask.array.chunk:getitem")
astype = optional("dask.array.chunk:astype")
enforce_dtype = optional("dask.array.core:_enforce_dtype")
concatenate_shaped = optional("dask.array.core:concatenate_shaped")
take_from_chunk = optional("dask.array._shuffle:_getitem")
concatenate_and_sort = optional("dask.array._shuffle:concatenate_arrays")
LITERAL = optional("dask.core:literal") or ()
collections_to_expr = needed_function("dask.base:collections_to_expr")
_BLOCKWISE = optional("dask.blockwise:Blockwise") or ()
_SLICES = optional("dask.layers:ArraySliceDep") or ()
_SHAPES = optional("dask.layers:ArrayChunkShapeDep") or ()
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


@optional_attributes
def generated_chunks(layer: Any) -> Any:
    """The chunks, if the layer makes each from its shape alone, as ``zeros`` and ``full`` do."""
    inputs = list(layer.io_deps.values()) if isinstance(layer, _BLOCKWISE) else []
    return inputs[0].chunks if len(inputs) == 1 and isinstance(inputs[0], _SHAPES) else None


def empty_chunk(array: Any) -> Any:
    """An array of the type that a Dask array's chunks have."""
    return need_attribute(array, "_meta")


def has_numpy_chunks(array: Any) -> bool:
    return isinstance(array, da.Array) and type(array._meta) is np.ndarray


def is_dask_array_package(array: object) -> bool:
    """Return whether an array comes from dask-array, a package that is separate from Dask."""
    return type(array).__module__.partition(".")[0] == "dask_array"


def dask_array_package_is_registered() -> bool:
    """Return whether xarray has been told to make its chunked arrays with dask-array."""
    controls = sys.modules.get("dask_array.xarray")
    return controls is not None and controls.isactive()


@optional_attributes
def dtype_before_cast(array: da.Array) -> np.dtype | None:
    """Return the dtype that an array had before its last step, if that step is ``astype``."""
    if not _applies(array.dask.layers[array.name], astype):
        return None
    (before,) = array.dask.dependencies[array.name]
    return (array.dask.layers[before].collection_annotations or {}).get("dtype")


@optional_attributes
def blockwise_call(layer: Any) -> tuple[Callable, list, dict, tuple] | None:
    """If a layer calls one function on whole blocks: that, its arguments, keywords and labels.

    An argument is an array's name with the labels of its axes, or a literal with None.
    """
    if not isinstance(layer, _BLOCKWISE) or layer.new_axes or layer.io_deps:
        return None
    refs = [getattr(argument, "key", None) for argument in getattr(layer.task, "args", ())]
    if not refs or refs != [f"__dask_blockwise__{n}" for n in range(len(layer.indices))]:
        return None
    arguments = [(value, None if own is None else tuple(own)) for value, own in layer.indices]
    return layer.task.func, arguments, dict(layer.task.kwargs), tuple(layer.output_indices)


class _Optimiser:
    """Dask's optimiser of arrays, after a step of ours."""

    def __init__(self, step: Callable, usual: Callable) -> None:
        self._step, self._usual = step, usual

    def __call__(self, graph: Any, keys: Any, **options: Any) -> Any:
        return self._usual(self._step(graph, keys), keys, **options)

    def __reduce__(self) -> tuple:
        # A scheduler uses its own, so it needs this package only for a graph that has a query in
        # it. Unpickling such a graph imports the package, which puts this optimiser in place there.
        return getattr, (da.Array, "__dask_optimize__")


def before_array_optimisation(step: Callable) -> Callable:
    """Run ``step(graph, keys)`` whenever Dask optimises arrays, unless a user has set another way.

    The setting ``array_optimize`` would do it too, but clusters copy all settings as JSON.
    """
    method = vars(da.Array).get("__dask_optimize__")
    if not hasattr(method, "_default"):
        MISSING.add("dask.context.GlobalMethod._default")
        return da.Array.__dask_optimize__
    method._default = _Optimiser(step, method._default)  # type: ignore[union-attr]
    return method._default  # type: ignore[union-attr]
