"""Builds the lazy, labelled result of a query, variable by variable."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.expression.declared import widened
from dask_sidr.graph import arrays
from dask_sidr.graph.lookups import Lookup, anomaly_array
from dask_sidr.inspection import Labelled, first_date
from dask_sidr.labels.cell_methods import recorded
from dask_sidr.labels.counts import with_default_count, without_cut_windows
from dask_sidr.labels.expansion import baseline_cells
from dask_sidr.labels.frame import Frame, Variables
from dask_sidr.labels.metadata import result_encoding
from dask_sidr.labels.quantities import described, with_operand_units
from dask_sidr.labels.reshaping import merged, parted, together, unmerged
from dask_sidr.labels.variables import bare, is_text, to_dates, to_spans, transformed
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.operators.table import OPERATORS
from dask_sidr.planner.budget import Budget
from dask_sidr.rules.jumps import jumps_along, parted_at
from dask_sidr.rules.rule import Groupings, touching


@dataclass(frozen=True, eq=False)
class NodeQuery:
    """One DataArray or Dataset with its groups: all that a result needs beside its operator."""

    obj: Labelled
    groupings: Groupings
    budget: Budget
    # The object before coordinates took the place of dimensions, and those coordinates.
    given: Labelled
    swaps: Mapping[Hashable, Hashable]

    @property
    def inputs(self) -> Variables:
        return Frame.unchanged(self.obj, self.groupings).inputs

    def reduced(self, statistic: Statistic) -> Labelled:
        """One statistic, as an object of the input's kind."""
        frame = Frame.grouped(self.obj, self.groupings).extended([statistic])
        return self._each(
            frame, statistic.name, lambda old: self._reduce(frame, old, [statistic])[0]
        )

    def anomalies(self, baseline: object, standardize: bool) -> Labelled:
        """Each cell minus the mean of its group."""
        frame = Frame.unchanged(self.obj, self.groupings)
        cells = baseline_cells(self.obj, baseline)
        for each in self.groupings.values():
            if each.merged and not cells.keys().isdisjoint((each.dim, *each.merged)):
                raise SidrValueError(
                    f"baseline names a dimension that the labels of {each.out_dim!r} span; mask "
                    "the input with where, and expand its mean"
                )
        return self._each(frame, "anomaly", partial(self._anomaly, frame, cells, standardize))

    def aggregated(self, statistics: Mapping[str, Statistic]) -> xr.Dataset:
        """Several statistics of each variable, from one read of it."""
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
            labels = [_claimed(prefix + label, taken) for label in statistics]
            # One with an operand has a stage of its own, which shares its reads with the others.
            plain = [each for each in statistics.values() if each.operand is None]
            together = iter(self._reduce(frame, old, plain) if plain else ())
            new = [
                next(together) if each.operand is None else self._reduce(frame, old, [each])[0]
                for each in statistics.values()
            ]
            results[name] = dict(zip(labels, new, strict=True))
        return frame.dataset(results)

    def _each(
        self, frame: Frame, operator: str, compute: Callable[[xr.Variable], xr.Variable]
    ) -> Labelled:
        new = {name: compute(old) for name, old in self._usable(frame.inputs, [operator]).items()}
        if isinstance(self.obj, xr.DataArray):
            return frame.array(new[self.obj.name])
        return frame.dataset({name: {name: v} for name, v in new.items()})

    def _usable(self, inputs: Variables, operators: Sequence[str]) -> Variables:
        """The variables that all these operators can take. A Dataset may lose the others."""
        faults = {name: self._fault(variable, operators) for name, variable in inputs.items()}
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

    def _fault(self, variable: xr.Variable, operators: Sequence[str]) -> str | None:
        if is_text(variable):
            return f"holds strings or other objects ({variable.dtype}), which have no statistics"
        dtype = np.dtype("M8[us]") if variable.dtype == object else variable.dtype
        held = "dates" if dtype.kind == "M" else dtype
        if dtype.kind in "mM" and any(g.stretch_to for g in touching(variable, self.groupings)):
            return f"holds {held}, which leap='interpolate' does not take"
        for operator in operators:
            if not OPERATORS[operator].takes(dtype):
                return f"holds {held}, which {operator} does not take"
        return None

    def _axes(self, dims: Sequence[Hashable]) -> tuple[Any, ...]:
        return tuple(self.groupings[d].axis if d in self.groupings else None for d in dims)

    def _anomaly(
        self,
        frame: Frame,
        cells: Mapping[Hashable, np.ndarray],
        standardize: bool,
        old: xr.Variable,
    ) -> xr.Variable:
        flat = merged(xr.Variable(old.dims, bare(old, self.budget)), self.groupings, self.obj.sizes)
        axes, lookups = list(self._axes(flat.dims)), []
        for a, (dim, length) in enumerate(flat.sizes.items()):
            grouping, chosen, positions = self.groupings.get(dim), cells.get(dim), None
            if grouping:
                axes[a] = grouping.axis if chosen is None else grouping.among(chosen)
                positions = grouping.owners()
            elif chosen is not None:
                positions = pd.Index(chosen).get_indexer(range(length))
            lookups.append(Lookup(length, a, positions))
        baseline = [cells.get(dim) for dim in flat.dims]
        data = anomaly_array(flat.data, axes, lookups, baseline, standardize, self.budget)
        new = unmerged(xr.Variable(flat.dims, data), self.groupings, self.obj.sizes)
        new = new.transpose(*old.dims, ...)
        spec = OPERATORS["anomaly"]
        spec = replace(spec, phrase="standardised anomaly", power=0) if standardize else spec
        return self._described(frame, old, spec, new)

    def _reduce(
        self, frame: Frame, old: xr.Variable, statistics: Sequence[Statistic]
    ) -> list[xr.Variable]:
        """One stage. Only a statistic that is alone may have an operand."""
        values, origin = self._numbers(old)
        if all(OPERATORS[each.name].in_floats for each in statistics):
            values = xr.Variable(values.dims, widened(values.data))
        given, operand = statistics[0].operand, None
        if given is not None:
            operand, operand_origin = self._numbers(given.variable)
            origin = operand_origin if OPERATORS[statistics[0].name].operand == "labels" else origin
            # As in xarray's weighted, the values gain the dimensions that only the operand has.
            values = values.set_dims({**values.sizes, **operand.sizes})
        values = together(values, self.groupings, self.obj.sizes)
        inner = {dim for grouping in self.groupings.values() for dim in grouping.merged}
        flat = [dim for dim in values.dims if dim not in inner]
        over = [self.groupings[dim] for dim in flat if dim in self.groupings]
        dropped = [grouping.dim for grouping in over if grouping.dimension == "dropped"]
        kept = [dim for dim in flat if dim not in dropped]
        dims = [self.groupings[dim].out_dim if dim in self.groupings else dim for dim in kept]
        axes = {grouping.dim: grouping.axis for grouping in over}
        settled = [with_default_count(each, over, values.dtype) for each in statistics]
        if any(OPERATORS[each.name].consecutive for each in statistics):
            (dim,) = axes
            jumps = jumps_along(self.obj, dim)
            axes[dim] = parted_at(axes[dim], jumps)
            settled = [replace(each, jumps=tuple(jumps.tolist())) for each in settled]
        results = arrays.reduce_array(
            values.data,
            [axes.get(dim) for dim in flat],
            [replace(each, operand=None) for each in settled],
            self.budget,
            drop=tuple(map(flat.index, dropped)),
            weights=None if operand is None else operand.set_dims(values.dims).data,
            maps={flat.index(g.dim): 1 + len(g.merged) for g in over if g.merged},
            labels={
                str(g.dim): self.obj.get_index(g.dim)
                for g in over
                if g.dimension == "kept" and not g.merged and g.dim in self.obj.indexes
            },
        )
        stretches = [(g, g.stretch_to) for g in over if g.stretch_to]
        new = []
        for statistic, result in zip(statistics, results, strict=True):
            result = _as_dates(result, origin)
            for grouping, length in stretches:
                number, has_holes = kept.index(grouping.dim), not grouping.axis.smallest
                result = arrays.stretch_array(result, number, length, self.budget, has_holes)
            variable = xr.Variable((*dims, *statistic.new_dims), result)
            variable = without_cut_windows(variable, statistic, over)
            for grouping in (each for each in over if each.inner_labels is not None):
                variable = parted(variable, {d: v.size for d, v in grouping.all_labels.items()})
            spec = OPERATORS[statistic.name].as_called(statistic)
            new.append(self._described(frame, old, spec, variable, given))
        return new

    def _numbers(self, variable: xr.Variable) -> tuple[xr.Variable, object]:
        """Its bare values. cftime dates become durations, and come with their origin."""
        data, origin = bare(variable, self.budget), first_date(variable)
        if origin is not None:
            data = transformed(variable, partial(to_spans, origin=origin), {}, np.dtype("m8[us]"))
        return xr.Variable(variable.dims, data), origin

    def _described(
        self,
        frame: Frame,
        old: xr.Variable,
        spec: OperatorSpec,
        new: xr.Variable,
        operand: xr.DataArray | None = None,
    ) -> xr.Variable:
        dims = dict.fromkeys([*old.dims, *(() if operand is None else operand.dims)])
        over = [self.groupings[dim] for dim in dims if dim in self.groupings]
        attrs = described(old, spec, new.dtype)
        if operand is not None:
            attrs = with_operand_units(attrs, spec, old.attrs, operand.attrs)
        attrs = recorded(attrs, spec, over, frame.gone, frame.regridding.area)
        return xr.Variable(new.dims, new.data, attrs, result_encoding(old, new.dtype))


def _claimed(name: str, taken: set[Hashable]) -> str:
    if name in taken:
        raise SidrValueError(f"agg would give the result two things named {name!r}; rename one")
    taken.add(name)
    return name


def _as_dates(result: da.Array, origin: object) -> da.Array:
    if origin is None or result.dtype.kind != "m":
        return result
    return result.map_blocks(to_dates, origin, meta=np.empty((0,) * result.ndim, object))
