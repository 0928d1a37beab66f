"""Builds the results that have one value for each input cell: anomalies, sums and exceedances."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr import checks
from dask_sidr.errors import SidrValueError
from dask_sidr.expression.declared import widened
from dask_sidr.graph.lookups import Lookup, anomaly_array, exceedance_array
from dask_sidr.graph.running import cumsum_array
from dask_sidr.inspection import Labelled
from dask_sidr.labels.frame import Frame
from dask_sidr.labels.matching import baseline_cells
from dask_sidr.labels.node import NodeQuery
from dask_sidr.labels.reshaping import merged, unmerged
from dask_sidr.labels.variables import bare
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.operators.table import OPERATORS
from dask_sidr.planner.axes import Axis
from dask_sidr.rules.baselines import by_year


def anomalies(node: NodeQuery, baseline: object, standardize: bool) -> Labelled:
    """Return, lazily, each cell of a query's input minus the mean of its group.

    The mean is taken over ``baseline``, such as ``{"time": slice("1961", "1990")}``, or over all
    cells if that is None. With ``standardize``, the difference is divided by the group's standard
    deviation.
    """
    cells = baseline_cells(node.obj, baseline)
    for each in node.groupings.values():
        if each.merged and not cells.keys().isdisjoint(each.dims):
            raise SidrValueError(
                f"baseline names a dimension that the labels of {each.out_dim!r} span; mask "
                "the input with where, and expand its mean"
            )
    spec = OPERATORS["anomaly"]
    spec = replace(spec, phrase="standardised anomaly", power=0) if standardize else spec
    return _on_input_grid(node, spec, partial(_anomaly, node, cells, standardize))


def _anomaly(
    node: NodeQuery, cells: Mapping[Hashable, np.ndarray], standardize: bool, values: xr.Variable
) -> xr.Variable:
    """Return, lazily, each of one variable's ``values`` minus the mean of its group in a query.

    ``cells`` has the positions over which the mean is taken, along each dimension that is so
    restricted. With ``standardize``, the difference is divided by the standard deviation.
    """
    flat = merged(values, node.groupings, node.obj.sizes)
    axes: list[Axis | None] = [None] * flat.ndim
    lookups = []
    for a, (dim, length) in enumerate(flat.sizes.items()):
        chosen = cells.get(dim)
        positions = None
        if grouping := node.groupings.get(dim):
            axes[a] = grouping.axis if chosen is None else grouping.among(chosen)
            positions = grouping.owners()
        elif chosen is not None:
            positions = pd.Index(chosen).get_indexer(range(length))
        lookups.append(Lookup(length, a, positions))
    baseline = [cells.get(dim) for dim in flat.dims]
    data = anomaly_array(flat.data, axes, lookups, baseline, standardize, node.budget)
    new = unmerged(xr.Variable(flat.dims, data), node.groupings, node.obj.sizes)
    return new.transpose(*values.dims, ...)


def running_sums(node: NodeQuery) -> Labelled:
    """Return the lazy cumulative sum within each group, along a query's one grouped dimension."""

    def of_values(values: xr.Variable) -> xr.Variable:
        """Return one variable's lazy cumulative sums, which start anew in each group."""
        (along,) = node.groupings.values()
        data, axis = widened(values.data), values.dims.index(along.dim)
        return xr.Variable(values.dims, cumsum_array(data, axis, along.axis, node.budget))

    return _on_input_grid(node, OPERATORS["cumsum"], of_values)


def exceedances(node: NodeQuery, quantile: Statistic, baseline: object, below: bool) -> Labelled:
    """Return, lazily, whether each cell is above its group's quantile, or ``below`` it, as 0 to 1.

    The groups are those of a `Cycle`, and the ``quantile`` is taken over the period ``baseline``. A
    cell outside that period has one threshold. A cell inside has one for each other year, which
    replaces its own in turn, and gets the share of those that it passes.
    """
    cycle, *others = node.groupings.values() or [None]
    if others or cycle is None or cycle.steps is None:
        raise SidrValueError(
            "exceeds takes one rule, a Cycle, as in time=sidr.Cycle('dayofyear', window=5); "
            "for other groups, compare the input with expand of its quantile"
        )
    chosen = baseline_cells(node.obj, baseline)
    if chosen.keys() != {cycle.dim}:
        raise SidrValueError(
            f"exceeds needs a baseline along {cycle.dim!r} only, not {checks.shown(baseline)}; "
            f"write it like {{{cycle.dim!r}: slice('1961', '1990')}}"
        )
    cells = np.intersect1d(chosen[cycle.dim], cycle.steps.positions)
    years = by_year(cycle, cells)
    phrase = f"occurrence {'below' if below else 'above'} quantile {quantile.q:g}"
    spec = replace(OPERATORS["exceeds"], phrase=phrase)

    def of_values(values: xr.Variable) -> xr.Variable:
        """Return, for each cell of one variable, the share of its quantile thresholds it passes."""
        data, axis = widened(values.data), values.dims.index(cycle.dim)
        shares = exceedance_array(data, axis, cells, *years, quantile, below, node.budget)
        return xr.Variable(values.dims, shares)

    return _on_input_grid(node, spec, of_values)


def _on_input_grid(
    node: NodeQuery, spec: OperatorSpec, compute: Callable[[xr.Variable], xr.Variable]
) -> Labelled:
    """Return the labelled result of an operator that gives one value for each input cell.

    ``compute`` gets each variable's values without attributes, and returns the new values.
    """
    frame, results = Frame(node, per_cell=True), {}
    for name, old in node.usable([spec.name]).items():
        new = compute(xr.Variable(old.dims, bare(old, node.budget)))
        results[name] = frame.statistic(old, spec, new)
    return frame.filled(results)
