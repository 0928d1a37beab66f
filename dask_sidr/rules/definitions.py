"""The rules that a query can give a dimension. They are checked when they are made."""

from __future__ import annotations

from dataclasses import dataclass

from dask_sidr import checks
from dask_sidr.errors import SidrValueError


def _store(rule: object, **fields: object) -> None:
    for name, value in fields.items():
        object.__setattr__(rule, name, value)


@dataclass(frozen=True, init=False)
class Tiles:
    """Groups of ``size`` cells, of which the j-th starts at ``offset + j * stride``.

    A plain integer in a query stands for ``Tiles(size)``. Each tile is labelled with the mean of
    its cells' coordinates. The query's ``boundary`` says what happens to tiles that cross an end.

    Parameters
    ----------
    size : int
        Cells in a tile.
    stride : int, optional
        Cells from one tile's start to the next; ``size`` by default. Less makes tiles overlap,
        and more leaves gaps.
    offset : int, default 0
        Where the first tile starts. With ``boundary="pad"``, a negative one gives a short first
        tile.

    Examples
    --------
    >>> import numpy as np, xarray as xr, dask_sidr as sidr
    >>> cells = xr.DataArray(np.arange(8), dims="x")
    >>> sidr.query(cells, x=sidr.Tiles(4, stride=2)).mean().values
    array([1.5, 3.5, 5.5])
    """

    size: int
    stride: int
    offset: int

    def __init__(self, size: int, stride: int | None = None, offset: int = 0) -> None:
        _store(
            self,
            size=checks.whole("the tile size", size, least=1),
            stride=checks.whole("the tile stride", size if stride is None else stride, least=1),
            offset=checks.whole("the tile offset", offset),
        )


@dataclass(frozen=True)
class Rolling:
    """A window of ``size`` cells at every position, as xarray's ``rolling``.

    A window with fewer than ``size`` valid cells gives NaN, unless the reduction is given a lower
    ``min_count``.

    Parameters
    ----------
    size : int
        Cells in the window.
    center : bool, default False
        Centre the window on its position, where by default it ends there.
    wrap : bool, default False
        Join the ends of the dimension, as for longitude.

    Examples
    --------
    >>> import xarray as xr, dask_sidr as sidr
    >>> ring = xr.DataArray([1, 2, 3, 4], dims="lon")
    >>> sidr.query(ring, lon=sidr.Rolling(3, center=True, wrap=True)).sum().values
    array([7, 6, 9, 8])
    """

    size: int
    center: bool = False
    wrap: bool = False

    def __post_init__(self) -> None:
        _store(
            self,
            size=checks.whole("Rolling's size", self.size, least=1),
            center=checks.flag("Rolling's center", self.center),
            wrap=checks.flag("Rolling's wrap", self.wrap),
        )


@dataclass(frozen=True)
class Cycle:
    """One group for each value of a part of the date, as ``groupby("time.<part>")``.

    The dimension ``<part>`` takes the place of time.

    Parameters
    ----------
    part : {"dayofyear", "month", "season", "hour"}
    window : int, default 1
        Each member brings this odd number of steps, centred on it and cut off at the record's
        ends. A cell that is brought twice counts twice.
    leap : {"ordinal", "interpolate"}, default "ordinal"
        With "ordinal", day 366 holds the last day of each leap year. "interpolate" computes days
        1 to 365 and stretches them over 1 to 366 if the record has a day 366, as xclim's
        ``percentile_doy`` does.

    Examples
    --------
    >>> import numpy as np, xarray as xr, dask_sidr as sidr
    >>> months = xr.date_range("2000-01", periods=24, freq="MS")
    >>> series = xr.DataArray(np.arange(24), {"time": months})
    >>> sidr.query(series, time=sidr.Cycle("month")).mean().sel(month=1).values
    array(6.)
    """

    part: str
    window: int = 1
    leap: str = "ordinal"

    def __post_init__(self) -> None:
        parts = ("dayofyear", "month", "season", "hour")
        _store(
            self,
            part=checks.choice("Cycle's part", self.part, parts),
            window=checks.whole("Cycle's window", self.window, least=1),
            leap=checks.choice("Cycle's leap", self.leap, ("ordinal", "interpolate")),
        )
        if self.window % 2 == 0:
            raise SidrValueError(
                f"Cycle's window must be odd, to be centred on a step, not {self.window}; "
                f"pass {self.window - 1} or {self.window + 1}"
            )
        if self.leap == "interpolate" and self.part != "dayofyear":
            raise SidrValueError(
                f"leap='interpolate' applies to 'dayofyear' only, not {self.part!r}; leave it out"
            )


@dataclass(frozen=True)
class Repeat:
    """Up-sampling: every cell becomes ``n`` cells, whose labels subdivide its own evenly.

    Parameters
    ----------
    n : int
        Output positions for each cell.

    Examples
    --------
    >>> import xarray as xr, dask_sidr as sidr
    >>> coarse = xr.DataArray([1.0, 2.0], {"x": [10, 20]})
    >>> fine = sidr.query(coarse, x=sidr.Repeat(2)).mean()
    >>> fine.values, fine.x.values
    (array([1., 1., 2., 2.]), array([ 7.5, 12.5, 17.5, 22.5]))
    """

    n: int

    def __post_init__(self) -> None:
        _store(self, n=checks.whole("Repeat's n", self.n, least=1))
