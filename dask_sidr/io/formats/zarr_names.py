"""Name the dimensions of Zarr arrays that have none, from OME's metadata or by their numbers."""

import json
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import zarr

from dask_sidr.compat.zarr import get_bytes


def ome_levels(attrs: Mapping[str, Any]) -> dict[str, list[str]]:
    """The axes of each level that a group lists, by path, from the finest level on.

    OME-Zarr 0.5 keeps ``multiscales`` under ``ome``, and 0.3 lists axes by name alone.
    """
    try:
        return {
            posixpath.normpath(level["path"]): list(_axis_names(image))
            for image in attrs.get("ome", attrs)["multiscales"]
            for level in image["datasets"]
        }
    except (KeyError, TypeError):
        return {}


def _axis_names(image: Mapping[str, Any]) -> Iterator[str]:
    for axis in image.get("axes", "tczyx"):  # the first versions had these five, always
        yield axis if isinstance(axis, str) else axis["name"]


def stored_dims(array: zarr.Array) -> tuple[str | None, ...]:
    names = getattr(array.metadata, "dimension_names", None)
    return tuple(names or array.metadata.attributes.get("_ARRAY_DIMENSIONS") or ())  # type: ignore[arg-type]


def with_nczarr_dims(array: zarr.Array) -> zarr.Array:
    """Return the array with the names that the NetCDF library keeps in ``.zarray``, if it has."""
    if array.metadata.zarr_format == 3 or "_ARRAY_DIMENSIONS" in array.attrs:
        return array
    stored = get_bytes(array.store, posixpath.join(array.path, ".zarray"), None)
    extension = {} if stored is None else json.loads(stored.tobytes()).get("_NCZARR_ARRAY", {})
    if (paths := extension.get("dimrefs")) is None:
        return array
    return with_dims(array, list(map(posixpath.basename, paths)), {})


def with_dims(array: zarr.Array, axes: list[str], sizes: dict[str, int]) -> zarr.Array:
    """The array with a name for each dimension, in memory only. ``sizes`` gains those made up."""
    dims = []
    known = stored_dims(array) if len(stored_dims(array)) == array.ndim else [None] * array.ndim
    for n, (name, length) in enumerate(zip(known, array.shape, strict=True)):
        name = name or (axes[n] if len(axes) == array.ndim else f"dim_{n}")
        clashes = not known[n] and sizes.setdefault(name, length) != length
        dims.append(f"{name}_{length}" if clashes else name)
    metadata: Any = array.metadata
    if metadata.zarr_format == 3:
        metadata = replace(metadata, dimension_names=tuple(dims))
    else:
        metadata = metadata.update_attributes({**metadata.attributes, "_ARRAY_DIMENSIONS": dims})
    return zarr.Array(zarr.AsyncArray(metadata, array.store_path))
