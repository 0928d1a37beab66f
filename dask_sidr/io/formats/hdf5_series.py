"""Read the header of a further NetCDF4 file of a series, by comparing it with an earlier one.

A NetCDF library takes many times longer to interpret a file than HDF5 takes to list what is in it,
and holds the HDF5 lock all the while. So each file is only *outlined*: its datasets' types, shapes,
storage and attributes are listed. If an earlier file had the same outline, apart from the values of
ordinary attributes, the library would interpret both alike, and its answer is used again. Nothing
is assumed of a file: if it differs in any other way, the library reads it.

Outlining never waits for the network while it holds the lock, and fetches many blocks at a time.
So it is also done for a lone remote file, whose blocks are then at hand for the library.
"""

import itertools
import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import h5py
import numpy as np
from h5py import h5, h5a, h5d, h5l, h5o, h5r, h5s, h5t

from dask_sidr.io.files import File
from dask_sidr.io.formats.hdf5_remote import FAILURES, hdf5_lock
from dask_sidr.io.read.header import Header
from dask_sidr.io.remote.stream import RemoteStream

_MOST_MODELS = 32
_LARGEST_COORDINATE_BYTES = 4 << 20
# Translating a type takes longer than reading an attribute of it.
_known_types: dict[bytes, tuple[np.dtype, h5t.TypeID]] = {}
Names = Mapping[h5d.DatasetID, str]
"""The name of each dataset of a group."""


@dataclass
class Outline:
    """The structure and attributes of an HDF5 group, as h5py lists them without a NetCDF library.

    ``form`` has the datasets' types, shapes and storage, and must be equal in files that share a
    header. ``attrs`` has the attributes of each dataset, and those of the group under "".
    ``values`` has the numeric datasets that were read.
    """

    form: tuple = ()
    attrs: dict[str, dict[str, object]] = field(default_factory=dict)
    values: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass
class Series:
    """The parsed headers of files that are opened together, kept for reuse by similar files.

    ``models`` has each header under its file's structure. ``wanted`` names the variables whose
    values are read on opening. ``blocks`` has the numbers of the blocks of bytes that held the
    latest such header, by the size of that file.
    """

    models: dict[tuple, tuple[Outline, Header]] = field(default_factory=dict)
    wanted: frozenset[str] = frozenset()
    blocks: dict[int, list[int]] = field(default_factory=dict)

    def outline(self, stream: RemoteStream, group: str) -> Outline | None:
        """List the structure, attributes and coordinate values of a group of a remote HDF5 file.

        The result is for comparing the file with earlier ones. The bytes fetched for it stay cached
        in ``stream``. Return None if a part cannot be read, or if the group refers to anything
        outside itself.
        """
        stream.prefetch(self.blocks.get(stream.size, ()))
        return stream.without_waiting(partial(_outline, stream, group, self.wanted))

    def learn(self, stream: RemoteStream, outline: Outline, header: Header) -> None:
        """Remember a parsed NetCDF header, so that later files of the same structure can reuse it.

        ``outline`` is that structure. The header is not kept if strings were loaded from the file,
        since only a NetCDF library reads those, if its dimensions are defined outside the group, or
        if too many are kept already.
        """
        loaded = {n: e.values.dtype for n, e in header.entries.items() if e.values is not None}
        is_useful = all(dtype.kind in "iuf" for dtype in loaded.values())
        # Dimensions that are no datasets of this group depend on the rest of the file.
        is_whole = header.sizes.keys() <= outline.attrs.keys()
        if is_useful and is_whole and len(self.models) < _MOST_MODELS:
            self.models[outline.form] = replace(outline, values={}), _moved(header, header.file)
            self.wanted, self.blocks = self.wanted.union(loaded), {stream.size: stream.held()}

    def header_of(self, file: File, new: Outline) -> Header | None:
        """Make a file's NetCDF header from that of an earlier file with the same structure.

        ``new`` lists the file's structure and attributes. Only the values of ordinary attributes
        may differ; return None if no earlier file fits. Arrays whose shape or dtype is not as in
        the header are removed from ``new.values``.
        """
        if new.form not in self.models:
            return None
        old, model = self.models[new.form]
        header = _moved(model, file)
        shown = {"": header.attrs} | {name: entry.attrs for name, entry in header.entries.items()}
        for name, attrs in new.attrs.items():
            for key, value in attrs.items():
                if not _same(value, was := old.attrs[name][key]):
                    # Only an attribute that the library passes on untouched may have another value.
                    is_plain = isinstance(value, str | np.number) and type(value) is type(was)
                    if not (is_plain and _same(was, shown.get(name, {}).get(key))):
                        return None
                    shown[name][key] = value
        stored = {n: (e.layout.shape, e.layout.dtype) for n, e in header.entries.items()}
        new.values = {n: v for n, v in new.values.items() if stored.get(n) == (v.shape, v.dtype)}
        return header


def _moved(header: Header, file: File) -> Header:
    """Return a copy of one file's header that points at ``file``, without any loaded values."""
    source = {"source": file.name}
    entries = {
        name: type(e)(e.dims, dict(e.attrs), e.encoding | source, replace(e.layout, file=file))
        for name, e in header.entries.items()
    }
    return Header(file, entries, dict(header.attrs), header.unlimited)


def _same(a: object, b: object) -> bool:
    """Return whether two attributes have the same type and value. NaN equals NaN."""
    if type(a) is not type(b):
        return False
    return a.tobytes() == np.asarray(b).tobytes() if isinstance(a, np.number) else a == b


def _outline(stream: RemoteStream, path: str, wanted: Collection[str]) -> Outline | None:
    """List the datasets of a remote HDF5 group with their types, shapes, storage and attributes.

    The values of the ``wanted`` datasets are read too or, if none is named, those of small
    coordinates. Return None if a part cannot be read, or if the group at ``path`` refers to
    anything outside itself.
    """
    with hdf5_lock(), suppress(*FAILURES, TypeError), h5py.File(stream, "r") as root:
        group, outline, names = root[path or "/"], Outline(), {}
        members, forms = list(group), dict[str, tuple]()
        # A failure does not end the loops, so that a stream learns of all the blocks that it lacks.
        # It leaves its member without a form, and so does a link.
        for name in members:
            with suppress(*FAILURES):
                is_hard = group.id.links.get_info(name.encode()).type == h5l.TYPE_HARD
                member = h5o.open(group.id, name.encode()) if is_hard else None
                if isinstance(member, h5d.DatasetID):
                    names[member] = name
                elif isinstance(member, h5py.h5g.GroupID):
                    forms[name] = ()
        for member, name in (*names.items(), (group.id, "")):
            with suppress(*FAILURES, TypeError):
                settings = member.get_create_plist()
                outline.attrs[name] = attrs = _attributes(member, settings, names)
                forms[name] = tuple(attrs), _storage(member, settings) if name else ()
        chosen = wanted or _coordinates(outline)
        most_bytes = math.inf if wanted else _LARGEST_COORDINATE_BYTES
        for member, name in names.items():
            values = _numbers(member, most_bytes) if name in chosen and name in forms else None
            if values is not None:
                outline.values[name] = values
        outline.form = path, *((name, forms[name]) for name in ("", *members))
        return outline
    return None


def _numbers(dataset: h5d.DatasetID, most_bytes: float) -> np.ndarray | None:
    """Read a whole HDF5 dataset of plain numbers into an array.

    Return None if it is larger than ``most_bytes``, holds anything else, or cannot be read.
    """
    with suppress(*FAILURES, TypeError):
        _, dtype, in_memory = _types(dataset.get_type())
        if math.prod(dataset.shape) * dtype.itemsize <= most_bytes:
            values = np.zeros(dataset.shape, dtype)
            dataset.read(h5s.ALL, h5s.ALL, values, in_memory)
            return values.view(dtype.str) if dtype.kind in "iuf" and not dtype.metadata else None
    return None


def _coordinates(outline: Outline) -> set[str]:
    """Return the names of an HDF5 group's dimensions, coordinates and bounds, by its attributes."""
    keys = itertools.product(outline.attrs.values(), ("bounds", "coordinates"))
    named = {name for attrs, key in keys for name in str(attrs.get(key)).split()}
    return named | {name for name, attrs in outline.attrs.items() if "CLASS" in attrs}


def _storage(dataset: h5d.DatasetID, settings: h5py.h5p.PropDCID) -> tuple:
    """Return a dataset's type, shape, chunks and filters. Raise if it draws on other files."""
    layout, space = settings.get_layout(), dataset.get_space()
    if layout == h5d.VIRTUAL or settings.get_external_count():
        raise ValueError("the values are elsewhere")
    chunks = settings.get_chunk() if layout == h5d.CHUNKED else None
    filters = tuple(map(settings.get_filter, range(settings.get_nfilters())))
    limits = space.get_simple_extent_dims(maxdims=True)
    return dataset.get_type().encode(), space.shape, limits, layout, chunks, filters


def _attributes(
    owner: h5d.DatasetID | h5py.h5g.GroupID, settings: h5py.h5p.PropOCID, names: Names
) -> dict[str, object]:
    """Return the attributes of an HDF5 dataset or group, in the order in which libraries list them.

    One number is given as a NumPy scalar, and one plain text as a str. Anything else is given in a
    form that serves only for comparing. ``settings`` is the owner's creation property list, and
    ``names`` names the datasets that attributes may refer to.
    """
    keys: list[bytes] = []
    order = h5.INDEX_CRT_ORDER if settings.get_attr_creation_order() else h5.INDEX_NAME
    h5a.iterate(owner, keys.append, index_type=order)
    attrs: dict[str, object] = {}
    for key in keys:
        attribute = h5a.open(owner, key)
        (stored, dtype, in_memory), shape = _types(attribute.get_type()), attribute.shape
        value = np.zeros(0 if shape is None else shape, dtype)
        if value.size:
            attribute.read(value, in_memory)
        one = value.flat[0] if value.size == 1 else None
        if isinstance(one, bytes) and len(one) > 1 and one.isascii() and b"\0" not in one:
            one = one.decode()
        elif not isinstance(one, np.number):
            one = stored, shape, _comparable(value, owner, names)
        attrs[key.decode()] = one
    return attrs


def _types(stored: h5t.TypeID) -> tuple[bytes, np.dtype, h5t.TypeID]:
    """Return an HDF5 type as bytes, and the NumPy and HDF5 types in which to read its values."""
    if (key := stored.encode()) not in _known_types:
        _known_types[key] = stored.dtype, h5t.py_create(stored.dtype)
    return key, *_known_types[key]


def _comparable(value: object, owner: h5d.DatasetID | h5py.h5g.GroupID, names: Names) -> object:
    """Return an attribute's value as bytes and lists, which can be compared between files.

    A reference becomes the name of its dataset, which ``names`` gives.
    """
    if isinstance(value, h5r.Reference):
        return names.get(h5r.dereference(value, owner)) or object()  # That equals no other.
    if isinstance(value, np.ndarray):
        value = value.tolist() if value.dtype.hasobject else value.tobytes()
    if isinstance(value, list | tuple):
        return [_comparable(each, owner, names) for each in value]
    return value
