"""Every operator by name, with the kinds of data that it takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from dask_sidr.errors import SidrTypeError
from dask_sidr.operators.algebraic import Algebraic, Weighted
from dask_sidr.operators.bundle import Bundle
from dask_sidr.operators.custom import Apply, UserMergeable
from dask_sidr.operators.histogram import Histogram
from dask_sidr.operators.order import Quantile, Sort
from dask_sidr.operators.reducer import Reducer, Setting
from dask_sidr.operators.statistic import Statistic

_REAL, _COMPLEX, _DATES = "biuf", "c", "mM"

_OPERATORS: dict[str, tuple[Callable[[Statistic, Setting], Reducer], str]] = {
    "count": (Algebraic, _REAL + _COMPLEX + _DATES),
    "sum": (Algebraic, _REAL + _COMPLEX),
    "mean": (Algebraic, _REAL + _COMPLEX),
    "min": (Algebraic, _REAL + _DATES),
    "max": (Algebraic, _REAL + _DATES),
    "ptp": (Algebraic, _REAL),
    "var": (Algebraic, _REAL + _COMPLEX),
    "std": (Algebraic, _REAL + _COMPLEX),
    "median": (Quantile, _REAL),
    "quantile": (Quantile, _REAL),
    "histogram": (Histogram, _REAL),
    "sort": (Sort, _REAL),
    "apply": (Apply, _REAL + _COMPLEX),
    "reduce": (UserMergeable, _REAL + _COMPLEX),
}


def supports(name: str, dtype: np.dtype) -> bool:
    """Whether the operator takes values of this type. Those not in the table take real numbers."""
    return np.dtype(dtype).kind in (_OPERATORS[name][1] if name in _OPERATORS else _REAL)


def require(name: str, dtype: np.dtype) -> None:
    if not supports(name, dtype):
        others = [other for other in _OPERATORS if supports(other, dtype)]
        way_out = f"they have {', '.join(others)}" if others else "convert them to numbers"
        raise SidrTypeError(f"{name} is not defined for values of type {dtype}; {way_out}")


def build(statistics: Sequence[Statistic], setting: Setting, weighted: bool = False) -> Reducer:
    """One reducer for all the statistics."""
    members = []
    for statistic in statistics:
        require(f"weighted {statistic.name}" if weighted else statistic.name, setting.dtype)
        members.append(
            (Weighted if weighted else _OPERATORS[statistic.name][0])(statistic, setting)
        )
    return members[0] if len(members) == 1 else Bundle(members)
