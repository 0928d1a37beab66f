"""Matches the rules of a query to an object's dimensions."""

import numbers
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress

import pandas as pd
import xarray as xr

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.inspection import Labelled, SameKind, load_here, named_variables
from dask_sidr.rules.calendars import Frequency
from dask_sidr.rules.definitions import RULES, Bins, Tiles, Whole
from dask_sidr.rules.maps import is_map
from dask_sidr.rules.rule import Grouping, Rule
from dask_sidr.rules.weights import Weights

Rules = Mapping[Hashable, object]
"""The rules of a query as the user gave them, each under its name."""


def dims_of(obj: Labelled, name: Hashable, rule: object) -> tuple[Hashable, ...]:
    """Return the dimensions of ``obj`` that ``query(obj, name=rule)`` would divide into groups.

    The result is empty if the object lacks that name or one of those dimensions.
    """
    if name in obj.sizes and not is_map(rule):
        return (name,)
    dims: tuple[Hashable, ...] = ()
    if isinstance(rule, Weights | xr.DataArray):
        dims = rule.over if isinstance(rule, Weights) else rule.dims
    elif is_map(rule) or name in obj.coords:
        # A Grouper may name a data variable, or a part of a date, as in "time.month".
        with suppress(KeyError, AttributeError):
            dims = obj[name].dims
    return dims if set(dims) <= set(obj.sizes) else ()


def nothing_to_group(objects: Sequence[Labelled], name: Hashable, rule: object) -> SidrValueError:
    """Return the error for a query's ``name=rule`` that fits no dimension of the ``objects``."""
    dims = dict.fromkeys(dim for obj in objects for dim in obj.sizes)
    coords = [each for obj in objects for each in obj.coords]
    if isinstance(rule, Weights | xr.DataArray):
        what = "weights" if isinstance(rule, Weights) else f"labels of {name!r}"
        spanned = rule.over if isinstance(rule, Weights) else rule.dims
        return SidrValueError(
            f"the {what} span {checks.listed(spanned)}, but the data have {checks.listed(dims)}; "
            "make them for the input's own grid"
        )
    if name in coords:
        return SidrValueError(
            f"{name!r} is a scalar coordinate, and a rule needs a dimension; leave it out, "
            f"or call expand_dims({name!r}) first"
        )
    if any(name in named_variables(obj) for obj in objects):
        return SidrValueError(
            f"{name!r} is a data variable, and a rule needs a dimension or a coordinate; "
            f"call set_coords({name!r}) first"
        )
    keywords = [*coords, *dims, "boundary", "memory", "keyblocks"]
    return SidrValueError(
        f"there is no dimension {name!r}{checks.suggestion(name, keywords)}; "
        f"the dimensions are {checks.listed(dims)}"
    )


def rule_names(obj: Labelled, rules: Rules) -> dict[Hashable, Hashable]:
    """Map each dimension of ``obj`` that a query groups to the key of its rule in ``rules``.

    A key may also name a coordinate or an array of labels. Raise if a rule finds no dimension, if a
    dimension gets two rules, or if a rule spans several and is not labels, weights or a Grouper.
    """
    names: dict[Hashable, Hashable] = {}
    for name, rule in rules.items():
        if not (dims := dims_of(obj, name, rule)):
            raise nothing_to_group([obj], name, rule)
        if len(dims) > 1 and not is_map(rule):
            raise SidrValueError(
                f"the coordinate {name!r} spans {checks.listed(dims)}, and a rule needs one "
                "dimension; give each of those a rule"
            )
        for dim in dims:
            if names.setdefault(dim, name) is not name:
                raise SidrValueError(
                    f"the dimension {dim!r} has another rule: {names[dim]!r} and {name!r} both "
                    "give a rule to it; keep one, or query the result of the first"
                )
    return names


def swapped(obj: SameKind, swaps: Mapping[Hashable, Hashable]) -> SameKind:
    """Return the object with coordinates in place of their dimensions, as ``swap_dims`` does.

    ``swaps`` maps each dimension to a coordinate along it, which may be lazy or a MultiIndex's
    level.
    """
    for dim, name in swaps.items():
        if isinstance(obj.indexes.get(dim), pd.MultiIndex):
            # A level remembers its MultiIndex even after a reset, so it is made anew.
            level = dim, obj.indexes[dim].get_level_values(name), obj.coords[name].attrs
            obj = obj.reset_index(dim).assign_coords({name: level})
        coordinate = obj.coords[name].variable
        if coordinate.chunks is not None:
            obj = obj.assign_coords({name: coordinate.copy(data=load_here(coordinate))})
        obj = obj.swap_dims({dim: name})
    return obj


def resolve(obj: Labelled, dim: Hashable, rule: object, boundary: str) -> Grouping:
    """Return the groups that a user's ``rule`` makes of one of the object's dimensions.

    A number stands for tiles, a frequency for calendar bins, and ``...`` for the whole dimension.
    """
    if rule is Ellipsis:
        rule = Whole()
    elif isinstance(rule, Frequency):
        rule = Bins(rule)
    elif isinstance(rule, numbers.Real):
        rule = Tiles(checks.whole(f"the tile size of {dim!r}", rule, least=1))
    if isinstance(rule, Rule):
        grouping = rule._grouping(obj, dim, boundary)
        grouping.axis.spelling = rule._spelling(boundary)
        return grouping
    public = ", ".join(each.__name__ for each in RULES if each not in (Bins, Whole))
    raise SidrTypeError(
        f"{checks.shown(rule)} is not a rule for {dim!r}; pass a tile size, a frequency such as "
        f"'MS', ... for the whole dimension, a DataArray of labels, or a {public} or "
        "xarray Grouper"
    )
