"""Corrects the CF attributes that name other variables, such as ``bounds`` and ``cell_measures``.

Such a *link* is kept only if the result has that variable, and it still is what the link says.
xarray keeps links in a variable's attributes or in its encoding, so both are looked at.
"""

import re
from collections.abc import Collection, Hashable, Iterable
from itertools import product

import xarray as xr

from dask_sidr.inspection import BOUNDS_KEYS, bounds_links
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


def unlinked(variable: xr.Variable, dropped: Names) -> xr.Variable:
    """Return the variable without its links to the bounds variables that are ``dropped``."""
    if not any(link in dropped for link in bounds_links(variable)):
        return variable
    variable = variable.copy(deep=False)
    for place, key in product((variable.attrs, variable.encoding), BOUNDS_KEYS):
        if str(place.get(key)) in dropped:
            del place[key]
    return variable


def relink(
    statistic: xr.Variable, held: Names, labels: Names, intact: Names, grid: GridChange
) -> None:
    """Remove, in place, a result's links to variables that are gone or have changed.

    ``held`` names all the input's variables. ``labels`` names the result's variables that are not
    statistics, and ``intact`` those among them that still have the input's values.
    """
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
