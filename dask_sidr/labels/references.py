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
    """Return the pairs in a link of the form "term: variable term: variable", named ``key``."""
    return _TERM.findall(str(variable.attrs.get(key, variable.encoding.get(key, ""))))


def measures_of(variables: Iterable[xr.Variable]) -> set[str]:
    """Return the names of the cell areas and volumes that these variables refer to."""
    return {name for variable in variables for _, name in _terms(variable, "cell_measures")}


def set_link(variable: xr.Variable, key: str, words: Iterable[str]) -> None:
    """Set a variable's existing link ``key`` to these words in place, or remove it if none."""
    text = " ".join(words)
    for place in (variable.attrs, variable.encoding):
        if key in place and text:
            place[key] = text
        else:
            place.pop(key, None)


def unlink_bounds(variable: xr.Variable, lost: Names) -> None:
    """Remove, in place, a variable's links to any bounds variables among the names ``lost``."""
    for place, key in product((variable.attrs, variable.encoding), BOUNDS_KEYS):
        if str(place.get(key)) in lost:
            del place[key]


def relink(
    statistic: xr.Variable, held: Mapping[Hashable, xr.Variable], labels: Names, grid: GridChange
) -> None:
    """Remove, in place, a result's links to variables that are gone or have changed.

    ``held`` has all the input's variables, and ``labels`` names the result's variables that are
    not statistics. ``grid`` says along which dimensions those have new values.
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
