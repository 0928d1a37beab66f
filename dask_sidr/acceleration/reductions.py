"""Runs xarray's reductions on the engine, and declines those whose values could differ.

Each form of call has a *builder*, which is given the call, a variable's name and that variable. It
returns the variable's lazy result, or None if the variable lacks the dimensions and is left to
xarray.
"""

from collections.abc import Hashable
from dataclasses import replace
from functools import cache, partial

import dask.array as da
import numpy as np
import xarray as xr

from dask_sidr.acceleration import series
from dask_sidr.acceleration.calls import Call, Decline, is_plain, variables_of
from dask_sidr.acceleration.chunks import Dims, cut_within, rechunked
from dask_sidr.acceleration.engine import reduced, reduced_by_chunk, require_plain_gain, whole
from dask_sidr.acceleration.templates import (
    call_xarray,
    filled,
    require_aligned,
    stand_in,
    with_data,
)
from dask_sidr.compat import hooks
from dask_sidr.graph.thinning import is_mostly_zero
from dask_sidr.inspection import Labelled
from dask_sidr.operators.statistic import Statistic
from dask_sidr.operators.table import statistic_of
from dask_sidr.planner.axes import Regular
from dask_sidr.rules.maps import listed_axis
from dask_sidr.rules.rule import Grouping

# Options that change no value.
_HARMLESS = ("self", "keep_attrs", "numeric_only")
# Options that change no value if they are None, as NumPy's functions pass them.
_UNSET = ("interpolation", "axis", "dtype", "out")
# Options that are passed on to the engine, unless ``_KNOWN`` has others for the form of call.
_OF_GROUPS = ("dim", "skipna", "min_count", "ddof", "q", "method")
# Of these, any and all are taken only for booleans, and the others only for numbers.
_BY_KIND = ("any", "all", "quantile", "median", "first", "last")
_PLACES = ("idxmin", "idxmax", "argmin", "argmax")
_KNOWN = {
    "rolling": ("skipna",),
    "coarsen": (),
    **dict.fromkeys(("weighted", "cumsum"), ("dim", "skipna")),
    **dict.fromkeys(_PLACES, ("dim", "skipna", "fill_value")),
}


def take(call: Call) -> Labelled:
    """Return the result of an intercepted xarray reduction, with dask_sidr computing its values.

    The result is lazy, and has xarray's own labels and dtypes. Raise `Decline` to leave the call to
    xarray, as when its values could differ.
    """
    form = call.name if call.name in _BUILDERS else call.kind
    known = (*_HARMLESS, *_KNOWN.get(form, _OF_GROUPS))
    for option, value in call.arguments.items():
        if option not in known and not (option in _UNSET and value is None):
            raise Decline(f"it has the option {option}")
    built = {name: _BUILDERS[form](call, name, v) for name, v in call.variables.items()}
    chosen = {name: result for name, result in built.items() if result is not None}
    if not chosen:
        raise Decline("no large variable has the dimensions that it works along")
    template = call_xarray(call, partial(stand_in, names=chosen))
    labels = template.indexes.get(call.groups.dim) if form in ("groupby", "resample") else None
    if labels is not None and not labels.equals(call.groups.labels):
        raise Decline("its groups come in an unusual order")
    weights = [call.args[0].weights.variable] if call.kind == "weighted" else []

    @cache
    def rehearsed(joined: Dims) -> dict[Hashable, xr.Variable]:
        """Return xarray's own uncomputed result by variable, to see which chunks it would have.

        The input is a placeholder that has one chunk along the dimensions in ``joined``.
        """
        return variables_of(call_xarray(call, partial(stand_in, names=chosen, joined=joined)))

    def values(name: Hashable) -> xr.Variable:
        """Return dask_sidr's lazy result for one variable, rechunked to suit later xarray calls."""
        if call.kind == "plain" or form == "cumsum":
            return cut_within(chosen[name], call.variables[name])
        operands = [call.variables[name], *weights]
        return rechunked(chosen[name], operands, lambda joined: rehearsed(joined)[name])

    return filled(template, values)


def _statistic(call: Call, values: xr.Variable) -> Statistic:
    """Return dask_sidr's operator and options for an intercepted xarray reduction of ``values``.

    Raise `Decline`, which leaves the call to xarray, if no operator gives the same result.
    """
    given, name, floats = call.arguments, call.name, values.dtype.kind == "f"
    options: dict[str, object] = {} if name == "count" else {"skipna": given.get("skipna")}
    if call.kind == "plain" and name in ("any", "all"):
        return statistic_of(name, skipna=False)
    if given.get("min_count") is not None:
        if name != "sum" or not floats or options["skipna"] is False:
            raise Decline("its min_count has a meaning of its own where no NaN is skipped")
        options["min_count"] = given["min_count"]
    if "ddof" in given:
        if given["ddof"] not in (0, 1):
            raise Decline("its ddof is neither 0 nor 1")
        options["ddof"] = given["ddof"]
    if "method" in given and name != "quantile":
        raise Decline("it has the option method")
    if name == "quantile":
        options |= {"q": given["q"], "method": given["method"]}
    if (name in ("any", "all")) != (values.dtype.kind == "b") and name in _BY_KIND:
        raise Decline(f"{name} of {values.dtype} differs between xarray's own paths")
    return statistic_of(name, **options)


def _of_whole(call: Call, name: Hashable, values: xr.Variable) -> xr.Variable | None:
    """Return one variable's lazy result of an ungrouped reduction, such as ``x.median("time")``.

    Return None if the variable has none of the dimensions that the call reduces.
    """
    dims = call.dims(values.dims, values.dims)
    rules = whole({dim: n for dim, n in values.sizes.items() if dim in dims})
    if not rules:
        return None
    statistic = _statistic(call, values)
    if call.kind == "whole":
        return reduced(values, rules, statistic)
    require_plain_gain(values, call.force)
    return reduced_by_chunk(values, rules, statistic)


def _of_groups(call: Call, name: Hashable, values: xr.Variable) -> xr.Variable | None:
    """Return one variable's lazy result of a ``groupby`` or ``resample`` reduction.

    Return None if the variable lacks one of the grouped dimensions.
    """
    codes = call.groups.codes
    dims = call.dims(codes.dims, call.obj.dims)
    if not set(codes.dims) <= set(dims):
        raise Decline("it does not reduce along its groups")
    if not set(codes.dims) <= set(values.dims):
        return None
    own = tuple(dim for dim in values.dims if dim in codes.dims)
    axis = listed_axis(codes.transpose(*own).values.ravel(), len(call.groups.labels))
    rest = whole({dim: n for dim, n in values.sizes.items() if dim in dims and dim not in own})
    statistic = _statistic(call, values)
    if call.name in ("first", "last") and len(own) > 1:
        raise Decline("its groups have no one order")
    totals = call.name in ("sum", "count")
    if not (axis.smallest or totals or values.dtype.kind == "f"):
        raise Decline("some of its groups are empty, and its data has no NaN to show that")
    new_sizes = {call.groups.dim: axis.n_out}
    rule = Grouping(own[0], axis, "replaced", merged=own[1:], new_sizes=new_sizes)
    ours = reduced(values, [rule, *rest], statistic)
    if axis.smallest or not totals:
        return ours
    empty = xr.Variable([call.groups.dim], axis.groups(0, axis.n_out).sizes == 0)
    return _fill_empty_groups(call, name, ours, empty, codes.dims)


def _fill_empty_groups(
    call: Call, name: Hashable, ours: xr.Variable, empty: xr.Variable, dims: tuple
) -> xr.Variable:
    """Return the grouped sum or count ``ours``, with xarray's values where no cell is valid.

    ``empty`` marks the groups that have no cells at all. Once there is one, xarray gives 0 or NaN,
    depending on its version and on flox. So xarray is run on one line of missing values along the
    grouped ``dims``, to see which.
    """

    def blank(obj: Labelled) -> Labelled:
        """Return one variable of an object, filled with NaN, or with 0 if it holds no floats.

        It keeps the grouped dimensions, and is cut to length 1 along the input's others.
        """
        obj = obj if name is ... else obj[[name]]
        line = obj.isel({dim: [0] for dim in obj.dims if dim in call.obj.dims and dim not in dims})
        like = variables_of(line)[name]
        nothing = np.full(like.shape, np.nan if like.dtype.kind == "f" else 0, like.dtype)
        return with_data(line, {name: da.from_array(nothing, -1)})

    answer = variables_of(call_xarray(call, blank))[name].compute(scheduler="synchronous")
    answer = answer.squeeze([dim for dim in answer.dims if dim not in empty.dims])
    if call.name == "count":
        return ours.where((ours > 0) | answer.notnull()) if answer.isnull().any() else ours
    if ours.dtype.kind == "f" and answer.dtype.kind != "f":
        return ours.fillna(0).astype(answer.dtype)
    return ours.where(~empty, answer)


def _of_rolling(call: Call, name: Hashable, values: xr.Variable) -> xr.Variable | None:
    """Return one variable's lazy result of a ``rolling`` reduction, or None if it is not rolled."""
    windows, least = hooks.windows_of(call.args[0], name)
    # xarray fills the gaps before it adds or compares, so there skipna has no effect.
    if call.arguments.get("skipna") is False and call.name in ("var", "std", "median"):
        raise Decline("skipna=False means different things with and without bottleneck there")
    if values.dtype.kind == "b" and call.name not in ("sum", "count"):
        raise Decline(f"{call.name} of bool differs between xarray's own paths")
    rules = [
        Grouping(dim, Regular(values.sizes[dim], values.sizes[dim], len(window), 1, window[0]))
        for dim, window in windows.items()
    ]
    if not rules:
        return None
    if call.name != "count":
        return reduced(values, rules, statistic_of(call.name, min_count=least))
    count = reduced(values, rules, statistic_of("count"))
    return count.where(count >= least)


def _of_coarsen(call: Call, name: Hashable, values: xr.Variable) -> xr.Variable | None:
    """Return one variable's lazy result of a ``coarsen`` reduction.

    Return None if the variable has none of the coarsened dimensions.
    """
    rules = []
    for dim, (size, boundary, side) in hooks.tiles_of(call.args[0]).items():
        if dim in values.dims:
            if not isinstance(size, int | np.integer) or not 0 < size <= values.sizes[dim]:
                raise Decline(f"its window does not fit {dim!r}")
            length = values.sizes[dim]
            n_out = -(-length // size) if boundary == "pad" else length // size
            offset = 0 if side == "left" else length - n_out * size
            rules.append(Grouping(dim, Regular(length, n_out, size, size, offset)))
    return reduced(values, rules, _statistic(call, values)) if rules else None


def _of_weighted(call: Call, name: Hashable, values: xr.Variable) -> xr.Variable | None:
    """Return one variable's lazy ``weighted`` sum, mean, variance or standard deviation.

    Return None if the call reduces no dimension, or one that both variable and weights lack.
    """
    array = call.args[0].weights
    require_aligned(call.obj, array, array.dims)
    weights, sizes = array.variable, {**values.sizes, **array.sizes}
    if not is_plain(weights):
        raise Decline("its weights are not NumPy's real numbers")
    if weights.chunks is None and not np.isfinite(weights.values).all():
        raise Decline("some of its weights are infinite")
    if values.dtype.kind == weights.dtype.kind == "b":
        raise Decline("xarray adds booleans with boolean weights as a logical or")
    dims = call.dims(sizes, sizes)
    if not dims or not set(dims) <= sizes.keys():
        return None
    cells, rules = values.set_dims(sizes), whole({dim: sizes[dim] for dim in dims})
    skipna = call.arguments["skipna"]

    def weighted(name: str, terms: xr.Variable, skipna: bool | None = None) -> xr.Variable:
        """Return the lazy weighted statistic ``name`` of ``terms``, in xarray's dtype for it.

        The weights and the dimensions to reduce are those of the intercepted call.
        """
        statistic = statistic_of(name, skipna=skipna)
        # A query's result has the precision of its data, and xarray's that of the weights too.
        if terms.dtype.kind == "f":
            statistic = replace(statistic, dtype=np.result_type(terms.dtype, weights.dtype))
        return reduced(terms, rules, statistic, weights)

    if call.name in ("sum", "mean"):
        return weighted(call.name, values, skipna)
    # xarray's own steps decide what infinite cells and negative weights give. They repeat the cells
    # along any dimension that the weights add, so weights that are mostly zero go without them.
    is_sparse = is_mostly_zero(weights.data) and (weights.data >= 0).all()
    if is_sparse and len(sizes) > values.ndim and skipna is not False:
        return weighted(call.name, values, skipna)
    squares = weighted("sum", (cells - weighted("mean", cells)) ** 2, skipna)
    total = weighted("sum", cells.notnull().astype(np.float32))
    variance = squares / total.where(total != 0)
    return variance if call.name == "var" else variance**0.5


_BUILDERS = {
    "whole": _of_whole,
    "plain": _of_whole,
    "groupby": _of_groups,
    "resample": _of_groups,
    "rolling": _of_rolling,
    "coarsen": _of_coarsen,
    "weighted": _of_weighted,
    "cumsum": series.running_sums,
    **dict.fromkeys(_PLACES, series.extremes),
}
