"""``explain``: what a result will cost, before any of it is read."""

from typing import Any

import dask
import xarray as xr

from dask_sidr import checks
from dask_sidr.api.operations import Query
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.explanation.plan import Plan
from dask_sidr.explanation.reads import decoded_bytes
from dask_sidr.graph.arrays import stages_of
from dask_sidr.graph.sharing import share_reads
from dask_sidr.labels.hits import Hits


def explain(result: xr.DataArray | xr.Dataset | xr.DataTree | Hits) -> Plan:
    """Say what computing a query's result will read, move and hold. No data is read.

    Parameters
    ----------
    result : DataArray, Dataset, DataTree or Hits
        What an operator returned. For a lazy object derived from such results, the plan is
        that of the whole queries behind it, but ``bytes_read`` is what that object needs.

    Returns
    -------
    Plan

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
    if isinstance(result, xr.DataTree):
        result = _flattened(result)
    if not isinstance(result, xr.DataArray | xr.Dataset) and not dask.is_dask_collection(result):
        raise SidrTypeError(f"explain takes a query's lazy result, not {shown}")
    graph: Any = share_reads(result.__dask_graph__()) if dask.is_dask_collection(result) else None
    stages = stages_of(graph)
    if not stages:
        raise SidrValueError(
            f"explain found no query behind {shown}; pass the result of "
            "sidr.query(...) and an operator, before it is computed or persisted"
        )
    names = {
        stage.token: name
        for name, part in reversed(_named_parts(result))
        if dask.is_dask_collection(part)
        for stage in stages_of(part.__dask_graph__())
    }
    named = [(names.get(stage.token, ""), stage) for stage in stages]
    return Plan(named, decoded_bytes(graph, result.__dask_keys__()))


def _flattened(tree: xr.DataTree) -> xr.Dataset:
    """Every lazy variable under its path, with dimensions of its own, since nodes' may differ."""
    arrays = {
        f"{node.path.rstrip('/')}/{name}": variable.data
        for node in tree.subtree
        for name, variable in node.to_dataset(inherit=False).variables.items()
        if variable.chunks is not None
    }
    return xr.Dataset(
        {path: ([f"{path}[{a}]" for a in range(data.ndim)], data) for path, data in arrays.items()}
    )


def _named_parts(result: Any) -> list[tuple[str, Any]]:
    if isinstance(result, xr.Dataset):
        variables = {name: result.variables[name] for name in result.data_vars}
        return [(str(name), v.data) for name, v in variables.items() if v.chunks is not None]
    name = result._label.name if isinstance(result, Hits) else getattr(result, "name", None)
    return [("" if name is None else str(name), result)]
