"""``query``: gives dimensions their rules, and returns the object that offers the operators."""

from collections.abc import Mapping
from typing import Any

import dask
import xarray as xr

from dask_sidr import checks
from dask_sidr.api.nodes import TreeQuery, node_query
from dask_sidr.api.operations import Query, T
from dask_sidr.errors import SidrTypeError
from dask_sidr.planner.budget import Budget
from dask_sidr.rules.groupings import merged_rules


def query(
    obj: T,
    shape: Mapping[Any, Any] | None = None,
    *,
    boundary: str = "exact",
    memory: str | int = "256MiB",
    keyblocks: int | None = None,
    **dims: Any,
) -> Query[T]:
    """Divide an array into groups of cells, ready for an operator such as ``mean``.

    No data is read until the operator's result is computed.

    Parameters
    ----------
    obj : DataArray, Dataset or DataTree
        In memory, lazily opened or backed by Dask; another query's result too. A tree is
        queried node by node, and nodes without the queried dimensions pass through.
    shape : mapping, optional
        The same as ``**dims``, for names that cannot be keywords.
    boundary : {"exact", "trim", "pad"}, default "exact"
        What to do with tiles that cross an end of their dimension. "trim" drops them, "pad"
        reduces them over their real cells, and "exact" refuses to lose cells by dropping them.
    memory : str or int, default "256MiB"
        The most working memory that one task may use. The Dask setting ``sidr.held-memory``,
        four times this by default, caps the intermediate data that is alive at once.
    keyblocks : int, optional
        About how many blocks the result should have. More blocks give earlier results.
    **dims
        A rule for each dimension to group: a tile size, a frequency such as ``"MS"``, an xarray
        ``Resampler``, ``...`` for the whole dimension, or a `Tiles`, `Rolling`, `Cycle` or
        `Repeat`. Other dimensions are left as they are. A keyword may name a coordinate, which
        then takes the place of its dimension, as after ``swap_dims``.

    Returns
    -------
    Query

    Examples
    --------
    >>> import numpy as np, xarray as xr, dask_sidr as sidr
    >>> days = xr.date_range("2001-01-01", "2001-03-31")
    >>> tas = xr.DataArray(np.arange(90.0), {"time": days})
    >>> sidr.query(tas, time="MS").median().values
    array([15. , 44.5, 74. ])
    """
    if not isinstance(obj, xr.DataArray | xr.Dataset | xr.DataTree):
        raise SidrTypeError(
            f"query takes a DataTree, DataArray or Dataset, not {checks.shown(obj)}; "
            "open a file with sidr.open, or name an array's dimensions with xr.DataArray"
        )
    boundary = checks.choice("boundary", boundary, ("exact", "trim", "pad"))
    budget = _budget(memory, keyblocks)
    rules = merged_rules(shape, dims)
    if isinstance(obj, xr.DataTree):
        return Query(TreeQuery.of(obj, rules, boundary, budget), rules)
    return Query(node_query(obj, rules, boundary, budget), rules)


def _budget(memory: object, keyblocks: object) -> Budget:
    memory_bytes = checks.size_bytes("memory", memory)
    held = dask.config.get("sidr.held-memory", None)
    return Budget(
        memory_bytes,
        4 * memory_bytes if held is None else checks.size_bytes("sidr.held-memory", held),
        None if keyblocks is None else checks.whole("keyblocks", keyblocks, least=1),
    )
