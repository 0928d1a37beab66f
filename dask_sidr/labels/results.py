"""Builds the lazy, labelled result of a query, variable by variable.

A `Frame` holds the result's coordinates and attributes, and says which variables are to be
computed. An *operand* is a statistic's second array, such as its weights.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.expression.declared import widened
from dask_sidr.graph.arrays import stretch_array
from dask_sidr.graph.lookups import Lookup, anomaly_array, exceedance_array
from dask_sidr.graph.running import cumsum_array
from dask_sidr.inspection import Labelled, first_date
from dask_sidr.labels.cell_methods import recorded
from dask_sidr.labels.counts import with_default_count, with_valid_weight, without_cut_windows
from dask_sidr.labels.expansion import baseline_cells
from dask_sidr.labels.frame import Frame, Variables
from dask_sidr.labels.gathering import Operand, gather_variable, group_names
from dask_sidr.labels.metadata import result_encoding
from dask_sidr.labels.others import check_same_groups, other_operand
from dask_sidr.labels.quantities import described, with_operand_units
from dask_sidr.labels.reshaping import merged, parted, parted_for_stores, together, unmerged
from dask_sidr.labels.variables import (
    bare,
    is_text,
    reduce_variable,
    to_dates,
    to_spans,
    transformed,
)
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.operators.table import OPERATORS
from dask_sidr.planner.axes import Axis
from dask_sidr.planner.budget import Budget
from dask_sidr.rules.baselines import by_year
from dask_sidr.rules.jumps import jumps_along, parted_at
from dask_sidr.rules.rule import Grouping, Groupings, touching


@dataclass(frozen=True, eq=False)
class NodeQuery:
    """A DataArray or Dataset with the groups of its queried dimensions, ready for an operator.

    A query of a DataTree has one of these for each node.
    """

    obj: Labelled
    groupings: Groupings
    budget: Budget
    # The object before coordinates took the place of dimensions, and those coordinates.
    given: Labelled
    swaps: Mapping[Hashable, Hashable]

    @property
    def inputs(self) -> Variables:
        """Return the variables that an operator would be applied to, by name."""
        return Frame.unchanged(self.obj, self.groupings).inputs

    def reduced(self, statistic: Statistic, others: Sequence["NodeQuery"] = ()) -> Labelled:
        """Return one operator's result, as a DataArray or Dataset like the input.

        ``others`` are further queries, whose groups the operator gets with the input's.
        """
        framed = Frame.unchanged if OPERATORS[statistic.name].per_cell else Frame.grouped
        frame, new = framed(self.obj, self.groupings).extended([statistic]), {}
        for other in others:
            check_same_groups(self.obj, self.groupings, other.obj, other.groupings)
        for name, old in self._usable(frame.inputs, [statistic.name]).items():
            beside = [
                other_operand(name, o.obj, o.groupings, self.obj, self.budget) for o in others
            ]
            (new[name],) = self._reduce(frame, old, [statistic], beside)
        return self._labelled(frame, new)

    def anomalies(self, baseline: object, standardize: bool) -> Labelled:
        """Return each cell minus the mean of its group over the region ``baseline``."""
        cells = baseline_cells(self.obj, baseline)
        for each in self.groupings.values():
            if each.merged and not cells.keys().isdisjoint((each.dim, *each.merged)):
                raise SidrValueError(
                    f"baseline names a dimension that the labels of {each.out_dim!r} span; mask "
                    "the input with where, and expand its mean"
                )
        spec = OPERATORS["anomaly"]
        spec = replace(spec, phrase="standardised anomaly", power=0) if standardize else spec
        return self._on_input_grid(spec, partial(self._anomaly, cells, standardize))

    def running_sums(self, along: Grouping) -> Labelled:
        """Return for each cell the sum of its group so far, along the one queried dimension."""

        def of_values(values: xr.Variable) -> xr.Variable:
            """Return the running sums of one variable."""
            data, axis = widened(values.data), values.dims.index(along.dim)
            return xr.Variable(values.dims, cumsum_array(data, axis, along.axis, self.budget))

        return self._on_input_grid(OPERATORS["cumsum"], of_values)

    def exceedances(self, quantile: Statistic, baseline: object, below: bool) -> Labelled:
        """Return the share of its thresholds that each cell is above, or ``below``."""
        cycle, *others = self.groupings.values() or [None]
        if others or cycle is None or cycle.steps is None:
            raise SidrValueError(
                "exceeds takes one rule, a Cycle, as in time=sidr.Cycle('dayofyear', window=5); "
                "for other groups, compare the input with expand of its quantile"
            )
        chosen = baseline_cells(self.obj, baseline)
        if chosen.keys() != {cycle.dim}:
            raise SidrValueError(
                f"exceeds needs a baseline along {cycle.dim!r} only, not {checks.shown(baseline)}; "
                f"write it like {{{cycle.dim!r}: slice('1961', '1990')}}"
            )
        cells = np.intersect1d(chosen[cycle.dim], cycle.steps.positions)
        years = by_year(cycle, cells)
        phrase = f"occurrence {'below' if below else 'above'} quantile {quantile.q:g}"
        spec = replace(OPERATORS["exceeds"], phrase=phrase)

        def of_values(values: xr.Variable) -> xr.Variable:
            """Return the exceedances of one variable."""
            data, axis = widened(values.data), values.dims.index(cycle.dim)
            shares = exceedance_array(data, axis, cells, *years, quantile, below, self.budget)
            return xr.Variable(values.dims, shares)

        return self._on_input_grid(spec, of_values)

    def aggregated(self, statistics: Mapping[str, Statistic]) -> xr.Dataset:
        """Return a Dataset with several statistics of each variable, from one read of it."""
        # A single quantile belongs to its own variable, so it cannot label the whole Dataset.
        shared = [
            statistic
            for statistic in statistics.values()
            if statistic.new_dims or statistic.operand is not None
        ]
        frame = Frame.grouped(self.obj, self.groupings).extended(shared)
        operators = [statistic.name for statistic in statistics.values()]
        results: dict[Hashable, Variables] = {}
        taken = {*frame.names, *frame.dims}
        for name, old in self._usable(frame.inputs, operators).items():
            prefix = f"{name}_" if isinstance(self.obj, xr.Dataset) else ""
            labels = [_claim_name(prefix + label, taken) for label in statistics]
            # A statistic with an operand is planned alone, but still shares the others' reads.
            plain = [each for each in statistics.values() if each.operand is None]
            of_plain = iter(self._reduce(frame, old, plain) if plain else ())
            new = [
                next(of_plain) if each.operand is None else self._reduce(frame, old, [each])[0]
                for each in statistics.values()
            ]
            results[name] = dict(zip(labels, new, strict=True))
        return frame.dataset(results)

    def _on_input_grid(
        self, spec: OperatorSpec, compute: Callable[[xr.Variable], xr.Variable]
    ) -> Labelled:
        """Return the labelled result of an operator that gives one value for each input cell.

        ``compute`` gets each variable's values without attributes, and returns the new values.
        """
        frame, results = Frame.unchanged(self.obj, self.groupings), {}
        for name, old in self._usable(frame.inputs, [spec.name]).items():
            new = compute(xr.Variable(old.dims, bare(old, self.budget)))
            results[name] = self._with_metadata(frame, old, spec, new)
        return self._labelled(frame, results)

    def _labelled(self, frame: Frame, new: Variables) -> Labelled:
        """Return the results of the input's variables as a DataArray or Dataset like the input."""
        if isinstance(self.obj, xr.DataArray):
            return frame.array(new[self.obj.name])
        return frame.dataset({name: {name: v} for name, v in new.items()})

    def _usable(self, inputs: Variables, operators: Sequence[str]) -> Variables:
        """Return the variables that all these operators can take.

        Warn about the others, or raise an error if no variable is left.
        """
        faults = {name: self._obstacle(variable, operators) for name, variable in inputs.items()}
        report = "; ".join(
            f"{'the array' if name is None else repr(name)} {fault}"
            for name, fault in faults.items()
            if fault
        )
        if report and all(faults.values()):
            raise SidrTypeError(f"{report}; choose another operator or variable")
        if report:
            checks.warn(f"dropped from the result: {report}")
        return {name: variable for name, variable in inputs.items() if not faults[name]}

    def _obstacle(self, variable: xr.Variable, operators: Sequence[str]) -> str | None:
        """Return why one of the operators cannot take this variable, or None if all can."""
        if is_text(variable):
            return f"holds strings or other objects ({variable.dtype}), which have no statistics"
        dtype = np.dtype("M8[us]") if variable.dtype == object else variable.dtype
        held = "dates" if dtype.kind == "M" else dtype
        if dtype.kind in "mM" and any(g.stretch_to for g in touching(variable, self.groupings)):
            return f"holds {held}, which leap='interpolate' does not take"
        if dtype.kind not in "biuf" and any(g.weights for g in touching(variable, self.groupings)):
            return f"holds {held}, which Weights do not take"
        for operator in operators:
            if not OPERATORS[operator].takes(dtype):
                return f"holds {held}, which {operator} does not take"
        return None

    def _anomaly(
        self, cells: Mapping[Hashable, np.ndarray], standardize: bool, values: xr.Variable
    ) -> xr.Variable:
        """Return the anomalies of one variable's values.

        ``cells`` has the positions of the baseline along each dimension that it restricts.
        """
        flat = merged(values, self.groupings, self.obj.sizes)
        axes: list[Axis | None] = [None] * flat.ndim
        lookups = []
        for a, (dim, length) in enumerate(flat.sizes.items()):
            chosen = cells.get(dim)
            positions = None
            if grouping := self.groupings.get(dim):
                axes[a] = grouping.axis if chosen is None else grouping.among(chosen)
                positions = grouping.owners()
            elif chosen is not None:
                positions = pd.Index(chosen).get_indexer(range(length))
            lookups.append(Lookup(length, a, positions))
        baseline = [cells.get(dim) for dim in flat.dims]
        data = anomaly_array(flat.data, axes, lookups, baseline, standardize, self.budget)
        new = unmerged(xr.Variable(flat.dims, data), self.groupings, self.obj.sizes)
        return new.transpose(*values.dims, ...)

    def _reduce(
        self,
        frame: Frame,
        old: xr.Variable,
        statistics: Sequence[Statistic],
        beside: Sequence[Operand] = (),
    ) -> list[xr.Variable]:
        """Return each statistic of the variable ``old``, with its attributes, from one read.

        A statistic must be the only one if it has an operand, takes the groups of the arrays
        ``beside`` too, or keeps the input's grid.
        """
        values, origin = self._numbers(old)
        if all(OPERATORS[each.name].in_floats for each in statistics):
            values = xr.Variable(values.dims, widened(values.data))
        given, operand = statistics[0].operand, None
        spec = OPERATORS[statistics[0].name].as_called(statistics[0])
        if given is not None:
            operand, operand_origin = self._numbers(given.variable)
            origin = operand_origin if spec.operand == "labels" else origin
            # As in xarray's weighted, the values gain the dimensions that only the operand has.
            # Those that no rule needs are added last, since weights along them may be sparse.
            sizes = {**values.sizes, **operand.sizes}
            if not (sizes.keys() - values.dims).isdisjoint(self.groupings):
                values = values.set_dims(sizes)
        values = together(values, self.groupings, self.obj.sizes)
        over = touching(values, self.groupings)
        settled = [
            replace(
                with_valid_weight(with_default_count(each, over, values.dtype), over), operand=None
            )
            for each in statistics
        ]
        if any(OPERATORS[each.name].consecutive for each in statistics):
            jumps = jumps_along(self.obj, over[0].dim)
            over = [replace(each, axis=parted_at(each.axis, jumps)) for each in over]
            settled = [replace(each, jumps=tuple(jumps.tolist())) for each in settled]
        if any(each.func for each in settled):
            names = group_names(self.obj, self.groupings, values.dims)
            settled = [replace(each, group_names=names) if each.func else each for each in settled]
        operands = [Operand(values, self.obj, self.groupings), *beside]
        if spec.per_cell:
            cells = gather_variable(operands, settled[0], self.budget).transpose(*old.dims, ...)
            return [self._with_metadata(frame, old, spec, cells)]
        labels = {
            str(g.dim): self.obj.get_index(g.dim)
            for g in over
            if g.dimension == "kept" and not g.merged and g.dim in self.obj.indexes
        }
        if beside:
            results = [gather_variable(operands, settled[0], self.budget)]
        else:
            results = reduce_variable(values, over, settled, self.budget, operand, labels)
        new = []
        for statistic, result in zip(statistics, results, strict=True):
            result = self._apply_rule_extras(_as_dates(result, origin), statistic, over)
            spec = OPERATORS[statistic.name].as_called(statistic, any(g.weights for g in over))
            new.append(self._with_metadata(frame, old, spec, result, given))
        return new

    def _apply_rule_extras(
        self, result: xr.Variable, statistic: Statistic, over: Sequence[Grouping]
    ) -> xr.Variable:
        """Apply the steps that some rules need after the reduction.

        They interpolate a climatology over the leap day, mask incomplete rolling windows, and
        unflatten a cycle of two parts, such as month and hour, or the grid that weights lead to.
        """
        for each in over:
            if each.stretch_to:
                a, has_holes = result.dims.index(each.out_dim), not each.axis.smallest
                data = stretch_array(result.data, a, each.stretch_to, self.budget, has_holes)
                result = xr.Variable(result.dims, data)
        result = without_cut_windows(result, statistic, over)
        for each in over:
            if len(each.labels) > 1:
                result = parted(result, {dim: v.size for dim, v in each.labels.items()})
            if len(each.new_sizes) > 1:
                result = parted_for_stores(result, each.new_sizes)
        return result

    def _numbers(self, variable: xr.Variable) -> tuple[xr.Variable, object]:
        """Return a variable's values without attributes, and the date that they count from.

        cftime dates become durations since that date. For other values the date is None.
        """
        data, origin = bare(variable, self.budget), first_date(variable)
        if origin is not None:
            data = transformed(variable, partial(to_spans, origin=origin), {}, np.dtype("m8[us]"))
        return xr.Variable(variable.dims, data), origin

    def _with_metadata(
        self,
        frame: Frame,
        old: xr.Variable,
        spec: OperatorSpec,
        new: xr.Variable,
        operand: xr.DataArray | None = None,
    ) -> xr.Variable:
        """Return ``new`` with the attributes and encoding that the operator makes of ``old``'s."""
        dims = dict.fromkeys([*old.dims, *(() if operand is None else operand.dims)])
        over = [self.groupings[dim] for dim in dims if dim in self.groupings]
        attrs = described(old, spec, new.dtype)
        if operand is not None:
            attrs = with_operand_units(attrs, spec, old.attrs, operand.attrs)
        attrs = recorded(attrs, spec, over, frame.gone, frame.grid.area)
        return xr.Variable(new.dims, new.data, attrs, result_encoding(old, new.dtype))


def _claim_name(name: str, taken: set[Hashable]) -> str:
    """Add a result's name to ``taken`` and return it, or raise an error if it is there already."""
    if name in taken:
        raise SidrValueError(f"agg would give the result two things named {name!r}; rename one")
    taken.add(name)
    return name


def _as_dates(result: xr.Variable, origin: object) -> xr.Variable:
    """Turn durations back into cftime dates, if they were counted from the date ``origin``."""
    if origin is None or result.dtype.kind != "m":
        return result
    meta = np.empty((0,) * result.ndim, object)
    return xr.Variable(result.dims, result.data.map_blocks(to_dates, origin, meta=meta))
