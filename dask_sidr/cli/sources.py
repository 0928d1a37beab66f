"""Opens the input: one group, or every group below one that has no variables of its own."""

import posixpath
from collections.abc import Sequence
from typing import Any

import h5py
import xarray as xr

import dask_sidr as sidr
from dask_sidr.io.formats.scanning import find_files
from dask_sidr.io.formats.zarr_store import group_paths
from dask_sidr.io.write.record import FOLDER


def open_nodes(sources: Sequence[str], group: str | None, **options: Any) -> dict[str, xr.Dataset]:
    """The datasets by their path below ``group``, whose own path is empty."""
    source = sources[0] if len(sources) == 1 else list(sources)
    nodes = {"": sidr.open(source, group=group, **options)}
    if not nodes[""].data_vars:
        top = (group or "").strip("/")
        for path in _groups_below(sources[0], top):
            nodes[path] = sidr.open(source, group=posixpath.join(top, path), **options)
    return nodes


def _groups_below(source: str, top: str) -> list[str]:
    file = find_files(source, {})[0]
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
