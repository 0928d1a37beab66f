"""The record that holds all that the package knows about one operator."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
import xarray as xr

from dask_sidr.kernels.monoids import Monoid
from dask_sidr.operators import arguments
from dask_sidr.operators.reducer import Reducer, float_like
from dask_sidr.operators.statistic import Statistic


@dataclass(frozen=True, eq=False)
class OperatorSpec:
    """All that is known about one operator, such as ``mean``: a row of ``table.OPERATORS``."""

    name: str
    # For each set of NumPy's kinds that it takes, what computes it.
    reducers: Mapping[str, Callable[..., Reducer]]
    # Its name in words, with fields of the statistic in braces, and in CF's ``cell_methods``.
    phrase: str
    cell_method: str | None = None

    # Takes the user's arguments, and returns fields of a Statistic.
    check: Callable[..., arguments.Fields] = arguments.reduction
    # The further array that it takes, if any, and what computes it in place of ``reducers`` then.
    # "labels" is the coordinate of the queried dimension, which also stands in for "other".
    operand: Literal["weights", "other", "of", "labels"] | None = None
    with_operand: Mapping[str, Callable[..., Reducer]] = field(default_factory=dict)
    # What computes it if the groups have weights: a reducer that applies them, or one of its own
    # ``reducers`` if they make no difference. With None, it takes no such groups.
    with_matrix: Callable[..., Reducer] | None = None
    # Whether it follows the order of one dimension, and whether it takes leap="interpolate".
    ordered: bool = False
    interpolates: bool = True
    # Whether it takes neighbouring cells for consecutive times, and so must know where time jumps.
    consecutive: bool = False
    # Whether integers give the same result if they are first cast to float64.
    in_floats: bool = False
    # The fields of this record that differ for some arguments. ``as_called`` applies them.
    variant: Callable[[Statistic], arguments.Fields] = lambda statistic: {}
    # What follows its name in the command line's help. None keeps it off the command line.
    usage: str | None = ""

    # The type of the result, from that of the input, and the coordinates that it adds.
    dtype: Callable[[np.dtype], np.dtype] = float_like
    coords: Callable[[Statistic], dict[Hashable, xr.Variable]] = lambda statistic: {}
    # Whether each value stands for one input cell, and whether the result lists copies of some.
    per_cell: bool = False
    sparse: bool = False

    # For Algebraic. Cells pass through ``transform`` as float64, and are missing if it gives NaN.
    # They are folded into ``monoids``. ``value`` gets the count, then each monoid's arrays.
    transform: Callable[[np.ndarray], np.ndarray] | None = None
    monoids: tuple[Monoid, ...] = ()
    value: Callable[..., np.ndarray] = lambda n, first: first
    # The fewest valid cells that give a number, and the result of no cells if that is not NaN.
    least: int = 1
    empty: int | None = None
    # Whether integers are folded as integers, and whether ``value`` needs no new array.
    exact: bool = False
    in_place: bool = False

    # The power of the input's units that the result has: 0 for a pure number, None if unknown.
    power: int | None = 1
    # If not known from that, its units from the input's and the operand's, as a format.
    units: str | None = None
    # What becomes of a constant added to every cell, such as ``add_offset`` or a date's epoch.
    offset: Literal["kept", "cancels", "adds up"] = "cancels"
    # Whether CF lets the input's ``standard_name`` stand.
    named: bool = False
    # Whether each result is one of the input's values, so that flags keep their meanings.
    picks: bool = False

    @property
    def takes_min_count(self) -> bool:
        """Return whether the operator has a ``min_count`` argument."""
        return "min_count" in inspect.signature(self.check).parameters

    def takes(self, dtype: np.dtype, with_operand: bool = False) -> bool:
        """Return whether the operator accepts values of ``dtype``.

        ``with_operand`` asks about a call with a further array, such as weights or a second
        variable.
        """
        reducers = self.with_operand if with_operand or not self.reducers else self.reducers
        return dtype.kind in "".join(reducers)

    def as_called(self, statistic: Statistic, by_matrix: bool = False) -> Self:
        """Return this operator's description adapted to one call, for the result's attributes.

        The call's arguments, ``statistic``, are written into ``phrase``, and may change what is
        known of the units. ``by_matrix`` says that the groups have weights.
        """
        weighted = self.operand == "weights" and (by_matrix or statistic.operand is not None)
        # The weights of pairs are the imaginary part of their operand.
        is_complex = getattr(statistic.operand, "dtype", None) == np.complex128
        weighted = weighted or (self.operand == "other" and is_complex)
        phrase = "weighted " * weighted + self.phrase.format_map(vars(statistic))
        spec = replace(replace(self, phrase=phrase), **self.variant(statistic))
        # A total is multiplied by the units of its weights, which are not known.
        return spec.unrelated(None) if weighted and self.offset == "adds up" else spec

    def unrelated(self, power: int | None, picks: bool = False) -> Self:
        """Return a copy of this description for a result that is another quantity than the input.

        It keeps neither the input's standard name nor its offset. Its units are the input's to this
        ``power``, or unknown for None. ``picks`` says that each result is one of the input's
        values.
        """
        return replace(self, power=power, offset="cancels", named=False, picks=picks)
