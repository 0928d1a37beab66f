"""``query``: gives dimensions their rules, and returns the object that offers the operators."""

from collections.abc import Mapping
from typing import cast

import xarray as xr

from dask_sidr import checks
from dask_sidr.api.limits import budget_of
from dask_sidr.api.nodes import node_query, tree_queries
from dask_sidr.api.operations import Dim, Query, T
from dask_sidr.errors import SidrTypeError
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
        queried node by node. Each node takes the rules of the dimensions that it has, and a node
        with none passes through. A writable array in memory is copied, so later changes do not
        reach the result.
    shape : mapping or Weights, optional
        The same as ``**dims``, for names that cannot be keywords. `Weights` are a rule for all the
        dimensions that they span.
    boundary : {"exact", "trim", "pad"}, default "exact"
        What to do with tiles that cross an end of their dimension. "trim" drops them, "pad"
        reduces them over their real cells, and "exact" refuses to lose cells by dropping them.
        See the table below.
    memory : str or int, optional
        The most working memory that one task may use; by default, what suits the workers. The Dask
        setting ``sidr.held-memory`` caps the intermediate data that is alive at once. Its default
        is four times a ``memory`` that is given, and else a share of the workers' memory.
    keyblocks : int, optional
        About how many blocks the result should have. More blocks give earlier results.
    **dims
        A rule for each dimension to group: a tile size, a frequency such as ``"MS"``, an xarray
        ``Resampler`` or ``Grouper``, a timedelta, a map of labels, ``...`` for the whole dimension,
        or a `Tiles`, `Rolling`, `Cycle` or `Repeat`. Other dimensions are left as they are. A
        keyword may name a one-dimensional coordinate, which then takes the place of its dimension,
        as ``XTIME="D"`` does on WRF output.

    Returns
    -------
    Query

    Notes
    -----
    For the cells 0 to 4, ``boundary`` gives these tiles:

    | Rule                           | "exact"               | "trim"   | "pad"       |
    |--------------------------------|-----------------------|----------|-------------|
    | `2`                            | refused: loses cell 4 | 0-1, 2-3 | 0-1, 2-3, 4 |
    | `Tiles(2, offset=-1)`          | refused: loses cell 0 | 1-2, 3-4 | 0, 1-2, 3-4 |
    | `Tiles(3, stride=2)`           | 0-2, 2-4              | 0-2, 2-4 | 0-2, 2-4, 4 |
    | `Tiles(1, stride=2, offset=1)` | 1, 3                  | 1, 3     | 1, 3        |

    Beside another rule, a rolling window needs every cell of the group by default, so
    ``time=Rolling(5), lon=4`` needs 20. A window of a duration needs the times to be in order.

    A map of labels is a DataArray of numbers or text, and is loaded when the query is made. A cell
    whose label is NaN is in no group.

    Calendar bins accept times that are repeated or out of order, and lead times. Times with a zone
    are grouped in local time, and a missing time is in no group.

    A cycle's result records how it numbers the days, in the attributes ``cycle_calendar`` and
    ``cycle_leap``. ``leap="interpolate"`` is refused for results that cannot be interpolated, such
    as counts.

    A rule is refused beyond these limits:

    - 2,000,000 more bins of a fixed frequency than there are steps.
    - 200,000,000 labels of a dimension that its rule makes longer.
    - 100,000,000 steps in all the groups of a calendar rule, when times are out of order.
    - 100,001 steps in a cycle's window. If the window is longer than the cycle, all the groups
      together may have 100,000,000 steps.
    - 10,000 tiles of a dimension, beyond two for each cell.
    - 1,000,000,000 positions that `Repeat` gives each cell.
    - The length of the dimension, for a wrapped window.

    Examples
    --------
    >>> import numpy as np, xarray as xr, dask_sidr as sidr
    >>> days = xr.date_range("2001-01-01", "2001-03-31")
    >>> tas = xr.DataArray(np.arange(90.0), {"time": days})
    >>> sidr.query(tas, time="MS").median().values
    array([15. , 44.5, 74. ])
    """
    checks.xarray_object("query", obj)
    boundary = checks.choice("boundary", boundary, ("exact", "trim", "pad"))
    budget = budget_of(memory, keyblocks)
    if not isinstance(shape, Mapping | Weights | None):
        raise SidrTypeError(
            "shape must map dimensions to rules, as in {'time': 'MS', 'lat': 4}, or be Weights, "
            f"not {checks.shown(shape)}"
        )
    # Weights have no name, so they are their own key.
    named = {shape: shape} if isinstance(shape, Weights) else shape or {}
    rules = checks.with_keywords("shape", named, dims)
    if isinstance(obj, xr.DataTree):
        return Query(obj.copy(deep=False), tree_queries(obj, rules, boundary, budget), rules)
    node = node_query(obj, rules, boundary, budget)
    return Query(cast(T, node.given), {"": node}, rules)
