"""Builds all of a result but its statistics: coordinates, bounds and untouched variables."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import pandas as pd
import xarray as xr

from dask_sidr import checks
from dask_sidr.errors import SidrValueError
from dask_sidr.inspection import Labelled, SameKind, bounds_owners, is_longitude, named_variables
from dask_sidr.labels.bounds import rebuilt
from dask_sidr.labels.coordinates import relabelled
from dask_sidr.labels.directions import directions
from dask_sidr.labels.georeferencing import GridChange
from dask_sidr.labels.metadata import like, unfilled
from dask_sidr.labels.references import drop_broken_formula, measures_of, relink, set_link, unlinked
from dask_sidr.labels.targets import on_target, target_coords
from dask_sidr.labels.variables import is_text
from dask_sidr.operators.statistic import Statistic
from dask_sidr.operators.table import OPERATORS
from dask_sidr.rules.intervals import MIDDLES, STAMP_POSITION
from dask_sidr.rules.rule import Groupings, touching
from dask_sidr.rules.weights import Weights

Variables = dict[Hashable, xr.Variable]


@dataclass(frozen=True, eq=False)
class Frame:
    """The coordinates and other variables of a result, among which its statistics are put."""

    # The query's input.
    obj: Labelled
    # The variables to compute statistics of.
    inputs: Variables
    # The result's coordinates, and its data variables that are not statistics.
    coords: Variables
    others: Variables
    # The result's dimensions.
    dims: frozenset[Hashable]
    # The names of the input's coordinates that are kept as they are, with their indexes.
    same: frozenset[Hashable]
    # How the result's grid differs from the input's.
    grid: GridChange
    # The weights whose grids the result lies on.
    targets: tuple[Weights, ...] = ()

    @classmethod
    def unchanged(cls, obj: Labelled, groupings: Groupings) -> Self:
        """Return the frame of a result that lies on the input's own grid, as an anomaly does."""
        inputs: Variables = {obj.name: obj.variable} if isinstance(obj, xr.DataArray) else {}
        others: Variables = {}
        if isinstance(obj, xr.Dataset):
            bounds = bounds_owners(obj)
            for name in obj.data_vars:
                variable = obj.variables[name]
                queried = touching(variable, groupings) and name not in bounds
                (inputs if queried else others)[name] = variable
        coords = dict(obj.coords.variables)
        widest = max((variable.dims for variable in inputs.values()), key=len, default=())
        same_grid = directions(obj, widest)
        return cls(obj, inputs, coords, others, frozenset(obj.sizes), frozenset(coords), same_grid)

    @classmethod
    def grouped(cls, obj: Labelled, groupings: Groupings) -> Self:
        """Return the frame of a result that has one position for each group.

        Its coordinates and bounds are computed for the groups, or dropped where they cannot be.
        """
        old = cls.unchanged(obj, groupings)
        owners = bounds_owners(obj)
        new = _new_labels({n: v for n, v in old.coords.items() if n not in owners}, groupings)
        for measure in measures_of(old.inputs.values()) & new.keys():
            if new[measure] is not old.coords[measure]:
                _rename_as_mean(new[measure])
        for name, owner in owners.items():
            bounds = obj[name].variable
            along = touching(bounds, groupings)
            if not along:
                new[name] = bounds
            elif owner in new or owner in old.inputs:
                circular = owner in new and new[owner].ndim == 1 and is_longitude(owner, new[owner])
                longitudes = (old.coords[owner], new[owner]) if circular else ()
                edges = rebuilt(bounds, along[0], longitudes)
                new |= {} if edges is None else {name: edges}
        dropped = owners.keys() - new.keys()
        changed = {d: g.spacing for d, g in groupings.items() if g.coords != "kept"}
        frame = cls(
            obj,
            {name: unlinked(variable, dropped) for name, variable in old.inputs.items()},
            {name: unlinked(new[name], dropped) for name in old.coords if name in new},
            {n: new.get(n, v) for n, v in old.others.items() if n not in dropped},
            old.dims - {g.dim for g in groupings.values() if g.dimension != "kept"},
            frozenset(name for name in old.coords if new.get(name) is old.coords[name]),
            old.grid._replace(changed=changed),
        )
        for grouping in groupings.values():
            if grouping.dimension == "replaced":
                frame = frame._adding(grouping.labels, grouping.labels)
        targets = tuple(dict.fromkeys(g.weights for g in groupings.values() if g.weights))
        for weights in targets:
            frame = frame._adding(weights.sizes, target_coords(weights))
        return replace(frame, targets=targets)

    @property
    def names(self) -> set[Hashable]:
        """Return the names of the result's coordinates and of the variables that pass through."""
        return {*self.coords, *self.others}

    @property
    def gone(self) -> set[Hashable]:
        """Return the names of the input's dimensions and coordinates that the result lacks."""
        return {*self.obj.sizes, *self.obj.coords} - self.dims - self.coords.keys()

    @property
    def _drops_horizontal_dim(self) -> bool:
        """Return whether the result lacks one of the input's two horizontal dimensions."""
        return not self.gone.isdisjoint(self.grid.area)

    def extended(self, statistics: Sequence[Statistic]) -> Self:
        """Return the frame with the dimensions and coordinates that these statistics add.

        Examples are ``quantile``, the bins of a histogram, and a dimension that only the weights
        have.
        """
        dims: dict[Hashable, Statistic] = {}
        coords: Variables = {}
        for statistic in statistics:
            for dim in statistic.new_dims:
                if _extent(dims.setdefault(dim, statistic), dim) != _extent(statistic, dim):
                    raise SidrValueError(
                        f"two statistics of agg give the dimension {dim!r} different labels or "
                        "lengths; give them the same, or ask for them in separate queries"
                    )
            coords |= OPERATORS[statistic.name].coords(statistic)
        frame = self._adding(dims, coords)
        for operand in (each.operand for each in statistics if each.operand is not None):
            known = {*self.obj.sizes, *(frame.dims - self.dims - dims.keys())}
            further = [dim for dim in operand.dims if dim not in known]
            frame = frame._adding(further, operand.coords.variables)
        return frame

    def _adding(self, dims: Iterable[Hashable], coords: Mapping[Hashable, xr.Variable]) -> Self:
        """Return the frame with new dimensions and coordinates; raise if a name is taken."""
        # A new coordinate replaces a scalar one of its name, such as an earlier quantile's.
        kept = {n: v for n, v in self.coords.items() if v.ndim or n not in {*dims, *coords}}
        taken = {*self.dims, *kept, *self.others}
        taken |= set(self.inputs) if isinstance(self.obj, xr.Dataset) else set()
        for dim in dims:
            if dim in taken:
                raise SidrValueError(
                    f"the result needs a new dimension {dim!r}, but that name is taken; "
                    f"call rename({{{dim!r}: ...}}) on the input first"
                )
        added = {name: self._named(name, new) for name, new in coords.items() if name not in taken}
        same = self.same & kept.keys()
        return replace(self, coords=kept | added, dims=self.dims | {*dims}, same=same)

    def _named(self, name: Hashable, labels: xr.Variable) -> xr.Variable:
        """Return a copy of a new coordinate, with a ``long_name`` if the input's data have names.

        CF wants a name on every variable, and no ``_FillValue`` on a coordinate.
        """
        labels = unfilled(labels.copy(deep=False))
        if any(old.attrs.keys() & {"long_name", "standard_name"} for old in self.inputs.values()):
            labels.attrs.setdefault("long_name", str(name))
        return labels

    def array(self, variable: xr.Variable) -> xr.DataArray:
        """Return the statistic of a DataArray as a DataArray with the result's coordinates."""
        assert isinstance(self.obj, xr.DataArray)
        variable = self._statistic(variable)
        result = xr.DataArray(variable, self._coordinates(), name=self.obj.name)
        result.name, result.encoding = self.obj.name, variable.encoding
        return self._on_targets(result)

    def dataset(self, results: Mapping[Hashable, Variables]) -> xr.Dataset:
        """Return the result as a Dataset, in which each input variable gives way to its results.

        ``results`` maps the name of each input variable to its statistics, by their own names.
        """
        results = {
            source: {name: self._statistic(variable) for name, variable in new.items()}
            for source, new in results.items()
        }
        if isinstance(self.obj, xr.DataArray):
            return self._on_targets(xr.Dataset(results[self.obj.name], self._coordinates()))
        variables: Variables = {}
        for name in self.obj.data_vars:
            kept = {name: self._passed_through(self.others[name])} if name in self.others else {}
            variables |= kept or results.get(name, {})
        attrs = self.grid.corrected(self.obj.attrs)
        result = xr.Dataset(variables, self._coordinates(), attrs)
        for variable in result.variables.values():
            drop_broken_formula(variable, self.obj.variables.keys() - result.variables.keys())
        if unlimited := set(self.obj.encoding.get("unlimited_dims", ())) & set(result.sizes):
            result.encoding["unlimited_dims"] = unlimited
        return self._on_targets(result)

    def _on_targets(self, result: SameKind) -> SameKind:
        """Return the result with the bounds and grid mappings of the grids that weights lead to."""
        for weights in self.targets:
            result = on_target(result, weights, self.grid.area)
        return result

    def _statistic(self, variable: xr.Variable) -> xr.Variable:
        """Return a copy of a statistic, with its grid attributes and its CF links corrected."""
        variable = variable.copy(deep=False)
        variable.attrs = self.grid.corrected(variable.attrs)
        held = named_variables(self.obj)
        changed = self.grid.changed.keys()
        intact = {n for n in self.names & held.keys() if not changed & set(held[n].dims)}
        relink(variable, held.keys(), self.names, intact, self.grid)
        if self._drops_horizontal_dim:
            # CF wants both horizontal coordinates of a variable that names a grid mapping.
            set_link(variable, "grid_mapping", [])
        return variable

    def _passed_through(self, variable: xr.Variable) -> xr.Variable:
        """Return a copy of a variable that is no statistic, for the result.

        A scalar may be a grid mapping, so its attributes are corrected for the new grid.
        """
        variable = variable.copy(deep=False)
        if not variable.ndim:
            variable.attrs = self.grid.corrected(variable.attrs)
        if "grid_mapping_name" in variable.attrs and self._drops_horizontal_dim:
            variable.attrs.setdefault("long_name", "grid mapping of the input")
        return variable

    def _coordinates(self) -> xr.Coordinates:
        """Return the result's coordinates, reusing the input's indexes for unchanged ones."""
        indexes = {name: index for name, index in self.obj.xindexes.items() if name in self.same}
        fresh = xr.Coordinates({n: v for n, v in self.coords.items() if n not in self.same})
        variables = {name: fresh.variables.get(name, old) for name, old in self.coords.items()}
        copies = {name: self._passed_through(variable) for name, variable in variables.items()}
        return xr.Coordinates(copies, indexes={**indexes, **fresh.xindexes})


def _rename_as_mean(labels: xr.Variable) -> None:
    """Rename averaged cell areas or volumes in place, since they do not measure the new cells."""
    name = labels.attrs.pop("standard_name", "cell measure").replace("_", " ")
    labels.attrs["long_name"] = f"mean of the input's {labels.attrs.get('long_name', name)}"
    labels.attrs.pop("cell_methods", None)


def _extent(statistic: Statistic, dim: Hashable) -> object:
    """Return what two statistics must agree in to share the new dimension ``dim``."""
    lengths = dict(zip(statistic.new_dims, statistic.sizes, strict=False))
    labels = [each.values.tolist() for each in statistic.new_labels if each.dims == (dim,)]
    return statistic.name, statistic.q, statistic.edges, lengths.get(dim), labels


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
    """Return the ``labels`` of calendar bins, with the metadata of the input's times ``old``."""
    zoned = isinstance(old.dtype, pd.DatetimeTZDtype)
    new = like(old, old.dims, pd.DatetimeIndex(labels.data) if zoned else labels.data)
    # A bin's label names its period, wherever the input's stamps lay in theirs.
    new.attrs.pop(STAMP_POSITION, None)
    new.encoding |= {MIDDLES: None, **labels.encoding}
    return new
