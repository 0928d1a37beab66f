"""The paths that a lazy result reads, which its output must keep off."""

import os
from collections.abc import Iterator

from dask_sidr.compat.xarray import in_memory
from dask_sidr.identity.contents import Contents
from dask_sidr.io.files import is_url, is_zarr_folder
from dask_sidr.io.trees import Tree, variables_of


def input_paths(result: Tree, guess: bool) -> set[str]:
    """Return the files and stores that a lazy result reads, as absolute paths or URLs.

    URLs have no secrets. With ``guess``, add the paths of data files that a task is merely given as
    text. Such a task may as well be watching the output, so they count only against an output that
    would destroy them.
    """
    layers: dict = {}
    others = []
    for variable in variables_of(result).values():
        if (graph := variable.__dask_graph__()) is not None:
            layers.update(getattr(graph, "layers", {id(graph): graph}))
        elif not in_memory(variable):
            others.append(variable)
    contents = Contents([*layers.values(), *others])
    files = [*contents.files, *(file for source in contents.sources for file in source.files)]
    paths = {path for file in files for path in (file.name, *file.archives)}
    read = {outer for path in paths for outer in _with_stores(path)}
    return read | contents.mentioned if guess else read


def _with_stores(path: str) -> Iterator[str]:
    """Yield a path, and then each parent folder for as long as those are Zarr groups or stores."""
    yield path
    while path != (path := os.path.dirname(path)) and _is_zarr(path):
        yield path


def _is_zarr(path: str) -> bool:
    """Return whether a local folder has Zarr metadata, or a URL contains ``.zarr``."""
    return ".zarr" in path if is_url(path) else is_zarr_folder(path)
