"""Forms groups from an array of labels, such as a map of regions, or from an xarray Grouper.

Those and `Weights` are called a *map* here. A cell's *code* is the number of its group, or -1 if it
has none.
"""

from collections.abc import Collection, Hashable
from typing import TypeGuard

import numpy as np
import pandas as pd
import xarray as xr
from xarray.groupers import Grouper, Resampler, SeasonGrouper

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.inspection import Labelled, data_variables, load_here
from dask_sidr.planner.axes import Listed
from dask_sidr.rules.alignment import aligned
from dask_sidr.rules.definitions import Whole
from dask_sidr.rules.intervals import at_middles
from dask_sidr.rules.rule import Grouping
from dask_sidr.rules.sparse import weighted_groupings
from dask_sidr.rules.weights import Weights

Map = xr.DataArray | Grouper | Weights


def is_map(rule: object) -> TypeGuard[Map]:
    """Return whether a rule is an array of labels, weights, or a Grouper that is no Resampler."""
    return isinstance(rule, Map) and not isinstance(rule, Resampler)


def map_groupings(
    obj: Labelled, name: Hashable, rule: Map, dims: Collection[Hashable]
) -> dict[Hashable, Grouping]:
    """Return, by dimension, the groups that an array of labels, `Weights` or a Grouper makes.

    ``name`` is the rule's key in the query, and so the variable that a Grouper groups. Each of the
    ``dims`` that the rule spans gets an entry. Where several are flattened into one, the first has
    the groups, and the others are marked as dropped.
    """
    # In the data's own order, laying the dimensions end to end moves nothing.
    order = [
        *max((each.dims for each in data_variables(obj).values()), key=len, default=()),
        *obj.sizes,
    ]
    dims = tuple(sorted(dims, key=order.index))
    if isinstance(rule, Weights):
        groupings = weighted_groupings(obj, rule, dims)
    else:
        groupings = {dims[0]: _labelled_grouping(obj, name, rule, dims)}
    groupings = {dim: groupings.get(dim) or Whole()._grouping(obj, dim, "exact") for dim in dims}
    for grouping in groupings.values():
        # Users' stores hold a hash of these words.
        grouping.axis.spelling = "weights" if isinstance(rule, Weights) else "labels"
    return groupings


def _labelled_grouping(
    obj: Labelled, name: Hashable, rule: xr.DataArray | Grouper, dims: tuple[Hashable, ...]
) -> Grouping:
    """Return one group for each label of an array, or of a Grouper of the variable ``name``.

    The groups cover the cells of ``dims``, flattened into one dimension. Seasons are assigned by
    the middle of the time bounds, as calendar bins are.
    """
    if isinstance(rule, xr.DataArray):
        array = aligned(f"the labels of {name!r}", rule, obj).transpose(*dims)
        codes, labels = _sorted_codes(name, array)
    else:
        dated = at_middles(obj, name) if isinstance(rule, SeasonGrouper) else obj
        array = dated[name].transpose(*dims)
        codes, labels = _grouper_codes(name, rule, array)
    kept = ("long_name", "standard_name", "units", "flag_values", "flag_meanings")
    labels.attrs = {key: array.attrs[key] for key in kept if key in array.attrs}
    return Grouping(
        dims[0],
        listed_axis(codes, labels.size),
        "replaced",
        labels={labels.dims[0]: labels},
        merged=dims[1:],
        remark=f"over all cells of the same {labels.dims[0]}",
    )


def _sorted_codes(name: Hashable, array: xr.DataArray) -> tuple[np.ndarray, xr.Variable]:
    """Return the group number of each cell of an array of labels, and its sorted distinct labels.

    The cells are flattened, and a missing label gives -1.
    """
    cells = load_here(array.variable).ravel()
    native = cells.astype(cells.dtype.newbyteorder("="), copy=False)
    try:
        codes, labels = pd.factorize(native, sort=True)
    except TypeError as error:
        raise SidrTypeError(
            f"the labels of {name!r} cannot be sorted ({error}); make them all numbers or all text"
        ) from None
    return codes, xr.Variable([name], labels)


def _grouper_codes(
    name: Hashable, grouper: Grouper, array: xr.DataArray
) -> tuple[np.ndarray, xr.Variable]:
    """Return the group numbers that a Grouper gives an array's cells, and the groups' labels.

    Seasons that overlap put a cell in several groups, so the numbers come in one or more rows.
    """
    if array.ndim == 1 and array.name in array.dims:
        cells = array
    else:
        cells = xr.DataArray(load_here(array.variable).ravel(), dims="cell", name=array.name)
    try:
        groups = grouper.reset().factorize(cells)
    except (ValueError, TypeError, AttributeError) as error:
        raise SidrValueError(
            f"cannot group {name!r} with {checks.shown(grouper)} ({error}); check it against the "
            "values there"
        ) from error
    labels = xr.Variable(groups.unique_coord.dims, groups.full_index)
    return np.asarray(groups.codes).reshape(-1, array.size), labels


def listed_axis(codes: np.ndarray, n_out: int) -> Listed:
    """Return the ranges of positions in each of ``n_out`` groups, given each cell's group, or -1.

    ``codes`` is 1-d, or has several rows if a cell is in several groups. A map of regions has far
    fewer runs of equal labels than cells, so only those runs are sorted.
    """
    codes = np.atleast_2d(codes)
    length = codes.shape[1]
    opens = np.ones(codes.shape, bool)
    opens[:, 1:] = codes[:, 1:] != codes[:, :-1]
    firsts = np.flatnonzero(opens)
    owners, starts = codes.ravel()[firsts], firsts % max(length, 1)
    stops = starts + np.diff(firsts, append=codes.size)
    order = np.lexsort((starts, owners))[np.count_nonzero(owners < 0) :]
    ptr = np.searchsorted(owners[order], np.arange(n_out + 1))
    return Listed(length, ptr, starts[order], stops[order])
