"""Opens the input: one group, or every group below one that has no variables of its own."""

import posixpath
from collections.abc import Collection, Sequence
from dataclasses import replace

import h5py
import xarray as xr

from dask_sidr.api.open import open_found
from dask_sidr.io.files import File
from dask_sidr.io.formats.scanning import find_files
from dask_sidr.io.formats.zarr_store import group_paths
from dask_sidr.io.read.header import OpenRequest
from dask_sidr.io.write.record import FOLDER


def open_nodes(
    sources: Sequence[str], request: OpenRequest, needed: Collection[str]
) -> dict[str, xr.Dataset]:
    """Return the datasets by their path below the requested group, whose own path is empty.

    If the ``needed`` variables are named, a fault in any other does not stop the command.
    """
    files = [file for source in sources for file in find_files(source, {})]
    nodes = {"": open_found(files, request, needed)}
    if not nodes[""].data_vars:
        for path in _groups_below(files[0], request.group):
            below = replace(request, group=posixpath.join(request.group, path))
            nodes[path] = open_found(files, below, needed)
    return nodes


def _groups_below(file: File, top: str) -> list[str]:
    """Return the paths of all groups under the group ``top`` of a Zarr store or an HDF5 file."""
    system, path = file.locate()
    if file.name.rstrip("/").endswith(".zarr") or not system.isfile(path):
        return sorted(name for name in group_paths(file, top) if name != FOLDER)
    with file.blamed("the groups"), file.stamped().open() as handle:
        try:
            root = h5py.File(handle.stream, "r")
        except OSError:  # No other format has groups.
            return []
        with root:
            names: list[str] = []
            root[top or "/"].visit(names.append)
            return [name for name in names if isinstance(root[top or "/"][name], h5py.Group)]
