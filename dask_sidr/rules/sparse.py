"""Matches `Weights` to an input, and turns their matrices into groups of its dimensions."""

import math
from collections.abc import Hashable

import numpy as np

from dask_sidr import checks
from dask_sidr.errors import SidrValueError
from dask_sidr.inspection import Labelled
from dask_sidr.planner.axes import weighted_axis
from dask_sidr.rules.alignment import matched
from dask_sidr.rules.rule import Grouping
from dask_sidr.rules.weights import Weights


def weighted_groupings(
    obj: Labelled, weights: Weights, dims: tuple[Hashable, ...]
) -> dict[Hashable, Grouping]:
    """Turn the rows of sparse weight matrices into weighted groups of the cells of ``obj``.

    ``dims`` are the dimensions that the weights span, in the input's order. The columns of the
    matrices are reordered to suit the input, which is therefore read as it is stored. Each matrix
    gives one entry, under the first of its dimensions. Raise if the input is on another grid.
    """
    places = _places(obj, weights)
    if len(weights.factors) == 1:
        parts = [(weights.over, weights.sizes)]
    else:
        pairs = zip(weights.over, weights.sizes.items(), strict=True)
        parts = [((dim,), dict([new])) for dim, new in pairs]
    groupings = {}
    for matrix, (over, sizes) in zip(weights.factors, parts, strict=True):
        first, *rest = own = tuple(dim for dim in dims if dim in over)
        if own != over or places.keys() & set(over):
            cells = np.unravel_index(matrix.indices, [obj.sizes[dim] for dim in over])
            moved = {
                d: places[d][at] if d in places else at for d, at in zip(over, cells, strict=True)
            }
            columns = np.ravel_multi_index([moved[d] for d in own], [obj.sizes[d] for d in own])
            matrix = type(matrix)((matrix.data, columns, matrix.indptr), matrix.shape)
            matrix = matrix.sorted_indices()
        axis = weighted_axis(matrix.shape[1], matrix.indptr, matrix.indices, matrix.data)
        groupings[first] = Grouping(
            first, axis, "replaced", merged=tuple(rest), weights=weights, new_sizes=sizes
        )
    return groupings


def _places(obj: Labelled, weights: Weights) -> dict[Hashable, np.ndarray]:
    """Return the position in ``obj`` of each cell of the weights' source grid, by dimension.

    Dimensions that need no reordering may be left out. Raise if ``obj`` lies on another grid.
    """
    sizes = {dim: obj.sizes[dim] for dim in weights.over}
    columns = [factor.shape[1] for factor in weights.factors]
    due = list(sizes.values()) if len(columns) > 1 else [math.prod(sizes.values())]
    if columns != due or (weights.source is not None and weights.source.sizes != sizes):
        made_for = columns if weights.source is None else weights.source.shape
        raise SidrValueError(
            f"the weights are for {' x '.join(map(str, made_for))} cells of "
            f"{checks.listed(sizes)}, but the input has {' x '.join(map(str, sizes.values()))}; "
            "make weights for the input's own grid"
        )
    if weights.source is None:
        return {}
    positions = matched("the weights", weights.source, obj.coords.variables, sizes)
    for dim, found in positions.items():
        if not np.array_equal(np.sort(found), np.arange(len(found))):
            raise SidrValueError(
                f"the weights are for other cells along {dim!r} than the input has; make weights "
                "for the input's own grid"
            )
    return {dim: np.argsort(found) for dim, found in positions.items()}
