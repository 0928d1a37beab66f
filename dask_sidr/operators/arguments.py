"""Check the arguments that users give to operators, and make the coordinates that they add.

Each checking function has an operator's signature, and returns fields of a ``Statistic``.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, DTypeLike

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.operators.statistic import Statistic

Fields = dict[str, Any]
"""Some fields of a record, by name, to be passed to it as keywords."""

QUANTILE_METHODS = (
    "linear",
    "lower",
    "higher",
    "midpoint",
    "nearest",
    "inverted_cdf",
    "averaged_inverted_cdf",
    "closest_observation",
    "interpolated_inverted_cdf",
    "hazen",
    "weibull",
    "median_unbiased",
    "normal_unbiased",
)


@dataclass(frozen=True)
class Operator:
    """A statistic of your own whose partial results can be merged, for ``reduce``.

    Parameters
    ----------
    partial : callable
        ``partial(values, axis)`` gets a NumPy array, NaN included, whose ``axis`` (a tuple) spans
        a part of each group. It returns the state: a tuple of arrays without those axes.
    combine : callable
        ``combine(a, b)`` merges two states, cell by cell. It must be associative and commutative.
    finish : callable
        ``finish(state)`` gives the values.
    dtype : dtype
        That of the values.

    Examples
    --------
    >>> import numpy as np, xarray as xr, dask_sidr as sidr
    >>> product = sidr.Operator(
    ...     partial=lambda values, axis: (np.nanprod(values, axis),),
    ...     combine=lambda a, b: (a[0] * b[0],),
    ...     finish=lambda state: state[0],
    ...     dtype="f8",
    ... )
    >>> sidr.query(xr.DataArray([1.0, 2, 3, 4], dims="x"), x=2).reduce(product).values
    array([ 2., 12.])
    """

    partial: Callable[..., tuple]
    combine: Callable[..., tuple]
    finish: Callable[..., ArrayLike]
    dtype: DTypeLike

    def __post_init__(self) -> None:
        """Check that the three functions are callable and that the dtype is numeric."""
        for name in ("partial", "combine", "finish"):
            checks.function(f"Operator's {name}", getattr(self, name))
        object.__setattr__(self, "dtype", checks.numeric_dtype("Operator's dtype", self.dtype))


# Checkpoints of format 1 hash the name under which this class is pickled.
Operator.__module__ = "dask_sidr.api.statistics"


def nothing() -> Fields:
    """Check the arguments of an operator that takes none, such as ``count``, and return ``{}``."""
    return {}


def reduction(*, skipna: object = True, min_count: object = None) -> Fields:
    """Check ``skipna`` and ``min_count``, and return them as ``Statistic`` fields."""
    return {
        # None is xarray's default, and skips NaN.
        "skipna": skipna is None or checks.flag("skipna", skipna),
        "min_count": None if min_count is None else checks.whole("min_count", min_count, least=0),
    }


def weighted(*, skipna: object = True, min_count: object = None, weights: object = None) -> Fields:
    """Check the arguments of ``sum`` or ``mean``, and return them as ``Statistic`` fields."""
    return reduction(skipna=skipna, min_count=min_count) | {"operand": weights}


def spread(
    ddof: object = 0, *, skipna: object = True, min_count: object = None, weights: object = None
) -> Fields:
    """Check the arguments of ``var`` or ``std``, and return them as ``Statistic`` fields."""
    degrees = checks.whole("ddof", ddof, least=0)
    if degrees and weights is not None:
        raise SidrValueError(f"ddof={degrees} has no meaning with weights; leave one of them out")
    return weighted(skipna=skipna, min_count=min_count, weights=weights) | {"ddof": degrees}


class WeightedOther(NamedTuple):
    """The second variable of a statistic and the weights of its pairs, as the user gave them."""

    other: object
    weights: object


def slope(
    other: object = None, *, skipna: object = True, min_count: object = None, weights: object = None
) -> Fields:
    """Check the arguments of ``slope``, and return them as ``Statistic`` fields."""
    operand = other if weights is None else WeightedOther(other, weights)
    return reduction(skipna=skipna, min_count=min_count) | {"operand": operand}


def paired(
    other: object, *, skipna: object = True, min_count: object = None, weights: object = None
) -> Fields:
    """Check the arguments of ``corr``, which needs ``other``, and return ``Statistic`` fields."""
    if other is None:
        raise SidrTypeError("other is None; pass the second variable, as a DataArray")
    return slope(other, skipna=skipna, min_count=min_count, weights=weights)


def covariance(
    other: object,
    ddof: object = 1,
    *,
    skipna: object = True,
    min_count: object = None,
    weights: object = None,
) -> Fields:
    """Check the arguments of ``cov``, and return them as ``Statistic`` fields."""
    degrees = checks.whole("ddof", ddof, least=0)
    return paired(other, skipna=skipna, min_count=min_count, weights=weights) | {"ddof": degrees}


def spells(min_length: object, max_gap: object) -> Fields:
    """Check the options for runs of true cells, and return them as ``Statistic`` fields.

    ``min_length`` is the shortest run that counts, and ``max_gap`` the longest gap across which two
    runs are joined.
    """
    return {
        "min_length": checks.whole("min_length", min_length, least=1),
        "max_gap": checks.whole("max_gap", max_gap, least=0),
    }


def runs(
    stat: object, min_length: object = 1, max_gap: object = 0, min_count: object = 1
) -> Fields:
    """Check the arguments of ``runs``, a statistic of runs of true cells; return them in a dict."""
    return {
        "measure": checks.choice("runs' stat", stat, ("longest", "count", "total", "start", "end")),
        **spells(min_length, max_gap),
        "min_count": checks.whole("min_count", 1 if min_count is None else min_count, least=0),
    }


def _numbers(name: str, values: Iterable) -> tuple[float, ...]:
    """Check that all values are numbers, and return them as floats unless that would round them."""
    cells = values.values if isinstance(values, xr.DataArray) else values
    checked = (checks.number(f"each value in {name}", value) for value in cells)
    return tuple(float(value) if float(value) == value else value for value in checked)


def _is_list(value: object) -> bool:
    """Return whether a value is iterable and is not a string."""
    return np.iterable(value) and not isinstance(value, str | bytes)


def quantile(
    q: Any, method: object = "linear", *, skipna: object = True, min_count: object = None
) -> Fields:
    """Check the arguments of ``quantile``, and return them as ``Statistic`` fields."""
    several = _is_list(q)
    levels = _numbers("q", q) if several else (float(checks.number("q", q)),)
    if not levels:
        raise SidrValueError("q is empty; pass at least one quantile between 0 and 1")
    for level in levels:
        if not 0 <= level <= 1:
            cure = f"; for that percentile pass {level / 100:g}" if 1 < level <= 100 else ""
            raise SidrValueError(f"the quantile q must be between 0 and 1, not {level:g}{cure}")
    method = checks.choice("method", method, QUANTILE_METHODS)
    fields = {"q": levels, "new_dims": ("quantile",)} if several else {"q": levels[0]}
    return reduction(skipna=skipna, min_count=min_count) | fields | {"method": method}


def quantile_labels(statistic: Statistic) -> dict[Hashable, xr.Variable]:
    """Return the "quantile" coordinate of a result: a scalar, or a dimension for several."""
    return {"quantile": xr.Variable(statistic.new_dims, np.array(statistic.q))}


def histogram(bins: Iterable) -> Fields:
    """Check that ``bins`` lists increasing edges, and return them as ``Statistic`` fields."""
    if not _is_list(bins):
        raise SidrTypeError(
            f"bins must list the edges, not {checks.shown(bins)}, since the data's range is not "
            "known before reading; pass for example np.linspace(low, high, 11)"
        )
    exact = _numbers("bins", bins)
    if len(exact) < 2 or list(exact) != sorted(exact):
        raise SidrValueError(f"bins must be two or more increasing edges, not {checks.shown(bins)}")
    return {"edges": exact, "new_dims": ("bin",)}


def bin_centres(statistic: Statistic) -> dict[Hashable, xr.Variable]:
    """Return the "bin" coordinate of a histogram: the centres, with the edges as an attribute."""
    edges = np.array(statistic.edges, float)
    with np.errstate(invalid="ignore"):
        return {"bin": xr.Variable("bin", edges[:-1] / 2 + edges[1:] / 2, {"edges": edges})}


def transform(
    func: object,
    *,
    dtype: DTypeLike | None = None,
    vectorized: object = False,
    of: str = "transform",
) -> Fields:
    """Check the arguments that ``transform`` shares with ``apply``; return ``Statistic`` fields.

    ``of`` is the name of the method that was called, for error messages.
    """
    checks.function(f"{of}'s func", func)
    return {
        "func": func,
        "dtype": None if dtype is None else checks.numeric_dtype("dtype", dtype),
        "vectorized": checks.flag("vectorized", vectorized),
    }


def apply(
    func: object,
    *,
    dtype: DTypeLike | None = None,
    sizes: object = None,
    vectorized: object = False,
) -> Fields:
    """Check the arguments of ``apply``, and return them as ``Statistic`` fields."""
    sizes = {} if sizes is None else sizes
    if not isinstance(sizes, Mapping):
        raise SidrTypeError(
            "sizes must map new dimensions to lengths or labels, as in {'k': 2} or "
            f"{{'period': [20, 100]}}, not {checks.shown(sizes)}"
        )
    labels = {dim: _labels(dim, given) for dim, given in sizes.items() if _is_list(given)}
    lengths = {**sizes, **{dim: each.size for dim, each in labels.items()}}
    return transform(func, dtype=dtype, vectorized=vectorized, of="apply") | {
        "sizes": tuple(checks.whole(f"sizes[{dim!r}]", n, least=1) for dim, n in lengths.items()),
        "new_dims": tuple(sizes),
        "new_labels": tuple(labels.values()),
    }


def _labels(dim: Hashable, given: Iterable) -> xr.Variable:
    """Check the labels that ``apply``'s ``sizes`` gives a new dimension; return a coordinate."""
    values = np.array(given if hasattr(given, "dtype") else list(given))
    if values.ndim != 1 or not values.size:
        raise SidrValueError(
            f"sizes[{dim!r}] must be a length or a flat list of labels, not {checks.shown(given)}"
        )
    return xr.Variable([dim], values, getattr(given, "attrs", None))


def new_labels(statistic: Statistic) -> dict[Hashable, xr.Variable]:
    """Return the coordinates that the user gave for the dimensions that ``apply`` adds."""
    return {labels.dims[0]: labels for labels in statistic.new_labels}


def reduce(operator: object) -> Fields:
    """Check that ``reduce`` was given an ``Operator``, and return it as ``Statistic`` fields."""
    if not isinstance(operator, Operator):
        raise SidrTypeError(
            f"reduce takes a sidr.Operator, not {checks.shown(operator)}; "
            "for a plain function of each group, use apply"
        )
    return {"mergeable": operator, "dtype": np.dtype(operator.dtype)}
