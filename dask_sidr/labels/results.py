"""Builds the lazy, labelled statistics of a query's groups, variable by variable.

A `Frame` holds the result's coordinates and attributes. An *operand* is a statistic's second
array, such as its weights.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import xarray as xr

from dask_sidr.errors import SidrValueError
from dask_sidr.expression.declared import widened
from dask_sidr.graph.arrays import stretch_array
from dask_sidr.inspection import Labelled, first_date
from dask_sidr.labels.counts import with_default_count, with_valid_weight, without_cut_windows
from dask_sidr.labels.frame import Frame
from dask_sidr.labels.gathering import gather_variable, group_names
from dask_sidr.labels.node import NodeQuery, Variables
from dask_sidr.labels.others import check_same_groups
from dask_sidr.labels.reshaping import parted, parted_for_stores, together
from dask_sidr.labels.variables import bare, reduce_variable, to_dates, to_spans, transformed
from dask_sidr.operators.statistic import Statistic
from dask_sidr.operators.table import OPERATORS
from dask_sidr.planner.budget import Budget
from dask_sidr.rules.jumps import jumps_along, parted_at
from dask_sidr.rules.rule import Grouping, touching


def reduced(node: NodeQuery, statistic: Statistic, others: Sequence[NodeQuery] = ()) -> Labelled:
    """Return one statistic of each group of a query, as a lazy DataArray or Dataset like the input.

    ``others`` are further queries, whose groups a user's function gets along with the input's.
    """
    frame = Frame(node, OPERATORS[statistic.name].per_cell)
    frame.extend([statistic])
    for other in others:
        check_same_groups(node, other)
    names = node.usable([statistic.name])
    return frame.filled({name: _reduce(frame, name, [statistic], others)[0] for name in names})


def aggregated(node: NodeQuery, statistics: Mapping[str, Statistic]) -> xr.Dataset:
    """Return a lazy Dataset with several named statistics of a query's groups, from one read.

    For a Dataset input, the results are named ``<variable>_<name>``.
    """
    frame = Frame(node)
    # A single quantile belongs to its own variable, so it cannot label the whole Dataset.
    frame.extend(s for s in statistics.values() if s.new_dims or s.operand is not None)
    plain = [each for each in statistics.values() if each.operand is None]
    results: dict[Hashable, Variables] = {}
    for name in node.usable([each.name for each in statistics.values()]):
        prefix = f"{name}_" if isinstance(node.obj, xr.Dataset) else ""
        # A statistic with an operand is planned alone, but still shares the others' reads.
        of_plain = iter(_reduce(frame, name, plain) if plain else ())
        results[name] = {
            prefix + label: next(of_plain) if s.operand is None else _reduce(frame, name, [s])[0]
            for label, s in statistics.items()
        }
    uses = Counter(chain(frame.names | frame.dims, *results.values()))
    if twice := [name for name in uses if uses[name] > 1]:
        raise SidrValueError(f"agg would give the result two things named {twice[0]!r}; rename one")
    return frame.dataset(results)


def _reduce(
    frame: Frame, name: Hashable, statistics: Sequence[Statistic], others: Sequence[NodeQuery] = ()
) -> list[xr.Variable]:
    """Return a lazy Variable, with attributes, for each statistic of the input's variable ``name``.

    ``frame`` holds the query and its result's coordinates. The statistics share one read. One must
    be the only one if it has a second array such as weights, takes the groups of the queries
    ``others`` too, or keeps the input's grid.
    """
    node, old = frame.node, frame.node.inputs[name]
    values, origin = _numbers(old, node.budget)
    if all(OPERATORS[each.name].in_floats for each in statistics):
        values = xr.Variable(values.dims, widened(values.data))
    given, operand = statistics[0].operand, None
    spec = OPERATORS[statistics[0].name].as_called(statistics[0])
    if given is not None:
        operand, operand_origin = _numbers(given.variable, node.budget)
        origin = operand_origin if spec.operand == "labels" else origin
        # As in xarray's weighted, the values gain the dimensions that only the operand has.
        # Those that no rule needs are added last, since weights along them may be sparse.
        if any(dim in node.groupings and dim not in values.dims for dim in operand.dims):
            values = values.set_dims({**values.sizes, **operand.sizes})
    values = together(values, node.groupings, node.obj.sizes)
    over = touching(values, node.groupings)
    settled = [
        replace(
            with_valid_weight(with_default_count(each, over, values.dtype), over),
            operand=None,
            group_names=group_names(node, values.dims) if each.func else None,
        )
        for each in statistics
    ]
    if any(OPERATORS[each.name].consecutive for each in statistics):
        jumps = jumps_along(node.obj, over[0].dim)
        over = [replace(each, axis=parted_at(each.axis, jumps)) for each in over]
        settled = [replace(each, jumps=tuple(jumps.tolist())) for each in settled]
    if spec.per_cell:
        cells = gather_variable(node, name, values, settled[0], others).transpose(*old.dims, ...)
        return [frame.statistic(old, spec, cells)]
    if others:
        results = [gather_variable(node, name, values, settled[0], others)]
    else:
        kept = [g.dim for g in over if g.dimension == "kept" and g.dim in node.obj.indexes]
        labels = {str(dim): node.obj.get_index(dim) for dim in kept}
        results = reduce_variable(values, over, settled, node.budget, operand, labels)
    new = []
    for statistic, result in zip(statistics, results, strict=True):
        result = _finished(_as_dates(result, origin), statistic, over, node.budget)
        spec = OPERATORS[statistic.name].as_called(statistic, any(g.weights for g in over))
        new.append(frame.statistic(old, spec, result, given))
    return new


def _finished(
    result: xr.Variable, statistic: Statistic, over: Sequence[Grouping], budget: Budget
) -> xr.Variable:
    """Return a reduced ``result`` after any last steps that the groupings ``over`` call for.

    Those interpolate a climatology over the leap day, mask incomplete rolling windows, and
    unflatten a cycle of two parts, such as month and hour, or the target grid of `Weights`.
    """
    for each in over:
        if each.stretch_to:
            a, has_holes = result.dims.index(each.out_dim), not each.axis.smallest
            data = stretch_array(result.data, a, each.stretch_to, budget, has_holes)
            result = xr.Variable(result.dims, data)
    result = without_cut_windows(result, statistic, over)
    for each in over:
        if len(each.labels) > 1:
            result = parted(result, {dim: v.size for dim, v in each.labels.items()})
        if len(each.new_sizes) > 1:
            result = parted_for_stores(result, each.new_sizes)
    return result


def _numbers(variable: xr.Variable, budget: Budget) -> tuple[xr.Variable, object]:
    """Return a variable without attributes and with cftime dates as durations, and their origin.

    The origin is the date that the durations count from, or None if there were no cftime dates.
    """
    data, origin = bare(variable, budget), first_date(variable)
    if origin is not None:
        data = transformed(variable, partial(to_spans, origin=origin), {}, np.dtype("m8[us]"))
    return xr.Variable(variable.dims, data), origin


def _as_dates(result: xr.Variable, origin: object) -> xr.Variable:
    """Turn a lazy result of durations since the cftime date ``origin`` back into dates.

    If ``origin`` is None or the result holds no durations, it is returned as it is.
    """
    if origin is None or result.dtype.kind != "m":
        return result
    meta = np.empty((0,) * result.ndim, object)
    return xr.Variable(result.dims, result.data.map_blocks(to_dates, origin, meta=meta))
