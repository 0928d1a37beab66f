"""The record of every operator. Nothing outside this table lists or tests their names."""

import copyreg
from collections.abc import Callable
from functools import partial

import numpy as np

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.kernels import monoids, ordered
from dask_sidr.operators import arguments
from dask_sidr.operators.algebraic import Algebraic, Truth, mean, sum_dtype
from dask_sidr.operators.apply import Apply
from dask_sidr.operators.arguments import Fields
from dask_sidr.operators.bootstrap import Bootstrap
from dask_sidr.operators.cellwise import Copy, Filter
from dask_sidr.operators.custom import UserMergeable
from dask_sidr.operators.events import Events
from dask_sidr.operators.histogram import Histogram
from dask_sidr.operators.moments import Moments
from dask_sidr.operators.mostly_valid import MostlyValid
from dask_sidr.operators.order import Mode, Sort
from dask_sidr.operators.ordered import Choice, Runs
from dask_sidr.operators.reducer import Reducer, Setting, float_like
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.operators.tails import quantile
from dask_sidr.operators.times import TimeTotal, time_spread
from dask_sidr.operators.weighted import Weighted

_REAL, _NUMBERS, _DURATIONS, _TIMES = "biuf", "biufc", "m", "mM"
_QUANTILES = {_REAL + _TIMES: quantile}

# Fields that several records share: of a result on the input's own scale, of one that is an input
# value, of an extreme, of a spread, and of a user's own function.
_LEVEL: Fields = {"offset": "kept", "named": True}
_CELL: Fields = _LEVEL | {"picks": True}
_EXTREME: Fields = _CELL | {"dtype": np.dtype, "exact": True, "with_matrix": Algebraic}
_SPREAD: Fields = {
    "check": arguments.spread,
    "operand": "weights",
    "with_operand": {_REAL: Moments},
    "with_matrix": Moments,
    "monoids": (monoids.spread,),
    "in_floats": True,
    "dtype": lambda dtype: np.empty(0, float_like(dtype)).real.dtype,
}
_TRUTH: Fields = {"interpolates": False, "power": 0}
_END: Fields = _CELL | {"ordered": True}
_LABEL: Fields = {
    "operand": "labels",
    "ordered": True,
    "interpolates": False,
    "power": None,
}
_PAIRED: Fields = {"operand": "other", "with_operand": {_REAL: Moments}}
_CUSTOM: Fields = {"phrase": "custom statistic", "power": None, "usage": None}


def _choice(beats: Callable) -> dict[str, Callable[..., Reducer]]:
    """Return how to build, by dtype kinds, an operator that picks one cell of each group.

    ``beats`` says whether a cell replaces the best so far, as an earlier or a larger one does.
    """
    return {_REAL + _TIMES: partial(Choice, beats=beats)}


def _range_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype of ``max - min``, which for signed integers can be twice the largest."""
    if dtype.kind == "i":
        return np.dtype(np.int64 if dtype.itemsize < 8 else np.uint64)
    return np.dtype(np.uint8 if dtype.kind == "b" else dtype)


def _range(n: np.ndarray, least: np.ndarray, most: np.ndarray) -> np.ndarray:
    """Return ``most - least``, as unsigned integers where signed ones could overflow."""
    difference = most - least
    return difference.view(np.uint64) if difference.dtype.kind == "i" else difference


def _kind_of_runs(statistic: Statistic) -> Fields:
    """Return the fields of the ``runs`` operator's description that depend on a call's arguments.

    They are its name in words and, for a start or an end, those of a result that is a coordinate
    label.
    """
    gaps = f", with gaps of up to {statistic.max_gap}" if statistic.max_gap else ""
    phrase = f"runs of {statistic.min_length} or more{gaps} ({statistic.measure})"
    return {"phrase": phrase} | (_LABEL if statistic.measure in ("start", "end") else {})


_SPECS = (
    OperatorSpec(
        "count",
        {_NUMBERS + _TIMES: Algebraic},
        "number of valid values",
        "sum",
        check=arguments.nothing,
        with_matrix=Algebraic,
        interpolates=False,
        dtype=lambda _: np.dtype(np.int64),
        monoids=(monoids.total,),
        value=lambda n, total: n,
        least=0,
        empty=0,
        exact=True,
        power=0,
    ),
    OperatorSpec(
        "sum",
        {_NUMBERS: Algebraic, _DURATIONS: TimeTotal},
        "sum",
        "sum",
        check=arguments.weighted,
        operand="weights",
        with_operand={_REAL + _DURATIONS: Weighted},
        with_matrix=Weighted,
        dtype=sum_dtype,
        monoids=(monoids.total,),
        least=0,
        exact=True,
        in_place=True,
        offset="adds up",
        named=True,
    ),
    OperatorSpec(
        "mean",
        {_NUMBERS: Algebraic, _TIMES: TimeTotal},
        "mean",
        "mean",
        check=arguments.weighted,
        operand="weights",
        with_operand={_REAL + _TIMES: Weighted},
        with_matrix=Weighted,
        usage=":weights=VARIABLE",
        monoids=(monoids.total,),
        value=mean,
        in_floats=True,
        least=0,
        in_place=True,
        **_LEVEL,
    ),
    OperatorSpec(
        "min",
        {_REAL + _TIMES: Algebraic},
        "minimum",
        "minimum",
        monoids=(monoids.least,),
        **_EXTREME,
    ),
    OperatorSpec(
        "max",
        {_REAL + _TIMES: Algebraic},
        "maximum",
        "maximum",
        monoids=(monoids.most,),
        **_EXTREME,
    ),
    OperatorSpec(
        "ptp",
        {_REAL + _DURATIONS: Algebraic},
        "range",
        "range",
        with_matrix=Algebraic,
        dtype=_range_dtype,
        monoids=(monoids.least, monoids.most),
        value=_range,
        exact=True,
        named=True,
    ),
    OperatorSpec(
        "var",
        {_NUMBERS: Algebraic},
        "variance",
        "variance",
        value=lambda n, mean, squares: squares / n,
        power=2,
        **_SPREAD,
    ),
    OperatorSpec(
        "std",
        {_NUMBERS: Algebraic, _DURATIONS: time_spread},
        "standard deviation",
        "standard_deviation",
        value=lambda n, mean, squares: np.sqrt(squares / n),
        named=True,
        **_SPREAD,
    ),
    OperatorSpec("median", _QUANTILES, "median", "median", in_floats=True, **_LEVEL),
    OperatorSpec(
        "quantile",
        _QUANTILES,
        "quantile {q}",
        check=arguments.quantile,
        usage=":0.1,0.9:method=nearest",
        dtype=lambda _: np.dtype(np.float64),
        coords=arguments.quantile_labels,
        in_floats=True,
        **_LEVEL,
    ),
    OperatorSpec(
        "histogram",
        {_REAL: Histogram},
        "number in each bin of the values",
        "sum",
        check=arguments.histogram,
        interpolates=False,
        usage=":0,10,20",
        coords=arguments.bin_centres,
        power=0,
    ),
    OperatorSpec(
        "sort",
        {_REAL + _TIMES: Sort},
        "sorted values",
        check=lambda: {"new_dims": ("rank",)},
        interpolates=False,
        **_CELL,
    ),
    OperatorSpec(
        "any", {_REAL: Truth}, "truth of any", monoids=(monoids.most,), empty=False, **_TRUTH
    ),
    OperatorSpec(
        "all", {_REAL: Truth}, "truth of all", monoids=(monoids.least,), empty=True, **_TRUTH
    ),
    OperatorSpec("mode", {_REAL + _TIMES: Mode}, "mode", "mode", interpolates=False, **_CELL),
    OperatorSpec("first", _choice(ordered.earliest), "first value", **_END),
    OperatorSpec("last", _choice(ordered.latest), "last value", **_END),
    OperatorSpec(
        "idxmin", {}, "coordinate of the minimum", with_operand=_choice(ordered.least), **_LABEL
    ),
    OperatorSpec(
        "idxmax", {}, "coordinate of the maximum", with_operand=_choice(ordered.most), **_LABEL
    ),
    OperatorSpec(
        "runs",
        {_REAL: Runs},
        "runs",
        check=arguments.runs,
        with_operand={_REAL: Runs},
        variant=_kind_of_runs,
        ordered=True,
        interpolates=False,
        consecutive=True,
        usage=":longest:min_length=6",
        monoids=(monoids.total,),
        power=0,
    ),
    OperatorSpec(
        "cov",
        {},
        "covariance",
        check=arguments.covariance,
        usage=":other=VARIABLE",
        value=lambda n, xx, yy, xy: xy / n,
        units="({0}) ({1})",
        power=None,
        **_PAIRED,
    ),
    OperatorSpec(
        "corr",
        {},
        "correlation",
        check=arguments.paired,
        value=lambda n, xx, yy, xy: (xy / np.sqrt(xx) / np.sqrt(yy)).clip(-1, 1),
        power=0,
        **_PAIRED,
    ),
    OperatorSpec(
        "slope",
        {},
        "least-squares slope",
        check=arguments.slope,
        value=lambda n, xx, yy, xy: xy / yy,
        units="({0})/({1})",
        power=None,
        **_PAIRED,
    ),
    OperatorSpec(
        "apply", {_NUMBERS: Apply}, check=arguments.apply, coords=arguments.new_labels, **_CUSTOM
    ),
    OperatorSpec(
        "transform",
        {_NUMBERS: Apply},
        "custom transformation",
        interpolates=False,
        usage=None,
        per_cell=True,
        power=None,
    ),
    OperatorSpec("reduce", {_NUMBERS: UserMergeable}, check=arguments.reduce, **_CUSTOM),
    OperatorSpec(
        "anomaly", {_REAL + _DURATIONS: Copy}, "anomaly", interpolates=False, per_cell=True
    ),
    OperatorSpec(
        "cumsum",
        {_REAL: Copy},
        "running sum",
        ordered=True,
        interpolates=False,
        per_cell=True,
        offset="adds up",
    ),
    OperatorSpec(
        "events",
        {_REAL: Events},
        "events",
        operand="of",
        ordered=True,
        interpolates=False,
        usage=":min_length=5:of=VARIABLE",
        per_cell=True,
        sparse=True,
    ),
    OperatorSpec(
        "exceeds",
        {_REAL: Bootstrap},
        "exceedance",
        usage=":0.9:baseline=time=1961..1990",
        per_cell=True,
        power=0,
    ),
    OperatorSpec(
        "filter",
        {_REAL + _DURATIONS: Filter},
        "selected values",
        usage=":above=3",
        per_cell=True,
        sparse=True,
        **_CELL,
    ),
)
OPERATORS = {spec.name: spec for spec in _SPECS}
_OF_GROUPS = [spec.name for spec in _SPECS if not spec.per_cell]


def _named(name: str) -> OperatorSpec:
    """Return the description of the operator ``name``, when an ``OperatorSpec`` is unpickled."""
    return OPERATORS[name]


# Reducers hold their record, so it is sent to workers by name, which keeps tasks small.
copyreg.pickle(OperatorSpec, lambda spec: (_named, (spec.name,)))


def statistic_of(name: str, /, *args: object, **options: object) -> Statistic:
    """Check a user's arguments for the operator ``name``, and return them as a ``Statistic``.

    The operator must be one that gives a result for each group.
    """
    spec = OPERATORS[checks.choice("the operator", name, _OF_GROUPS)]
    return Statistic(spec.name, **checks.call(name, spec.check, *args, **options))


def require(name: str, dtype: np.dtype, with_operand: bool = False) -> None:
    """Raise ``SidrTypeError`` unless the operator ``name`` accepts values of ``dtype``."""
    if not OPERATORS[name].takes(dtype, with_operand):
        others = [other for other in _OF_GROUPS if OPERATORS[other].takes(dtype)]
        way_out = f"they have {', '.join(others)}" if others else "convert them to numbers"
        name = f"weighted {name}" if with_operand and OPERATORS[name].reducers else name
        raise SidrTypeError(f"{name} is not defined for values of type {dtype}; {way_out}")


def require_matrix(name: str) -> None:
    """Raise ``SidrValueError`` unless the operator ``name`` takes groups that have weights."""
    others = [spec.name for spec in _SPECS if spec.with_matrix]
    if name not in others:
        raise SidrValueError(
            f"{name} is not defined for Weights, which have {', '.join(others)}; query the result "
            "of one of those, or group the cells by an array of labels"
        )


def build(statistic: Statistic, setting: Setting, *operand: np.dtype) -> Reducer:
    """Return the object that computes one statistic, or raise if it rejects the input's dtype.

    ``setting`` describes the input and its groups. ``operand`` is the dtype of any further array,
    such as weights.
    """
    require(statistic.name, setting.dtype, bool(operand))
    spec, kind = OPERATORS[statistic.name], setting.dtype.kind
    if not setting.weights:
        reducers = spec.with_operand if operand else spec.reducers
        make = next(make for kinds, make in reducers.items() if kind in kinds)
        return make(spec, statistic, setting, *operand)
    assert spec.with_matrix
    reducer = spec.with_matrix(spec, statistic, setting, *operand)
    if not statistic.min_valid or kind != "f" or reducer.dtype.kind != "f":
        return reducer
    gaps = Weighted(OPERATORS["mean"], Statistic("mean", dtype=np.dtype("f8")), setting, *operand)
    return MostlyValid(reducer, gaps, statistic.min_valid)
