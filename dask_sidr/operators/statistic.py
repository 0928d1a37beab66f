"""One call of an operator, with its arguments checked."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Statistic:
    """An operator's name and options. Each operator reads only its own.

    Attributes
    ----------
    q
        One quantile, or a tuple of them, which adds a last axis.
    edges
        A histogram's.
    func, sizes, vectorized, dtype
        Those of ``apply``; ``sizes`` are the lengths of its new axes.
    mergeable
        For ``reduce``: an object with ``partial``, ``combine``, ``finish`` and ``dtype``.
    new_dims
        The names of the axes that it adds. They change no value, so are no part of its identity.
    """

    name: str
    skipna: bool = True
    min_count: int | None = None
    ddof: float = 0
    q: float | tuple[float, ...] | None = None
    method: str = "linear"
    edges: tuple[float, ...] | None = None
    func: Callable | None = None
    sizes: tuple[int, ...] = ()
    vectorized: bool = False
    dtype: Any = None
    mergeable: Any = None
    new_dims: tuple[Hashable, ...] = field(default=(), compare=False)
