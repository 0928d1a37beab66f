"""Dask arrays whose chunks may not have the dtype that the array declares.

Dask takes the word of whoever calls ``map_blocks`` or ``apply_ufunc`` for the dtype, and never
checks it. A query is planned for the declared dtype, and its chunks are never cast to it at a loss.
"""

import functools
from collections.abc import Mapping
from typing import TypeVar

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph, Layer
from dask.task_spec import Task
from dask.utils import key_split

from dask_sidr.compat import dask as names
from dask_sidr.expression.tracing import is_cellwise, upstream

Data = TypeVar("Data", np.ndarray, da.Array)

_TRUSTED_PACKAGES = ("dask", "dask_sidr", "toolz", "cytoolz", "_operator")


def declaring_step(array: np.ndarray | da.Array) -> str | None:
    """Return the name of a Dask layer that may make the array's dtype differ from its chunks'.

    Such a layer runs a function that is not Dask's own, as ``map_blocks`` does, and its dtype is
    only declared. Return None if there is no such layer, or if a later comparison, ``astype`` or
    query settles the dtype.
    """
    if not isinstance(array, da.Array) or not isinstance(graph := array.dask, HighLevelGraph):
        return None
    layers = upstream(graph, array.name, _settles_dtype)
    untrusted = (
        key_split(name) for name, layer in layers if layer is not None and not _is_trusted(layer)
    )
    return next(untrusted, None)


def widened(array: Data) -> Data:
    """Return an integer array cast to float64 if its chunks may really hold floats or NaN.

    They may if a user's function made them, as in ``map_blocks``, where Dask never checks the
    declared dtype. Any other array is returned as it is.
    """
    return array.astype(float) if array.dtype.kind in "iu" and declaring_step(array) else array


def _settles_dtype(layer: Layer) -> bool:
    """Return whether a Dask layer's chunks have the declared dtype whatever its inputs hold.

    That is so for a query's result, a boolean array and an ``astype``.
    """
    call, noted = names.blockwise_call(layer), layer.collection_annotations or {}
    is_query = type(layer).__module__.startswith("dask_sidr.")
    is_truth = noted.get("dtype") == np.dtype(bool)
    return is_query or is_truth or (call is not None and call.function is names.astype)


def _is_trusted(layer: Layer) -> bool:
    """Return whether a Dask layer's chunks surely have the declared dtype, if its inputs' do."""
    if call := names.blockwise_call(layer):
        function, _, options, _ = call
        # Dask begins each of its reductions with a call that keeps the dimensions.
        reduces = options.get("keepdims") is True
        return reduces or function is np.transpose or is_cellwise(function) or _is_dasks(function)
    if names.from_array_chunks(layer) or names.generated_chunks(layer):
        return True
    return layer.is_materialized() and _runs_dasks_function(layer)


def _runs_dasks_function(layer: Mapping) -> bool:
    """Return whether a layer's first task is plain data or calls one of Dask's own functions."""
    task = next(iter(layer.values()), None)
    function = task.func if isinstance(task, Task) else None
    function = task[0] if isinstance(task, tuple) and task else function
    return not callable(function) or function is np.broadcast_to or _is_dasks(function)


def _is_dasks(function: object) -> bool:
    """Return whether a function is from Dask, this package, toolz or ``operator``."""
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__module__", None)).partition(".")[0] in _TRUSTED_PACKAGES
