"""Finds the files and the user's code inside Dask graphs and lazy arrays.

It follows the objects as pickle does, so it sees all that a worker would be sent, whichever
library opened a file and whatever was done to the array since.
"""

import os
from collections.abc import Iterable
from types import FunctionType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import zarr
from dask.highlevelgraph import HighLevelGraph, Layer
from xarray.backends import CachingFileManager

from dask_sidr.compat.xarray import managed_paths
from dask_sidr.errors import SidrRuntimeError
from dask_sidr.identity.functions import is_users
from dask_sidr.io.files import File, is_url
from dask_sidr.io.read.source import Source
from dask_sidr.io.stores import file_behind

_DATA_SUFFIXES = (
    *(".zarr", ".nc", ".nc4", ".cdf", ".h5", ".hdf", ".hdf5", ".he5", ".npy", ".npz"),
    *(".grib", ".grib2", ".grb", ".grb2", ".tif", ".tiff", ".fits"),
)


def layers_behind(graph: Any, name: str) -> list[Layer]:
    """The layer of that name and all that it depends on, nearest first."""
    if not isinstance(graph, HighLevelGraph):
        return [graph]
    names = [name] if name in graph.layers else list(graph.layers)
    seen = set(names)
    for each in names:
        fresh = sorted(graph.dependencies.get(each, set()) - seen)
        names += fresh
        seen.update(fresh)
    return [graph.layers[each] for each in names]


class Contents(cloudpickle.Pickler):
    """What some objects refer to."""

    def __init__(self, objects: Iterable[Any]) -> None:
        super().__init__(SimpleNamespace(write=lambda data: None))
        # Arrays that are read in place, and files and stores that another library has opened.
        self.sources: list[Source] = []
        self.files: list[File] = []
        # Local data files whose paths appear as text, and the user's own functions and classes.
        self.mentioned: set[str] = set()
        self.code: list[Any] = []
        self._seen: dict[int, Any] = {}
        for each in objects:
            try:
                self.dump(each)
            except SidrRuntimeError:
                raise
            except Exception:
                continue  # It cannot be sent either, which Dask reports when the job starts.

    def persistent_id(self, value: Any) -> bool | None:
        """Pickle calls this for every object, and looks inside only if the answer is None."""
        if type(value) in (int, float, tuple, list, dict, slice):
            return None
        if isinstance(value, str | os.PathLike):
            self._note_text(os.fsdecode(value))
            return None
        if id(value) in self._seen:
            return True
        self._seen[id(value)] = value
        return self._note(value)

    def _note_text(self, text: str) -> None:
        if text.rstrip("/").lower().endswith(_DATA_SUFFIXES) and os.path.exists(text):
            self.mentioned.add(os.path.abspath(text))

    def _note(self, value: Any) -> bool | None:
        if isinstance(value, Source):
            self.sources.append(value)
            self.files += _mapped(getattr(value, "array", None))
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self.files += _mapped(value)
        elif isinstance(value, zarr.Array | zarr.AsyncArray):
            self.files += filter(None, [file_behind(value.store, value.path)])
        elif isinstance(value, zarr.Group | zarr.AsyncGroup):
            pass  # Only the arrays that are read count, so that others may be added beside them.
        elif isinstance(value, CachingFileManager):
            self.files += map(_file, managed_paths(value))
            return None
        elif isinstance(value, FunctionType | type) and is_users(value):
            self.code.append(value)
            return None
        else:
            return None
        return True


def _file(path: str) -> File:
    return File(path if is_url(path) else os.path.abspath(path))


def _mapped(array: Any) -> list[File]:
    while isinstance(array, np.ndarray) and not isinstance(array, np.memmap):
        array = array.base
    path = getattr(array, "filename", None)
    return [_file(os.fsdecode(path))] if path else []
