"""Name the dimensions of Zarr arrays that have none, from OME's metadata or by their numbers."""

import json
import posixpath
from collections.abc import Mapping
from dataclasses import replace

import zarr

from dask_sidr.compat.zarr import ArrayV3Metadata, get_bytes


def ome_levels(attrs: Mapping) -> dict[str, list[str]]:
    """Return the axis names of each resolution level of an OME-Zarr image, by path, finest first.

    ``attrs`` are a Zarr group's attributes; without OME metadata the result is empty. OME-Zarr 0.5
    keeps ``multiscales`` under ``ome``, and 0.3 lists axes by name alone.
    """
    try:
        return {
            posixpath.normpath(level["path"]): _axis_names(image)
            for image in attrs.get("ome", attrs)["multiscales"]
            for level in image["datasets"]
        }
    except (KeyError, TypeError):
        return {}


def _axis_names(image: Mapping) -> list[str]:
    """Return the names of the axes of an OME image. The first versions always had five."""
    return [axis if isinstance(axis, str) else axis["name"] for axis in image.get("axes", "tczyx")]


def stored_dims(array: zarr.Array) -> tuple[str | None, ...]:
    """Return the names of an array's dimensions as Zarr 3 or xarray stores them, if it has any."""
    names = getattr(array.metadata, "dimension_names", None)
    attributes: Mapping = array.metadata.attributes
    return tuple(names or attributes.get("_ARRAY_DIMENSIONS") or ())


def with_nczarr_dims(array: zarr.Array) -> zarr.Array:
    """Return a Zarr 2 array with the dimension names that NCZarr keeps in its ``.zarray``.

    An array that lacks those, or has xarray's names already, is returned as it is.
    """
    if array.metadata.zarr_format == 3 or "_ARRAY_DIMENSIONS" in array.attrs:
        return array
    stored = get_bytes(array.store, posixpath.join(array.path, ".zarray"), None)
    extension = {} if stored is None else json.loads(stored.tobytes()).get("_NCZARR_ARRAY", {})
    if (paths := extension.get("dimrefs")) is None:
        return array
    return with_dims(array, list(map(posixpath.basename, paths)), {})


def with_dims(array: zarr.Array, axes: list[str], sizes: dict[str, int]) -> zarr.Array:
    """Return the array with a name for each dimension. The store is not changed.

    A dimension without a name takes one from ``axes``, or is numbered. ``sizes`` has the length of
    each name given in this way, and a name with another length gets that length as a suffix.
    """
    dims = []
    known = stored_dims(array) if len(stored_dims(array)) == array.ndim else [None] * array.ndim
    for n, (name, length) in enumerate(zip(known, array.shape, strict=True)):
        name = name or (axes[n] if len(axes) == array.ndim else f"dim_{n}")
        clashes = not known[n] and sizes.setdefault(name, length) != length
        dims.append(f"{name}_{length}" if clashes else name)
    metadata = array.metadata
    if isinstance(metadata, ArrayV3Metadata):
        metadata = replace(metadata, dimension_names=tuple(dims))
    else:
        metadata = metadata.update_attributes({**metadata.attributes, "_ARRAY_DIMENSIONS": dims})
    return zarr.Array(zarr.AsyncArray(metadata, array.store_path))
