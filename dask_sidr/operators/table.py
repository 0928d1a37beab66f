"""Every operator by name, with the kinds of data that it takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from dask_sidr.errors import SidrTypeError
from dask_sidr.operators.aggregate import Aggregate
from dask_sidr.operators.algebraic import Algebraic
from dask_sidr.operators.custom import Apply, UserMergeable
from dask_sidr.operators.histogram import Histogram
from dask_sidr.operators.order import Quantile, Sort
from dask_sidr.operators.reducer import Reducer, Setting
from dask_sidr.operators.statistic import Statistic
from dask_sidr.operators.times import TimeQuantile, TimeSpread, TimeTotal
from dask_sidr.operators.weighted import weighted as weighted_reducer

Builder = Callable[[Statistic, Setting], Reducer]

_REAL, _COMPLEX, _DURATIONS, _TIMES = "biuf", "c", "m", "mM"

_OPERATORS: dict[str, dict[str, Builder]] = {
    "count": {_REAL + _COMPLEX + _TIMES: Algebraic},
    "sum": {_REAL + _COMPLEX: Algebraic, _DURATIONS: TimeTotal},
    "mean": {_REAL + _COMPLEX: Algebraic, _TIMES: TimeTotal},
    "min": {_REAL + _TIMES: Algebraic},
    "max": {_REAL + _TIMES: Algebraic},
    "ptp": {_REAL + _DURATIONS: Algebraic},
    "var": {_REAL + _COMPLEX: Algebraic},
    "std": {_REAL + _COMPLEX: Algebraic, _DURATIONS: TimeSpread},
    "median": {_REAL: Quantile, _TIMES: TimeQuantile},
    "quantile": {_REAL: Quantile, _TIMES: TimeQuantile},
    "histogram": {_REAL: Histogram},
    "sort": {_REAL + _TIMES: Sort},
    "apply": {_REAL + _COMPLEX: Apply},
    "reduce": {_REAL + _COMPLEX: UserMergeable},
}
"""For each operator, the reducer of each set of NumPy's kinds."""

_OTHERS = {
    "anomaly": _REAL + _DURATIONS,
    "filter": _REAL + _DURATIONS,
    "weighted sum": _REAL + _DURATIONS,
    "weighted mean": _REAL + _TIMES,
}


def supports(name: str, dtype: np.dtype) -> bool:
    """Whether the operator takes values of this type. Those not in a table take real numbers."""
    kinds = "".join(_OPERATORS[name]) if name in _OPERATORS else _OTHERS.get(name, _REAL)
    return np.dtype(dtype).kind in kinds


def require(name: str, dtype: np.dtype) -> None:
    if not supports(name, dtype):
        others = [other for other in _OPERATORS if supports(other, dtype)]
        way_out = f"they have {', '.join(others)}" if others else "convert them to numbers"
        raise SidrTypeError(f"{name} is not defined for values of type {dtype}; {way_out}")


def build(
    statistics: Sequence[Statistic],
    setting: Setting,
    weighted: bool = False,
    weights: np.dtype | None = None,
) -> Reducer:
    """One reducer for all the statistics. ``weights`` is their type; by default a float."""
    members: list[Reducer] = []
    for statistic in statistics:
        require(f"weighted {statistic.name}" if weighted else statistic.name, setting.dtype)
        if weighted:
            members.append(weighted_reducer(statistic, setting, weights))
        else:
            by_kinds = _OPERATORS[statistic.name].items()
            builder = next(each for kinds, each in by_kinds if setting.dtype.kind in kinds)
            members.append(builder(statistic, setting))
    return members[0] if len(members) == 1 else Aggregate(members)
