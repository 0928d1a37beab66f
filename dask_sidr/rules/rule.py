"""What every rule provides, and the groups that it makes of one dimension."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr.inspection import Labelled
from dask_sidr.planner.axes import Axis
from dask_sidr.rules import calendars

Spacing = tuple[float, float]
"""Where a new grid starts, and how far apart its cells are, in cells of the old grid."""


@dataclass(frozen=True, eq=False)
class CycleSteps:
    """The steps of a cycle in order of time, each with its own group and its position."""

    times: pd.Index
    codes: np.ndarray
    positions: np.ndarray
    # How many steps on either side each one brings to its group.
    reach: int


@dataclass(frozen=True, eq=False)
class Grouping:
    """The groups of one dimension, and how the result is labelled along it."""

    dim: Hashable
    axis: Axis
    # What becomes of the dimension. One that is replaced gives way to that of ``labels``.
    dimension: Literal["kept", "dropped", "replaced"] = "kept"
    # What becomes of the coordinates along it, and the new one if the rule makes its own.
    coords: Literal["kept", "averaged", "subdivided", "dropped"] = "dropped"
    labels: xr.Variable | None = None
    # The further dimensions whose cells ``axis`` covers too, laid end to end after this one's.
    merged: tuple[Hashable, ...] = ()
    # Those of a second new dimension, if the groups are a product of two. It varies faster.
    inner_labels: xr.Variable | None = None
    # If groups are intervals, the order in which each lists its cells. Others lose their bounds.
    bounds: Literal["by position", "by value"] | None = None
    # With even spacing, a geotransform or a WCS is corrected. Without, it is dropped.
    spacing: Spacing | None = None
    # Words to add in parentheses to the entry in ``cell_methods``.
    remark: str = ""
    # The cells that a rolling window needs, from which the default of ``min_count`` follows.
    window_cells: int | None = None
    # Whether the rule asks to interpolate a leap day, and to what length if the dates have one.
    interpolates: bool = False
    stretch_to: int | None = None
    # Only a cycle has these.
    steps: CycleSteps | None = None

    @property
    def out_dim(self) -> Hashable:
        return self.dim if self.labels is None else self.labels.dims[0]

    @property
    def all_labels(self) -> dict[Hashable, xr.Variable]:
        """The labels that the rule makes, by dimension."""
        both = self.labels, self.inner_labels
        return {labels.dims[0]: labels for labels in both if labels is not None}

    @property
    def has_owners(self) -> bool:
        """Whether each cell has at most one group of its own."""
        return self.axis.disjoint or self.steps is not None

    def owners(self) -> np.ndarray:
        """Each cell's own group, or -1."""
        owners = np.full(self.axis.n_in, -1)
        if self.steps:
            owners[self.steps.positions] = self.steps.codes
        else:
            groups = self.axis.groups(0, self.axis.n_out)
            owners[groups.members()] = np.repeat(groups.outputs, groups.sizes)
        return owners

    def among(self, cells: np.ndarray) -> Axis:
        """The same groups, of the cells at these ascending positions alone."""
        steps, length, n_out = self.steps, len(cells), self.axis.n_out
        if steps is None:
            return calendars.members(length, n_out, self.owners()[cells], np.arange(length))
        kept = np.isin(steps.positions, cells)
        codes, places = steps.codes[kept], np.searchsorted(cells, steps.positions[kept])
        return calendars.members(length, n_out, codes, places, steps.reach, steps.times[kept])


Groupings = Mapping[Hashable, Grouping]


class Rule:
    """A way to group a dimension. Members are private, since users see the subclasses."""

    # Its names after ``--over DIM=``, and its lines in the command line's help.
    _words: ClassVar[tuple[str, ...]] = ()
    _usage: ClassVar[tuple[tuple[str, str], ...]] = ()

    def _grouping(self, obj: Labelled, dim: Hashable, boundary: str) -> Grouping:
        raise NotImplementedError

    @classmethod
    def _spelt(cls, word: str) -> tuple[Any, ...] | None:
        """If ``--over DIM=word`` means this rule: what makes it, then first arguments as text."""
        return (cls,) if word in cls._words else None

    def _spelling(self, boundary: str) -> str:
        """Stores hold its hash. Under "exact", tiles are those of "trim"."""
        return f"{sorted(vars(self).items())} {boundary == 'pad'}"

    def _store(self, **checked: object) -> None:
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def touching(variable: xr.Variable, groupings: Groupings) -> list[Grouping]:
    """The groupings of a variable's dimensions, in its own order."""
    return [groupings[dim] for dim in variable.dims if dim in groupings]
