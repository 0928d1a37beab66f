"""``Weights``: the rule that says how much of each cell goes into each new position."""

import math
import os
from collections.abc import Hashable, Sequence
from typing import Self, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from scipy import sparse

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.inspection import Labelled, bounds_owners, grid_mappings, named_variables
from dask_sidr.space.grids import Parts, optional
from dask_sidr.space.regridding import regridding
from dask_sidr.space.weight_files import from_file

Matrix: TypeAlias = sparse.sparray | sparse.spmatrix


class Weights:
    """A sparse matrix from the cells of some dimensions to new positions.

    It is passed to `query` in place of ``shape``, and combines with rules on other dimensions.
    ``mean``, ``sum``, ``var`` and ``std`` are weighted, over the valid cells. ``count``, ``min``,
    ``max`` and ``ptp`` take the cells of non-zero weight, and other operators are refused. A
    position with no valid cell is NaN.

    Parameters
    ----------
    matrix : SciPy sparse matrix, or a list of them
        Positions x cells, both in row-major order. A list has one matrix from each old dimension to
        the new one in the same place, and stands for their Kronecker product.
    over : sequence of str, DataArray or Dataset
        The input's dimensions. An xarray object gives their coordinates too. An input is then
        matched by those, and refused if it lies on another grid.
    to : DataArray or Dataset
        Has the new dimensions, with their coordinates, bounds and grid mapping.
    min_valid : float, default 0.0
        The share of a position's weight that must be valid.
    """

    def __init__(
        self,
        matrix: Matrix | Sequence[Matrix],
        over: Hashable | Sequence[Hashable] | Labelled,
        to: Labelled,
        min_valid: float = 0.0,
    ) -> None:
        """Check and copy a sparse matrix that maps the cells of ``over`` to the grid ``to``.

        Its rows are the new positions, and its columns the cells. ``min_valid`` is the share of a
        position's weight that must lie on valid cells for it to get a value.
        """
        given = matrix if isinstance(matrix, list | tuple) else [matrix]
        self.factors = tuple(map(_checked, given))
        self.min_valid = float(checks.number("min_valid", min_valid))
        if not 0 <= self.min_valid <= 1:
            raise SidrValueError(f"min_valid is a share between 0 and 1, not {min_valid}")
        if not isinstance(to, Labelled):
            raise SidrTypeError(
                f"to must be a DataArray or Dataset with the new dimensions, not {checks.shown(to)}"
            )
        self.sizes, self.to = _grid(to)
        self.source: xr.DataArray | None = None
        if isinstance(over, Labelled):
            sizes, grid = _grid(over)
            self._check_lengths(1, sizes, "over")
            coords = {n: c.variable for n, c in grid.coords.items() if {*c.dims} <= sizes.keys()}
            cells = np.broadcast_to(False, tuple(sizes.values()))
            self.source, over = xr.DataArray(cells, coords, list(sizes)), list(sizes)
        self.over = tuple(over) if isinstance(over, list | tuple) else (over,)
        if not self.over or len({*self.over}) < len(self.over):
            raise SidrValueError(f"over must name each dimension once, not {checks.shown(over)}")
        self._check_lengths(0, self.sizes, "to")

    @classmethod
    def regrid(
        cls,
        source: Labelled,
        target: Labelled | pd.DataFrame,
        method: str = "conservative",
        min_valid: float = 0.0,
    ) -> Self:
        """Return the weights from a rectilinear grid to another grid, or to points.

        A target outside the source gets no weight, and so is NaN.

        Parameters
        ----------
        source : Dataset or DataArray
            Has 1-d latitudes and longitudes, or y and x. Cell bounds and a grid mapping are used
            if it holds them. Without bounds, cells meet halfway between their centres.
        target : Dataset, DataArray or DataFrame
            Another such grid. For "bilinear" and "nearest" it may have latitudes and longitudes
            of any shape, as stations and curvilinear grids do.
        method : {"conservative", "bilinear", "nearest"}, default "conservative"
        min_valid : float, default 0.0
            The share of a position's weight that must be valid.
        """
        return cls(*regridding(source, target, method), min_valid)

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        source: Labelled,
        target: Labelled | None = None,
        min_valid: float = 0.0,
    ) -> Self:
        """Return the weights in a file of ESMF, xESMF, CDO or NCO. One for other grids is refused.

        Parameters
        ----------
        path : path or URL
        source : Dataset or DataArray
            The grid that the weights were made from, of any kind.
        target : Dataset or DataArray, optional
            The grid that they were made for. By default it is read from the file, which xESMF's
            files do not allow.
        min_valid : float, default 0.0
            The share of a position's weight that must be valid.
        """
        return cls(*from_file(path, source, target), min_valid)

    @classmethod
    def polygons(
        cls,
        source: Labelled,
        shapes: pd.DataFrame | pd.Series,
        min_valid: float = 0.0,
        *,
        dim: str = "region",
    ) -> Self:
        """Return each cell's area inside each polygon, in square metres.

        This needs the ``polygons`` extra.

        Parameters
        ----------
        source : Dataset or DataArray
            A rectilinear grid, as for `regrid`.
        shapes : GeoDataFrame or GeoSeries
            Polygons, which may overlap. They are converted from their coordinate reference system
            to the grid's. If they have none, they are taken to be in the grid's coordinates.
        min_valid : float, default 0.0
            The share of a polygon's weight that must be valid.
        dim : str, default "region"
            The new dimension, which is labelled by the index of ``shapes``.
        """
        parts: Parts = optional("dask_sidr.space.polygons").covering(source, shapes, dim)
        return cls(*parts, min_valid)

    def __repr__(self) -> str:
        """Return the old and new dimensions, and the number of non-zero weights."""
        new = ", ".join(f"{dim}: {n}" for dim, n in self.sizes.items())
        count = math.prod(factor.nnz for factor in self.factors)
        return f"<dask_sidr.Weights from {checks.listed(self.over)} to ({new}), {count:,} non-zero>"

    def _check_lengths(self, side: int, sizes: dict[Hashable, int], what: str) -> None:
        """Raise unless the matrices have a row (``side`` 0) or column (1) per cell of ``sizes``.

        ``what`` names the argument that has these sizes, for the error.
        """
        found = [factor.shape[side] for factor in self.factors]
        due = list(sizes.values()) if len(found) > 1 else [math.prod(sizes.values())]
        if found != due or not sizes:
            raise SidrValueError(
                f"the weights have {' x '.join(map(str, found))} {('rows', 'columns')[side]}, but "
                f"{what} has the sizes {sizes}; use weights that were made for this grid"
            )


def _checked(matrix: Matrix) -> sparse.csr_array:
    """Return a float64 CSR copy of a matrix, with sorted columns and no zeros or duplicates.

    Raise unless it is a SciPy sparse matrix of finite real numbers.
    """
    if not sparse.issparse(matrix) or matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise SidrTypeError(
            f"matrix must be a SciPy sparse matrix of real numbers, not {checks.shown(matrix)}; "
            "convert an array with scipy.sparse.csr_array"
        )
    rows = sparse.csr_array(matrix.astype(np.float64))
    rows.sum_duplicates()
    rows.eliminate_zeros()
    if not np.isfinite(rows.data).all():
        raise SidrValueError("weights cannot be missing or infinite; set those to 0")
    return rows


def _grid(obj: Labelled) -> tuple[dict[Hashable, int], xr.Dataset]:
    """Return the sizes of an object's dimensions in order, and the variables that describe them.

    Those are its coordinates, their bounds and its grid mapping. The dimensions are in the order of
    its widest other variable, and exclude the one along which bounds list their vertices.
    """
    held = named_variables(obj)
    bounds = bounds_owners(obj)
    plain = [obj.variable] if isinstance(obj, xr.DataArray) else []
    plain += [variable for name, variable in held.items() if name not in bounds]
    widest_first = sorted(plain, key=lambda each: -each.ndim)
    sizes = {dim: n for each in widest_first for dim, n in each.sizes.items()}
    coords = {n: v for n, v in obj.coords.variables.items() if v.ndim}
    describing = {*bounds, *grid_mappings(obj)}
    coords |= {name: v for name, v in held.items() if name in describing}
    grid = xr.Dataset(coords=coords).copy(deep=True)
    return sizes, grid.reset_coords([name for name in coords if name not in obj.coords])
