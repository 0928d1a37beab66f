"""Turns dense weights that are mostly zero, such as masks of regions, into groups with weights.

Such weights have an axis that the values lack. Taken as they are, they would repeat the values
along it, and multiply nearly all of those by zero.
"""

import math
from dataclasses import replace

import numpy as np
from scipy import sparse

from dask_sidr.graph.flattening import flatten_maps
from dask_sidr.graph.reduction import GroupedInput
from dask_sidr.operators.statistic import Statistic
from dask_sidr.operators.table import OPERATORS
from dask_sidr.planner.axes import weighted_axis
from dask_sidr.planner.budget import Budget


def is_mostly_zero(weights: object) -> bool:
    """Return whether weights are in memory and finite, and more than half of them are zero."""
    if not isinstance(weights, np.ndarray):
        return False
    return bool(2 * np.count_nonzero(weights) < weights.size and np.isfinite(weights).all())


def thinned(
    source: GroupedInput, weights: object, added: int, statistic: Statistic, budget: Budget
) -> GroupedInput | None:
    """Turn dense weights that are mostly zero, such as masks of regions, into sparse groups.

    Return an input that gives the same ``statistic`` with no array of weights, or None if that
    cannot be done. The values of ``source`` are repeated along the axis ``added``, which only the
    weights had. The axes that the weights reduce are flattened into its place.
    """
    values, spec = source.trees[0], OPERATORS[statistic.name]
    # Cells of no weight matter if they are counted, or if their gaps spoil a result.
    ignores_zeros = spec.operand == "weights" and statistic.skipna and not statistic.min_count
    if not (ignores_zeros and values.dtype.kind in "biuf" and is_mostly_zero(weights)):
        return None
    assert isinstance(weights, np.ndarray)
    spanned = [a for a, length in enumerate(weights.shape) if length > 1 and a != added]
    is_exact = spec.exact and "f" not in values.dtype.kind + weights.dtype.kind
    if is_exact or source.rules[added] or not spanned or not values.size:
        return None
    if any(a not in source.drop or source.axes[a].largest < values.shape[a] for a in spanned):
        return None
    n_cells = math.prod(values.shape[a] for a in spanned)
    native = weights.astype(np.result_type(weights.dtype, np.float32), copy=False)
    matrix = sparse.csr_array(np.moveaxis(native, added, 0).reshape(-1, n_cells))
    groups = weighted_axis(n_cells, matrix.indptr, matrix.indices, matrix.data.astype(np.float64))
    kept = [a for a in range(len(values.shape)) if a not in spanned]
    place = kept.index(added)
    once = values.select([range(1 if a == added else n) for a, n in enumerate(values.shape)])
    flat = replace(
        source,
        trees=(once.arrange([*kept[:place], *spanned, *kept[place + 1 :]]),),
        rules=tuple(groups if a == added else source.rules[a] for a in kept),
        drop=tuple(kept.index(a) for a in source.drop if a in kept),
    )
    return flatten_maps(flat, {place: len(spanned)}, budget) if len(spanned) > 1 else flat
