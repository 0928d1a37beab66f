"""NetCDF3: the classic, 64-bit offset and CDF-5 formats.

The header is parsed here because no library tells where a variable's bytes are, and because
libraries make up zeros for the part of a file that is missing.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from dask_sidr.buffers import Buffers
from dask_sidr.io.files import File, Handle
from dask_sidr.io.read.header import Entry, Header, OpenRequest, Scan
from dask_sidr.io.read.layout import Strided, c_strides, whole_box

_TYPES = dict(enumerate(map(np.dtype, "i1 S1 >i2 >i4 >f4 >f8 u1 >u2 >u4 >i8 >u8".split()), 1))  # noqa: SIM905
_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12
_READ_AHEAD_BYTES = 16 << 10


class _Declared(NamedTuple):
    """A variable as the header declares it. The record dimension has length 0."""

    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    attrs: dict[str, object]
    dtype: np.dtype
    offset: int

    @property
    def per_record(self) -> bool:
        """Return whether the NetCDF3 variable has the record (unlimited) dimension."""
        return self.shape[:1] == (0,)

    @property
    def nbytes(self) -> int:
        """Return the variable's size in bytes, or that of one record if it has records."""
        return math.prod(self.shape[self.per_record :]) * self.dtype.itemsize


@contextmanager
def scan(file: File, request: OpenRequest) -> Iterator[Scan]:
    """Open a NetCDF3 file, and yield its header and a function that loads a variable by name.

    The header describes the variables and attributes. The function works until the ``with`` block
    ends.
    """
    with file.open() as handle:
        parser = _Parser(handle)
        records, dims, attrs, variables = parser.header()
        layouts = _lay_out(handle, variables, records, parser.position)
        entries = {v.name: _entry(v, layouts[v.name]) for v in variables}
        unlimited = frozenset(name for name, length in dims if length == 0)
        yield Header(file, entries, attrs, unlimited), lambda name: _load(handle, layouts[name])


def _entry(variable: _Declared, layout: Strided) -> Entry:
    """Convert a variable's NetCDF3 declaration to the description that all formats share.

    That has its dimensions, its attributes, the encoding that xarray gives it, and ``layout``,
    which says where its bytes are.
    """
    dtype, source = layout.native_dtype, layout.file.name
    encoding = {"dtype": dtype, "source": source, "original_shape": layout.shape}
    return Entry(variable.dims, variable.attrs, encoding, layout)


def _load(handle: Handle, layout: Strided) -> np.ndarray:
    """Read all of a variable's stored values from the open file."""
    if layout.fetched and layout.strides[:1] != c_strides(layout.shape, layout.dtype.itemsize)[:1]:
        return layout.read(whole_box(layout.shape))  # It asks for all records at once.
    out = np.empty(layout.shape, layout.native_dtype)
    if out.size:
        layout.fill(handle, Buffers(), whole_box(layout.shape), out)
    return out


def _lay_out(
    handle: Handle, variables: list[_Declared], records: int | None, header_bytes: int
) -> dict[str, Strided]:
    """Return the offset, shape and strides of each variable in a NetCDF3 file, by name.

    Raise if the file is too short for them, or if they overlap. ``records`` is the length of the
    record dimension; if it is None, that is worked out from the file's size.
    """
    in_record = [variable for variable in variables if variable.per_record]
    sizes = [variable.nbytes for variable in in_record]
    record_bytes = sizes[0] if len(sizes) == 1 else sum(map(_padded, sizes))
    placed = [variable for variable in variables if records != 0 or not variable.per_record]
    _check_offsets(handle.file, placed, header_bytes, record_bytes)
    if records is None:
        records = max(handle.size - in_record[0].offset, 0) // record_bytes if in_record else 0
    layouts = {}
    for v in variables:
        shape, strides, end = v.shape, c_strides(v.shape, v.dtype.itemsize), v.offset + v.nbytes
        if v.per_record:
            shape, strides = (records, *shape[1:]), (record_bytes, *strides[1:])
            end += (records - 1) * record_bytes
        if all(shape) and end > handle.size:
            raise handle.file.damaged(
                f"it is truncated: {v.name!r} ends at byte {end:,}, and the file at {handle.size:,}"
            )
        layouts[v.name] = Strided(handle.file, v.name, shape, v.dtype, v.offset, strides)
    return layouts


def _check_offsets(file: File, variables: list[_Declared], end: int, record_bytes: int) -> None:
    """Raise if the bytes of a NetCDF3 file's variables overlap each other or the header.

    ``end`` is the offset at which the header ends, and ``record_bytes`` the size of one record.
    """
    record_start = None
    for v in sorted(variables, key=lambda v: v.per_record):
        if v.per_record and record_start is None:
            record_start = v.offset
        beyond = record_start is not None and v.offset + v.nbytes > record_start + record_bytes
        if v.offset < end or beyond:
            raise file.damaged(f"its header puts {v.name!r} on top of other data")
        end = v.offset + v.nbytes


def _padded(count: int) -> int:
    """Round a number of bytes up to a multiple of four, as NetCDF3 does."""
    return count + -count % 4


class _Parser:
    """Parses a NetCDF3 header item by item, and never reads past the end of the file."""

    def __init__(self, handle: Handle) -> None:
        """Read the file's signature, whose version sets the width of counts and offsets."""
        self._handle, self._data, self.position = handle, b"", 0
        version = self._take(4)[3]
        self._count_bytes = 8 if version == 5 else 4
        self._offset_bytes = 4 if version == 1 else 8

    def header(
        self,
    ) -> tuple[int | None, list[tuple[str, int]], dict[str, object], list[_Declared]]:
        """Parse the header into its number of records, dimensions, attributes and variables.

        The number of records is None if the writer left it open.
        """
        records = self._count()
        dims = [(self._name(), self._count()) for _ in self._list(_DIMENSIONS)]
        attrs = self._attributes()
        variables = [self._variable(dims) for _ in self._list(_VARIABLES)]
        names = len(dict(dims)) + len({variable.name for variable in variables})
        self._require(names == len(dims) + len(variables), "uses a name twice")
        self._require(sum(n == 0 for _, n in dims) < 2, "has several record dimensions")
        return None if records == 256**self._count_bytes - 1 else records, dims, attrs, variables

    def _variable(self, dims: list[tuple[str, int]]) -> _Declared:
        """Parse the next variable's declaration, given the file's dimensions and their lengths."""
        name = self._name()
        ids = [self._count() for _ in self._repeat(self._count())]
        self._require(all(i < len(dims) for i in ids), f"gives {name!r} an unknown dimension")
        shape = tuple(dims[i][1] for i in ids)
        self._require(all(shape[1:]), f"gives {name!r} a record dimension that is not its first")
        attrs, dtype = self._attributes(), self._type()
        declared_bytes, offset = self._count(), self._integer(self._offset_bytes)
        variable = _Declared(name, tuple(dims[i][0] for i in ids), shape, attrs, dtype, offset)
        # The size is redundant, so it shows up a damaged length or type. It overflows at 4 GiB.
        size = _padded(variable.nbytes)
        agrees = _padded(declared_bytes) in (0, size) or size >= 2**32 - 4
        self._require(agrees, f"gives {name!r} a size that does not fit its shape")
        return variable

    def _attributes(self) -> dict[str, object]:
        """Parse the next list of attributes."""
        return dict(self._attribute() for _ in self._list(_ATTRIBUTES))

    def _attribute(self) -> tuple[str, object]:
        """Parse the next attribute into its name and value."""
        name, dtype = self._name(), self._type()
        data = self._take(self._count() * dtype.itemsize)
        if dtype.kind == "S" and name == "_FillValue":
            return name, np.bytes_(data)
        if dtype.kind == "S":
            return name, data.decode(errors="replace").replace("\0", "")
        values = np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))
        return name, values[0] if values.size == 1 else values

    def _list(self, tag: int) -> range:
        """Parse the tag and length that start a list in a NetCDF3 header. Return ``range(length)``.

        ``tag`` is the expected code for dimensions, attributes or variables. Raise on any other,
        unless the list is absent.
        """
        found, count = self._integer(4), self._count()
        self._require(found == tag or found == count == 0, "has an unknown section")
        return self._repeat(count)

    def _repeat(self, count: int) -> range:
        """Return ``range(count)``, after checking that so many items can fit in the file."""
        self._require(4 * count <= self._handle.size - self.position, "is truncated")
        return range(count)

    def _type(self) -> np.dtype:
        """Parse the next type code into a dtype."""
        code = self._integer(4)
        self._require(code in _TYPES, "names an unknown type")
        return _TYPES[code]

    def _name(self) -> str:
        """Parse the next name of a dimension, attribute or variable in the NetCDF3 header."""
        count = self._count()
        self._require(count > 0, "has an empty name")
        return self._take(count).decode(errors="replace")

    def _count(self) -> int:
        """Parse the next length or count, whose width depends on the file's version."""
        return self._integer(self._count_bytes)

    def _integer(self, count: int) -> int:
        """Parse the next big-endian integer of ``count`` bytes."""
        return int.from_bytes(self._take(count))

    def _take(self, count: int) -> bytes:
        """Return the next ``count`` bytes of the header, and move past them and their padding.

        More of the file is read if needed. Raise if it ends too soon.
        """
        start = self.position
        self.position += _padded(count)
        if self.position > len(self._data):
            self._require(self.position <= self._handle.size, "is truncated")
            end = max(self.position, 2 * start) + _READ_AHEAD_BYTES
            self._data += self._handle.read(len(self._data), end - len(self._data))
        return self._data[start : start + count]

    def _require(self, holds: bool, fault: str) -> None:
        """Unless ``holds`` is true, raise an error that the NetCDF header has this ``fault``."""
        if not holds:
            raise self._handle.file.damaged(f"its NetCDF header {fault}")
