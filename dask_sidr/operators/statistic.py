"""One call of an operator, with its arguments checked."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from dask_sidr.operators.group_names import GroupNames


@dataclass(frozen=True)
class Statistic:
    """An operator's name and options. Each operator reads only its own."""

    name: str
    skipna: bool = True
    min_count: int | None = None
    # Where groups have weights, the share of a group's weight that must be valid.
    min_valid: float = 0
    ddof: float = 0
    # One quantile, or a tuple of them, which adds a last axis.
    q: float | tuple[float, ...] | None = None
    method: str = "linear"
    # A histogram's bin edges.
    edges: tuple[float, ...] | None = None
    # The next four are ``apply``'s; ``sizes`` are the lengths of its new axes.
    # A weighted sum or mean reads ``dtype`` too.
    func: Callable | None = None
    sizes: tuple[int, ...] = ()
    vectorized: bool = False
    dtype: np.dtype | None = None
    # If ``func`` gets the groups of several arrays, the dtype of each.
    operand_dtypes: tuple[str, ...] = ()
    # The coordinates that ``apply`` adds, and the labels by which its errors name a group.
    new_labels: tuple[xr.Variable, ...] = field(default=(), compare=False)
    group_names: GroupNames | None = field(default=None, compare=False)
    # For ``reduce``: an object with ``partial``, ``combine``, ``finish`` and ``dtype``.
    mergeable: Any = None
    # What ``runs`` gives of the runs that have at least ``min_length`` cells.
    measure: str | None = None
    min_length: int = 1
    # Such runs are one if no more than this many cells lie between them.
    max_gap: int = 0
    # The positions at which time jumps. The groups are parted there, which an identity covers.
    jumps: tuple[int, ...] = field(default=(), compare=False)
    # The user's weights or second variable. An identity describes it as an array, like the input.
    operand: Any = field(default=None, compare=False)
    # The names of the axes that it adds. They change no value, so are no part of its identity.
    new_dims: tuple[Hashable, ...] = field(default=(), compare=False)
