"""Read the header of a further NetCDF4 file of a series, by comparing it with an earlier one.

A NetCDF library takes many times longer to interpret a file than HDF5 takes to list what is in it,
and holds the HDF5 lock all the while. So each file is only *outlined*: its datasets' types, shapes,
storage and attributes are listed. If an earlier file had the same outline, apart from the values of
ordinary attributes, the library would interpret both alike, and its answer is used again. Nothing
is assumed of a file: if it differs in any other way, the library reads it.
"""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import h5py
import numpy as np
from h5py import h5, h5a, h5d, h5l, h5o, h5r, h5s, h5t

from dask_sidr.io.files import File
from dask_sidr.io.formats.hdf5_remote import FAILURES, hdf5_lock
from dask_sidr.io.read.header import Header
from dask_sidr.io.remote.stream import RemoteStream

_MOST_MODELS = 32
# Translating a type takes longer than reading an attribute of it.
_known_types: dict[bytes, tuple[np.dtype, h5t.TypeID]] = {}
Names = Mapping[h5d.DatasetID, str]
"""The name of each dataset of a group."""


@dataclass
class _Outline:
    """What HDF5 says of a group.

    ``form`` must be equal in files that share a header. ``attrs`` has the attributes of each
    dataset, and those of the group under "". ``values`` has the datasets that were read.
    """

    form: tuple = ()
    attrs: dict[str, dict[str, object]] = field(default_factory=dict)
    values: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass
class Series:
    """The files that a library has interpreted, by their form, as models for further files.

    ``wanted`` names the variables whose values are read on opening. ``blocks`` has the blocks that
    held the header of the latest model, by the size of that file.
    """

    models: dict[tuple, tuple[_Outline, Header]] = field(default_factory=dict)
    wanted: frozenset[str] = frozenset()
    blocks: dict[int, list[int]] = field(default_factory=dict)

    def learn(self, stream: RemoteStream, group: str, header: Header) -> None:
        """Keep a header that a library has read, as a model. The caller holds the HDF5 lock.

        A file from which texts were loaded is no model, since only a library reads those.
        """
        loaded = {n: e.values.dtype for n, e in header.entries.items() if e.values is not None}
        useful = all(dtype.kind in "iuf" for dtype in loaded.values())
        outline = (
            _outline(stream, group, ()) if useful and len(self.models) < _MOST_MODELS else None
        )
        # Dimensions that are no datasets of this group depend on the rest of the file.
        if outline and header.sizes.keys() <= outline.attrs.keys():
            self.models[outline.form] = outline, _moved(header, header.file)
            self.wanted, self.blocks = self.wanted.union(loaded), {stream.size: stream.held()}

    def header_of(
        self, file: File, stream: RemoteStream, group: str
    ) -> tuple[Header, dict[str, np.ndarray]] | None:
        """Return a file's header and its wanted values, or None if no model fits the file."""

        def outline() -> _Outline | None:
            """Outline the file under the HDF5 lock."""
            with hdf5_lock():
                return _outline(stream, group, self.wanted)

        if not self.models:
            return None
        stream.prefetch(self.blocks.get(stream.size, ()))
        if not (new := stream.without_waiting(outline)) or new.form not in self.models:
            return None
        old, model = self.models[new.form]
        header = _moved(model, file)
        shown = {"": header.attrs} | {name: entry.attrs for name, entry in header.entries.items()}
        for name, attrs in new.attrs.items():
            for key, value in attrs.items():
                if _same(value, was := old.attrs[name][key]):
                    continue
                # Only an attribute that the library passes on untouched may have another value.
                is_plain = isinstance(value, str | np.number) and type(value) is type(was)
                if not (is_plain and _same(was, shown.get(name, {}).get(key))):
                    return None
                shown[name][key] = value
        stored = {n: (e.layout.shape, e.layout.dtype) for n, e in header.entries.items()}
        return header, {n: v for n, v in new.values.items() if stored.get(n) == (v.shape, v.dtype)}


def _moved(header: Header, file: File) -> Header:
    """Return a copy of a header, without values, that describes another file."""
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


def _outline(stream: RemoteStream, path: str, wanted: Collection[str]) -> _Outline | None:
    """Outline the group at ``path``, and read the ``wanted`` datasets if they hold numbers.

    Return None if a part cannot be read, or if the group refers to anything outside itself.
    """
    with suppress(*FAILURES, TypeError), h5py.File(stream, "r") as root:
        group, outline, names = root[path or "/"], _Outline(), {}
        members, forms = list(group), dict[str, tuple]()
        # A failure does not end the loops, so that a stream learns of all the blocks that it lacks.
        for name in members:
            with suppress(*FAILURES):
                if group.id.links.get_info(name.encode()).type != h5l.TYPE_HARD:
                    return None
                if isinstance(member := h5o.open(group.id, name.encode()), h5d.DatasetID):
                    names[member] = name
                elif isinstance(member, h5py.h5g.GroupID):
                    forms[name] = ()
        for member, name in (*names.items(), (group.id, "")):
            with suppress(*FAILURES):
                settings = member.get_create_plist()
                outline.attrs[name] = attrs = _attributes(member, settings, names)
                storage = _storage(member, settings) if name else ()
                if name in wanted:
                    _, dtype, in_memory = _types(member.get_type())
                    if dtype.kind in "iuf" and not dtype.metadata:
                        outline.values[name] = values = np.zeros(member.shape, dtype.str)
                        member.read(h5s.ALL, h5s.ALL, values, in_memory)
                forms[name] = tuple(attrs), storage
        outline.form = path, *((name, forms[name]) for name in ("", *members))
        return outline
    return None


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
    """Return the attributes of a dataset or group, in the order in which libraries list them.

    One number is given as a NumPy scalar, and one plain text as a str. Anything else is given in a
    form that serves only for comparing.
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
    """Return a value as bytes and lists, with the name of its dataset for each reference."""
    if isinstance(value, h5r.Reference):
        return names[h5r.dereference(value, owner)]
    if isinstance(value, np.ndarray):
        value = value.tolist() if value.dtype.hasobject else value.tobytes()
    if isinstance(value, list | tuple):
        return [_comparable(each, owner, names) for each in value]
    return value
