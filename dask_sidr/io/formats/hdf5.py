"""NetCDF4 and plain HDF5.

HDF5 finds the bytes. Contiguous data and deflated, shuffled chunks are then decoded here, outside
the lock that every call into the libraries must hold.
"""

import math
import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import h5netcdf
import h5py
import netCDF4
import numpy as np
import xarray as xr
from xarray.backends import H5NetCDFStore, NetCDF4DataStore

from dask_sidr.compat.xarray import netcdf_lock
from dask_sidr.errors import SidrOSError, SidrValueError
from dask_sidr.io.files import File, Handle
from dask_sidr.io.formats.hdf5_remote import chunk_ranges, fetch_header, find_dataset
from dask_sidr.io.formats.hdf5_sources import check_link, sources_of
from dask_sidr.io.read import codecs
from dask_sidr.io.read.buffers import Buffers, as_bytes
from dask_sidr.io.read.header import Entry, Header, OpenRequest, Scan
from dask_sidr.io.read.layout import ChunkWalk, Fill, Layout, Strided, c_strides, chunks_in
from dask_sidr.io.read.source import Box
from dask_sidr.io.remote.requests import Range
from dask_sidr.io.remote.stream import RemoteStream

_SMALL_CHUNK_BYTES = 16 << 10
"""Below this, HDF5's own loop over chunks is faster than one in Python."""

_PEEK_BYTES = 8 << 10

T = TypeVar("T")


@contextmanager
def scan(file: File, request: OpenRequest) -> Iterator[Scan]:
    with file.open() as handle, _header_at_hand(handle, request.group), netcdf_lock():
        survey = _survey(handle, request.group)
        netcdf_c = survey.netcdf_c
        with _open_store(handle, request.group, netcdf_c) as store:
            variables = _indexes(store) if request.indexes_only else dict(store.get_variables())
            entries = {}
            for name, v in variables.items():
                path, chunks = posixpath.join(request.group, name), v.encoding.get("chunksizes")
                by_netcdf_c, sources = netcdf_c and not file.remote, survey.sources.get(name, ())
                layout = Hdf5Layout(file, path, v.shape, v.dtype, chunks, by_netcdf_c, sources)
                entries[name] = Entry.like(v, layout)
            unlimited = frozenset(store.get_encoding()["unlimited_dims"])
            header = Header(file, entries, dict(store.get_attrs()), unlimited)
            yield header, partial(_load, store, variables, survey)


def _header_at_hand(handle: Handle, group: str) -> AbstractContextManager:
    if isinstance(handle.stream, RemoteStream) and not _contents(handle):
        fetch_header(handle.stream, group)
    return nullcontext()


def _contents(handle: Handle) -> bytes | None:
    """A remote file that is so small that all of it came with its header."""
    return handle.stream.whole() if isinstance(handle.stream, RemoteStream) else None


def _indexes(store: Any) -> dict[str, xr.Variable]:
    stored = store.ds.variables
    names = (name for name in store.ds.dimensions if name in stored)
    return {name: store.open_store_variable(name, stored[name]) for name in names}


def _target(handle: Handle) -> Any:
    # Only by its path can HDF5 follow a file's links to other files.
    return handle.stream if handle.file.remote else handle.file.path


def _find_group(file: File, root: h5py.File, path: str) -> h5py.Group:
    if isinstance(group := root.get(path or "/"), h5py.Group):
        return group
    found = [name for name in root if root.get(name, getclass=True) is h5py.Group]
    raise SidrValueError(f"group={path!r} is not in {file!r}; its top groups are {found}")


@dataclass
class _Survey:
    """What must be known of a group before a NetCDF library reads it.

    ``netcdf_c`` chooses the C library, which is the faster one but skips what NetCDF cannot
    express. By the name of each dataset, ``sources`` has the other files that hold its values,
    and ``refusals`` has the reason why those cannot be read.
    """

    netcdf_c: bool
    sources: dict[str, tuple[File, ...]] = field(default_factory=dict)
    refusals: dict[str, SidrOSError] = field(default_factory=dict)


def _survey(handle: Handle, path: str) -> _Survey:
    file, at_hand = handle.file, not handle.file.remote or bool(_contents(handle))
    handle.stream.seek(0)
    if at_hand and not path and b"_NCProperties" in handle.stream.read(_PEEK_BYTES):
        return _Survey(netcdf_c=True)  # NetCDF libraries keep all values in the file itself.
    with h5py.File(_target(handle), "r") as root:
        check_link(file, root, path)
        group, survey = _find_group(file, root, path), _Survey("_NCProperties" in root.attrs)
        for name in group:
            check_link(file, root, posixpath.join(path, name))
            if isinstance(member := group.get(name), h5py.Dataset):
                survey.netcdf_c |= "DIMENSION_LIST" in member.attrs
                try:
                    survey.sources[name] = sources_of(file, root, member)
                except SidrOSError as refusal:  # The file's other variables can still be read.
                    survey.refusals[name] = refusal
    survey.netcdf_c &= at_hand
    return survey


def _load(store: Any, variables: dict[str, xr.Variable], survey: _Survey, name: str) -> np.ndarray:
    if name in survey.refusals:
        raise survey.refusals[name]
    variable = variables[name]
    if isinstance(store, NetCDF4DataStore) and variable.dtype.kind in "iuf":
        # Twice as fast as through xarray's indexing, which tells over a thousand files.
        stored = store.ds.variables[name]
        stored.set_auto_maskandscale(False)
        return np.asarray(stored[...])
    return variable.values


@contextmanager
def _open_store(handle: Handle, group: str, netcdf_c: bool) -> Iterator[Any]:
    """xarray's view of a group. The caller holds the lock."""
    if netcdf_c:
        name = "in memory" if handle.file.remote else handle.file.path
        with netCDF4.Dataset(name, memory=_contents(handle)) as root:
            yield NetCDF4DataStore(root, group=group or None, mode="r", lock=False)
    else:
        options = {"phony_dims": "sort", "decode_vlen_strings": True}
        with h5netcdf.File(_target(handle), "r", **options) as root:
            yield H5NetCDFStore(root, group=group or None, mode="r", lock=False)


@contextmanager
def _locked_ends(make: Callable[[], AbstractContextManager[T]]) -> Iterator[T]:
    """Hold the lock while opening and while closing, but not in between."""
    stack = ExitStack()
    with netcdf_lock():
        opened = stack.enter_context(make())
    try:
        yield opened
    finally:
        with netcdf_lock():
            stack.close()


@dataclass(frozen=True)
class Hdf5Layout(Layout):
    """``name`` is the variable's path in the file. The chunk index is consulted only on reading.

    ``sources`` are the other files that hold its values, as for a virtual dataset.
    """

    chunks: tuple[int, ...] | None
    netcdf_c: bool
    sources: tuple[File, ...] = ()

    def version(self, thorough: bool) -> tuple:
        return *self.file.stamp, *((source.path, *source.stamp) for source in self.sources)

    @property
    def files(self) -> list[File]:
        return [self.file, *self.sources]

    @property
    def chunk_shape(self) -> tuple[int, ...] | None:
        return self.chunks

    @contextmanager
    def open(self, buffers: Buffers) -> Iterator[Fill]:
        with self.file.open() as handle, ExitStack() as stack:
            root = stack.enter_context(_locked_ends(partial(h5py.File, _target(handle), "r")))
            with netcdf_lock():
                fill = self._hdf5_fill(root, handle, buffers)
            fill = fill or stack.enter_context(self._library_fill(handle))

            def checked(box: Box, out: np.ndarray) -> None:
                try:
                    fill(box, out)
                finally:
                    handle.check_unchanged()
                    for source in self.sources:
                        source.check_unchanged()

            yield checked

    def _check_sources(self, root: h5py.File, dataset: h5py.Dataset) -> None:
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
        """None where the HDF5 dataset is not simply the variable, or h5py lacks its filters."""
        check_link(self.file, root, self.name)
        dataset: Any = find_dataset(root, self.name)
        if isinstance(dataset, h5py.Dataset):
            self._check_sources(root, dataset)
        if not self._is_stored_as(dataset) or dataset.id.fileno != root.id.fileno:
            return None
        settings = dataset.id.get_create_plist()
        filters = [settings.get_filter(n) for n in range(settings.get_nfilters())]
        if not all(h5py.h5z.filter_avail(code) for code, *_ in filters):
            return None
        if _is_contiguous(dataset, settings):
            return partial(self._strided(dataset).fill, handle, buffers)
        reader = _DatasetReader(dataset, filters, buffers)
        if dataset.chunks is None or reader.chunk_bytes < _SMALL_CHUNK_BYTES:
            return reader.fill
        return ChunkWalk(dataset.chunks, dataset.dtype, reader.decode, buffers)

    def _strided(self, dataset: h5py.Dataset) -> Strided:
        stored = dataset.dtype, dataset.id.get_offset(), c_strides(self.shape, self.dtype.itemsize)
        return Strided(self.file, self.name, self.shape, *stored)

    def ranges(self, boxes: Sequence[Box]) -> list[Range]:
        def locate() -> list[Range]:
            with netcdf_lock(), h5py.File(handle.stream, "r") as root:
                if not self._is_stored_as(dataset := find_dataset(root, self.name)):
                    return []
                if self.chunks:
                    corners = (
                        tuple(np.multiply(at, self.chunks)) for at in chunks_in(boxes, self.chunks)
                    )
                    return chunk_ranges(handle.stream, dataset, corners)
                contiguous = _is_contiguous(dataset, dataset.id.get_create_plist())
                return self._strided(dataset).ranges(boxes) if contiguous else []

        if not self.file.url:
            return []
        with self.file.open() as handle:
            return handle.stream.without_waiting(locate)

    def _is_stored_as(self, dataset: Any) -> bool:
        return (
            isinstance(dataset, h5py.Dataset)
            and dataset.shape == self.shape
            and dataset.dtype.kind in "iuf"
            and dataset.dtype.newbyteorder("=") == self.native_dtype
            and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
        )

    @contextmanager
    def _library_fill(self, handle: Handle) -> Iterator[Fill]:
        group, name = posixpath.split(self.name)
        with _locked_ends(partial(_open_store, handle, group, self.netcdf_c)) as store:
            with netcdf_lock():
                variable = store.open_store_variable(name, store.ds.variables[name])

            def fill(box: Box, out: np.ndarray) -> None:
                with netcdf_lock():
                    out[...] = variable[box].values

            yield fill


def _is_contiguous(dataset: h5py.Dataset, settings: h5py.h5p.PropDCID) -> bool:
    """Whether all its values are at one offset of this file: not compact, virtual or external."""
    if settings.get_layout() != h5py.h5d.CONTIGUOUS or settings.get_external_count():
        return False
    allocated = dataset.id.get_storage_size() == dataset.nbytes
    return allocated and dataset.id.get_offset() is not None


class _DatasetReader:
    """Reads an open dataset: any box through HDF5, and whole chunks by itself where it can."""

    def __init__(self, dataset: h5py.Dataset, filters: list[tuple], buffers: Buffers) -> None:
        self._dataset, self._buffers = dataset, buffers
        self._shape, self._chunks = dataset.shape, dataset.chunks or dataset.shape
        self.chunk_bytes = math.prod(self._chunks) * dataset.dtype.itemsize
        shuffle, deflate = h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE
        unshuffle: codecs.Codec = partial(codecs.unshuffle, dataset.dtype.itemsize)
        undo = {shuffle: unshuffle, deflate: codecs.zlib}
        codes = [code for code, *_ in filters]
        widths = {values[:1] for code, _, values, _ in filters if code == shuffle}
        known = codes in ([], [shuffle], [deflate], [shuffle, deflate])
        direct = known and widths <= {(dataset.dtype.itemsize,)}
        self._codecs = [undo[code] for code in reversed(codes)] if direct else None

    def fill(self, box: Box, out: np.ndarray, in_out: Box | None = None) -> None:
        # Without a fill value, HDF5 leaves the memory of unwritten chunks as it finds it.
        out[...] = 0
        with netcdf_lock():
            self._dataset.read_direct(out, box or None, in_out)

    def decode(self, index: tuple[int, ...], out: np.ndarray) -> None:
        corner = tuple(i * n for i, n in zip(index, self._chunks, strict=True))
        if self._codecs is not None and (data := self._stored_chunk(corner)) is not None:
            return codecs.decode_chunk(self._codecs, data, as_bytes(out), self._buffers)
        ends = zip(corner, self._chunks, self._shape, strict=True)
        sizes = [min(n, end - start) for start, n, end in ends]
        box = tuple(slice(c, c + n) for c, n in zip(corner, sizes, strict=True))
        self.fill(box, out, tuple(slice(0, n) for n in sizes))

    def _stored_chunk(self, corner: tuple[int, ...]) -> np.ndarray | None:
        """None for a chunk that is unwritten, damaged or unfiltered, which is HDF5's to judge."""
        room = self._buffers.bytes("stored", self.chunk_bytes + self.chunk_bytes // 64 + 64)
        try:
            with netcdf_lock():
                skipped_filters, data = self._dataset.id.read_direct_chunk(corner, out=room)
        except (OSError, RuntimeError, ValueError):
            return None
        if skipped_filters or (len(data) == self.chunk_bytes and self._may_be_unfiltered(corner)):
            return None
        return room[: len(data)]

    def _may_be_unfiltered(self, corner: tuple[int, ...]) -> bool:
        """A dataset may store the chunks at its edges unfiltered, which h5py does not report."""
        ends = zip(corner, self._chunks, self._shape, strict=True)
        return bool(self._codecs) and any(start + n > end for start, n, end in ends)
