"""Attributes that name other variables, kept only where those still are what the link says."""

import re
from collections.abc import Collection, Hashable, Iterable

import xarray as xr

from dask_sidr.labels.georeferencing import Regridding

Names = Collection[Hashable]
_TERM = re.compile(r"(\w+):\s*(\S+)")


def _terms(variable: xr.Variable, key: str) -> list[tuple[str, str]]:
    return _TERM.findall(str(variable.attrs.get(key, variable.encoding.get(key, ""))))


def measures_of(variables: Iterable[xr.Variable]) -> set[str]:
    """The names of the cell areas and volumes that these variables refer to."""
    return {name for variable in variables for _, name in _terms(variable, "cell_measures")}


def _set(variable: xr.Variable, key: str, words: Iterable[str]) -> None:
    text = " ".join(words)
    for place in (variable.attrs, variable.encoding):
        if key in place and text:
            place[key] = text
        else:
            place.pop(key, None)


def unlink(variable: xr.Variable, key: str) -> None:
    _set(variable, key, [])


def relink(
    statistic: xr.Variable, held: Names, labels: Names, intact: Names, regridding: Regridding
) -> None:
    """Correct a new variable's links, in place.

    The input ``held`` some variables. Of those, the result has ``labels``, which are not
    statistics, and of those the ``intact`` ones have their old values.
    """
    for key, true in (("coordinates", labels), ("ancillary_variables", intact)):
        _set(statistic, key, (n for n in str(statistic.attrs.get(key, "")).split() if n in true))
    same = {"area": not regridding.changes_area, "volume": not regridding.changes_space}
    measures = [
        f"{measure}: {name}"
        for measure, name in _terms(statistic, "cell_measures")
        if (name in intact if name in held else same.get(measure))
    ]
    _set(statistic, "cell_measures", measures)


def drop_broken_formula(variable: xr.Variable, lost: Names) -> None:
    """A parametric coordinate that has lost a term is a plain one. This works in place."""
    if any(name in lost for _, name in _terms(variable, "formula_terms")):
        unlink(variable, "formula_terms")
        variable.attrs.pop("computed_standard_name", None)
        if name := variable.attrs.pop("standard_name", None):
            variable.attrs.setdefault("long_name", str(name).replace("_", " "))
