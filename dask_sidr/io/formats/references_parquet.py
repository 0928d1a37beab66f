"""Reads kerchunk's references from a folder of Parquet files.

``.zmetadata`` has the Zarr metadata and ``record_size``. The references of an array's chunks,
counted row by row, are in ``<array>/refs.<n>.parq``, with ``record_size`` rows to a file. fsspec's
own reader is not used, because it takes a file that it cannot read for one of absent chunks.
"""

import functools
import io
import json
import math
import posixpath
from collections.abc import Iterable, Iterator

from dask_sidr.errors import SidrFileNotFoundError
from dask_sidr.io.files import File
from dask_sidr.io.formats.zarr_objects import UrlObjects

Reference = list | str | bytes | dict
"""A URL in a list, perhaps with an offset and a size, or else the object's own contents."""

_CACHED_FILES = 128


def stamp_of(folder: File) -> tuple[tuple[str, ...], ...]:
    """Return the path and version of each file of the references."""
    objects = UrlObjects(folder)
    if objects.listing(""):
        return tuple(map(tuple, folder.listing()))
    header = json.loads(bytes(objects.url_of(".zmetadata").fetch(0, None).result().data))
    keys = [".zmetadata", *_Index(header).files()]
    found = objects.versions(keys)
    infos = ((key, found[objects.url_of(key).path]) for key in keys)
    return tuple((f"/{key}", *folder.recorded_version(info)) for key, info in infos if info)


class _Index:
    """The contents of ``.zmetadata``, and the grid of each array's chunks."""

    def __init__(self, header: dict) -> None:
        self.metadata: dict[str, Reference] = header["metadata"]
        self.record_size: int = header["record_size"]
        self.grids: dict[str, list[int]] = {}
        for key, value in header["metadata"].items():
            if posixpath.basename(key) == ".zarray":
                array = value if isinstance(value, dict) else json.loads(value)
                lengths = zip(array["shape"], array["chunks"], strict=True)
                self.grids[posixpath.dirname(key)] = [-(-n // (k or 1)) for n, k in lengths]

    def files(self) -> Iterator[str]:
        for array, grid in self.grids.items():
            for record in range(-(-math.prod(grid) // self.record_size)):
                yield _file_name(array, record)


def _file_name(array: str, record: int) -> str:
    return posixpath.join(array, f"refs.{record}.parq")


class ParquetReferences:
    """The references in a folder, whose File has ``stamp_of`` it as its stamp."""

    def __init__(self, folder: File) -> None:
        self._folder, self._objects = folder, UrlObjects(folder)
        self._stamps = {path.lstrip("/"): tuple(stamp) for path, *stamp in folder.stamp}
        self._rows = functools.lru_cache(_CACHED_FILES)(self._read_rows)
        self._index = _Index(json.loads(self._read(".zmetadata")))

    def keys(self) -> Iterable[str]:
        """Return the keys of the metadata."""
        return self._index.metadata

    def urls(self) -> set[str]:
        rows = (
            row for name in self._index.files() if name in self._stamps for row in self._rows(name)
        )
        return {row[0] for row in rows if isinstance(row, list)}

    def get(self, key: str) -> Reference | None:
        if posixpath.basename(key).startswith((".z", "zarr.json")):
            return self._index.metadata.get(key)
        array = posixpath.dirname(key)
        while array and array not in self._index.grids:  # A key may have a folder for each axis.
            array = posixpath.dirname(array)
        grid, number = self._index.grids[array], 0
        position = key[len(array) :].strip("/").replace("/", ".").split(".")
        for digits, count in zip(position, grid, strict=False):
            number = number * count + int(digits)
        record, row = divmod(number, self._index.record_size)
        if (name := _file_name(array, record)) not in self._stamps:
            if not grid:  # A scalar that only carries attributes is often never written.
                return None
            raise SidrFileNotFoundError(
                f"{self._folder!r} lacks {name!r}, so it is not known where those chunks of "
                f"{array!r} are; put the file back, or make the references again, as JSON if the "
                "chunks were never written"
            )
        if row >= len(rows := self._rows(name)):
            raise self._folder.damaged(f"{name!r} has too few rows")
        return rows[row]

    def _read(self, name: str) -> bytes:
        reply = self._objects.url_of(name).fetch(0, None).result()
        # A listing may give a date more exactly than a read does, so an ETag alone decides.
        known = 2 if "ETag" in reply.info else None
        if self._folder.recorded_version(reply.info)[:known] != self._stamps.get(name, ())[:known]:
            raise self._folder.changed()
        return bytes(reply.data)

    def _read_rows(self, name: str) -> list[Reference | None]:
        with self._folder.blamed(f"the file {name!r}"):
            from pyarrow.parquet import ParquetFile

            data = io.BytesIO(self._read(name))
            table = ParquetFile(data, page_checksum_verification=True).read(use_threads=False)
            columns = [
                table[column].to_pylist() if column in table.column_names else [None] * len(table)
                for column in ("path", "offset", "size", "raw")
            ]
        return list(map(_reference, *columns))


def _reference(path: object, offset: int, size: int, raw: object) -> Reference | None:
    """Return what one row says. An empty cell is None or NaN, depending on who wrote it."""
    if isinstance(raw, bytes | str):
        return raw
    if not isinstance(path, str):
        return None
    return [path, offset, size] if offset or size else [path]
