"""A checked query, in named dimensions: what the front hands to the compiler."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import xarray as xr

from dask_sidr.operators.statistic import Statistic
from dask_sidr.planner.axes import Axis

Kind = Literal["tiles", "rolling", "ring", "bins", "cycle", "whole", "repeat"]


@dataclass(frozen=True, eq=False)
class Grouping:
    """One rule, resolved against one dimension.

    Attributes
    ----------
    labels
        The coordinate of calendar bins or a cycle, along the result's dimension. Other rules
        derive their labels from the input's.
    window_cells
        The length of a rolling window.
    stretch_to
        The length over which the result is stretched, to interpolate a leap day.
    """

    dim: Hashable
    kind: Kind
    axis: Axis
    labels: xr.Variable | None = None
    window_cells: int | None = None
    stretch_to: int | None = None

    @property
    def out_dim(self) -> Hashable:
        return self.dim if self.labels is None else self.labels.dims[0]


Groupings = Mapping[Hashable, Grouping]


@dataclass(frozen=True, eq=False)
class Request:
    """One statistic, with the dimensions and coordinates that it adds to the result."""

    statistic: Statistic
    new_dims: tuple[Hashable, ...] = ()
    coords: Mapping[Hashable, xr.Variable] = field(default_factory=dict)


def touching(variable: xr.Variable, groupings: Groupings) -> list[Grouping]:
    """The groupings of a variable's dimensions, in its own order."""
    return [groupings[dim] for dim in variable.dims if dim in groupings]
