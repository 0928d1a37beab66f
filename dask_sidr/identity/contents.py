"""Finds the files, the queries and the values inside Dask graphs and lazy arrays.

The search for files follows objects as pickle does, so it sees all that a worker would be sent,
whichever library opened a file and whatever was done to the array since.
"""

import itertools
import os
from collections.abc import Iterable
from types import SimpleNamespace
from typing import NamedTuple, cast

import cftime
import cloudpickle
import numpy as np
import zarr
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode
from xarray.backends import CachingFileManager

from dask_sidr.compat.xarray import managed_paths
from dask_sidr.errors import SidrRuntimeError
from dask_sidr.expression.nodes import View
from dask_sidr.expression.sources import DaskChunks
from dask_sidr.identity.derivation import Derivation, derivations_behind
from dask_sidr.io.files import File, is_url
from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.io.read.source import Source
from dask_sidr.io.recognise.lazy import stored_layer
from dask_sidr.io.stores import file_behind

_DATA_SUFFIXES = (
    *(".zarr", ".nc", ".nc4", ".cdf", ".h5", ".hdf", ".hdf5", ".he5", ".npy", ".npz"),
    *(".grib", ".grib2", ".grb", ".grb2", ".tif", ".tiff", ".fits"),
)


class Known(NamedTuple):
    """What is known about a Dask array whose steps could not be recovered from its graph."""

    # A hash of its values, if they all lie in its graph. The other fields are then empty.
    values: str | None
    # The queries and the stored arrays that it is computed from.
    derivations: list[Derivation]
    # The files that other libraries have opened for it.
    files: list[File]


def known_about(array: DaskChunks, graph: HighLevelGraph) -> Known:
    """Return a hash of a Dask array's values if ``graph`` holds them, or else the array's inputs.

    The inputs are the query results and stored arrays that it is computed from, and the files that
    other libraries opened for it. The search goes no deeper than a query's result or a stored
    array.
    """
    if (values := _values_in_graph(array, graph)) is not None:
        return Known(fingerprint(values), [], [])
    derivations, others, names = [], [], [array.token]
    for each in (each for each in names if each in graph.layers):
        layer = graph.layers[each]
        if hasattr(type(layer), "traced"):
            tree = layer.traced[0]  # type: ignore[attr-defined]
        elif stored := stored_layer(graph, each):
            tree = View.of(stored[0])
        else:
            others.append(layer)
            names += graph.dependencies[each].difference(names)
            continue
        derivations.append(Derivation((tree,), derivations_behind(tree, graph)))
    return Known(None, derivations, Contents(others).files)


def _values_in_graph(array: DaskChunks, graph: HighLevelGraph) -> np.ndarray | None:
    """Return the values of a Dask array whose chunks are NumPy arrays in its graph, or None."""
    layer = graph.layers.get(array.token)
    if layer is None or not layer.is_materialized():
        return None
    chunks = {
        key: task.value if isinstance(task, DataNode) else task for key, task in layer.items()
    }
    if any(
        type(chunk) is not np.ndarray or chunk.dtype != array.dtype for chunk in chunks.values()
    ):
        return None
    values = np.empty(array.shape, array.dtype)
    sides = (enumerate(itertools.starmap(slice, itertools.pairwise(at))) for at in array.edges)
    for box in itertools.product(*sides):
        values[tuple(side for _, side in box)] = chunks[array.token, *(i for i, _ in box)]
    return values


class Contents(cloudpickle.Pickler):
    """The stored arrays, open files and paths that some objects refer to."""

    def __init__(self, objects: Iterable[object]) -> None:
        """Find the stored arrays, open files and data paths that ``objects`` refer to.

        They are noted in attributes while the objects are pickled. The pickle is thrown away.
        """
        super().__init__(SimpleNamespace(write=lambda data: None))
        # Arrays that are read in place, and files and stores that another library has opened.
        self.sources: list[Source] = []
        self.files: list[File] = []
        # Local data files whose paths appear as text. They may or may not be read.
        self.mentioned: set[str] = set()
        for each in objects:
            try:
                self.dump(each)
            except SidrRuntimeError:
                raise
            except Exception:
                continue  # It cannot be sent either, which Dask reports when the job starts.

    def persistent_id(self, value: object) -> None:
        """Note ``value`` if it is the path of a data file. Pickle calls this for every object."""
        if isinstance(value, str) or hasattr(type(value), "__fspath__"):
            text = os.fsdecode(cast(str, value))
            if text.rstrip("/").lower().endswith(_DATA_SUFFIXES) and os.path.exists(text):
                self.mentioned.add(os.path.abspath(text))

    def reducer_override(self, value: object) -> object:
        """Note any stored array or file behind ``value``, and tell pickle whether to look inside.

        Pickle calls this once for each object that is not of a built-in type. An object with
        nothing more to find is pickled as an empty tuple.
        """
        match value:
            case Source():
                self.sources.append(value)
                self.files += _mapped(getattr(value, "array", None))
            case np.ndarray() if not value.dtype.hasobject:
                self.files += _mapped(value)
            case zarr.Array() | zarr.AsyncArray():
                self.files += filter(None, [file_behind(value.store, value.path)])
            case zarr.Group() | zarr.AsyncGroup() | cftime.datetime():
                # Only the arrays that are read count, so that others may be added beside them.
                # A date holds no file, and a time axis has very many.
                pass
            case CachingFileManager():
                self.files += map(_file, managed_paths(value))
                return NotImplemented
            case _:
                return super().reducer_override(value)
        return tuple, ()


def _file(path: str) -> File:
    """Return a `File` for a URL, or for a local path after making it absolute."""
    return File(path if is_url(path) else os.path.abspath(path))


def _mapped(array: object) -> list[File]:
    """Return a list of the file that an array is memory-mapped from, or an empty list."""
    while isinstance(array, np.ndarray) and not isinstance(array, np.memmap):
        array = array.base
    path = getattr(array, "filename", None)
    return [_file(os.fsdecode(path))] if path else []
