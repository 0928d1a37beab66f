"""Forms groups from an array of labels, such as a map of regions, or from an xarray Grouper.

Those and `Weights` are called a *map* here. A cell's *code* is the number of its group, or -1 if it
has none.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeGuard

import numpy as np
import pandas as pd
import xarray as xr
from xarray.groupers import Grouper, Resampler

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.inspection import Labelled, load_here, named_variables
from dask_sidr.planner.axes import Listed
from dask_sidr.rules.alignment import aligned
from dask_sidr.rules.definitions import Whole
from dask_sidr.rules.rule import Grouping, Groupings, Rule
from dask_sidr.rules.sparse import weighted_groupings
from dask_sidr.rules.weights import Weights

Map = xr.DataArray | Grouper | Weights


@dataclass(frozen=True, eq=False)
class MatchedMap(Rule):
    """The rule that a map gives to each of the input's dimensions ``dims`` that it spans.

    Dimensions that are flattened into one have a single entry in ``groupings``, under the first.
    """

    # Users' stores hold a hash of this word.
    kind: Literal["labels", "weights"]
    dims: tuple[Hashable, ...]
    groupings: Groupings

    def _spelling(self, boundary: str) -> str:
        """Return the fixed text that stands for the map in the identity of a query."""
        return self.kind

    def _grouping(self, obj: Labelled, dim: Hashable, boundary: str) -> Grouping:
        """Return the groups that begin with this dimension, or else drop it."""
        return self.groupings.get(dim) or Whole()._grouping(obj, dim, boundary)


def is_map(rule: object) -> TypeGuard[Map]:
    """Return whether a rule is an array of labels, weights, or a Grouper that is no Resampler."""
    return isinstance(rule, Map) and not isinstance(rule, Resampler)


def mapped_dims(obj: Labelled, name: Hashable, rule: object) -> tuple[Hashable, ...]:
    """Return the dimensions that a map or a Grouper of the variable ``name`` would group.

    The result is empty if the object lacks that variable or one of those dimensions.
    """
    if isinstance(rule, Weights):
        return rule.over if set(rule.over) <= set(obj.sizes) else ()
    try:
        dims = rule.dims if isinstance(rule, xr.DataArray) else obj[name].dims
    except (KeyError, AttributeError):
        return ()
    return dims if set(dims) <= set(obj.sizes) else ()


def by_dimension(
    obj: Labelled, rules: Mapping[Hashable, object]
) -> tuple[Labelled, dict[Hashable, object]]:
    """Replace each map among the rules by a `Rule` under each dimension that it spans.

    Return the object without the variables that served as maps, and the new rules.
    """
    found = {name: rule for name, rule in rules.items() if not is_map(rule)}
    maps = {name: _matched(obj, name, rule) for name, rule in rules.items() if is_map(rule)}
    for name, rule in maps.items():
        for dim in rule.dims:
            if found.setdefault(dim, rule) is not rule:
                what = "weights" if rule.kind == "weights" else f"labels of {name!r}"
                raise SidrValueError(
                    f"the {what} span {dim!r}, which has another rule; keep one, or "
                    "query the result of the first"
                )
    held = named_variables(obj)
    candidates = (maps.keys() & held.keys()) - obj.sizes.keys()
    used = [name for name in candidates if set(held[name].dims) == set(maps[name].dims)]
    return obj.drop_vars(used), found


def _matched(obj: Labelled, name: Hashable, rule: Map) -> MatchedMap:
    """Compute the groups that labels, weights or a Grouper of the variable ``name`` make."""
    if not (dims := mapped_dims(obj, name, rule)):
        raise _no_dimensions(obj, name, rule)
    # In the data's own order, laying the dimensions end to end moves nothing.
    arrays = [obj] if isinstance(obj, xr.DataArray) else obj.data_vars.values()
    order = [*max((array.dims for array in arrays), key=len, default=()), *obj.sizes]
    dims = tuple(sorted(dims, key=order.index))
    if isinstance(rule, Weights):
        return MatchedMap("weights", dims, weighted_groupings(obj, rule, dims))
    if isinstance(rule, xr.DataArray):
        array = aligned(f"the labels of {name!r}", rule, obj).transpose(*dims)
        codes, labels = _sorted_codes(name, array)
    else:
        array = obj[name].transpose(*dims)
        codes, labels = _grouper_codes(name, rule, array)
    kept = ("long_name", "standard_name", "units", "flag_values", "flag_meanings")
    labels.attrs = {key: array.attrs[key] for key in kept if key in array.attrs}
    grouping = Grouping(
        dims[0],
        listed_axis(codes, labels.size),
        "replaced",
        labels={labels.dims[0]: labels},
        merged=dims[1:],
        remark=f"over all cells of the same {labels.dims[0]}",
    )
    return MatchedMap("labels", dims, {dims[0]: grouping})


def _no_dimensions(obj: Labelled, name: Hashable, rule: object) -> SidrValueError:
    """Return the error for a map or a Grouper that spans no dimensions of the data."""
    if isinstance(rule, Weights):
        return SidrValueError(
            f"the weights span {checks.listed(rule.over)}, but the data have "
            f"{checks.listed(obj.sizes)}; make weights for the input's own grid"
        )
    if isinstance(rule, xr.DataArray):
        return SidrValueError(
            f"the labels of {name!r} span {checks.listed(rule.dims) if rule.dims else 'nothing'}, "
            f"but the data have {checks.listed(obj.sizes)}; give labels on the data's own grid"
        )
    return SidrValueError(
        f"a {type(rule).__name__} needs a variable or coordinate along some dimension, and "
        f"{name!r} is none{checks.suggestion(name, obj.coords)}; name one of "
        f"{checks.listed(obj.coords)}"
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
    """Return the axis of ``n_out`` groups, given the group number of each cell, or -1.

    ``codes`` is 1-d, or has several rows if a cell is in several groups. A map has far fewer
    runs of equal labels than cells, so only those runs are sorted.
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
