"""NetCDF4 and plain HDF5.

HDF5 finds the bytes. Contiguous data and deflated, shuffled chunks are then decoded here, outside
the lock that every call into the libraries must hold.
"""

import math
import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import IO, TypeVar

import h5netcdf
import h5py
import netCDF4
import numpy as np
import xarray as xr
from xarray.backends import H5NetCDFStore, NetCDF4DataStore

from dask_sidr.buffers import Buffers, as_bytes
from dask_sidr.errors import SidrOSError, SidrValueError
from dask_sidr.io.files import File, Handle
from dask_sidr.io.formats.hdf5_remote import chunk_ranges, fetch_header, find_dataset, hdf5_lock
from dask_sidr.io.formats.hdf5_series import Series
from dask_sidr.io.formats.hdf5_sources import check_link, sources_of
from dask_sidr.io.read import codecs
from dask_sidr.io.read.header import Entry, Header, OpenRequest, Scan
from dask_sidr.io.read.layout import ChunkWalk, Fill, Layout, Strided, c_strides, chunks_in
from dask_sidr.io.read.source import Box
from dask_sidr.io.remote.requests import Range
from dask_sidr.io.remote.stream import RemoteStream

_SMALL_CHUNK_BYTES = 16 << 10
"""Below this, HDF5's own loop over chunks is faster than one in Python."""

_PEEK_BYTES = 8 << 10

T = TypeVar("T")
Store = NetCDF4DataStore | H5NetCDFStore


@contextmanager
def scan(file: File, request: OpenRequest, series: Series | None = None) -> Iterator[Scan]:
    """Yield the header of a group, and a function that reads a variable while the file is open.

    A remote file is first compared with the earlier files of its ``series``, which is quicker.
    """
    with file.open() as handle, ExitStack() as stack:
        series = series if isinstance(handle.stream, RemoteStream) else None
        if series and (known := series.header_of(file, handle.stream, request.group)):
            header, values = known
            library = cache(lambda: stack.enter_context(_interpreted(handle, request))[1])
            yield header, lambda name: values[name] if name in values else library()(name)
            return
        header, load = stack.enter_context(_interpreted(handle, request))
        yield header, load
        if series:
            series.learn(handle.stream, request.group, header)


@contextmanager
def _interpreted(handle: Handle, request: OpenRequest) -> Iterator[Scan]:
    """Scan an open file with a NetCDF library, and hold the HDF5 lock until the block ends."""
    file = handle.file
    with ExitStack() as stack:
        if isinstance(handle.stream, RemoteStream) and not _contents(handle):
            fetch_header(handle.stream, request.group)
        stack.enter_context(hdf5_lock())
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
            yield header, partial(_load, handle, header, store, variables, survey)


def _contents(handle: Handle) -> bytes | None:
    """Return the bytes of a remote file so small that they came with its header, or else None."""
    return handle.stream.whole() if isinstance(handle.stream, RemoteStream) else None


def _indexes(store: Store) -> dict[str, xr.Variable]:
    """Return the variables of a group that have the name of a dimension."""
    stored = store.ds.variables
    names = (name for name in store.ds.dimensions if name in stored)
    return {name: store.open_store_variable(name, stored[name]) for name in names}


def _target(handle: Handle) -> IO[bytes] | str:
    """Return what h5py should open: a remote file's stream, or a local file's path.

    Only by its path can HDF5 follow a file's links to other files.
    """
    return handle.stream if handle.file.remote else handle.file.path


def _find_group(file: File, root: h5py.File, path: str) -> h5py.Group:
    """Return the group at ``path``, or raise an error that lists the file's top groups."""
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
    """Choose the library for the group at ``path``, and find the other files that it draws on."""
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


def _load(
    handle: Handle,
    header: Header,
    store: Store,
    variables: dict[str, xr.Variable],
    survey: _Survey,
    name: str,
) -> np.ndarray:
    """Read a variable's stored values. Raise if they are in another file that cannot be read."""
    if name in survey.refusals:
        raise survey.refusals[name]
    variable = variables[name]
    if not isinstance(store, NetCDF4DataStore) or variable.dtype.kind not in "iuf":
        return variable.values
    # This is twice as fast as xarray's indexing, which matters when opening a thousand files.
    stored = store.ds.variables[name]
    stored.set_auto_maskandscale(False)
    values = np.asarray(stored[...])
    if name not in survey.sources and _may_lack_source(stored, values):
        with h5py.File(_target(handle), "r") as root:
            sources_of(handle.file, root, find_dataset(root, header.entries[name].layout.name))
    return values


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
    """Open a group as an xarray store, with netCDF4 or else h5netcdf. The caller holds the lock."""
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
    """Enter and leave the context that ``make`` returns under the HDF5 lock, but run without it."""
    stack = ExitStack()
    with hdf5_lock():
        opened = stack.enter_context(make())
    try:
        yield opened
    finally:
        with hdf5_lock():
            stack.close()


@dataclass(frozen=True)
class Hdf5Layout(Layout):
    """A variable of an HDF5 file, at the path ``name``. Its chunks are located only on reading.

    ``netcdf_c`` chooses netCDF4 over h5netcdf for what h5py cannot read. ``sources`` are the other
    files that hold its values, as for a virtual dataset.
    """

    chunks: tuple[int, ...] | None
    netcdf_c: bool
    sources: tuple[File, ...] = ()

    def version(self, thorough: bool) -> tuple:
        """Return the stamps of the file and of the other files that hold the values."""
        return *self.file.stamp, *((source.path, *source.stamp) for source in self.sources)

    @property
    def files(self) -> list[File]:
        """Return the file, and the other files that hold the values."""
        return [self.file, *self.sources]

    @property
    def chunk_shape(self) -> tuple[int, ...] | None:
        """Return the shape of the HDF5 chunks, or None if the variable is not chunked."""
        return self.chunks

    @contextmanager
    def open(self, buffers: Buffers) -> Iterator[Fill]:
        """Open the file, and yield a function that reads a box of the variable into an array."""
        with self.file.open() as handle, ExitStack() as stack:
            root = stack.enter_context(_locked_ends(partial(h5py.File, _target(handle), "r")))
            with hdf5_lock():
                fill = self._hdf5_fill(root, handle, buffers)
            fill = fill or stack.enter_context(self._library_fill(handle))

            def checked(box: Box, out: np.ndarray) -> None:
                """Read a box into ``out``, and raise if any of the files has changed meanwhile."""
                try:
                    fill(box, out)
                finally:
                    handle.check_unchanged()
                    for source in self.sources:
                        source.check_unchanged()

            yield checked

    def _check_sources(self, root: h5py.File, dataset: h5py.Dataset) -> None:
        """Raise if the values are now in other files, or versions, than they were on opening."""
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
        """Return the quickest function that reads boxes of the variable without a NetCDF library.

        Return None if the HDF5 dataset is not simply the variable, or if h5py lacks its filters.
        """
        check_link(self.file, root, self.name)
        dataset = find_dataset(root, self.name)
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
        """Return the layout of a contiguous dataset, which can be read without HDF5."""
        stored = dataset.dtype, dataset.id.get_offset(), c_strides(self.shape, self.dtype.itemsize)
        return Strided(self.file, self.name, self.shape, *stored)

    def ranges(self, boxes: Sequence[Box]) -> list[Range]:
        """Return the byte ranges of a remote file that these boxes need, as far as is known."""

        def locate() -> list[Range]:
            """Look the ranges up in the file's metadata, under the HDF5 lock."""
            with hdf5_lock(), h5py.File(handle.stream, "r") as root:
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

    def _is_stored_as(self, dataset: h5py.HLObject | None) -> bool:
        """Return whether an HDF5 object is a dataset of plain numbers with this shape and dtype."""
        return (
            isinstance(dataset, h5py.Dataset)
            and dataset.shape == self.shape
            and dataset.dtype.kind in "iuf"
            and dataset.dtype.newbyteorder("=") == self.native_dtype
            and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
        )

    @contextmanager
    def _library_fill(self, handle: Handle) -> Iterator[Fill]:
        """Yield a function that reads boxes through a NetCDF library, which is the slowest way."""
        group, name = posixpath.split(self.name)
        with _locked_ends(partial(_open_store, handle, group, self.netcdf_c)) as store:
            with hdf5_lock():
                variable = store.open_store_variable(name, store.ds.variables[name])

            def fill(box: Box, out: np.ndarray) -> None:
                """Read a box into ``out``, under the HDF5 lock."""
                with hdf5_lock():
                    out[...] = variable[box].values

            yield fill


def _is_contiguous(dataset: h5py.Dataset, settings: h5py.h5p.PropDCID) -> bool:
    """Return whether all of a dataset's values lie together at one offset of its own file."""
    if settings.get_layout() != h5py.h5d.CONTIGUOUS or settings.get_external_count():
        return False
    allocated = dataset.id.get_storage_size() == dataset.nbytes
    return allocated and dataset.id.get_offset() is not None


class _DatasetReader:
    """Reads an open dataset: any box through HDF5, and whole chunks by itself where it can."""

    def __init__(self, dataset: h5py.Dataset, filters: list[tuple], buffers: Buffers) -> None:
        """Choose the codecs that undo the dataset's ``filters``, if they are known here."""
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
        """Read a box through HDF5 into ``out``, or into the part ``in_out`` of it."""
        # Without a fill value, HDF5 leaves the memory of unwritten chunks as it finds it.
        out[...] = 0
        with hdf5_lock():
            self._dataset.read_direct(out, box or None, in_out)

    def decode(self, index: tuple[int, ...], out: np.ndarray) -> None:
        """Read the chunk at ``index`` into ``out``, outside the HDF5 lock if possible."""
        corner = tuple(i * n for i, n in zip(index, self._chunks, strict=True))
        if self._codecs is not None and (data := self._stored_chunk(corner)) is not None:
            return codecs.decode_chunk(self._codecs, data, as_bytes(out), self._buffers)
        ends = zip(corner, self._chunks, self._shape, strict=True)
        sizes = [min(n, end - start) for start, n, end in ends]
        box = tuple(slice(c, c + n) for c, n in zip(corner, sizes, strict=True))
        self.fill(box, out, tuple(slice(0, n) for n in sizes))

    def _stored_chunk(self, corner: tuple[int, ...]) -> np.ndarray | None:
        """Return the compressed bytes of the chunk that starts at ``corner``.

        Return None for a chunk that is unwritten, damaged or unfiltered, and so is left to HDF5.
        """
        room = self._buffers.bytes("stored", self.chunk_bytes + self.chunk_bytes // 64 + 64)
        try:
            with hdf5_lock():
                skipped_filters, data = self._dataset.id.read_direct_chunk(corner, out=room)
        except (OSError, RuntimeError, ValueError):
            return None
        if skipped_filters or (len(data) == self.chunk_bytes and self._may_be_unfiltered(corner)):
            return None
        return room[: len(data)]

    def _may_be_unfiltered(self, corner: tuple[int, ...]) -> bool:
        """Return whether the chunk at ``corner`` overhangs the edge of a dataset that has filters.

        HDF5 may store such a chunk unfiltered, which h5py does not report.
        """
        ends = zip(corner, self._chunks, self._shape, strict=True)
        return bool(self._codecs) and any(start + n > end for start, n, end in ends)
