"""Holds a DataArray or Dataset with its groups, and says which variables an operator works on."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError
from dask_sidr.inspection import Labelled, bounds_owners, data_variables
from dask_sidr.labels.variables import is_text
from dask_sidr.operators.table import OPERATORS
from dask_sidr.planner.budget import Budget
from dask_sidr.rules.rule import Groupings, touching

Variables = dict[Hashable, xr.Variable]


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
    # The node's place in its DataTree, or "" if the query is not of a tree.
    path: str

    @cached_property
    def inputs(self) -> Variables:
        """Return the variables that an operator would be applied to, by name.

        Of a Dataset, those are the data variables along a queried dimension, other than bounds.
        """
        variables = data_variables(self.obj)
        if isinstance(self.obj, xr.DataArray):
            return variables
        bounds = bounds_owners(self.obj)
        return {
            n: v for n, v in variables.items() if touching(v, self.groupings) and n not in bounds
        }

    def usable(self, operators: Collection[str]) -> Variables:
        """Return, by name, the queried variables whose dtype all the named operators can take.

        Warn about the others, or raise an error if no variable is left.
        """
        faults = {
            name: self._obstacle(variable, operators) for name, variable in self.inputs.items()
        }
        report = "; ".join(
            f"{'the array' if name is None else repr(name)} {fault}"
            for name, fault in faults.items()
            if fault
        )
        if report and all(faults.values()):
            raise SidrTypeError(f"{report}; choose another operator or variable")
        if report:
            checks.warn(f"dropped from the result: {report}")
        return {name: variable for name, variable in self.inputs.items() if not faults[name]}

    def _obstacle(self, variable: xr.Variable, operators: Collection[str]) -> str | None:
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
