"""``rechunk``: the same values in other chunks, moved within the limits of memory."""

import math
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from numbers import Integral
from typing import TypeVar, cast

import dask
import dask.array as da
import xarray as xr
from dask.array.core import normalize_chunks
from dask.utils import parse_bytes
from xarray.groupers import Resampler

from dask_sidr import checks
from dask_sidr.api.limits import budget_of
from dask_sidr.api.operations import Dim
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.graph.rechunking import rechunk_array
from dask_sidr.inspection import Labelled, data_variables
from dask_sidr.io.trees import nodes_of
from dask_sidr.labels.variables import bare
from dask_sidr.planner.budget import Budget

T = TypeVar("T", xr.DataArray, xr.Dataset, xr.DataTree)
Sizes = Mapping[Hashable, object]

# A chunk that is cut to fit has at most this size, and this share of a worker's room for tasks.
_FITTED_BYTES, _FITTED_SHARE = 64 * 2**20, 1 / 4
# xarray's writers would keep to these, or refuse the new chunks because of them.
_OLD_LAYOUT = ("chunks", "chunksizes", "preferred_chunks", "shards", "contiguous")


def rechunk(obj: T, chunks: Mapping[Dim, object] | int | str | None = None, **dims: object) -> T:
    """Return the same values in other chunks, which this engine moves within its limits.

    No data is read until the result is computed. A query of the result reads ``obj`` itself.

    Parameters
    ----------
    obj : DataArray, Dataset or DataTree
        In memory, lazily opened or backed by Dask; a query's result too.
    chunks : mapping, int or str, optional
        The same as ``**dims``, for names that cannot be keywords, or one size for all dimensions.
    **dims
        The chunks of a dimension, as xarray's ``chunk`` takes them: a length, a tuple of lengths,
        -1 for the whole dimension, ``"auto"``, or a ``Resampler``. Other dimensions keep their
        chunks. But if all that is given is -1, they are cut in their order, until a chunk
        has at most 64 MiB. That limit is lower on workers under 1 GiB, or if Dask's
        ``array.chunk-size`` is lower.

    Returns
    -------
    DataArray, Dataset or DataTree

    Notes
    -----
    A task needs about three times its chunk, and a chunk that is too large for a task is refused.
    Dask's own tasks rechunk coordinates, records, objects such as cftime dates, and masked or
    sparse chunks.

    A store that `submit` writes from the result has these chunks, and resumes under any plan. A
    store with other chunks is refused. Uneven chunks are stored at their greatest length. Packed
    numbers are stored unpacked unless you pass ``encoding``.

    A plain ``.chunk(...)`` of stored data takes the same path when it is submitted, or when it
    feeds ``apply_ufunc`` or ``map_blocks`` under `accelerate`. If its chunks do not fit in a task,
    Dask rechunks it instead. A store that exists keeps the chunks that it was begun with.

    Examples
    --------
    >>> import numpy as np, xarray as xr, dask_sidr as sidr
    >>> maps = xr.DataArray(np.zeros((6, 4)), dims=("time", "x")).chunk(time=1)
    >>> sidr.rechunk(maps, time=-1, x=2).chunks
    ((6,), (2, 2))
    """
    checks.xarray_object("rechunk", obj)
    if isinstance(chunks, int | str):
        sizes = dict.fromkeys(_dims_of(obj), chunks) | dims
    elif isinstance(chunks, Mapping | None):
        sizes = checks.with_keywords("chunks", chunks or {}, dims)
    else:
        raise SidrTypeError(
            f"chunks is {checks.shown(chunks)}, but it maps dimensions to sizes; "
            "write it like {'time': -1, 'lat': 20}"
        )
    return rechunked(obj, sizes, budget_of(None, None))


def rechunked(obj: T, sizes: Sizes, budget: Budget) -> T:
    """Return ``obj`` lazily rechunked to ``sizes``, within the memory limits of ``budget``.

    ``sizes`` gives the chunks by dimension. Raise if it names one that the object lacks.
    """
    known = _dims_of(obj)
    if unknown := [dim for dim in sizes if dim not in known]:
        raise SidrValueError(
            f"the chunks name the unknown dimension {unknown[0]!r}"
            f"{checks.suggestion(unknown[0], known)}; the dimensions are {checks.listed(known)}"
        )
    if not isinstance(obj, xr.DataTree):
        return cast(T, _rechunked_node(obj, sizes, budget))
    # A resampler needs the labels, which a node may inherit.
    nodes = nodes_of(obj, inherit=True).items()
    changed = {f"/{path}": _rechunked_node(node, sizes, budget) for path, node in nodes}
    return xr.DataTree.from_dict(changed, name=obj.name)


def _dims_of(obj: xr.DataArray | xr.Dataset | xr.DataTree) -> list[Hashable]:
    """Return the dimensions of an object, or of all the nodes of a tree."""
    nodes = nodes_of(obj).values() if isinstance(obj, xr.DataTree) else [obj]
    return list(dict.fromkeys(dim for node in nodes for dim in node.sizes))


def _rechunked_node(obj: Labelled, sizes: Sizes, budget: Budget) -> Labelled:
    """Return a DataArray or Dataset lazily rechunked to ``sizes``, within a memory ``budget``.

    If ``sizes`` only asks for whole dimensions (-1), the others are cut to keep chunks small.
    Indexes stay as they are.
    """
    obj = obj.copy(deep=False)
    own = {dim: _checked(obj, dim, size) for dim, size in sizes.items() if dim in obj.sizes}
    bulk = data_variables(obj).values()
    checks.no_query_planning(*bulk)
    if own and all(isinstance(size, Integral) and size == -1 for size in sizes.values()):
        # The variables must agree on their chunks, so the largest decides first.
        for variable in sorted(bulk, key=lambda each: -each.nbytes):
            own |= _cut_to_fit(variable, cast(dict[Hashable, int], own), budget)
    for variable in bulk:
        _set_chunks(variable, own, budget, partial(rechunk_array, budget=budget, asked=bool(sizes)))
    for variable in obj.coords.variables.values():
        _set_chunks(variable, own, budget, partial(da.rechunk, method="tasks"))
    return obj


def _set_chunks(
    variable: xr.Variable, sizes: Sizes, budget: Budget, move: Callable[..., da.Array]
) -> None:
    """Give a variable, in place, the chunks that ``sizes`` gives by dimension.

    A Dask array is rechunked by ``move(array, chunks)``, and values in memory are simply chunked.
    Indexes and scalars stay as they are.
    """
    if isinstance(variable, xr.IndexVariable) or not variable.ndim:
        return
    kept = zip(variable.dims, variable.chunks or variable.shape, strict=True)
    wanted = tuple(sizes.get(dim, lengths) for dim, lengths in kept)
    chunks = normalize_chunks(wanted, variable.shape, None, variable.dtype, variable.chunks)
    data = bare(variable, budget)
    is_lazy = isinstance(data, da.Array)
    variable.data = move(data, chunks) if is_lazy else variable.chunk(chunks).data
    variable.encoding = {k: v for k, v in variable.encoding.items() if k not in _OLD_LAYOUT}


def _checked(obj: Labelled, dim: Hashable, size: object) -> object:
    """Return the size of a dimension's chunks in a form that Dask takes, or refuse it."""
    if isinstance(size, Resampler):
        return size.compute_chunks(obj[dim].variable, dim=dim)
    if isinstance(size, tuple | list):
        is_valid = all(_is_whole(n) and n >= 0 for n in size) and sum(size) == obj.sizes[dim]
    elif isinstance(size, str):
        is_valid = size == "auto" or checks.size_bytes(f"the chunk size of {dim!r}", size) > 0
    else:
        is_valid = _is_whole(size) and (size == -1 or cast(int, size) > 0)
    if not is_valid:
        raise SidrValueError(
            f"the chunks of {dim!r} cannot be {checks.shown(size)}; give a length, lengths that "
            f"add up to {obj.sizes[dim]}, -1 for the whole dimension, 'auto' or a Resampler"
        )
    return tuple(size) if isinstance(size, list) else size


def _is_whole(value: object) -> bool:
    """Return whether a value is a whole number, and not True or False."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def _cut_to_fit(
    variable: xr.Variable, fixed: Mapping[Hashable, int], budget: Budget
) -> dict[Hashable, int]:
    """Return chunk lengths for a variable's other dimensions that keep its chunks small enough.

    ``fixed`` has the lengths that are settled, where -1 is a whole dimension. The result has only
    the dimensions that must be cut. The first ones are cut first, which leaves the longest runs of
    neighbouring cells.
    """
    limit = min(_FITTED_BYTES, parse_bytes(dask.config.get("array.chunk-size")))
    if budget.memory or budget.cluster.worker_bytes:
        limit = min(limit, int(_FITTED_SHARE * (budget.memory or budget.cluster.room_for(1))))
    sizes, cuts = variable.sizes, {}
    lengths = {d: fixed.get(d) or max(variable.chunksizes.get(d, [n])) for d, n in sizes.items()}
    lengths = {dim: sizes[dim] if n == -1 else n for dim, n in lengths.items()}
    for dim in variable.dims if fixed.keys() & sizes.keys() else ():
        excess = math.prod(lengths.values()) * variable.dtype.itemsize / limit
        if dim not in fixed and excess > 1:
            n_chunks = math.ceil(sizes[dim] / max(int(lengths[dim] / excess), 1))
            cuts[dim] = lengths[dim] = math.ceil(sizes[dim] / n_chunks)
    return cuts
