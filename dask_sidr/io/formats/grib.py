"""GRIB 1 and 2, read by cfgrib."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import xarray as xr

from dask_sidr.buffers import Buffers
from dask_sidr.errors import SidrImportError, SidrValueError
from dask_sidr.io.files import File
from dask_sidr.io.read.header import Entry, Header, OpenRequest, Scan
from dask_sidr.io.read.layout import Fill, Layout, checked, chunk_box, chunk_walk
from dask_sidr.io.read.source import Box

_GRID_DIMS = ("latitude", "longitude", "y", "x", "values")


@contextmanager
def scan(file: File, request: OpenRequest) -> Iterator[Scan]:
    """Open a local GRIB file, and yield its header and a function that loads a variable by name.

    The header describes the variables and attributes that cfgrib makes of the messages that
    ``request.filter_by_keys`` chooses.
    """
    try:
        from cfgrib import DatasetBuildError
        from cfgrib.xarray_plugin import CfGribDataStore
    except (ImportError, RuntimeError) as error:  # RuntimeError: ecCodes is missing
        raise SidrImportError(
            f"{file!r} is GRIB, which needs cfgrib; run: pip install 'dask-sidr[grib]'"
        ) from error
    if file.remote:
        raise SidrValueError(f"{file!r} is GRIB, which is read from local files only; download it")
    keys = dict(request.filter_by_keys)
    try:
        # By default cfgrib writes an index beside the file and skips damaged messages.
        store = CfGribDataStore(file.path, indexpath="", errors="raise", filter_by_keys=keys)
    except DatasetBuildError as error:
        raise SidrValueError(
            f"the messages in {file!r} do not form one dataset ({' '.join(str(error).split())}); "
            "choose some with filter_by_keys=, such as {'typeOfLevel': 'surface'}"
        ) from error
    variables = dict(store.get_variables())
    if not variables:
        raise SidrValueError(f"filter_by_keys={keys} matches no message in {file!r}; loosen it")
    entries, selection = {}, repr(sorted(keys.items()))
    for name, v in variables.items():
        message = tuple(n if dim in _GRID_DIMS else 1 for dim, n in v.sizes.items())
        layout = GribLayout(file, name, v.shape, v.dtype, message, v, selection)
        entries[name] = Entry.like(v, layout)
    attrs = dict(store.get_attrs())
    # A lazy variable refers to the store for its lock alone. Without this line, the latitude and
    # longitude of every cell would go to the workers with each variable.
    del store.ds
    # cfgrib begins this with the time of opening, which would make a job impossible to resume.
    attrs["history"] = attrs["history"].partition(" ")[2]
    yield Header(file, entries, attrs), lambda name: variables[name].values


@dataclass(frozen=True)
class GribLayout(Layout):
    """A variable of a GRIB file, with one message for each chunk.

    ``variable`` is cfgrib's lazy array, which knows the messages' offsets, so reads need no scan.
    ``selection`` is the text of the ``filter_by_keys`` that chose the messages.
    """

    chunk_shape: tuple[int, ...] = field()
    variable: xr.Variable
    selection: str

    def version(self, thorough: bool) -> tuple:
        """Return a value that changes with the data: the file's size and date, and the GRIB filter.

        The size and date are those on opening, and the filter is the ``filter_by_keys`` that chose
        the messages. ``thorough`` is not used.
        """
        return (*self.file.stamp, self.selection)

    @contextmanager
    def open(self, buffers: Buffers) -> Iterator[Fill]:
        """Yield a function ``fill(box, out)`` that reads slices of the GRIB variable into ``out``.

        Both raise if the file has changed since it was opened.
        """
        self.file.check_unchanged()

        def decode(index: tuple[int, ...], out: np.ndarray) -> None:
            """Decode the GRIB message at ``index`` of the variable's chunk grid into ``out``."""
            out[...] = self.variable[chunk_box(index, out.shape)].values

        walk = chunk_walk(self.chunk_shape, self.dtype, decode, buffers)

        def fill(box: Box, out: np.ndarray) -> None:
            """Read the slices ``box`` of the GRIB variable into ``out``.

            A box no larger than one message reuses the last decoded message if it can.
            """
            if all(n <= most for n, most in zip(out.shape, self.chunk_shape, strict=True)):
                return walk(box, out)
            # cfgrib goes through its whole index on each call, so many messages get one call.
            out[...] = self.variable[box].values

        yield checked(fill, lambda _box: self.file.check_unchanged())
