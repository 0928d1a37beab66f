"""Decides how many valid cells a group needs if the user has given no ``min_count``.

A rolling window needs all its cells, along the other queried dimensions too.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from dask_sidr.operators.statistic import Statistic
from dask_sidr.operators.table import OPERATORS
from dask_sidr.rules.rule import Grouping


def with_default_count(
    statistic: Statistic, over: Sequence[Grouping], dtype: np.dtype
) -> Statistic:
    """Return the statistic with the ``min_count`` and ``skipna`` that its groups imply.

    ``min_count`` is the fewest valid cells for which a group gives a value. Unless the user gave
    one, a rolling window needs all its cells. ``over`` has the groups of the reduced dimensions,
    and ``dtype`` is that of the input.
    """
    spec = OPERATORS[statistic.name]
    if spec.consecutive:
        # A count that no group can fall short of changes no value, so it is no part of an identity.
        sure = 0 if dtype.kind == "f" else math.prod(each.axis.smallest for each in over)
        return (
            replace(statistic, min_count=None) if (statistic.min_count or 0) <= sure else statistic
        )
    if not _takes_default(statistic, over):
        return statistic
    if not _windows(over):
        return replace(statistic, min_count=1)
    # The groups of a map of labels already cover the cells of its further dimensions.
    over = [each for each in over if not any(each.dim in other.merged for other in over)]
    least = math.prod(each.window_cells or max(each.axis.smallest, 1) for each in over)
    # No one count suits groups of several sizes, so there any missing cell must spoil its group.
    # To any and all, skipna=False means something else: that NaN is true.
    skipna = statistic.skipna and (_even(over) or spec.empty is not None)
    return replace(statistic, min_count=least, skipna=skipna)


def with_valid_weight(statistic: Statistic, over: Sequence[Grouping]) -> Statistic:
    """Return the statistic with ``min_valid``, the share of a group's weight that must be valid.

    That is the largest ``min_valid`` of any `Weights` that made the groups ``over``. Under such
    weights a position with no valid cell is NaN, so a sum also gets ``min_count=1``. Without any,
    the statistic is returned as it is.
    """
    shares = [each.weights.min_valid for each in over if each.weights]
    if not shares or not OPERATORS[statistic.name].takes_min_count:
        return statistic
    # Only a sum has a value without any valid cell.
    least = 1 if OPERATORS[statistic.name].offset == "adds up" else None
    count = least if statistic.min_count is None else statistic.min_count
    return replace(statistic, min_count=count, min_valid=max(shares))


def without_cut_windows(
    result: xr.Variable, statistic: Statistic, over: Sequence[Grouping]
) -> xr.Variable:
    """Return ``result`` with NaN for rolling windows that hang over an end of their dimension.

    This is done only if the user gave no ``min_count`` and the groups ``over`` also differ in size
    otherwise, so that no one default count rules those windows out.
    """
    if _takes_default(statistic, over) and not _even(over):
        for each in _windows(over):
            sizes = each.axis.groups(0, each.axis.n_out).sizes
            result = result.where(xr.Variable([each.dim], sizes == each.window_cells))
    return result


def _takes_default(statistic: Statistic, over: Sequence[Grouping]) -> bool:
    """Return whether a statistic is over a rolling window and needs a default ``min_count``."""
    rolls = any(each.window_cells for each in over)
    return rolls and statistic.min_count is None and OPERATORS[statistic.name].takes_min_count


def _windows(over: Sequence[Grouping]) -> list[Grouping]:
    """Return those of the groupings ``over`` that are rolling windows of two or more cells.

    Windows of a duration are left out, since they need only one valid cell.
    """
    return [each for each in over if (each.window_cells or 0) > 1]


def _even(over: Sequence[Grouping]) -> bool:
    """Return whether, along each grouped dimension, all groups have the same number of cells.

    Rolling windows of a number of cells count as even, though the dimension's ends cut some off.
    """
    windows = _windows(over)
    return all(each.axis.smallest == each.axis.largest for each in over if each not in windows)
