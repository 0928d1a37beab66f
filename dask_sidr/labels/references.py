"""Corrects the CF attributes that name other variables, such as ``bounds`` and ``cell_measures``.

Such a *link* is kept only if the result has that variable, and it still is what the link says.
xarray keeps links in a variable's attributes or in its encoding, so both are looked at.
"""

import re
from collections.abc import Collection, Hashable, Iterable, Mapping
from itertools import product

import xarray as xr

from dask_sidr.inspection import BOUNDS_KEYS
from dask_sidr.labels.georeferencing import GridChange

Names = Collection[Hashable]
_TERM = re.compile(r"(\w+):\s*(\S+)")


def _terms(variable: xr.Variable, key: str) -> list[tuple[str, str]]:
    """Return the (term, variable name) pairs in a CF attribute such as ``cell_measures``.

    ``key`` names the attribute, which may be in the encoding too. Its text is like "area: cell_a".
    """
    return _TERM.findall(str(variable.attrs.get(key, variable.encoding.get(key, ""))))


def measures_of(variables: Iterable[xr.Variable]) -> set[str]:
    """Return the variable names that the ``cell_measures`` attributes of these variables list."""
    return {name for variable in variables for _, name in _terms(variable, "cell_measures")}


def set_link(variable: xr.Variable, key: str, words: Iterable[str]) -> None:
    """Set a CF attribute that names other variables, such as ``grid_mapping``, to ``words``.

    The attribute ``key`` is changed in place, in the attributes or the encoding, and only where it
    exists already. With no words it is removed.
    """
    text = " ".join(words)
    for place in (variable.attrs, variable.encoding):
        if key in place and text:
            place[key] = text
        else:
            place.pop(key, None)


def unlink_bounds(variable: xr.Variable, lost: Names) -> None:
    """Remove, in place, a variable's CF bounds attributes that name a variable in ``lost``."""
    for place, key in product((variable.attrs, variable.encoding), BOUNDS_KEYS):
        if str(place.get(key)) in lost:
            del place[key]


def relink(
    statistic: xr.Variable, held: Mapping[Hashable, xr.Variable], labels: Names, grid: GridChange
) -> None:
    """Remove, in place, the names of lost or changed variables from a result's CF attributes.

    Those are ``coordinates``, ``ancillary_variables`` and ``cell_measures``. ``held`` has all the
    input's variables, and ``labels`` names the result's variables that are not statistics. ``grid``
    says along which dimensions those have new values.
    """
    intact = [n for n in labels if n in held and grid.changed.keys().isdisjoint(held[n].dims)]
    for key, true in (("coordinates", labels), ("ancillary_variables", intact)):
        set_link(
            statistic, key, (n for n in str(statistic.attrs.get(key, "")).split() if n in true)
        )
    # A measure in another file stays true as long as the cells that it measures are the same.
    only_times = grid.changed.keys() <= set(grid.times)
    same = {"area": not grid.changes_area, "volume": only_times}
    measures = [
        f"{measure}: {name}"
        for measure, name in _terms(statistic, "cell_measures")
        if (name in intact if name in held else same.get(measure))
    ]
    set_link(statistic, "cell_measures", measures)


def drop_broken_formula(variable: xr.Variable, lost: Names) -> None:
    """Make a parametric vertical coordinate a plain one if a term of its formula is ``lost``.

    The variable's attributes are changed in place.
    """
    if any(name in lost for _, name in _terms(variable, "formula_terms")):
        set_link(variable, "formula_terms", [])
        variable.attrs.pop("computed_standard_name", None)
        if name := variable.attrs.pop("standard_name", None):
            variable.attrs.setdefault("long_name", str(name).replace("_", " "))
