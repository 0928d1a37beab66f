"""NetCDF4 and plain HDF5.

HDF5 finds the bytes. Contiguous data and deflated, shuffled chunks are then decoded here, outside
the lock that every call into the libraries must hold.
"""

import math
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import IO

import h5netcdf
import h5py
import netCDF4
import numpy as np
import xarray as xr
from xarray.backends import H5NetCDFStore, NetCDF4DataStore

from dask_sidr.buffers import Buffers, as_bytes
from dask_sidr.errors import SidrOSError, SidrValueError
from dask_sidr.io.files import File, Handle
from dask_sidr.io.formats.hdf5_remote import FAILURES, chunk_ranges, find_dataset, hdf5_lock
from dask_sidr.io.formats.hdf5_series import Series
from dask_sidr.io.formats.hdf5_sources import check_link, sources_of
from dask_sidr.io.read import codecs
from dask_sidr.io.read.header import Entry, Header, OpenRequest, Scan
from dask_sidr.io.read.layout import (
    Fill,
    Layout,
    Strided,
    c_strides,
    checked,
    chunk_box,
    chunk_walk,
    chunks_in,
    shape_of,
    whole_box,
)
from dask_sidr.io.read.source import Box
from dask_sidr.io.remote.requests import Range
from dask_sidr.io.remote.stream import RemoteStream

_SMALL_CHUNK_BYTES = 16 << 10
"""Below this, HDF5's own loop over chunks is faster than one in Python."""

_PEEK_BYTES = 8 << 10
_CODEC_NAMES = {h5py.h5z.FILTER_SHUFFLE: "shuffle", h5py.h5z.FILTER_DEFLATE: "zlib"}

Store = NetCDF4DataStore | H5NetCDFStore


@contextmanager
def scan(file: File, request: OpenRequest, series: Series | None = None) -> Iterator[Scan]:
    """Open a NetCDF4 or HDF5 group, and yield its header and a function that loads a variable.

    The header describes the variables and attributes. The function takes a name, and works until
    the ``with`` block ends. ``series`` remembers the files opened together with this one: a remote
    file with the same structure as one of those reuses its header, which is quicker than parsing.
    """
    with file.open() as handle, ExitStack() as stack:
        series, stream = series or Series(), handle.stream
        library = cache(lambda: stack.enter_context(_interpreted(handle, request)))
        outline = (
            series.outline(stream, request.group) if isinstance(stream, RemoteStream) else None
        )
        if outline and (header := series.header_of(file, outline)):
            values = outline.values
            yield header, lambda name: values[name] if name in values else library()[1](name)
        else:
            yield library()
            if outline:
                series.learn(stream, outline, library()[0])


@contextmanager
def _interpreted(handle: Handle, request: OpenRequest) -> Iterator[Scan]:
    """Parse an open file with netCDF4 or h5netcdf, and yield its header and a variable loader.

    The header describes the variables and attributes of ``request.group``. The loader returns a
    variable's stored values, given its name. The HDF5 lock is held until the ``with`` block ends.
    """
    file = handle.file

    def check_sources(name: str) -> None:
        """Raise if a variable's values are in another file that cannot be read."""
        with h5py.File(_target(handle), "r") as root:
            sources_of(file, root, find_dataset(root, posixpath.join(request.group, name)))

    def load(name: str) -> np.ndarray:
        """Read a variable's stored values. Raise if they are in a file that cannot be read."""
        if name in sources and sources[name] is None:
            check_sources(name)
        if not netcdf_c or variables[name].dtype.kind not in "iuf":
            return variables[name].values
        # This is twice as fast as xarray's indexing, which matters when opening a thousand files.
        stored = store.ds.variables[name]
        stored.set_auto_maskandscale(False)
        values = np.asarray(stored[...])
        if name not in sources and _may_lack_source(stored, values):
            check_sources(name)
        return values

    with hdf5_lock():
        netcdf_c, sources = _survey(handle, request.group)
        with _open_store(handle, request.group, netcdf_c) as store:
            variables = _indexes(store) if request.indexes_only else dict(store.get_variables())
            entries = {}
            for name, v in variables.items():
                path, chunks = posixpath.join(request.group, name), v.encoding.get("chunksizes")
                by_netcdf_c, others = netcdf_c and not file.remote, sources.get(name) or ()
                layout = Hdf5Layout(file, path, v.shape, v.dtype, chunks, by_netcdf_c, others)
                entries[name] = Entry.like(v, layout)
            unlimited = frozenset(store.get_encoding()["unlimited_dims"])
            yield Header(file, entries, dict(store.get_attrs()), unlimited), load


def _contents(handle: Handle) -> bytes | None:
    """Return all the bytes of a remote file if they are already cached, and otherwise None.

    That is the case for a file so small that it came whole with its header. A local file gives
    None.
    """
    return handle.stream.whole() if isinstance(handle.stream, RemoteStream) else None


def _indexes(store: Store) -> dict[str, xr.Variable]:
    """Return an open NetCDF group's index coordinates: the variables named after a dimension."""
    stored = store.ds.variables
    names = (name for name in store.ds.dimensions if name in stored)
    return {name: store.open_store_variable(name, stored[name]) for name in names}


def _target(handle: Handle) -> IO[bytes] | str:
    """Return what h5py should open: a remote file's stream, or a local file's path.

    Only by its path can HDF5 follow a file's links to other files.
    """
    return handle.stream if handle.file.remote else handle.file.path


def _survey(handle: Handle, path: str) -> tuple[bool, dict[str, tuple[File, ...] | None]]:
    """Choose the library for an HDF5 group, and find other files that hold its datasets' values.

    The first result is True for netCDF4 and False for h5netcdf. netCDF4 is faster, but skips what
    NetCDF cannot express. The second gives the other files for each dataset of the group at
    ``path``, or None if those cannot be read. They are not looked for at the root of a file that a
    NetCDF library wrote, since that keeps all values in the file itself.
    """
    file, at_hand = handle.file, not handle.file.remote or bool(_contents(handle))
    if at_hand and not path and b"_NCProperties" in handle.read(0, _PEEK_BYTES):
        return True, {}
    sources: dict[str, tuple[File, ...] | None] = {}
    with h5py.File(_target(handle), "r") as root:
        check_link(file, root, path)
        if not isinstance(group := root.get(path or "/"), h5py.Group):
            found = [name for name in root if root.get(name, getclass=True) is h5py.Group]
            raise SidrValueError(f"group={path!r} is not in {file!r}; its top groups are {found}")
        is_netcdf = "_NCProperties" in root.attrs
        for name in group:
            check_link(file, root, posixpath.join(path, name))
            if isinstance(member := group.get(name), h5py.Dataset):
                is_netcdf |= "DIMENSION_LIST" in member.attrs
                try:
                    sources[name] = sources_of(file, root, member)
                except SidrOSError:  # The file's other variables can still be read.
                    sources[name] = None
    return is_netcdf and at_hand, sources


def _may_lack_source(stored: netCDF4.Variable, values: np.ndarray) -> bool:
    """Return whether values look like those of a virtual dataset whose source is missing.

    NetCDF takes such a dataset for a contiguous one, and HDF5 gives its fill value, or 0 if it has
    none. NetCDF does not report every fill value, so two equal neighbours in a 1-d variable are
    suspicious too.
    """
    if stored.chunking() != "contiguous":
        return False
    is_fill = (values == (stored.get_fill_value() or 0)) | np.isnan(values)
    return bool(is_fill.any() or (values.ndim == 1 and (values[1:] == values[:-1]).any()))


@contextmanager
def _open_store(handle: Handle, group: str, netcdf_c: bool) -> Iterator[Store]:
    """Open a group of a file as an xarray store, with netCDF4 if ``netcdf_c``, or else h5netcdf.

    The caller must hold the HDF5 lock.
    """
    if netcdf_c:
        name = "in memory" if handle.file.remote else handle.file.path
        with netCDF4.Dataset(name, memory=_contents(handle)) as root:
            yield NetCDF4DataStore(root, group=group or None, mode="r", lock=False)
    else:
        options = {"phony_dims": "sort", "decode_vlen_strings": True}
        with h5netcdf.File(_target(handle), "r", **options) as root:
            yield H5NetCDFStore(root, group=group or None, mode="r", lock=False)


@dataclass(frozen=True)
class Hdf5Layout(Layout):
    """A variable of an HDF5 file, at the path ``name``. Its chunks are located only on reading.

    ``netcdf_c`` chooses netCDF4 over h5netcdf for what h5py cannot read. ``sources`` are the other
    files that hold its values, as for a virtual dataset.
    """

    chunk_shape: tuple[int, ...] | None = field()
    netcdf_c: bool
    sources: tuple[File, ...] = ()

    def version(self, thorough: bool) -> tuple:
        """Return the recorded versions (size, date, ETag) of all files that hold this variable.

        Those are its own file, and any that a link or virtual dataset draws on. ``thorough`` is not
        used.
        """
        return *self.file.stamp, *((source.path, *source.stamp) for source in self.sources)

    @property
    def files(self) -> list[File]:
        """Return the variable's HDF5 file, and any that its links or virtual data draw on."""
        return [self.file, *self.sources]

    @contextmanager
    def open(self, buffers: Buffers) -> Iterator[Fill]:
        """Open the file, and yield a function that reads a box of the variable into an array."""

        def check(box: Box) -> None:
            """Raise if any file that holds the variable has changed. ``box`` is not used."""
            handle.check_unchanged()
            for source in self.sources:
                source.check_unchanged()

        libraries = ExitStack()
        with self.file.open() as handle:
            try:
                with hdf5_lock():
                    root = libraries.enter_context(h5py.File(_target(handle), "r"))
                    fill = self._hdf5_fill(root, handle, buffers) or self._netcdf_fill(
                        handle, libraries
                    )
                yield checked(fill, check)
            finally:
                with hdf5_lock():
                    libraries.close()

    def _check_sources(self, root: h5py.File, dataset: h5py.Dataset) -> None:
        """Raise if the other files that hold a dataset's values are not those seen on opening.

        Links and virtual datasets name such files. A new version of one counts as another file.
        """
        sources = sources_of(self.file, root, dataset)
        if sources and not self.sources:
            raise SidrOSError(
                f"cannot read {self.name!r} of {self.file!r}: its values are in {sources[0]!r}, "
                "which was not seen on opening, as happens when a link is added to a NetCDF file; "
                "open that file instead"
            )
        if sources != self.sources:
            raise next((s for s in self.sources if s not in sources), self.file).changed()

    def _hdf5_fill(self, root: h5py.File, handle: Handle, buffers: Buffers) -> Fill | None:
        """Return the quickest function ``fill(box, out)`` that reads slices of this HDF5 variable.

        It uses h5py or reads the bytes directly. Return None if a NetCDF library is needed instead:
        if the dataset is in another file, is not plain numbers of the variable's shape and dtype,
        or has filters that h5py lacks.
        """
        check_link(self.file, root, self.name)
        dataset = find_dataset(root, self.name)
        if isinstance(dataset, h5py.Dataset):
            self._check_sources(root, dataset)
        if not self._is_stored_as(dataset) or dataset.id.fileno != root.id.fileno:
            return None
        if strided := self._strided(dataset):
            return partial(strided.fill, handle, buffers)
        settings = dataset.id.get_create_plist()
        filters = list(map(settings.get_filter, range(settings.get_nfilters())))
        if not all(h5py.h5z.filter_avail(code) for code, *_ in filters):
            return None
        if (
            not dataset.chunks
            or math.prod(dataset.chunks) * self.dtype.itemsize < _SMALL_CHUNK_BYTES
        ):
            return partial(_read_by_hdf5, dataset)
        return _chunk_fill(dataset, filters, buffers)

    def _strided(self, dataset: h5py.Dataset) -> Strided | None:
        """Return a reader that takes a contiguous dataset's bytes straight from the file.

        It bypasses HDF5. Return None unless the values lie, all written, in one run of this file's
        bytes.
        """
        settings = dataset.id.get_create_plist()
        if settings.get_layout() != h5py.h5d.CONTIGUOUS or settings.get_external_count():
            return None
        offset, strides = dataset.id.get_offset(), c_strides(self.shape, self.dtype.itemsize)
        if offset is None or dataset.id.get_storage_size() != dataset.nbytes:
            return None
        return Strided(self.file, self.name, self.shape, dataset.dtype, offset, strides)

    def ranges(self, boxes: Sequence[Box]) -> list[Range]:
        """Return the byte ranges to prefetch for reading these slices of a remote HDF5 variable.

        The list is empty if the file is local, or if the ranges cannot be known in advance.
        """

        def locate() -> list[Range]:
            """Look up in the HDF5 metadata which byte ranges hold the slices that are to be read.

            It takes the HDF5 lock, and returns an empty list if they cannot be known.
            """
            with hdf5_lock(), h5py.File(handle.stream, "r") as root:
                if not self._is_stored_as(dataset := find_dataset(root, self.name)):
                    return []
                if self.chunk_shape:
                    return chunk_ranges(handle.stream, dataset, chunks_in(boxes, self.chunk_shape))
                return strided.ranges(boxes) if (strided := self._strided(dataset)) else []

        if not self.file.url:
            return []
        with self.file.open() as handle:
            return handle.stream.without_waiting(locate)

    def _is_stored_as(self, dataset: h5py.HLObject | None) -> bool:
        """Return whether ``dataset`` holds plain numbers with this variable's shape and dtype."""
        return (
            isinstance(dataset, h5py.Dataset)
            and dataset.shape == self.shape
            and dataset.dtype.kind in "iuf"
            and dataset.dtype.newbyteorder("=") == self.native_dtype
            and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
        )

    def _netcdf_fill(self, handle: Handle, stack: ExitStack) -> Fill:
        """Return a function ``fill(box, out)`` that reads the variable through a NetCDF library.

        This is the slowest way. The caller holds the HDF5 lock. The library stays open until
        ``stack`` is closed.
        """
        group, name = posixpath.split(self.name)
        store = stack.enter_context(_open_store(handle, group, self.netcdf_c))
        variable = store.open_store_variable(name, store.ds.variables[name])

        def fill(box: Box, out: np.ndarray) -> None:
            """Read the slices ``box`` of the NetCDF variable into ``out``, under the HDF5 lock."""
            with hdf5_lock():
                out[...] = variable[box].values

        return fill


def _read_by_hdf5(dataset: h5py.Dataset, box: Box, out: np.ndarray) -> None:
    """Read the slices ``box`` of a dataset into ``out`` with h5py, under the HDF5 lock.

    If ``out`` is larger than the box, the values go at the start of each axis and the rest is zero.
    """
    # Without a fill value, HDF5 leaves the memory of unwritten chunks as it finds it.
    out[...] = 0
    corner = None if shape_of(box) == out.shape else whole_box(shape_of(box))
    with hdf5_lock():
        dataset.read_direct(out, box or None, corner)


def _chunk_fill(dataset: h5py.Dataset, filters: list[tuple], buffers: Buffers) -> Fill:
    """Return a function ``fill(box, out)`` that reads slices of a chunked dataset into ``out``.

    If the dataset's HDF5 ``filters`` are only shuffle and deflate, the function decodes the chunks
    itself, outside the HDF5 lock.
    """
    shape, chunks = dataset.shape, dataset.chunks
    chain = [
        {
            "name": _CODEC_NAMES.get(code, ""),
            "configuration": {"elementsize": next(iter(values), 0)},
        }
        for code, _, values, _ in filters
    ]
    undo = codecs.decoders(chain, dataset.dtype)

    def decode(index: tuple[int, ...], out: np.ndarray) -> None:
        """Read and decompress the HDF5 chunk at ``index`` of the chunk grid into ``out``."""
        spans = zip(chunk_box(index, chunks), shape, strict=True)
        box = tuple(slice(span.start, min(span.stop, n)) for span, n in spans)
        data = None if undo is None else _stored_chunk(dataset, box, out.nbytes, buffers)
        # HDF5 may store a chunk that overhangs the edge unfiltered, which h5py does not report.
        if data is None or (undo and data.size == out.nbytes and shape_of(box) != chunks):
            return _read_by_hdf5(dataset, box, out)
        codecs.decode_chunk(undo or (), data, as_bytes(out), buffers)

    return chunk_walk(chunks, dataset.dtype, decode, buffers)


def _stored_chunk(
    dataset: h5py.Dataset, box: Box, n_bytes: int, buffers: Buffers
) -> np.ndarray | None:
    """Read the still compressed bytes of the HDF5 chunk that covers ``box``, into a reused buffer.

    ``n_bytes`` is the chunk's size once decoded. Return None for a chunk that is unwritten or
    damaged, or that skipped a filter.
    """
    room, corner = buffers.bytes("stored", n_bytes + n_bytes // 64 + 64), [s.start for s in box]
    with suppress(*FAILURES), hdf5_lock():
        skipped_filters, data = dataset.id.read_direct_chunk(tuple(corner), out=room)
        return None if skipped_filters else room[: len(data)]
    return None
