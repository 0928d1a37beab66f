"""The same values in other chunks: a stage that gathers each new chunk as a group, and copies it.

The planner moves the values as it does for any query: as Dask keys, in passes, or through scratch
files. A later query reads the input in the copy's place, so nothing is moved for it.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.utils import format_bytes

from dask_sidr.compat.dask import has_numpy_chunks
from dask_sidr.errors import SidrError, SidrMemoryError
from dask_sidr.expression.points import points_in
from dask_sidr.expression.sources import DaskChunks
from dask_sidr.expression.storage import storage_of
from dask_sidr.graph.arrays import ArrayQuery, Input
from dask_sidr.graph.layer import QueryLayer
from dask_sidr.graph.reduction import Chunks
from dask_sidr.io.read.stored import StoredSource
from dask_sidr.operators.cellwise import Copy
from dask_sidr.planner.axes import Listed
from dask_sidr.planner.budget import Budget
from dask_sidr.planner.gathered import Gathered

# The names of the operator: where the user asked for it, and where it stands in for Dask's own.
_ASKED, _STANDING_IN = "rechunk", "chunk"


def rechunk_array(array: da.Array, chunks: Chunks, budget: Budget, asked: bool) -> da.Array:
    """Rechunk a Dask array with dask_sidr's own tasks, within the memory limits of ``budget``.

    ``asked`` marks the chunks as the user's explicit choice. An array that is not plain cells of a
    fixed size is left to Dask's ``rechunk``.
    """
    if not _can_carry(array):
        return array.rechunk(chunks, method="tasks")
    try:
        return copied(Input.of(array), chunks, budget, _ASKED if asked else _STANDING_IN)
    except SidrMemoryError as error:
        size = format_bytes(math.prod(map(max, chunks)) * array.itemsize)
        error.args = (
            f"rechunk needs about {format_bytes(int(error.needed_bytes))} for one task to make "
            f"chunks of {size}, which is more than a task may use; ask for smaller chunks, or "
            "use workers with more memory",
        )
        raise


def rerouted(array: da.Array, budget: Budget) -> da.Array:
    """Return an array with the same values and chunks, with Dask's rechunking done by dask_sidr.

    The array is returned as it is unless it is read from files, and its chunks differ from those in
    the files, as after ``rechunk`` or a selection by points.
    """
    if not _can_carry(array) or isinstance(_layer_of(array), QueryLayer):
        return array
    # Dask's own tasks take no heed of limits, so they still run what the planner refuses.
    with suppress(SidrError):
        source, chunks = Input.of(array), array.chunks
        moves = _has_rechunk(source.graph) or points_in(source.tree)
        if _is_stored(source) and (moves or _cuts_chunks(source, chunks)):
            return copied(source, chunks, budget, _STANDING_IN)
    return array


def is_asked_for(array: object) -> bool:
    """Return whether an array is a result of `rechunk_array`, whose chunks the user chose."""
    layer = _layer_of(array) if isinstance(array, da.Array) else None
    return isinstance(layer, QueryLayer) and layer.reduction.reducer.name == _ASKED


def copied(source: Input, chunks: Chunks, budget: Budget, name: str) -> da.Array:
    """Return a lazy Dask array with the values of the array ``source`` in new ``chunks``.

    ``source`` may be stored, in memory or computed. ``budget`` has the limits of memory for moving
    the values, and ``name`` labels the step in plans and in the result's hash.
    """
    if not _cuts_chunks(source, chunks):
        # Splits follow the keyblocks that are asked for, so one task can read and make each.
        budget = replace(budget, keyblocks=math.prod(map(len, chunks)))
    query, options = ArrayQuery([source], list(map(_gathered, chunks)), budget), {"name": name}
    operator, one_each = (Copy(name, source.tree.dtype), options), (1,) * len(chunks)
    (copy,) = query.apply([operator], lookup=query.derivation(options), keyblock_shape=one_each)
    # Only Dask makes chunks that have no cells.
    return copy.rechunk(chunks, method="tasks")


def _gathered(lengths: Sequence[int]) -> Gathered:
    """Return a grouping of one axis with a group for each non-empty chunk of these lengths."""
    edges = np.unique(np.cumsum([0, *lengths]))
    groups = Listed(int(edges[-1]), np.arange(len(edges)), edges[:-1], edges[1:])
    return Gathered([groups], on_grid=True)


def _can_carry(array: da.Array) -> bool:
    """Return whether an array has axes and cells, and those can be moved as plain bytes."""
    is_plain = has_numpy_chunks(array) and array.dtype.kind in "biufcmMSU"
    return is_plain and array.ndim > 0 and array.nbytes > 0


def _layer_of(array: da.Array) -> object:
    """Return the last layer of an array's graph, or None if the graph has no layers."""
    return getattr(array.dask, "layers", {}).get(array.name)


def _is_stored(source: Input) -> bool:
    """Return whether an input is read from files, with no help from Dask's own tasks."""
    sources = [view.source for view in source.tree.views()]
    has_files = any(isinstance(each, StoredSource) for each in sources)
    return has_files and not any(isinstance(each, DaskChunks) for each in sources)


def _has_rechunk(graph: HighLevelGraph) -> bool:
    """Return whether a graph has a step of Dask's rechunking."""
    return any(str(name).startswith("rechunk-") for name in graph.layers)


def _cuts_chunks(source: Input, chunks: Chunks) -> bool:
    """Return whether new ``chunks`` would divide a chunk of the input that must be read whole."""
    storage = storage_of([source.tree], Budget(), 0)
    pairs = zip(chunks, storage.edges, strict=True)
    return not (storage.sliceable or all(np.isin(np.cumsum(own), at).all() for own, at in pairs))
