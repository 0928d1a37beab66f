"""Open kerchunk's references, in JSON or Parquet: a Zarr store with its chunks in other files."""

import base64
import functools
import json
import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from urllib.parse import unquote

from dask_sidr.errors import SidrFileNotFoundError, SidrOSError, SidrValueError
from dask_sidr.io.files import (
    NODE_METADATA,
    File,
    is_url,
    is_zarr_folder,
    without_credentials,
)
from dask_sidr.io.formats import zarr_store
from dask_sidr.io.formats.references_access import options_for, server_of
from dask_sidr.io.formats.references_parquet import ParquetReferences, Reference, stamp_of
from dask_sidr.io.formats.zarr_objects import Objects, is_denial
from dask_sidr.io.read.header import OpenRequest, Scan
from dask_sidr.io.remote.faults import cause_of
from dask_sidr.io.remote.requests import Range, Reply, Target, Url, connect, in_background

SIGNATURE = rb'(\xef\xbb\xbf)?\s*\{\s*"'
"""How a file of JSON references starts."""


def scan(file: File, request: OpenRequest) -> AbstractContextManager[Scan]:
    """Return a context with the header of the described store, and a way to load a variable."""
    if not file.stamp:
        file = replace(file, stamp=stamp_of(file))
    return zarr_store.scan(file, request, References(file))


def is_parquet(file: File) -> bool:
    """Return whether a folder holds Parquet references, and is not a Zarr store."""
    if file.remote:
        return file.name.rstrip("/").endswith((".parq", ".parquet"))
    return os.path.exists(os.path.join(file.path, ".zmetadata")) and not is_zarr_folder(file.path)


@dataclass(frozen=True)
class _LocalFile:
    """A local file that references point to."""

    path: str

    def fetch(self, start: int, stop: int | None) -> "Future[Reply]":
        """Start reading the bytes ``[start:stop]`` in the background."""
        return in_background(self._read, start, stop)

    def _read(self, start: int, stop: int | None) -> Reply:
        """Return the bytes ``[start:stop]`` of the file, with its size and date."""
        with open(self.path, "rb") as stream:
            stream.seek(start)
            data = stream.read(-1 if stop is None else stop - start)
            status = os.fstat(stream.fileno())
        return Reply(data, {"size": status.st_size, "mtime": status.st_mtime_ns})


@dataclass(frozen=True)
class _ByVersion:
    """A file as the key of a cache, where only ``key`` is compared."""

    key: tuple
    file: File = field(compare=False)


@functools.lru_cache(maxsize=4)
def _loaded(key: _ByVersion) -> dict[str, Reference] | ParquetReferences:
    """Read and cache a file of references. Each process does so, so no task carries them."""
    file = key.file
    if file.is_folder:
        return ParquetReferences(file)
    with file.open() as handle:
        text = handle.read(0, handle.size)
    found = json.loads(text)
    references = found.get("refs", found)
    if found.get("gen") or found.get("templates"):
        raise SidrValueError(
            f"{file!r} makes its references from templates; write them out in full, as "
            "VirtualiZarr does"
        )
    if not references.keys() & NODE_METADATA:
        raise SidrValueError(f"{file!r} is JSON, but not kerchunk's references; check the path")
    return references


class References(Objects):
    """The objects of a store that kerchunk's references describe."""

    @cached_property
    def _references(self) -> dict[str, Reference] | ParquetReferences:
        """Return the references by key, from this process's cache if it has this version."""
        return _loaded(_ByVersion(self.file.cached_as, self.file))

    @cached_property
    def _targets(self) -> dict[str, Target]:
        """Return the cache of the files and URLs that have been looked up, by their URLs."""
        return {}

    @cached_property
    def _servers(self) -> Callable[[], set[str]]:
        """Return a function that finds all the servers that the references name.

        It reads all the references, so it is called only when that is needed.
        """
        references = self._references.values
        return functools.cache(
            lambda: set(map(server_of, {at[0] for at in references() if isinstance(at, list)}))
        )

    @property
    def has_version(self) -> bool:
        """Return whether the references' own files have versions."""
        return self.file.has_version

    @property
    def other_files(self) -> list[File]:
        """Return the targets that have been looked up, which include all that a query reads."""
        targets = list(self._targets.items())
        paths = (each.path if isinstance(each, _LocalFile) else url for url, each in targets)
        return [File(path, selectors={}) for path in paths]

    def _target(self, url: str) -> Target:
        """Return the local file or the connected URL that a reference points to."""
        if url not in self._targets:
            path = url.removeprefix("file://")
            if is_url(path):
                self._targets[url] = Url(*connect(url, options_for(url, self.file, self._servers)))
            else:
                path = path if os.path.exists(path) else unquote(path)
                self._targets[url] = _LocalFile(os.path.abspath(path))
        return self._targets[url]

    def locate(self, key: str, start: int = 0, stop: int | None = None) -> Range | None:
        """Return where the bytes ``[start:stop]`` of an object are, or None if it is absent."""
        if (found := self._references.get(key)) is None:
            return None
        if isinstance(found, list):
            url, offset, size = found if len(found) == 3 else (found[0], 0, None)
            if size is None:
                return Range(self._target(url), start, stop, 0)
            span = range(int(offset), int(offset + size))[start:stop]
            return Range(self._target(url), span.start, span.stop, len(span))
        data = _inline(found)[start:stop]
        return Range(_LocalFile(""), 0, None, len(data), Reply(data, {}))

    def names(self, folder: str) -> list[str]:
        """Return the names of the objects and folders in a folder of the store."""
        keys = self._references.keys()
        prefix = f"{folder}/".lstrip("/")
        return sorted({k[len(prefix) :].partition("/")[0] for k in keys if k.startswith(prefix)})

    def read(self, key: str, where: Range, fetch: Callable[[], Reply]) -> Reply | None:
        """Return the reply of ``fetch``, or raise if the referenced file does not exist."""
        if (reply := super().read(key, where, fetch)) is None:
            raise SidrFileNotFoundError(
                f"{self.file!r} refers to {without_credentials(where.target.path)!r}, which does "
                "not exist; put it back, or make the references again"
            )
        return reply

    def _unless_absent(self, key: str, fetch: Callable[[], Reply]) -> Reply | None:
        """Return the reply of ``fetch`` or None if absent, and explain any denial of access."""
        try:
            return super()._unless_absent(key, fetch)
        except OSError as error:
            if not (is_denial(error) and (where := self.locate(key))):
                raise
            raise SidrOSError(
                f"{self.file!r} refers to {without_credentials(where.target.path)!r}, to which "
                f"access is denied ({self.file.redact(cause_of(error))}); if you trust its server, "
                "give that its own options, as in storage_options={'remote_options': "
                "{'https://its.server': {...}}}"
            ) from None


def _inline(value: str | bytes | dict) -> bytes:
    """Return the bytes of an object that is written out in the references themselves."""
    data = json.dumps(value) if isinstance(value, dict) else value
    data = data.encode() if isinstance(data, str) else data
    return base64.b64decode(data[7:]) if data.startswith(b"base64:") else data
