"""Builds all of a result but its statistics: coordinates, bounds and untouched variables."""

from collections.abc import Collection, Hashable, Iterable, Mapping

import pandas as pd
import xarray as xr

from dask_sidr import checks
from dask_sidr.errors import SidrValueError
from dask_sidr.inspection import Labelled, SameKind, bounds_owners, data_variables, named_variables
from dask_sidr.labels.bounds import new_bounds
from dask_sidr.labels.cell_methods import recorded
from dask_sidr.labels.coordinates import relabelled
from dask_sidr.labels.directions import directions
from dask_sidr.labels.metadata import like, result_encoding, unfilled
from dask_sidr.labels.node import NodeQuery, Variables
from dask_sidr.labels.quantities import described, with_operand_units
from dask_sidr.labels.references import (
    drop_broken_formula,
    measures_of,
    relink,
    set_link,
    unlink_bounds,
)
from dask_sidr.labels.targets import on_target, target_coords
from dask_sidr.labels.variables import is_text
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.operators.statistic import Statistic
from dask_sidr.operators.table import OPERATORS
from dask_sidr.rules.intervals import MIDDLES, STAMP_POSITION
from dask_sidr.rules.rule import Groupings, touching
from dask_sidr.rules.weights import Weights


class Frame:
    """The coordinates and untouched variables of a query's result, to which values are added."""

    def __init__(self, node: NodeQuery, per_cell: bool = False) -> None:
        """Work out the dimensions, coordinates and untouched variables of a query's result.

        The result has one position for each group or, with ``per_cell``, for each input cell.
        """
        self.node = node
        # The result's dimensions, its coordinates, and its data variables that are no statistics.
        self.dims = set(node.obj.sizes)
        self.coords = dict(node.obj.coords.variables)
        self.others = {n: v for n, v in data_variables(node.obj).items() if n not in node.inputs}
        # How the result's grid differs from the input's, and the weights that lead to it.
        widest = max((each.dims for each in node.inputs.values()), key=len, default=())
        self._grid = directions(node.obj, widest)
        self._targets: list[Weights] = []
        if not per_cell:
            self._label_groups(node.groupings)

    def _label_groups(self, groupings: Groupings) -> None:
        """Replace the input's coordinates and bounds, held here, by those of the result's groups.

        Those that cannot be computed for groups are dropped, and any that the rules make are added.
        """
        bounds = bounds_owners(self.node.obj)
        new = _new_labels({n: v for n, v in self.coords.items() if n not in bounds}, groupings)
        for measure in measures_of(self.node.inputs.values()) & new.keys():
            if new[measure] is not self.coords[measure]:
                _rename_as_mean(new[measure])
        new |= new_bounds(self.node, new)
        self.dims -= {dim for dim, each in groupings.items() if each.dimension != "kept"}
        self.coords = {name: new[name] for name in self.coords if name in new}
        self.others = {
            n: new.get(n, v) for n, v in self.others.items() if n in new or n not in bounds
        }
        changed = {dim: each.spacing for dim, each in groupings.items() if each.coords != "kept"}
        self._grid = self._grid._replace(changed=changed)
        for grouping in groupings.values():
            if grouping.weights and grouping.weights not in self._targets:
                self._targets.append(grouping.weights)
                self._add(grouping.weights.sizes, target_coords(grouping.weights))
            elif grouping.dimension == "replaced":
                self._add(grouping.labels, grouping.labels)

    @property
    def names(self) -> set[Hashable]:
        """Return the names of the result's coordinates and of its data variables not reduced."""
        return {*self.coords, *self.others}

    @property
    def _gone(self) -> set[Hashable]:
        """Return the names of the input's dimensions and coordinates that the result lacks."""
        return {*self.node.obj.sizes, *self.node.obj.coords} - self.dims - self.coords.keys()

    def extend(self, statistics: Iterable[Statistic]) -> None:
        """Add the dimensions and coordinates that these statistics give the result.

        Examples are ``quantile``, the bins of a histogram, and a dimension that only the weights
        have. Raise if two statistics label one dimension differently.
        """
        extents: dict[Hashable, object] = {}
        coords: Variables = {}
        for statistic in statistics:
            for dim, extent in _extents(statistic, self.node.obj.sizes).items():
                if extents.setdefault(dim, extent) != extent:
                    raise SidrValueError(
                        f"two statistics of agg give the dimension {dim!r} different labels or "
                        "lengths; give them the same, or ask for them in separate queries"
                    )
            coords |= OPERATORS[statistic.name].coords(statistic)
            coords |= {} if statistic.operand is None else statistic.operand.coords.variables
        self._add(extents, coords)

    def _add(self, dims: Collection[Hashable], coords: Mapping[Hashable, xr.Variable]) -> None:
        """Give the result new dimensions and coordinates. Raise if a dimension's name is taken."""
        # A new coordinate replaces a scalar one of its name, such as an earlier quantile's.
        self.coords = {n: v for n, v in self.coords.items() if v.ndim or n not in {*dims, *coords}}
        inputs = self.node.inputs
        taken = {
            *self.dims,
            *self.names,
            *(inputs if isinstance(self.node.obj, xr.Dataset) else ()),
        }
        for dim in taken.intersection(dims):
            raise SidrValueError(
                f"the result needs a new dimension {dim!r}, but that name is taken; "
                f"call rename({{{dim!r}: ...}}) on the input first"
            )
        self.dims.update(dims)
        for name in (name for name in coords if name not in taken):
            # CF wants a name on every variable, and no _FillValue on a coordinate.
            self.coords[name] = unfilled(coords[name].copy(deep=False))
            if any(old.attrs.keys() & {"long_name", "standard_name"} for old in inputs.values()):
                self.coords[name].attrs.setdefault("long_name", str(name))

    def statistic(
        self,
        old: xr.Variable,
        spec: OperatorSpec,
        new: xr.Variable,
        operand: xr.DataArray | None = None,
    ) -> xr.Variable:
        """Return ``new``, an operator's result for the variable ``old``, with attributes added.

        The attributes and the encoding are those of ``old``, corrected for the operator ``spec``,
        for its second array ``operand``, such as weights, and for the result's grid.
        """
        dims = dict.fromkeys([*old.dims, *(() if operand is None else operand.dims)])
        over = [self.node.groupings[dim] for dim in dims if dim in self.node.groupings]
        attrs = described(old, spec, new.dtype)
        if operand is not None:
            attrs = with_operand_units(attrs, spec, old.attrs, operand.attrs)
        attrs = self._grid.corrected(recorded(attrs, spec, over, self._gone, self._grid.area))
        variable = xr.Variable(new.dims, new.data, attrs, result_encoding(old, new.dtype))
        relink(variable, named_variables(self.node.obj), self.names, self._grid)
        if self._gone.intersection(self._grid.area):
            # CF wants both horizontal coordinates of a variable that names a grid mapping.
            set_link(variable, "grid_mapping", [])
        return variable

    def filled(self, statistics: Variables) -> Labelled:
        """Assemble a query's result from its coordinates and the computed variables ``statistics``.

        ``statistics`` has one variable for each of the input's, under that one's name. The result
        is a DataArray or a Dataset, as the input is.
        """
        if isinstance(self.node.obj, xr.Dataset):
            return self.dataset({name: {name: each} for name, each in statistics.items()})
        ((name, variable),) = statistics.items()
        result = xr.DataArray(variable, self._coordinates())
        result.name, result.encoding = name, variable.encoding
        return self._on_targets(result)

    def dataset(self, statistics: Mapping[Hashable, Variables]) -> xr.Dataset:
        """Assemble a query's result as a Dataset, with several results for each input variable.

        ``statistics`` maps the name of each input variable to its results, by their own names.
        Variables that the query does not touch are kept.
        """
        obj, variables = self.node.obj, Variables()
        for name in data_variables(obj):
            kept = {name: self._passed_through(self.others[name])} if name in self.others else {}
            variables |= kept or statistics.get(name, {})
        # A variable that lacks some of the queried dimensions has smaller groups to sort.
        ranks = {name: v.sizes["rank"] for name, v in variables.items() if "rank" in v.dims}
        for name, length in ranks.items():
            if lacking := max(ranks.values()) - length:
                variables[name] = variables[name].pad(rank=(0, lacking))
        result = self._on_targets(xr.Dataset(variables, self._coordinates()))
        if isinstance(obj, xr.DataArray):
            return result
        result.attrs = self._grid.corrected(obj.attrs)
        lost = obj.variables.keys() - result.variables.keys()
        for variable in result.variables.values():
            unlink_bounds(variable, lost)
            drop_broken_formula(variable, lost)
        if unlimited := set(obj.encoding.get("unlimited_dims", ())) & set(result.sizes):
            result.encoding["unlimited_dims"] = unlimited
        return result

    def _on_targets(self, result: SameKind) -> SameKind:
        """Return ``result`` with the bounds and grid mapping of any `Weights`' target grid."""
        for weights in self._targets:
            result = on_target(result, weights, self._grid.area)
        return result

    def _passed_through(self, variable: xr.Variable) -> xr.Variable:
        """Return a shallow copy of a coordinate or an unreduced variable, to put in the result.

        A scalar may be a grid mapping, so its attributes are corrected for the new grid.
        """
        variable = variable.copy(deep=False)
        if not variable.ndim:
            variable.attrs = self._grid.corrected(variable.attrs)
        if "grid_mapping_name" in variable.attrs and self._gone.intersection(self._grid.area):
            variable.attrs.setdefault("long_name", "grid mapping of the input")
        return variable

    def _coordinates(self) -> xr.Coordinates:
        """Return the result's coordinates, reusing the input's indexes for unchanged ones."""
        old = self.node.obj.coords.variables
        fresh = xr.Coordinates({n: v for n, v in self.coords.items() if v is not old.get(n)})
        indexes = {n: i for n, i in self.node.obj.xindexes.items() if self.coords.get(n) is old[n]}
        copies = {n: self._passed_through(v) for n, v in {**self.coords, **fresh.variables}.items()}
        return xr.Coordinates(copies, indexes={**indexes, **fresh.xindexes})


def _rename_as_mean(labels: xr.Variable) -> None:
    """Change the attributes of averaged cell areas or volumes, in place, to call them means.

    They do not measure the new cells, so ``standard_name`` and ``cell_methods`` go, and
    ``long_name`` becomes "mean of the input's ...".
    """
    name = labels.attrs.pop("standard_name", "cell measure").replace("_", " ")
    labels.attrs["long_name"] = f"mean of the input's {labels.attrs.get('long_name', name)}"
    labels.attrs.pop("cell_methods", None)


def _extents(statistic: Statistic, known: Collection[Hashable]) -> dict[Hashable, object]:
    """Return each dimension that a statistic adds, with a value that sums up its length and labels.

    Two statistics can share such a dimension, as ``quantile``, only if those values are equal. A
    second array, such as weights, adds those of its dimensions that are not ``known``.
    """
    if (operand := statistic.operand) is not None:
        return {dim: operand[dim].values.tolist() for dim in operand.dims if dim not in known}
    lengths = dict(zip(statistic.new_dims, statistic.sizes, strict=False))
    labels = {each.dims[0]: each.values.tolist() for each in statistic.new_labels}
    return {
        dim: (statistic.name, statistic.q, statistic.edges, lengths.get(dim), labels.get(dim))
        for dim in statistic.new_dims
    }


def _new_labels(coords: Variables, groupings: Groupings) -> Variables:
    """Return the result's coordinates: those of the input, kept or computed for the groups.

    Those that cannot label the groups are left out, with a warning if they hold strings.
    """
    new: Variables = {}
    strings = []
    for name, old in coords.items():
        along = [g for g in touching(old, groupings) if g.coords != "kept"]
        if not along:
            new[name] = old
        elif old.dims == (name,) and along[0].coords == "dropped":
            if along[0].dimension == "kept" and along[0].labels:
                new[name] = _bin_labels(old, along[0].labels[name])
        elif is_text(old) and not isinstance(old.dtype, pd.DatetimeTZDtype):
            strings.append(name)
        elif all(grouping.coords != "dropped" for grouping in along):
            new[name] = relabelled(name, old, along)
    if strings:
        checks.warn(
            f"dropped from the result: {', '.join(map(repr, strings))}, since strings and other "
            "objects along a queried dimension cannot label its groups"
        )
    return new


def _bin_labels(old: xr.Variable, labels: xr.Variable) -> xr.Variable:
    """Return the time coordinate of a resampled result: its bins' ``labels``, with metadata.

    The attributes and the encoding come from the input's time coordinate ``old``.
    """
    zoned = isinstance(old.dtype, pd.DatetimeTZDtype)
    new = like(old, old.dims, pd.DatetimeIndex(labels.data) if zoned else labels.data)
    # A bin's label names its period, wherever the input's stamps lay in theirs.
    new.attrs.pop(STAMP_POSITION, None)
    new.encoding |= {MIDDLES: None, **labels.encoding}
    return new
