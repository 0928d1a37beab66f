"""Read kerchunk's references from a folder of Parquet files.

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
from dask_sidr.io.formats.zarr_objects import UrlObjects, number_in_grid

Reference = list | str | bytes | dict
"""A URL in a list, perhaps with an offset and a size, or else the object's own contents."""

_CACHED_FILES = 128


def stamp_of(folder: File) -> tuple[tuple[str, ...], ...]:
    """Return the path and version of each file in a folder of kerchunk Parquet references."""
    objects = UrlObjects(folder)
    if objects.listing(""):
        return tuple(map(tuple, folder.listing()))
    header = json.loads(bytes(objects.locate(".zmetadata").fetch().result().data))
    keys = [".zmetadata", *_file_names(header)]
    found = objects.versions(keys)
    infos = ((key, found[objects.path_of(key)]) for key in keys)
    return tuple((f"/{key}", *folder.recorded_version(info)) for key, info in infos if info)


def _grids(header: dict) -> dict[str, list[int]]:
    """Return each array's number of chunks along each axis, from the contents of ``.zmetadata``."""
    grids = {}
    for key, value in header["metadata"].items():
        if posixpath.basename(key) == ".zarray":
            array = value if isinstance(value, dict) else json.loads(value)
            lengths = zip(array["shape"], array["chunks"], strict=True)
            grids[posixpath.dirname(key)] = [-(-n // (k or 1)) for n, k in lengths]
    return grids


def _file_names(header: dict) -> Iterator[str]:
    """Yield the names of all the Parquet files that the contents of ``.zmetadata`` call for."""
    for array, grid in _grids(header).items():
        for record in range(-(-math.prod(grid) // header["record_size"])):
            yield _file_name(array, record)


def _file_name(array: str, record: int) -> str:
    """Return the relative path of the Parquet file number ``record`` of an array's references."""
    return posixpath.join(array, f"refs.{record}.parq")


class ParquetReferences:
    """The kerchunk references in a folder of Parquet files, for look-up by Zarr key.

    The folder's ``stamp`` must come from ``stamp_of``.
    """

    def __init__(self, folder: File) -> None:
        """Read the folder's ``.zmetadata``. The Parquet files are read when they are needed."""
        self._folder, self._objects = folder, UrlObjects(folder)
        self._stamps = {path.lstrip("/"): tuple(stamp) for path, *stamp in folder.stamp}
        self._rows = functools.lru_cache(_CACHED_FILES)(self._read_rows)
        self._header = json.loads(self._read(".zmetadata"))
        self._grids = _grids(self._header)

    def keys(self) -> Iterable[str]:
        """Return the keys of the Zarr metadata. Those of the chunks are not listed."""
        return self._header["metadata"]

    def values(self) -> Iterator[Reference | None]:
        """Yield each chunk's kerchunk reference, or None if absent, from all Parquet files."""
        for name in self._stamps.keys() & _file_names(self._header):
            yield from self._rows(name)

    def get(self, key: str) -> Reference | None:
        """Return the kerchunk reference for a Zarr key, or None if that object is absent.

        A reference is ``[url]``, ``[url, offset, size]`` or the contents themselves. Raise if the
        Parquet file that should have it is missing or too short.
        """
        if posixpath.basename(key).startswith((".z", "zarr.json")):
            return self._header["metadata"].get(key)
        array = posixpath.dirname(key)
        while array and array not in self._grids:  # A key may have a folder for each axis.
            array = posixpath.dirname(array)
        grid = self._grids[array]
        record, row = divmod(number_in_grid(key[len(array) :], grid), self._header["record_size"])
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
        """Return the contents of a file in the folder, or raise if it changed since the opening."""
        reply = self._objects.locate(name).fetch().result()
        self._folder.check_reply(reply.info, self._stamps.get(name, ()))
        return bytes(reply.data)

    def _read_rows(self, name: str) -> list[Reference | None]:
        """Read one Parquet file, and return the chunk reference in each row, or None if absent."""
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
    """Convert a row of a kerchunk Parquet file to a reference, or to None if the chunk is absent.

    The reference is the inline data ``raw``, or else ``[path, offset, size]``, or ``[path]`` for a
    whole file. An empty field is None or NaN, depending on who wrote it.
    """
    if isinstance(raw, bytes | str):
        return raw
    if not isinstance(path, str):
        return None
    return [path, offset, size] if offset or size else [path]
