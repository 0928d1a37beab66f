"""Finds where an xarray object lies on the Earth: its horizontal coordinates and their system.

A grid is *rectilinear* if it has one 1-d coordinate for its rows and another for its columns.
"""

from collections.abc import Hashable
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xarray as xr
from scipy import sparse

from dask_sidr import checks
from dask_sidr.errors import SidrImportError, SidrTypeError, SidrValueError
from dask_sidr.inspection import EAST, bounds_of, bounds_owners, grid_mappings, load_here
from dask_sidr.space.axes import GridAxis, axis_of

if TYPE_CHECKING:
    from pyproj import CRS

Names = tuple[Hashable, Hashable]

# The names, standard names and units that mark the coordinates of rows and of columns.
_GEOGRAPHIC = (
    {"lat", "latitude", "nav_lat", "degrees_north", "degree_north", "degrees_n", "degree_n"},
    {"lon", "longitude", "nav_lon", *EAST},
)
_ROTATED = ({"rlat", "grid_latitude"}, {"rlon", "grid_longitude"})
_PROJECTED = ({"y", "projection_y_coordinate"}, {"x", "projection_x_coordinate"})
_KILOMETRES = ("km", "kilometer", "kilometers", "kilometre", "kilometres")


class Parts(NamedTuple):
    """The arguments of `Weights`: a sparse matrix, and the coordinates of its input and output.

    A pair of matrices stands for their Kronecker product.
    """

    matrix: sparse.csr_array | tuple[sparse.csr_array, sparse.csr_array]
    over: xr.Dataset
    to: xr.Dataset


class Grid(NamedTuple):
    """A dataset's rectilinear grid, which has one 1-d coordinate for rows and one for columns.

    Its `axes` convert lengths in kilometres to metres.
    """

    dataset: xr.Dataset
    # The coordinates of the rows and of the columns.
    names: Names
    # Whether those are true latitudes and longitudes.
    geographic: bool
    # Whether they are angles, about the true pole or a rotated one.
    spherical: bool

    @property
    def dims(self) -> tuple[Hashable, ...]:
        """Return the names of the grid's y (row) and x (column) dimensions."""
        return tuple(self.dataset[name].dims[0] for name in self.names)

    @property
    def mapping(self) -> dict:
        """Return the attributes of the grid's CF grid mapping, or an empty dict if it has none."""
        return next((dict(self.dataset[name].attrs) for name in grid_mappings(self.dataset)), {})

    def axes(self) -> tuple[GridAxis, GridAxis]:
        """Return the centres and edges of the grid's cells along y (rows) and along x (columns).

        Kilometres are converted to metres.
        """
        kinds = ("latitude", "longitude") if self.spherical else ("length", "length")
        bounds, found = bounds_of(self.dataset), []
        for name, kind in zip(self.names, kinds, strict=True):
            coordinate = self.dataset.variables[name]
            pairs = [self.dataset.variables[each] for each in bounds.get(name, ())]
            unit = _unit(coordinate)
            edges = unit * _floats(pairs[0].transpose(*coordinate.dims, ...)) if pairs else None
            found.append(axis_of(name, kind, unit * _floats(coordinate), edges))
        return found[0], found[1]

    def crs(self) -> "CRS":
        """Return the grid's coordinate reference system, or raise if nothing tells it."""
        pyproj, mapping = optional("pyproj"), self.mapping
        if self.geographic and not mapping.keys() & {"crs_wkt", "spatial_ref"}:
            return pyproj.CRS(4326)
        try:
            crs = pyproj.CRS.from_cf(mapping)
        except (pyproj.exceptions.CRSError, KeyError) as error:
            raise SidrValueError(
                f"the grid of {checks.listed(self.names)} has no usable grid mapping ({error}); "
                "pass the Dataset that holds it, or use a weights file."
            ) from error
        offset = mapping.get("false_easting") or mapping.get("false_northing")
        if _unit(self.dataset.variables[self.names[0]]) != 1 and (
            offset or crs.axis_info[0].unit_conversion_factor != 1
        ):
            raise SidrValueError(
                "the grid is in kilometres, and its grid mapping has a false origin or a unit of "
                "its own; convert both to metres."
            )
        return crs


def optional(name: str) -> ModuleType:
    """Import and return a module that needs the ``polygons`` extra, or say how to install that."""
    try:
        return import_module(name)
    except ImportError as error:
        raise SidrImportError(
            f"polygons and map projections need {error.name}; run: "
            "pip install 'dask-sidr[polygons]'"
        ) from error


def as_dataset(obj: object, role: str) -> xr.Dataset:
    """Return a Dataset as it is, or a DataArray wrapped in one, and raise for anything else.

    ``role`` is the argument's name in that error, such as "source".
    """
    if isinstance(obj, xr.DataArray):
        return obj.to_dataset(name="<values>")
    if not isinstance(obj, xr.Dataset):
        raise SidrTypeError(f"{role} must be a Dataset or a DataArray, not {checks.shown(obj)}.")
    return obj


def rectilinear(dataset: xr.Dataset) -> Grid | None:
    """Return the dataset's rectilinear grid, or None if it has none."""
    for words in _ROTATED, _GEOGRAPHIC, _PROJECTED:
        names = _marked(dataset, words, ndim=1)
        if names and dataset[names[0]].dims != dataset[names[1]].dims:
            grid = Grid(dataset, names, words is _GEOGRAPHIC, words is not _PROJECTED)
            system = str(grid.mapping.get("grid_mapping_name"))
            if system.endswith("latitude_longitude"):
                return Grid(dataset, names, words is not _ROTATED and system[0] == "l", True)
            # The x and y of a curvilinear grid only number its cells.
            return grid if grid.spherical or grid.mapping or not geographic_names(dataset) else None
    return None


def source_grid(source: object) -> Grid:
    """Return the rectilinear grid of a Dataset or DataArray, or raise if it has none."""
    dataset = as_dataset(source, "source")
    if (grid := rectilinear(dataset)) is None:
        raise SidrValueError(
            "the source needs 1-d coordinates of latitude and longitude, or of y and x with "
            f"their grid mapping, and it has {checks.listed(dataset.coords)}; for any other grid, "
            "make a weights file with CDO, NCO or ESMF, and pass it to Weights.open."
        )
    return grid


def geographic_names(dataset: xr.Dataset) -> Names | None:
    """Return the names of a dataset's latitude and longitude variables, or None if one is absent.

    They may have any shape. Those about a rotated pole do not count.
    """
    return _marked(dataset, _GEOGRAPHIC)


def places(dataset: xr.Dataset) -> tuple[xr.Variable, xr.Variable] | None:
    """Return the latitude and longitude of every cell in degrees, broadcast against each other.

    Return None if the dataset lacks either.
    """
    if (names := geographic_names(dataset)) is None:
        return None
    lat, lon = (dataset.variables[name] for name in names)
    sizes = {**lat.sizes, **lon.sizes}
    lat, lon = (xr.Variable(v.dims, degrees(v)).set_dims(sizes) for v in (lat, lon))
    return lat, lon


def degrees(angles: xr.Variable) -> np.ndarray:
    """Return angles in degrees, converting them if their units are radians."""
    values = _floats(angles)
    return np.degrees(values) if str(angles.attrs.get("units")).startswith("rad") else values


def labels_of(dataset: xr.Dataset, dims: tuple[Hashable, ...]) -> xr.Dataset:
    """Return a loaded Dataset of the coordinates along ``dims``, their bounds and the grid mapping.

    A dummy variable in it keeps the order and sizes of ``dims``.
    """
    known = [*dataset.coords, *(geographic_names(dataset) or ())]
    names = [name for name in known if set() < set(dataset[name].dims) <= set(dims)]
    bounds = bounds_of(dataset)
    names += [each for name in names for each in bounds.get(name, ())] + grid_mappings(dataset)[:1]
    # An xarray object keeps its dimensions in the order in which it meets them.
    shape = [dataset.sizes[dim] for dim in dims]
    cells = xr.Variable(dims, np.broadcast_to(False, shape))
    coords = {name: dataset.variables[name] for name in names}
    return xr.Dataset({"<cells>": cells}, coords).compute(scheduler="synchronous")


def _marked(
    dataset: xr.Dataset, words: tuple[set[str], set[str]], ndim: int | None = None
) -> Names | None:
    """Return the names of a dataset's y and x coordinates, or None if either is absent.

    ``words`` has, for each of the two, the names, standard names and units by which it is
    recognised. If ``ndim`` is given, only variables with so many dimensions count.
    """
    bounds = bounds_owners(dataset)
    found = []
    for marks, rotated in zip(words, _ROTATED, strict=True):
        ranked: dict[Hashable, tuple[bool, bool]] = {}
        for name, variable in dataset.variables.items():
            said = name, variable.attrs.get("standard_name"), variable.attrs.get("units")
            own = {str(word).lower() for word in said}
            fits = variable.dtype.kind in "iuf" and ndim in (None, variable.ndim)
            if fits and name not in bounds and own & marks and marks >= own & rotated:
                ranked[name] = name not in dataset.coords, str(name).lower() not in marks
        if not ranked:
            return None
        found.append(min(ranked, key=ranked.__getitem__))
    return found[0], found[1]


def _unit(coordinate: xr.Variable) -> int:
    """Return 1000 for a coordinate in kilometres, and otherwise 1."""
    return 1000 if str(coordinate.attrs.get("units")).lower() in _KILOMETRES else 1


def _floats(variable: xr.Variable) -> np.ndarray:
    """Return a coordinate's values in double precision."""
    return load_here(variable).astype("f8")
