"""``explain``: what a result will cost, before any of it is read."""

import dask.array as da
import xarray as xr
from dask.highlevelgraph import HighLevelGraph

from dask_sidr import checks
from dask_sidr.api.limits import current_cluster
from dask_sidr.api.operations import Query
from dask_sidr.cluster.client.size import imagined
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.explanation.plan import Plan
from dask_sidr.explanation.survey import survey
from dask_sidr.graph.layer import on_cluster, query_layers
from dask_sidr.io.trees import variables_of
from dask_sidr.labels.hits import Hits


def explain(
    result: xr.DataArray | xr.Dataset | xr.DataTree | Hits,
    *,
    n_workers: int | None = None,
    threads_per_worker: int | None = None,
    memory_limit: str | int | None = None,
) -> Plan:
    """Say what computing a query's result will read, move and hold. No data is read.

    Parameters
    ----------
    result : DataArray, Dataset, DataTree or Hits
        What an operator returned. For a lazy object derived from such results, the plan is
        that of the whole queries behind it, but ``n_tasks`` and ``bytes_read`` are what that
        object needs.
    n_workers, threads_per_worker, memory_limit : optional
        The cluster to plan for, which need not exist. ``memory_limit`` is that of one worker. Each
        is by default that of the current cluster or, with none, of this machine as one worker.

    Returns
    -------
    Plan

    Notes
    -----
    A query of another query's result may run inside the first one's tasks, so that the first result
    never exists. The plan's ``peak_held_bytes`` is then much smaller. Several such queries that are
    computed together compute the first query once. All of these must hold:

    - The first query has `Weights`. Or it has tiles or windows of a number of cells, or is an
      ``anomaly``, and its result is at least half as large as its input. It runs no function of
      yours, and drops no dimension.
    - The second takes that result as it is, or through arithmetic with numbers, as in
      ``spells > 20``.
    - The second is ``count``, ``sum``, ``mean``, ``min``, ``max``, ``ptp``, ``var``, ``std``,
      ``any``, ``all`` or ``histogram``, or an ``agg`` of them. It has no weights. Its groups do
      not overlap, and there are at most 100,000 along a dimension.
    - The second's partial results take at most half the room of the first result, and no more of
      the input has to be read.
    - Both have the same ``memory``, and neither has ``keyblocks``.

    Examples
    --------
    >>> import numpy as np, xarray as xr, dask_sidr as sidr
    >>> cells = xr.DataArray(np.zeros((100, 10)), dims=("time", "x"))
    >>> sidr.explain(sidr.query(cells, time=10).mean()).bytes_read
    8000
    """
    if isinstance(result, Query):
        raise SidrTypeError("explain got a query with no operator; call one, as in .mean(), first")
    shown = checks.shown(result)
    if not isinstance(result, xr.DataArray | xr.Dataset | xr.DataTree | Hits | da.Array):
        raise SidrTypeError(f"explain takes a query's lazy result, not {shown}")
    arrays = _lazy_arrays(result)
    graph = HighLevelGraph.merge(*(array.dask for array in arrays.values()))
    if not query_layers(graph):
        raise SidrValueError(
            f"explain found no query behind {shown}; pass the result of "
            "sidr.query(...) and an operator, before it is computed or persisted"
        )
    names = {
        layer.reduction.name: name
        for name, array in reversed(arrays.items())
        for layer in query_layers(HighLevelGraph.merge(array.dask))
    }
    cluster = imagined(current_cluster(), n_workers, threads_per_worker, memory_limit)
    return Plan(survey(on_cluster(graph, cluster), list(arrays.values())), names)


def _lazy_arrays(
    result: xr.DataArray | xr.Dataset | xr.DataTree | Hits | da.Array,
) -> dict[str, da.Array]:
    """Return the Dask array of each lazy variable of a result, by the variable's name."""
    if isinstance(result, da.Array):
        return {"": result}
    if isinstance(result, Hits):
        result = result._grid
    if isinstance(result, xr.DataArray):
        variables = {**result.coords.variables, result.name or "": result.variable}
    else:
        variables = variables_of(result)
    return {str(name): v.data for name, v in variables.items() if isinstance(v.chunks, tuple)}
