"""Finds what will be read of a remote HDF5 file, without waiting while the HDF5 lock is held."""

import gc
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import h5py
import numpy as np

from dask_sidr.compat.xarray import netcdf_lock
from dask_sidr.io.remote.requests import Range
from dask_sidr.io.remote.stream import RemoteStream

_LARGEST_COORDINATE_BYTES = 4 << 20
_LABELS = ("bounds", "coordinates")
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


def fetch_header(stream: RemoteStream, group: str) -> None:
    """Get the blocks that hold a group's metadata and coordinates, many at a time."""

    def touch() -> None:
        """Read the group's attributes and small coordinates, to learn which blocks they need."""
        with hdf5_lock(), h5py.File(stream, "r") as root:
            members, labels = root[group or "/"], set[str]()
            with suppress(*FAILURES):
                list(members.attrs)
            for name in members:
                with suppress(*FAILURES):
                    attrs = members[name].attrs
                    names = list(attrs)
                    labels |= {name} if "CLASS" in names else set()
                    texts = (np.asarray(attrs[key]).astype(str) for key in _LABELS if key in names)
                    labels.update(" ".join(map(str, texts)).split())
            for name in labels:
                with suppress(*FAILURES):
                    dataset = members[name]
                    is_here = not dataset.is_virtual and not dataset.external
                    if is_here and dataset.nbytes <= _LARGEST_COORDINATE_BYTES:
                        dataset[()]

    with suppress(*FAILURES):  # Reading the header afterwards reports the fault.
        stream.without_waiting(touch)


def find_dataset(root: h5py.File, path: str) -> h5py.HLObject:
    """Return the HDF5 object that holds the NetCDF variable at ``path``, or None.

    NetCDF renames a variable that has the name of a dimension of which it is no coordinate.
    """
    group, name = posixpath.split(path)
    return root.get(posixpath.join(group, f"_nc4_non_coord_{name}")) or root.get(path)


def chunk_ranges(
    stream: RemoteStream, dataset: h5py.Dataset, corners: Iterable[tuple[int, ...]]
) -> list[Range]:
    """Return the byte ranges of the chunks that start at ``corners``, without fetching them.

    Asked outright, HDF5 would walk its index from the start for each. So it is told to read each
    chunk, and the stream notes the range and reads nothing.
    """
    ranges: list[Range] = []
    room = dataset.dtype.itemsize * int(np.prod(dataset.chunks))
    stream.decoy = np.empty(2 * room + 1024, np.uint8)
    try:
        for corner in corners:
            stream.spotted = None
            with suppress(*FAILURES):
                dataset.id.read_direct_chunk(corner, out=stream.decoy)
            if stream.spotted:
                start, stop = stream.spotted
                ranges.append(Range(stream.target, start, stop, stop - start))
    finally:
        stream.decoy = None
    return ranges
