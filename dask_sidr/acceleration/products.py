"""Runs ``xr.dot`` on the engine where one of its arrays is weights that are mostly zero."""

from dataclasses import replace
from functools import partial

import numpy as np
import xarray as xr

from dask_sidr.acceleration.calls import Call, Decline, is_plain
from dask_sidr.acceleration.chunks import rechunked
from dask_sidr.acceleration.engine import reduced, whole
from dask_sidr.acceleration.templates import (
    call_xarray,
    filled,
    require_aligned,
    stand_in,
)
from dask_sidr.graph.thinning import is_mostly_zero
from dask_sidr.inspection import Labelled
from dask_sidr.operators.table import statistic_of


def take(call: Call) -> Labelled:
    """Run an intercepted ``xr.dot`` of lazy floats with loaded weights that are mostly zero.

    The weights must add exactly one dimension, such as regions. Raise `Decline` to leave any other
    product to xarray.
    """
    data, others = call.obj, [each for each in call.args if each is not call.obj]
    if len(call.args) != 2 or len(others) != 1 or call.kwargs.keys() - {"dim"}:
        raise Decline("it is no plain product of two arrays")
    weights, cells = others[0], call.variables[...]
    if not (isinstance(weights, xr.DataArray) and is_plain(weights.variable)):
        raise Decline("its weights are not NumPy's real numbers")
    if cells.dtype.kind != "f" or not is_mostly_zero(weights.data):
        raise Decline("it is no product of floats with loaded weights that are mostly zero")
    require_aligned(data, weights, weights.dims)
    template = call_xarray(call, partial(stand_in, names=[...]))
    summed = {dim: n for dim, n in cells.sizes.items() if dim not in template.dims}
    added = set(weights.dims) - set(cells.dims)
    if len(added) != 1 or not added <= set(template.dims) or not summed:
        raise Decline("its weights do not lead to one new dimension")
    statistic = replace(statistic_of("sum"), dtype=np.result_type(cells.dtype, weights.dtype))
    sums = reduced(cells, whole(summed), statistic, weights.variable)
    # A cell that is not finite spoils every sum, whatever its weight.
    level = reduced(cells, whole(summed), statistic_of("mean", skipna=False))
    ours = sums.where(np.isfinite(level))
    return filled(template, lambda _: rechunked(ours, [cells, weights.variable]))
