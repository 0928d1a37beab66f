"""The operators that a query offers."""

import datetime
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import product
from typing import Generic, TypeVar, cast, overload

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, DTypeLike
from xarray import DataArray

from dask_sidr import checks
from dask_sidr.api.nodes import tree_result
from dask_sidr.api.operands import coordinate_of, with_operand
from dask_sidr.api.requirements import check_groups
from dask_sidr.api.statistics import agg_statistic
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.graph.arrays import filter_array
from dask_sidr.inspection import Labelled
from dask_sidr.io.trees import nodes_of
from dask_sidr.labels.cellwise import anomalies, exceedances, running_sums
from dask_sidr.labels.events import events_of
from dask_sidr.labels.expansion import expanded
from dask_sidr.labels.hits import HitLabels, Hits
from dask_sidr.labels.node import NodeQuery
from dask_sidr.labels.results import aggregated, reduced
from dask_sidr.labels.variables import bare
from dask_sidr.operators import arguments
from dask_sidr.operators.arguments import Operator, spells
from dask_sidr.operators.statistic import Statistic
from dask_sidr.operators.table import statistic_of
from dask_sidr.rules.groupings import Rules

Limit = float | datetime.timedelta | np.timedelta64
T = TypeVar("T", xr.DataArray, xr.Dataset, xr.DataTree)
Stat = TypeVar("Stat", xr.DataArray, xr.Dataset, xr.DataTree)
# A type variable, because a dict with str keys is no Mapping[Hashable, ...] to a type checker.
Dim = TypeVar("Dim", bound=Hashable)


class Query(Generic[T]):
    """An object divided into groups, as `query` returns it.

    Each operator but `filter` and `events` gives an ordinary lazy xarray object. The reductions
    share two options. ``skipna=False`` lets one NaN make its group's result NaN. ``min_count`` is
    the fewest valid cells that give a value; with `Rolling`, all cells are needed by default.

    `first`, `last`, `idxmin`, `idxmax` and `runs` follow one queried dimension, which must be
    sorted. `filter` and `events` take only a DataArray.

    Notes
    -----
    **Weights** may not hold NaN. Integer weights on integers give an exact sum. A dimension that
    only the weights have, such as one of overlapping basins, is added to the result. If such
    weights are loaded and mostly zero, cells of zero weight cost nothing, as with `Weights`.

    **Operands**, such as weights, are matched to the input by every coordinate that they share
    with it, and otherwise by position. Floats need agree only to float32 precision, and longitudes
    may follow either convention.

    **Dates** take the operators that count, pick or average values. Durations also take `sum`,
    `ptp`, `std`, `anomaly` and `filter`. For other operators, divide durations by
    ``np.timedelta64(1, "h")``. Dates and durations keep their dtype, so a mean is rounded down to
    a tick, and a sum that overflows is NaT.

    **Other data.** Masked cells are missing. Strings, pint quantities and sparse arrays are
    refused. Dask chunks that do not fit their declared dtype, as after ``apply_ufunc`` with the
    wrong ``output_dtypes``, raise an error.

    Examples
    --------
    >>> import numpy as np, xarray as xr, dask_sidr as sidr
    >>> pairs = sidr.query(xr.DataArray([1, 3, 5, np.nan], dims="x"), x=2)
    >>> pairs.mean().values, pairs.mean(min_count=2).values, pairs.count().values
    (array([2., 5.]), array([ 2., nan]), array([2, 1]))
    """

    def __init__(self, given: T, nodes: Mapping[str, NodeQuery], rules: Rules) -> None:
        """Hold an xarray object that has been divided into groups. Users call `query` instead.

        ``nodes`` has the groups of each queried node of a DataTree by path, or of any other object
        under "". ``rules`` says how to group each dimension, as the user wrote it.
        """
        self._given: T = given
        self._nodes = nodes
        self._rules = rules

    def __repr__(self) -> str:
        """Return a line for each grouped dimension: its rule, and its length before and after."""
        lines = [f"<dask_sidr.Query of a {type(self._given).__name__}>"]
        for path, node in self._nodes.items():
            for dim, grouping in node.groupings.items():
                if any(dim in other.merged for other in node.groupings.values()):
                    continue
                given = grouping.weights or self._rules.get(dim, grouping.out_dim)
                rule = "..." if given is ... else checks.shown(given)
                lengths = f"{grouping.axis.n_in} -> {grouping.axis.n_out}"
                lines.append(f"  {path and path + ': '}{dim}={rule}: {lengths}")
        return "\n".join(lines)

    def count(self) -> T:
        """Return the number of valid (not missing) cells in each group, as a lazy xarray object.

        The counts are int64.
        """
        return self._run("count")

    def sum(
        self, *, skipna: bool = True, min_count: int | None = None, weights: DataArray | None = None
    ) -> T:
        """Return the sum of each group, as a lazy xarray object.

        Each cell is multiplied by its weight if ``weights`` is given. A group with fewer than
        ``min_count`` valid cells gives NaN.
        """
        return self._run("sum", skipna=skipna, min_count=min_count, weights=weights)

    def mean(
        self, *, skipna: bool = True, min_count: int | None = None, weights: DataArray | None = None
    ) -> T:
        """Return the mean of each group, as a lazy xarray object.

        ``weights`` act as in xarray's ``weighted``. A group with fewer than ``min_count`` valid
        cells gives NaN.
        """
        return self._run("mean", skipna=skipna, min_count=min_count, weights=weights)

    def min(self, *, skipna: bool = True, min_count: int | None = None) -> T:
        """Return the smallest value of each group, as a lazy xarray object.

        A group with fewer than ``min_count`` valid cells gives NaN.
        """
        return self._run("min", skipna=skipna, min_count=min_count)

    def max(self, *, skipna: bool = True, min_count: int | None = None) -> T:
        """Return the largest value of each group, as a lazy xarray object.

        A group with fewer than ``min_count`` valid cells gives NaN.
        """
        return self._run("max", skipna=skipna, min_count=min_count)

    def ptp(self, *, skipna: bool = True, min_count: int | None = None) -> T:
        """Return each group's largest value minus its smallest, as a lazy xarray object.

        A group with fewer than ``min_count`` valid cells gives NaN.
        """
        return self._run("ptp", skipna=skipna, min_count=min_count)

    def var(
        self,
        ddof: int = 0,
        *,
        skipna: bool = True,
        min_count: int | None = None,
        weights: DataArray | None = None,
    ) -> T:
        """Return the variance of each group, as a lazy xarray object.

        The divisor is the count minus ``ddof``, or the sum of the ``weights``, which may not be
        negative. A group with fewer than ``min_count`` valid cells gives NaN.
        """
        return self._run("var", ddof, skipna=skipna, min_count=min_count, weights=weights)

    def std(
        self,
        ddof: int = 0,
        *,
        skipna: bool = True,
        min_count: int | None = None,
        weights: DataArray | None = None,
    ) -> T:
        """Return the standard deviation of each group, as a lazy xarray object.

        It is the square root of `var`. A group with fewer than ``min_count`` valid cells gives NaN.
        """
        return self._run("std", ddof, skipna=skipna, min_count=min_count, weights=weights)

    def any(self, *, skipna: bool = True, min_count: int | None = None) -> T:
        """Return whether any valid cell of each group is not zero, as a lazy xarray object.

        NaN is true if not skipped. With ``min_count``, the result is 0 or 1, or NaN for a group
        with fewer valid cells.
        """
        return self._run("any", skipna=skipna, min_count=min_count)

    def all(self, *, skipna: bool = True, min_count: int | None = None) -> T:
        """Return whether no cell of each group is zero, as a lazy xarray object.

        With ``min_count``, the result is 0 or 1, or NaN for a group with fewer valid cells.
        """
        return self._run("all", skipna=skipna, min_count=min_count)

    def mode(self, *, skipna: bool = True, min_count: int | None = None) -> T:
        """Return the commonest valid value of each group, as a lazy xarray object.

        Of values that tie, the least is taken. A group with fewer than ``min_count`` valid cells
        gives NaN.
        """
        return self._run("mode", skipna=skipna, min_count=min_count)

    def first(self, *, skipna: bool = True, min_count: int | None = None) -> T:
        """Return each group's first valid value, as a lazy xarray object.

        With ``skipna=False`` it is the first cell, valid or not. A group with fewer than
        ``min_count`` valid cells gives NaN.
        """
        return self._run("first", skipna=skipna, min_count=min_count)

    def last(self, *, skipna: bool = True, min_count: int | None = None) -> T:
        """Return each group's last valid value, as a lazy xarray object.

        With ``skipna=False`` it is the last cell, valid or not. A group with fewer than
        ``min_count`` valid cells gives NaN.
        """
        return self._run("last", skipna=skipna, min_count=min_count)

    def idxmin(self, *, skipna: bool = True, min_count: int | None = None) -> T:
        """Return the coordinate of each group's first minimum, as a lazy xarray object.

        The query must group one dimension. A group with fewer than ``min_count`` valid cells gives
        NaN or NaT.
        """
        return self._run("idxmin", skipna=skipna, min_count=min_count)

    def idxmax(self, *, skipna: bool = True, min_count: int | None = None) -> T:
        """Return the coordinate of each group's first maximum, as a lazy xarray object.

        The query must group one dimension. A group with fewer than ``min_count`` valid cells gives
        NaN or NaT.
        """
        return self._run("idxmax", skipna=skipna, min_count=min_count)

    def runs(self, stat: str, min_length: int = 1, max_gap: int = 0, min_count: int = 1) -> T:
        """Measure the runs of true cells along the one queried dimension.

        True is neither zero nor NaN. A run ends where its group ends or skips a cell, and where
        the time coordinate jumps. A length or a count is float64 if some group may have too few
        valid cells, and else int64.

        Parameters
        ----------
        stat : {"longest", "count", "total", "start", "end"}
            The length of the longest run, the number of runs, or the sum of their lengths; or the
            coordinate of the first run's first cell or of the last run's last cell, which is NaT
            or NaN if there is no run.
        min_length : int, default 1
            Shorter runs are ignored.
        max_gap : int, default 0
            Runs of at least ``min_length`` that are at most this many cells apart are one run,
            which includes the cells between them.
        min_count : int, default 1
            A group with fewer valid cells gives NaN.

        Examples
        --------
        >>> import xarray as xr, dask_sidr as sidr
        >>> dry = xr.DataArray([1, 1, 0, 1, 0, 1, 1, 1], dims="day")
        >>> sidr.query(dry, day=...).runs("total", min_length=2).values
        array(5)
        """
        return self._run("runs", stat, min_length, max_gap, min_count)

    def cov(
        self,
        other: DataArray,
        ddof: int = 1,
        *,
        skipna: bool = True,
        min_count: int | None = None,
        weights: DataArray | None = None,
    ) -> T:
        """Return each group's covariance with ``other``, as a lazy xarray object.

        Only cells that are valid in both count, and a group with fewer than ``min_count`` of those
        gives NaN. ``weights`` act as in ``xarray.cov``, and may not be negative.
        """
        return self._run("cov", other, ddof, skipna=skipna, min_count=min_count, weights=weights)

    def corr(
        self,
        other: DataArray,
        *,
        skipna: bool = True,
        min_count: int | None = None,
        weights: DataArray | None = None,
    ) -> T:
        """Return each group's Pearson correlation with ``other``, as a lazy xarray object.

        Only cells that are valid in both count, and a group with fewer than ``min_count`` of those
        gives NaN. ``weights`` act as in ``xarray.corr``, and may not be negative.
        """
        return self._run("corr", other, skipna=skipna, min_count=min_count, weights=weights)

    def slope(
        self,
        other: DataArray | None = None,
        *,
        skipna: bool = True,
        min_count: int | None = None,
        weights: DataArray | None = None,
    ) -> T:
        """Return the least-squares slope against ``other`` or the queried coordinate.

        Dates are counted in days. ``weights`` multiply the squared residuals, and may not be
        negative. Only the cells that are valid in both variables count.

        Examples
        --------
        >>> import xarray as xr, dask_sidr as sidr
        >>> days = xr.date_range("2000", periods=3, freq="2D")
        >>> series = xr.DataArray([1.0, 2, 3], {"time": days})
        >>> sidr.query(series, time=...).slope().values
        array(0.5)
        """
        return self._run("slope", other, skipna=skipna, min_count=min_count, weights=weights)

    def median(self, *, skipna: bool = True, min_count: int | None = None) -> T:
        """Return the exact median of each group, as a lazy xarray object.

        A group with fewer than ``min_count`` valid cells gives NaN.
        """
        return self._run("median", skipna=skipna, min_count=min_count)

    def quantile(
        self,
        q: ArrayLike,
        method: str = "linear",
        *,
        skipna: bool = True,
        min_count: int | None = None,
    ) -> T:
        """Return exact quantiles of each group, as float64.

        Parameters
        ----------
        q : float or sequence of float
            Between 0 and 1. A sequence adds a last dimension ``quantile``.
        method : str, default "linear"
            Any method of `numpy.quantile`.

        Examples
        --------
        >>> import numpy as np, xarray as xr, dask_sidr as sidr
        >>> cells = xr.DataArray(np.arange(1, 11), dims="x")
        >>> sidr.query(cells, x=...).quantile([0.5, 0.9]).values
        array([5.5, 9.1])
        """
        return self._run("quantile", q, method, skipna=skipna, min_count=min_count)

    def histogram(self, bins: ArrayLike) -> T:
        """Count each group's values by bin, along a last dimension ``bin``.

        Parameters
        ----------
        bins : sequence of float
            Increasing edges. A bin holds its lower edge, and the last one its upper edge too.
            The bins are labelled by their centres.

        Examples
        --------
        >>> import xarray as xr, dask_sidr as sidr
        >>> sidr.query(xr.DataArray([0, 1, 2, 9], dims="x"), x=...).histogram([0, 1, 2]).values
        array([1, 2])
        """
        return self._run("histogram", bins)

    def sort(self) -> T:
        """Return each group's values in ascending order, along a last dimension ``rank``.

        The result is a lazy xarray object, and ``rank`` is as long as the largest group. NaN comes
        last, and fills shorter groups.
        """
        return self._run("sort")

    @overload
    def agg(self: "Query[xr.DataTree]", /, **statistics: object) -> xr.DataTree: ...
    @overload
    def agg(self, /, **statistics: object) -> xr.Dataset: ...
    def agg(self, /, **statistics: object) -> xr.Dataset | xr.DataTree:
        """Return several statistics from one read of the data.

        Parameters
        ----------
        **statistics
            For each name an operator: ``"mean"``, a tuple with its arguments such as
            ``("quantile", 0.95)`` or ``("std", {"ddof": 1})``, an `Operator`, or a function to
            `apply`. For a Dataset or DataTree, the results are named ``<variable>_<name>``.

        Examples
        --------
        >>> import xarray as xr, dask_sidr as sidr
        >>> pairs = sidr.query(xr.DataArray([1, 3, 5, 9], dims="x"), x=2)
        >>> pairs.agg(top="max", mid=("quantile", 0.5)).mid.values
        array([2., 7.])
        """
        if not statistics:
            raise SidrValueError("agg got no statistic; name at least one, as in agg(avg='mean')")
        checked = {label: agg_statistic(label, spec) for label, spec in statistics.items()}

        def of_node(node: NodeQuery) -> xr.Dataset:
            """Return a lazy Dataset of all the statistics of the object, or of one tree node."""
            return aggregated(node, {name: with_operand(s, node) for name, s in checked.items()})

        operators = [each.name for each in checked.values()]
        return cast(xr.Dataset | xr.DataTree, self._map_nodes(operators, of_node))

    def apply(
        self,
        func: Callable[..., ArrayLike],
        *others: "AnyQuery",
        dtype: DTypeLike | None = None,
        sizes: Mapping[Dim, int | ArrayLike] | None = None,
        vectorized: bool = False,
    ) -> T:
        """Call a function on each whole group. An empty group gives NaN.

        Parameters
        ----------
        func : callable
            Gets a contiguous NumPy array, NaN included, with the queried dimensions in the input's
            order. The array is a copy, so the function may change it. Returns a scalar, or an array
            with the dimensions in ``sizes``.
        *others : Query
            Queries with rules for the same dimensions, which give the same labels. ``func`` gets
            their groups for the same position as further arguments, each with its own dtype. Those
            groups may have any length, overlap or be empty. Other dimensions are matched as for
            weights, and broadcast if absent. Variables of Datasets are paired by name. A query of
            a slice of an earlier one's input, such as a baseline of a `Cycle`, is not read again.
        dtype : dtype, optional
            That of the result; float64 by default.
        sizes : mapping, optional
            For each dimension that ``func`` adds, its length or its labels.
        vectorized : bool, default False
            Pass many groups of one shape at once, with the groups' axes in ``axis=``. This is much
            faster for small groups.

        Notes
        -----
        Each group must fit in the query's ``memory``. The result has no units.

        A function under ``numba.njit`` is called from a compiled loop that releases the GIL. That
        loop takes about a second to compile in each process. To sort, call NumPy and hand the
        result to numba, whose own sort is several times slower.

        An error that the function raises keeps its type, and gets a note that names the group, such
        as ``month=2, lat=30.0, lon=1.5``.

        Examples
        --------
        >>> import xarray as xr, dask_sidr as sidr
        >>> pairs = sidr.query(xr.DataArray([1.0, 3, 5, 9], dims="x"), x=2)
        >>> pairs.apply(lambda group: group[-1] - group[0]).values
        array([2., 4.])
        """
        statistic = statistic_of("apply", func, dtype=dtype, sizes=sizes, vectorized=vectorized)
        return self._beside(statistic, others)

    def transform(
        self,
        func: Callable[..., ArrayLike],
        *others: "AnyQuery",
        dtype: DTypeLike | None = None,
        vectorized: bool = False,
    ) -> T:
        """Map each whole group to an array of its shape, and return those on the input's grid.

        The groups must not overlap, though those of ``others`` may. A cell in no group gives NaN.
        The arguments are those of `apply`.

        A task holds at least one cell's whole record if the rule is a `Cycle`, and else one group.
        A later sum, mean, extreme or other mergeable statistic of the result runs in the same
        tasks, so the large result never exists. Arithmetic with numbers may lie between the two,
        as in ``adjusted > 303``.

        Examples
        --------
        >>> import xarray as xr, dask_sidr as sidr
        >>> pairs = sidr.query(xr.DataArray([1.0, 3, 5, 9], dims="x"), x=2)
        >>> pairs.transform(lambda group: group - group[0]).values
        array([0., 2., 0., 4.])
        """
        fields = arguments.transform(func, dtype=dtype, vectorized=vectorized)
        return self._beside(Statistic("transform", **fields), others)

    def _beside(self, statistic: Statistic, others: Sequence["AnyQuery"]) -> T:
        """Return the lazy result of ``apply`` or ``transform``, as ``statistic`` describes it.

        The user's function gets each group of this query, and the same group of each of ``others``.
        """
        for other in (other for other in others if not isinstance(other, Query)):
            raise SidrTypeError(
                f"{statistic.name} takes further queries after its function, not "
                f"{checks.shown(other)}; group an array with sidr.query, and pass options by name"
            )
        return self._map_nodes(
            [statistic.name],
            lambda node: reduced(node, statistic, [other._node_at(node.path) for other in others]),
        )

    def _node_at(self, path: str) -> NodeQuery:
        """Return this query's data and groups to pair with another query's DataTree node ``path``.

        If this query is of a DataTree too, that is its node at the same path, which must be
        queried. Otherwise it is the whole object.
        """
        node = self._nodes.get(path if isinstance(self._given, xr.DataTree) else "")
        if node is None:
            raise SidrValueError(
                f"another query is of a DataTree with no queried node at {path or 'the root'!r}; "
                "query trees with the same nodes, or one Dataset"
            )
        return node

    def reduce(self, operator: Operator) -> T:
        """Return a statistic of your own for each group, as a lazy xarray object.

        ``operator`` says how to compute partial results and merge them, so no group is ever held
        whole. See `Operator` for an example.
        """
        return self._run("reduce", operator)

    def anomaly(self, baseline: Mapping[Dim, object] | None = None, standardize: bool = False) -> T:
        """Return each cell minus the mean of its group, on the input's grid.

        Groups must not overlap, unless they are those of a windowed `Cycle`, where each step takes
        the mean of its own day. A cell in no group gives NaN.

        Parameters
        ----------
        baseline : mapping, optional
            The region over which the mean is taken, such as ``{"time": slice("1961", "1990")}``.
        standardize : bool, default False
            Divide by the standard deviation over the same cells. Where that is 0, give NaN.

        Examples
        --------
        >>> import xarray as xr, dask_sidr as sidr
        >>> sidr.query(xr.DataArray([1.0, 3, 5, 9], dims="x"), x=2).anomaly().values
        array([-1.,  1., -2.,  2.])
        """
        scaled = checks.flag("standardize", standardize)
        return self._map_nodes(["anomaly"], lambda node: anomalies(node, baseline, scaled))

    def cumsum(self) -> T:
        """Return each group's running sum along the one queried dimension, on the input's grid.

        NaN counts as 0, and a cell in no group gives NaN. Groups must not overlap. A query on an
        expression with the result makes the sums as it goes, so they are never stored. Floats are
        added up in 64 bits.

        Notes
        -----
        The input is read once if there are several groups, such as years, and a later query
        reduces the sums along the same dimension. It is read twice if the sums are written out, or
        are of one long group: the first read finds the sum so far at the places where tasks begin.
        Groups that take turns, such as those of ``Cycle("month")``, are gathered as for
        `transform`.

        Examples
        --------
        >>> import numpy as np, xarray as xr, dask_sidr as sidr
        >>> sidr.query(xr.DataArray([1, np.nan, 2, 5, 5, 5], dims="x"), x=3).cumsum().values
        array([ 1.,  1.,  3.,  5., 10., 15.])
        """
        return self._map_nodes(["cumsum"], running_sums)

    def exceeds(
        self, q: float, baseline: Mapping[Dim, object], method: str = "linear", below: bool = False
    ) -> T:
        """Return 1 where a cell is above its group's quantile in ``baseline``, and else 0.

        The query has one rule, a `Cycle`. The result is on the input's grid, and is NaN where the
        cell or its threshold is missing. Inside the baseline it is bootstrapped (Zhang et al.
        2005): the cell's year is replaced by each other year in turn, and the result is the share
        of those thresholds that the cell passes.

        Parameters
        ----------
        q : float
            Between 0 and 1.
        baseline : mapping
            The times of two years or more, such as ``{"time": slice("1961", "1990")}``.
        method : str, default "linear"
            Any method of `numpy.quantile`. ETCCDI and xclim use "median_unbiased".
        below : bool, default False
            Look for cells below the quantile instead.

        Notes
        -----
        Years are calendar years, and they replace each other date by date. A date that the other
        year lacks, such as 29 February, is missing in that replica.

        The baseline is read once for the thresholds, and the record once to compare, as without the
        bootstrap. In between, the workers hold the thresholds and one byte for each cell of the
        baseline, however long the record is.

        Examples
        --------
        >>> import xarray as xr, dask_sidr as sidr
        >>> years = xr.date_range("2001", periods=5, freq="YS")
        >>> januaries = xr.DataArray([1.0, 2, 3, 0, 9], {"time": years})
        >>> months = sidr.query(januaries, time=sidr.Cycle("month"))
        >>> months.exceeds(0.5, {"time": slice("2001", "2003")}).values
        array([0. , 0.5, 1. , 0. , 1. ])
        """
        statistic = statistic_of("quantile", checks.number("q", q), method)
        downward = checks.flag("below", below)
        return self._map_nodes([], lambda node: exceedances(node, statistic, baseline, downward))

    def expand(self, stat: Stat) -> Stat:
        """Return ``stat`` on the input's grid, where each cell has the value of its own group.

        A query on an expression with the result looks the values up as it goes, so nothing of the
        input's size is built. Groups must not overlap, unless they are those of a windowed `Cycle`.

        Parameters
        ----------
        stat : DataArray, Dataset or DataTree
            One value for each group: lazy, loaded or from elsewhere. It is matched by label, and a
            cell that it has no value for gives NaN. Any further dimensions come last.

        Notes
        -----
        Under yearly or longer bins, a statistic with one time label is taken for that one bin. It
        is refused if its bounds, or CF's marks of a climatology, say that it covers more. In that
        case, drop its time dimension and expand it with ``time=...``.

        Examples
        --------
        >>> import xarray as xr, dask_sidr as sidr
        >>> pairs = sidr.query(xr.DataArray([1, 3, 5, 9], dims="x"), x=2)
        >>> pairs.expand(pairs.max()).values
        array([3, 3, 9, 9])
        """

        def of_node(node: NodeQuery) -> Labelled:
            """Give each cell of the queried object, or of one tree node, its group's ``stat``."""
            return expanded(node, _node_of(stat, node.path) if node.path else stat)

        return cast(Stat, self._map_nodes(["expand"], of_node))

    def filter(self, above: Limit | None = None, below: Limit | None = None) -> Hits:
        """Return a lazy list of the cells with ``value > above`` and ``value < below``.

        A limit of None is not applied. The query must be of a DataArray and group no dimension; to
        filter a statistic, query its result. The limits of durations are durations. See `Hits` for
        an example.
        """
        node, source = self._one_array("filter")
        if self._rules:
            raise SidrValueError(
                f"filter takes no rule, but got one for {checks.listed(self._rules)}; to filter a "
                "statistic, query its result: sidr.query(result).filter(...)"
            )
        if above is None and below is None:
            raise SidrValueError("filter got no limit; pass above=, below= or both")
        low = None if above is None else checks.limit("above", above, source.dtype)
        high = None if below is None else checks.limit("below", below, source.dtype)
        blocks = filter_array(bare(source.variable, node.budget), low, high, node.budget)
        return Hits(blocks, HitLabels(source))

    def events(self, min_length: int = 1, max_gap: int = 0, of: DataArray | None = None) -> Hits:
        """List the runs of true cells along the one queried dimension, as `runs` finds them.

        The result is lazy and sparse. Its ``compute()`` gives a Dataset along ``event``, series by
        series, with each run's ``start``, ``end`` and ``length`` and its other coordinates.

        Parameters
        ----------
        min_length : int, default 1
            Shorter runs are ignored.
        max_gap : int, default 0
            Runs of at least ``min_length`` that are at most this many cells apart are one event,
            which includes the cells between them.
        of : DataArray, optional
            Adds the ``mean``, ``max`` and ``sum`` of this array's valid cells in each event, as
            float64.

        Notes
        -----
        The input is read once if a task has about 500 bytes for each cell of a chunk's map. Plans
        allow for about one event in 100 cells. Where events are denser, pass more ``keyblocks``.

        Examples
        --------
        >>> import xarray as xr, dask_sidr as sidr
        >>> heat = xr.DataArray([4, 6, 0, 5, 5, 0, 0, 9], dims="day")
        >>> found = sidr.query(heat > 3, day=...).events(2, max_gap=1, of=heat).compute()
        >>> found.start.values, found.end.values, found["mean"].values
        (array([0]), array([4]), array([4.]))
        """
        node, _ = self._one_array("events")
        check_groups("events", node)
        statistic = Statistic("events", operand=of, **spells(min_length, max_gap))
        return events_of(node, with_operand(statistic, node), coordinate_of("events", node))

    def _one_array(self, operator: str) -> tuple[NodeQuery, xr.DataArray]:
        """Return this query's record of its data and groups, and the DataArray that it is of.

        Raise if it is of a Dataset or DataTree, or if the named ``operator`` cannot take the dtype.
        """
        if not isinstance(self._given, xr.DataArray):
            names = [name for node in nodes_of(self._given).values() for name in node]
            raise SidrTypeError(
                f"{operator} takes a DataArray, not {checks.shown(self._given)}; query one of its "
                f"variables: {checks.listed(names)}"
            )
        node = self._nodes[""]
        node.usable([operator])
        return node, cast(xr.DataArray, node.obj)

    def _run(self, name: str, *args: object, **options: object) -> T:
        """Check the arguments of an operator such as "mean", and apply it lazily to each group."""
        statistic = statistic_of(name, *args, **options)
        return self._map_nodes([name], lambda node: reduced(node, with_operand(statistic, node)))

    def _map_nodes(self, operators: Sequence[str], operate: Callable[[NodeQuery], Labelled]) -> T:
        """Apply ``operate`` to the queried object, or to each queried node of a DataTree.

        First raise an error if the groups do not suit one of the named ``operators``.
        """
        for operator, node in product(operators, self._nodes.values()):
            check_groups(operator, node)
        if isinstance(self._given, xr.DataTree):
            return tree_result(self._given, self._nodes, operate)
        return cast(T, operate(self._nodes[""]))


AnyQuery = Query[xr.DataArray] | Query[xr.Dataset] | Query[xr.DataTree]


def _node_of(stat: object, path: str) -> xr.Dataset:
    """Return the Dataset at ``path`` of the DataTree ``stat``, or raise an error if it has none."""
    if not isinstance(stat, xr.DataTree) or path not in dict(stat.subtree_with_keys):
        raise SidrTypeError(
            f"expand of a DataTree takes a DataTree with the same nodes, not {checks.shown(stat)}"
        )
    return dict(stat.subtree_with_keys)[path].to_dataset()
