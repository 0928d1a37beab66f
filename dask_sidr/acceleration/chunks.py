"""Keeps a result in one chunk along each dimension that the library would return in one chunk.

The engine chooses its own chunks, but later steps such as ``apply_ufunc`` refuse a dimension that
is *cut*, that is, in several chunks. To *rehearse* is to build the library's own graph, without
computing it, to see its chunks. A later query sees through the chunks that are joined here, so its
plan is not affected.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate

import dask
import xarray as xr
from dask.utils import parse_bytes

from dask_sidr.acceleration.calls import Decline

Dims = frozenset[Hashable]
Rehearsal = Callable[[Dims], xr.Variable]
"""Returns the library's result for a stand-in that has the input's chunks, joined along `Dims`."""

# A rehearsal builds the library's own graph, which takes about a millisecond for each chunk.
_FEW_CHUNKS, _MOST_CHUNKS_OF_SMALL_INPUT = 32, 1024


def rechunked(
    ours: xr.Variable, operands: Sequence[xr.Variable], rehearse: Rehearsal | None = None
) -> xr.Variable:
    """Rechunk dask_sidr's result ``ours`` to one chunk wherever xarray's or xclim's would have one.

    A dimension that is in one chunk in all the call's ``operands`` stays so. The library may join
    others too, as flox does with the months of a climatology. To find those, ``rehearse`` builds
    the library's own result without computing it.
    """
    cut = frozenset().union(*map(_cut_dims, operands))
    added = set(ours.dims).difference(*(each.dims for each in operands))
    free = frozenset(ours.dims) & (cut | added if cut - set(ours.dims) else cut)
    if rehearse and free:
        whole = frozenset(ours.dims) - free
        at_risk = free if _is_oversized(ours, whole) else free & _cut_dims(ours)
        free -= _joined_by_library(ours, operands[0], at_risk, rehearse)
    whole = frozenset(ours.dims) - free
    if not whole & _cut_dims(ours):
        return ours
    others = "auto" if _is_oversized(ours, whole) else None
    chunks = [-1 if dim in whole else others for dim in ours.dims]
    return _with_chunks(ours, chunks)


def chunked_like(ours: xr.Variable, operands: Sequence[xr.Variable]) -> xr.Variable:
    """Rechunk ``ours``, along each dimension, like the first of ``operands`` with chunks there.

    If none has any, the dimension becomes one chunk. Arithmetic on arrays whose chunks end in
    different places gives uneven chunks, which Zarr refuses.
    """
    lengths = ChainMap(*(dict(each.chunksizes) for each in operands))
    return _with_chunks(ours, [lengths.get(dim, -1) for dim in ours.dims])


def cut_within(ours: xr.Variable, source: xr.Variable) -> xr.Variable:
    """Rechunk ``ours`` so that its chunks end only where chunks of ``source`` end.

    Arithmetic with the source, as in ``x - x.mean("time")``, then keeps the source's chunks.
    """
    pairs = ((own, source.chunksizes[dim]) for dim, own in ours.chunksizes.items())
    chunks = [a if {*accumulate(a)} <= {*accumulate(b)} else b for a, b in pairs]
    return _with_chunks(ours, chunks)


def _with_chunks(ours: xr.Variable, chunks: Sequence[object]) -> xr.Variable:
    """Return a variable rechunked to ``chunks``, which has an entry for each dimension."""
    # Dask's other method, the peer-to-peer shuffle, restarts whenever a worker leaves.
    return ours.copy(data=ours.data.rechunk(tuple(chunks), method="tasks"))


def _joined_by_library(
    ours: xr.Variable, source: xr.Variable, dims: Dims, rehearse: Rehearsal
) -> Dims:
    """Return the dimensions along which xarray's or xclim's own result would have one chunk.

    ``ours`` is dask_sidr's result for the input ``source``, and ``rehearse`` builds the library's
    graph. That is slow, so the answer is empty unless one of ``dims`` could be in it.
    """
    few = _MOST_CHUNKS_OF_SMALL_INPUT if source.nbytes <= _chunk_bytes() else _FEW_CHUNKS
    left_out = Dims()
    if source.data.npartitions > few:
        # Among so many chunks, only a dimension that is regrouped can come out whole. If it keeps
        # its name, its groups are consecutive, and then they or its chunks must be few.
        left_out = Dims(
            dim
            for dim, chunks in source.chunksizes.items()
            if ours.sizes.get(dim) == source.sizes[dim]
            or min(len(chunks), ours.sizes.get(dim, 0)) > _FEW_CHUNKS // 2
        )
    if not dims - left_out:
        return Dims()
    try:
        theirs = rehearse(left_out)
    except Decline:  # The library cannot work on these chunks, so no script relies on its own.
        return Dims()
    return Dims(theirs.dims) - _cut_dims(theirs) - left_out


def _cut_dims(variable: xr.Variable) -> Dims:
    """Return the dimensions along which a variable has more than one chunk."""
    return Dims(dim for dim, chunks in variable.chunksizes.items() if len(chunks) > 1)


def _is_oversized(ours: xr.Variable, whole: Dims) -> bool:
    """Return whether joining chunks along the dimensions ``whole`` exceeds Dask's chunk size.

    It is False if the variable already has one chunk along each of them.
    """
    lengths = (sum(c) if dim in whole else max(c) for dim, c in ours.chunksizes.items())
    joins = bool(whole & _cut_dims(ours))
    return joins and math.prod(lengths) * ours.dtype.itemsize > _chunk_bytes()


def _chunk_bytes() -> int:
    """Return Dask's setting ``array.chunk-size``, in bytes."""
    return parse_bytes(dask.config.get("array.chunk-size"))
