"""Hold the HDF5 lock, and find datasets and their chunks without fetching their values."""

import gc
import math
import operator
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import h5py
import numpy as np

from dask_sidr.compat.xarray import netcdf_lock
from dask_sidr.io.remote.requests import Range
from dask_sidr.io.remote.stream import RemoteStream

# What h5py makes of a read that was stopped, or of a chunk that was never written.
FAILURES = (OSError, KeyError, RuntimeError, ValueError)


@contextmanager
def hdf5_lock() -> Iterator[None]:
    """Hold the lock over the NetCDF and HDF5 libraries, and pause the garbage collector meanwhile.

    h5py may wait for remote bytes while it holds a lock of its own, which it also needs to free
    its objects. If the thread that receives the bytes collected one, both would wait for ever.
    """
    with netcdf_lock():
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()


def find_dataset(root: h5py.File, path: str) -> h5py.HLObject:
    """Return the HDF5 object that holds the NetCDF variable at ``path``, or None.

    NetCDF renames a variable that has the name of a dimension of which it is no coordinate.
    """
    group, name = posixpath.split(path)
    return root.get(posixpath.join(group, f"_nc4_non_coord_{name}")) or root.get(path)


def chunk_ranges(
    stream: RemoteStream, dataset: h5py.Dataset, indexes: Iterable[tuple[int, ...]]
) -> list[Range]:
    """Return where some chunks of a dataset lie in a remote HDF5 file, without fetching them.

    ``indexes`` are their positions in the chunk grid. Asked outright, HDF5 would walk its index
    from the start for each. So it is told to read each chunk, and the stream notes the byte range
    and reads nothing.
    """
    chunks, stream.spotted = dataset.chunks, []
    stream.decoy = np.empty(2 * dataset.dtype.itemsize * math.prod(chunks) + 1024, np.uint8)
    for index in indexes:
        with suppress(*FAILURES):
            dataset.id.read_direct_chunk(tuple(map(operator.mul, index, chunks)), out=stream.decoy)
    return stream.spotted
