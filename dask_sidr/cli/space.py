"""Makes the `Weights` of ``--regrid``, ``--weights``, ``--at``, and ``--by`` with polygons."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import xarray as xr

import dask_sidr as sidr
from dask_sidr import checks
from dask_sidr.cli.stations import read_stations
from dask_sidr.errors import SidrValueError
from dask_sidr.space.grids import optional
from dask_sidr.space.regridding import METHODS

# Makes weights for the grid of a query's input.
Weigher = Callable[[xr.Dataset], "sidr.Weights"]

_SHAPES = (".geojson", ".gpkg", ".shp", ".fgb", ".shp.zip")


def move(regrid: Sequence[str], weights: Sequence[str], at: Sequence[str]) -> Weigher:
    """Return a function that makes the weights from a Dataset's grid to another grid or stations.

    The arguments are the values of one query's ``--regrid``, ``--weights`` and ``--at``, and are
    not all empty.
    """
    if len(regrid) + len(at) > 1 or len(weights) > 1:
        raise SidrValueError(
            "a query takes one --regrid or --at, and one --weights; put --then between them."
        )
    target, method = None, ""
    for text in regrid or at:
        path, method = _with_method(text, "conservative" if regrid else "bilinear")
        target = sidr.open(path, decode_times=False) if regrid else read_stations(path)
        if weights and path != text:
            raise SidrValueError(f"--weights decides the method; leave out :{method}.")
    if weights:
        return partial(sidr.Weights.open, weights[0], target=target)
    return partial(sidr.Weights.regrid, target=target, method=method)


def polygons(name: str, text: str) -> Weigher | None:
    """Return a function that makes the weights of a Dataset's cells in the polygons of a file.

    ``name`` and ``text`` are the two sides of ``--by NAME=SHAPES:COLUMN``. Return None if that file
    is not one of polygons. Rows with the same label make one region, and rows without a label are
    left out.
    """
    path, _, column = (text, "", "") if _holds_shapes(text) else text.rpartition(":")
    if not _holds_shapes(path):
        return None
    errors = optional("pyogrio.errors")
    try:
        shapes = optional("geopandas").read_file(Path(path).resolve(strict=True))
    except (errors.DataSourceError, errors.DataLayerError) as error:
        raise SidrValueError(f"{path} cannot be read as polygons: {error}") from error
    known = [each for each in shapes.columns if each != "geometry"]
    if column not in known:
        raise SidrValueError(
            f"--by takes NAME=SHAPES:COLUMN, and {path} has no column {column!r}"
            f"{checks.suggestion(column, known)}; it has {checks.listed(known)}."
        )
    shapes = shapes.dropna(subset=column).set_index(column)[["geometry"]]
    if not shapes.index.is_unique:
        shapes["geometry"] = shapes.make_valid(method="structure")
        shapes = shapes.dissolve(level=0, sort=False)
    return partial(sidr.Weights.polygons, shapes=shapes, dim=name)


def _holds_shapes(path: str) -> bool:
    """Return whether a path names a file of polygons, such as a shapefile, by its ending.

    A .json file may hold references to chunks instead, so its start is searched for GeoJSON.
    """
    if path.lower().endswith(".json") and Path(path).is_file():
        with open(path, "rb") as file:
            return b'"Feature' in file.read(4096)
    return path.lower().endswith(_SHAPES)


def _with_method(text: str, default: str) -> tuple[str, str]:
    """Split ``FILE[:METHOD]`` into a path and a regridding method, which is ``default`` if absent.

    A colon that no plain word follows is part of the file's name.
    """
    path, _, word = text.rpartition(":")
    if not path or not word.isalpha() or Path(text).exists():
        return text, default
    return path, checks.choice("the method", word.lower(), METHODS)
