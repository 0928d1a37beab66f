"""``query``: gives dimensions their rules, and returns the object that offers the operators."""

from collections.abc import Mapping

import xarray as xr

from dask_sidr import checks
from dask_sidr.api.limits import budget_of
from dask_sidr.api.nodes import TreeQuery, node_query
from dask_sidr.api.operations import Dim, Query, T
from dask_sidr.errors import SidrTypeError
from dask_sidr.rules.groupings import merged_rules
from dask_sidr.rules.weights import Weights


def query(
    obj: T,
    shape: Mapping[Dim, object] | Weights | None = None,
    *,
    boundary: str = "exact",
    memory: str | int | None = None,
    keyblocks: int | None = None,
    **dims: object,
) -> Query[T]:
    """Divide an array into groups of cells, ready for an operator such as ``mean``.

    No data is read until the operator's result is computed.

    Parameters
    ----------
    obj : DataArray, Dataset or DataTree
        In memory, lazily opened or backed by Dask; another query's result too. A tree is
        queried node by node, and nodes without the queried dimensions pass through.
    shape : mapping or Weights, optional
        The same as ``**dims``, for names that cannot be keywords. `Weights` are a rule for all the
        dimensions that they span.
    boundary : {"exact", "trim", "pad"}, default "exact"
        What to do with tiles that cross an end of their dimension. "trim" drops them, "pad"
        reduces them over their real cells, and "exact" refuses to lose cells by dropping them.
    memory : str or int, optional
        The most working memory that one task may use; by default, what suits the workers. The Dask
        setting ``sidr.held-memory`` caps the intermediate data that is alive at once. Its default
        is four times a ``memory`` that is given, and else a share of the workers' memory.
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
    budget = budget_of(memory, keyblocks)
    rules = merged_rules(shape, dims)
    if isinstance(obj, xr.DataTree):
        return Query(TreeQuery.of(obj, rules, boundary, budget), rules)
    return Query(node_query(obj, rules, boundary, budget), rules)
