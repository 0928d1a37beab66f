"""Matches the rules of a query to an object's dimensions."""

import numbers
from collections.abc import Collection, Hashable, Mapping, Sequence

import pandas as pd
import xarray as xr

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.inspection import Labelled, load_here
from dask_sidr.rules.calendars import Frequency
from dask_sidr.rules.definitions import RULES, Bins, Tiles, Whole
from dask_sidr.rules.rule import Grouping, Rule
from dask_sidr.rules.weights import Weights


def merged_rules(shape: object, dims: Mapping[str, object]) -> dict[Hashable, object]:
    """Return one dict of the rules that a query was given in ``shape`` and as keywords.

    Weights have no name, so they are their own key. Raise if ``shape`` is anything else but a
    mapping, or if a dimension is in both.
    """
    shape = {} if shape is None else {shape: shape} if isinstance(shape, Weights) else shape
    if not isinstance(shape, Mapping):
        raise SidrTypeError(
            "shape must map dimensions to rules, as in {'time': 'MS', 'lat': 4}, or be Weights, "
            f"not {checks.shown(shape)}"
        )
    if twice := [dim for dim in dims if dim in shape]:
        raise SidrValueError(
            f"{checks.listed(twice)} has a rule both in shape and as a keyword; give only one"
        )
    return {**shape, **dims}


def check_names(objects: Sequence[Labelled], names: Collection[Hashable]) -> None:
    """Raise unless each name is a dimension or a 1-d coordinate of one of the objects."""
    dims = dict.fromkeys(dim for obj in objects for dim in obj.sizes)
    for name in names:
        found = [obj.coords[name] for obj in objects if name in obj.coords]
        if name in dims or any(coordinate.ndim == 1 for coordinate in found):
            continue
        if found and found[0].ndim:
            raise SidrValueError(
                f"the coordinate {name!r} spans {checks.listed(found[0].dims)}, and a rule needs "
                "one dimension; give each of those a rule"
            )
        if found:
            raise SidrValueError(
                f"{name!r} is a scalar coordinate, and a rule needs a dimension; leave it out, "
                f"or call expand_dims({name!r}) first"
            )
        if any(isinstance(obj, xr.Dataset) and name in obj.data_vars for obj in objects):
            raise SidrValueError(
                f"{name!r} is a data variable, and a rule needs a dimension or a coordinate; "
                f"call set_coords({name!r}) first"
            )
        coords = [each for obj in objects for each in obj.coords]
        keywords = [*coords, *dims, "boundary", "memory", "keyblocks"]
        raise SidrValueError(
            f"there is no dimension {name!r}{checks.suggestion(name, keywords)}; "
            f"the dimensions are {checks.listed(dims)}"
        )


def replaced_dims(obj: Labelled, names: Collection[Hashable]) -> dict[Hashable, Hashable]:
    """Map each dimension whose rule is given under a coordinate's name to that name.

    Raise if two of the ``names`` stand for the same dimension.
    """
    named: dict[Hashable, Hashable] = {}
    for name in names:
        dim = name if name in obj.sizes else obj.coords[name].dims[0]
        if named.setdefault(dim, name) != name:
            raise SidrValueError(
                f"{named[dim]!r} and {name!r} both give a rule to the dimension {dim!r}; keep "
                "one, or query the result of the first"
            )
    return {dim: name for dim, name in named.items() if name != dim}


def swapped(obj: Labelled, swaps: Mapping[Hashable, Hashable]) -> Labelled:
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
