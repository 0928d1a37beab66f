"""Defines the base class of rules, and the record of the groups that a rule makes of a dimension.

A rule is what a query gives a dimension, such as ``Tiles(4)`` or ``"MS"``. A group is the set of
input cells behind one output position.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr.inspection import Labelled
from dask_sidr.planner.axes import Axis
from dask_sidr.rules import calendars
from dask_sidr.rules.weights import Weights

Spacing = tuple[float, float]
"""Where a new grid starts, and how far apart its cells are, in cells of the old grid."""
Spelt = tuple[Callable[..., object], *tuple[str, ...]]
"""A function that makes a rule, followed by its first arguments as text."""


@dataclass(frozen=True, eq=False)
class CycleSteps:
    """The time steps of a cycle in order of time, with each one's group and its position."""

    times: pd.Index
    codes: np.ndarray
    positions: np.ndarray
    # How many steps on either side each one brings to its group.
    reach: int


@dataclass(frozen=True, eq=False)
class Grouping:
    """How one dimension is divided into groups, and how the result is labelled along it."""

    dim: Hashable
    axis: Axis
    # What becomes of the dimension. One that is replaced gives way to those of ``labels``, or
    # else of ``new_sizes``.
    dimension: Literal["kept", "dropped", "replaced"] = "kept"
    # What becomes of the coordinates along it.
    coords: Literal["kept", "averaged", "subdivided", "dropped"] = "dropped"
    # The coordinates that the rule itself makes, by their dimension. There are two if the groups
    # are a product, such as month by hour, and the second then varies faster.
    labels: Mapping[Hashable, xr.Variable] = field(default_factory=dict)
    # The further dimensions whose cells ``axis`` covers too, laid end to end after this one's.
    merged: tuple[Hashable, ...] = ()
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
    # For a cycle, its time steps. Windows make its groups overlap, so ``axis`` cannot give them.
    steps: CycleSteps | None = None
    # The weights whose rows the groups are, if any.
    weights: Weights | None = None
    # The dimensions that the groups form, where the rule makes no ``labels`` for them.
    new_sizes: Mapping[Hashable, int] = field(default_factory=dict)

    @property
    def out_dim(self) -> Hashable:
        """Return the name of the result's dimension along which the groups lie."""
        return next(iter(self.new_sizes or self.labels), self.dim)

    @property
    def dims(self) -> tuple[Hashable, ...]:
        """Return the input's dimensions that are grouped: one, or several flattened together."""
        return self.dim, *self.merged

    def owners(self) -> np.ndarray:
        """Return the number of the group that each cell belongs to, or -1 if there is none.

        In a climatology with a window, where groups overlap, a step counts only for its own date.
        """
        owners = np.full(self.axis.n_in, -1)
        if self.steps:
            owners[self.steps.positions] = self.steps.codes
        else:
            groups = self.axis.groups(0, self.axis.n_out)
            owners[groups.members()] = np.repeat(groups.outputs, groups.sizes)
        return owners

    def among(self, cells: np.ndarray) -> Axis:
        """Return each group's ranges of positions in an input that is cut down to ``cells``.

        ``cells`` holds ascending positions, such as those of an anomaly's reference period. The
        ranges count within that selection.
        """
        steps, length, n_out = self.steps, len(cells), self.axis.n_out
        if steps is None:
            return calendars.members(length, n_out, self.owners()[cells], np.arange(length))
        kept = np.isin(steps.positions, cells)
        codes, places = steps.codes[kept], np.searchsorted(cells, steps.positions[kept])
        return calendars.members(length, n_out, codes, places, steps.reach, steps.times[kept])


Groupings = Mapping[Hashable, Grouping]


class Rule:
    """The base class of rules. Its members begin with an underscore, to hide them from users."""

    # The rule's names after ``--over DIM=``, and its lines in the command line's help.
    _words: ClassVar[tuple[str, ...]] = ()
    _usage: ClassVar[tuple[tuple[str, str], ...]] = ()

    def _grouping(self, obj: Labelled, dim: Hashable, boundary: str) -> Grouping:
        """Return the groups that this rule makes of the dimension ``dim`` of ``obj``.

        ``boundary`` is the query's choice for tiles that cross an end: "exact", "trim" or "pad".
        """
        raise NotImplementedError

    @classmethod
    def _spelt(cls, word: str) -> Spelt | None:
        """Parse ``word`` of the command line's ``--over DIM=word``, if it names this kind of rule.

        Return a function that makes the rule followed by its first arguments as text, or else None.
        """
        return (cls,) if word in cls._words else None

    def _spelling(self, boundary: str) -> str:
        """Return text that identifies this way of grouping, whatever the length of the dimension.

        Users' Zarr outputs hold its hash in order to be resumed, so it must not change. The
        boundaries "exact" and "trim" give the same tiles, and so the same text.
        """
        return f"{sorted(vars(self).items())} {boundary == 'pad'}"

    def _store(self, **checked: object) -> None:
        """Set fields of this frozen dataclass to their checked values, while it is being made."""
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def flat_dims(dims: Iterable[Hashable], groupings: Iterable[Grouping]) -> list[Hashable]:
    """Return the ``dims`` that remain once jointly grouped ones are flattened into their first."""
    inner = {dim for grouping in groupings for dim in grouping.merged}
    return [dim for dim in dims if dim not in inner]


def result_dims(dims: Iterable[Hashable], groupings: Groupings) -> list[Hashable]:
    """Return the dimensions that an array with ``dims`` has after its groups are reduced.

    A grouped dimension may be kept, renamed or dropped. Of several that are grouped jointly,
    ``dims`` must have only the first.
    """
    kept = [dim for dim in dims if dim not in groupings or groupings[dim].dimension != "dropped"]
    return [groupings[dim].out_dim if dim in groupings else dim for dim in kept]


def touching(variable: xr.Variable, groupings: Groupings) -> list[Grouping]:
    """Return how each grouped dimension of ``variable`` is divided, in the variable's order."""
    return [groupings[dim] for dim in variable.dims if dim in groupings]
