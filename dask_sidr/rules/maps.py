"""Groups that come from an array of labels, such as a map of regions, or from a Grouper."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.groupers import Grouper, Resampler

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.inspection import Labelled, load_here
from dask_sidr.planner.axes import Listed, Regular
from dask_sidr.rules.alignment import aligned
from dask_sidr.rules.rule import Grouping, Rule


@dataclass(frozen=True, eq=False)
class LabelMap(Rule):
    """The rule of each of ``dims``. Laid end to end, their cells are the first one's axis."""

    dims: tuple[Hashable, ...]
    axis: Listed
    labels: xr.Variable

    def _spelling(self, boundary: str) -> str:
        return "labels"

    def _grouping(self, obj: Labelled, dim: Hashable, boundary: str) -> Grouping:
        if dim != self.dims[0]:
            span = max(obj.sizes[dim], 1)
            return Grouping(dim, Regular(obj.sizes[dim], 1, size=span, stride=span), "dropped")
        remark = f"over all cells of the same {self.labels.dims[0]}"
        return Grouping(
            dim, self.axis, "replaced", labels=self.labels, remark=remark, merged=self.dims[1:]
        )


def is_map(rule: object) -> bool:
    return isinstance(rule, xr.DataArray | Grouper) and not isinstance(rule, Resampler)


def mapped_dims(obj: Labelled, name: Hashable, rule: Any) -> tuple[Hashable, ...]:
    """The dimensions that a map or a Grouper would replace, if the object has them all."""
    try:
        dims = rule.dims if isinstance(rule, xr.DataArray) else obj[name].dims
    except (KeyError, AttributeError):
        return ()
    return dims if set(dims) <= set(obj.sizes) else ()


def by_dimension(
    obj: Labelled, rules: Mapping[Hashable, object]
) -> tuple[Labelled, dict[Hashable, object]]:
    """The rules with each map under its dimensions, and the object without the maps themselves."""
    found = {name: rule for name, rule in rules.items() if not is_map(rule)}
    used = []
    for name in (name for name in rules if name not in found):
        rule = _label_map(obj, name, rules[name])
        for dim in rule.dims:
            if found.setdefault(dim, rule) is not rule:
                raise SidrValueError(
                    f"the labels of {name!r} span {dim!r}, which has another rule; keep one, or "
                    "query the result of the first"
                )
        held = obj.variables if isinstance(obj, xr.Dataset) else obj.coords
        if name in held and name not in obj.sizes and set(obj[name].dims) == set(rule.dims):
            used.append(name)
    return obj.drop_vars(used), found


def _label_map(obj: Labelled, name: Hashable, rule: Any) -> LabelMap:
    if not (dims := mapped_dims(obj, name, rule)):
        raise _no_dimensions(obj, name, rule)
    # In the data's own order, laying the dimensions end to end moves nothing.
    arrays = [obj] if isinstance(obj, xr.DataArray) else obj.data_vars.values()
    order = [*max((array.dims for array in arrays), key=len, default=()), *obj.sizes]
    dims = tuple(sorted(dims, key=order.index))
    if isinstance(rule, xr.DataArray):
        rule = aligned(f"the labels of {name!r}", rule, obj)
        cells = load_here(rule.variable.transpose(*dims)).ravel()
        codes, labels = _sorted_codes(name, cells)
        new = xr.Variable([name], labels, _label_attrs(rule.attrs))
    else:
        codes, new = _grouper_codes(name, rule, obj[name].transpose(*dims))
    return LabelMap(dims, listed_axis(np.atleast_2d(codes), new.size), new)


def _no_dimensions(obj: Labelled, name: Hashable, rule: Any) -> SidrValueError:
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


def _sorted_codes(name: Hashable, cells: np.ndarray) -> tuple[np.ndarray, Any]:
    try:
        return pd.factorize(cells.astype(cells.dtype.newbyteorder("="), copy=False), sort=True)
    except TypeError as error:
        raise SidrTypeError(
            f"the labels of {name!r} cannot be sorted ({error}); make them all numbers or all text"
        ) from None


def _label_attrs(attrs: Mapping[Any, Any]) -> dict[Any, Any]:
    kept = ("long_name", "standard_name", "units", "flag_values", "flag_meanings")
    return {key: attrs[key] for key in kept if key in attrs}


def _grouper_codes(name: Hashable, grouper: Any, array: xr.DataArray) -> tuple[Any, xr.Variable]:
    """Seasons that overlap give a cell several groups, so there may be several rows of codes."""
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
    labels = xr.Variable(groups.unique_coord.dims, groups.full_index, _label_attrs(array.attrs))
    return np.asarray(groups.codes).reshape(-1, array.size), labels


def listed_axis(codes: np.ndarray, n_out: int) -> Listed:
    """The axis on which each row of ``codes`` gives each cell's group, or -1.

    A map has far fewer runs of equal labels than cells, so only those are sorted.
    """
    length = codes.shape[1]
    opens = np.ones(codes.shape, bool)
    opens[:, 1:] = codes[:, 1:] != codes[:, :-1]
    firsts = np.flatnonzero(opens)
    owners, starts = codes.ravel()[firsts], firsts % max(length, 1)
    stops = starts + np.diff(firsts, append=codes.size)
    order = np.lexsort((starts, owners))[np.count_nonzero(owners < 0) :]
    ptr = np.searchsorted(owners[order], np.arange(n_out + 1))
    return Listed(length, ptr, starts[order], stops[order])
