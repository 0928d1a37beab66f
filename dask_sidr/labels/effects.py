"""What each operator does to the meaning of a variable, as data."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from dask_sidr.operators.statistic import Statistic


@dataclass(frozen=True)
class Quantity:
    """What a result's values are, in terms of the input's.

    Attributes
    ----------
    power
        The power of the input's units that they have: 0 for a pure number, None if unknown.
    offset
        What becomes of a constant added to every cell, such as ``add_offset`` or a date's epoch.
    named
        Whether CF lets the input's ``standard_name`` stand.
    exact
        Whether each is one of the input's values, so that flags keep their meanings.
    """

    power: int | None
    offset: Literal["kept", "cancels", "adds up"] = "cancels"
    named: bool = False
    exact: bool = False


CELL = Quantity(1, "kept", named=True, exact=True)
LEVEL = Quantity(1, "kept", named=True)
TOTAL = Quantity(1, "adds up", named=True)
SPREAD = Quantity(1, named=True)
DEPARTURE = Quantity(1)
SQUARE = Quantity(2)
NUMBER = Quantity(0)
UNKNOWN = Quantity(None)


@dataclass(frozen=True)
class Effect:
    """An operator, as its result's attributes describe it.

    Attributes
    ----------
    phrase
        Its name in words. Fields of the statistic may appear in braces.
    method
        Its name in CF's ``cell_methods``, if it has one.
    weighted
        The quantity that it gives with weights, if that is another.
    per_cell
        Whether each value stands for one input cell, so that earlier cell methods still hold.
    verbatim
        Whether it only copies cells, so that any packing still holds.
    """

    quantity: Quantity
    phrase: str
    method: str | None = None
    weighted: Quantity | None = None
    per_cell: bool = False
    verbatim: bool = False


EFFECTS = {
    "count": Effect(NUMBER, "number of valid values", "sum"),
    "histogram": Effect(NUMBER, "number in each bin of the values", "sum"),
    "sum": Effect(TOTAL, "sum", "sum", weighted=UNKNOWN),
    "mean": Effect(LEVEL, "mean", "mean"),
    "min": Effect(CELL, "minimum", "minimum"),
    "max": Effect(CELL, "maximum", "maximum"),
    "median": Effect(LEVEL, "median", "median"),
    "quantile": Effect(LEVEL, "quantile {q}"),
    "sort": Effect(CELL, "sorted values"),
    "ptp": Effect(SPREAD, "range", "range"),
    "std": Effect(SPREAD, "standard deviation", "standard_deviation"),
    "var": Effect(SQUARE, "variance", "variance"),
    "anomaly": Effect(DEPARTURE, "anomaly", per_cell=True),
    "apply": Effect(UNKNOWN, "custom statistic"),
    "reduce": Effect(UNKNOWN, "custom statistic"),
    "filter": Effect(CELL, "selected values", per_cell=True, verbatim=True),
}


def effect_of(statistic: Statistic, weighted: bool = False) -> Effect:
    """The operator's row, with the statistic's options filled in."""
    effect = EFFECTS[statistic.name]
    phrase = effect.phrase.format_map(vars(statistic))
    if not weighted:
        return replace(effect, phrase=phrase)
    return replace(effect, phrase=f"weighted {phrase}", quantity=effect.weighted or effect.quantity)
