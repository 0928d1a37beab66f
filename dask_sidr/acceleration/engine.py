"""The engine's two verbs on bare Variables. A template has all the labels already."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from dask_sidr.acceleration.calls import Decline
from dask_sidr.api.limits import budget_of
from dask_sidr.expression.declared import declaring_step
from dask_sidr.graph.arrays import reduce_array
from dask_sidr.graph.lookups import Lookup, expand_array
from dask_sidr.labels.reshaping import side_by_side
from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.axes import Axis, Regular


class Along(NamedTuple):
    """The groups of some dimensions, laid end to end, and the dimension that they become."""

    dims: tuple[Hashable, ...]
    axis: Axis
    new_dims: tuple[Hashable, ...]


def whole(sizes: Mapping[Hashable, int]) -> list[Along]:
    return [Along((dim,), Regular(n, 1, size=n, stride=n), ()) for dim, n in sizes.items()]


def reduced(
    values: xr.Variable,
    rules: Sequence[Along],
    statistic: Statistic,
    weights: xr.Variable | None = None,
) -> xr.Variable:
    _require_known_dtype(values)
    for rule in rules:
        values = side_by_side(values, rule.dims)
    by_dim = {rule.dims[0]: rule for rule in rules}
    inner = {dim for rule in rules for dim in rule.dims[1:]}
    flat = [by_dim.get(dim, dim) for dim in values.dims if dim not in inner]
    placed = [(a, each) for a, each in enumerate(flat) if isinstance(each, Along)]
    (data,) = reduce_array(
        values.data,
        [each.axis if isinstance(each, Along) else None for each in flat],
        [statistic],
        budget_of(None, None),
        drop=tuple(a for a, rule in placed if not rule.new_dims),
        weights=None if weights is None else widened(weights).set_dims(values.dims).data,
        maps={a: len(rule.dims) for a, rule in placed if len(rule.dims) > 1},
    )
    dims = [dim for each in flat for dim in (each.new_dims if isinstance(each, Along) else [each])]
    return xr.Variable([*dims, *statistic.new_dims], data)


def expanded(stat: xr.Variable, dim: Hashable, new: Hashable, positions: np.ndarray) -> xr.Variable:
    """``stat`` at these positions along ``dim``, which becomes ``new``. -1 gives NaN."""
    _require_known_dtype(stat)
    lookups = [
        Lookup(len(positions), a, positions) if each == dim else Lookup(length, a)
        for a, (each, length) in enumerate(stat.sizes.items())
    ]
    data = expand_array(stat.data, lookups, budget_of(None, None))
    return xr.Variable([new if each == dim else each for each in stat.dims], data)


def widened(values: xr.Variable) -> xr.Variable:
    """Return the values as float64 if their chunks may have another dtype than they declare."""
    return values.astype(np.float64) if declaring_step(values.data) else values


def _require_known_dtype(values: xr.Variable) -> None:
    """Dask would work in the chunks' real dtype, and only float64 is sure to hold their values."""
    if values.dtype != np.float64 and (step := declaring_step(values.data)):
        raise Decline(
            f"the step {step!r} only declares that its chunks are {values.dtype}, and they may "
            "not be; call astype(float) after that step"
        )
