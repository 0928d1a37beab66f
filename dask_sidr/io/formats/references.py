"""Open kerchunk's references, in JSON or Parquet: a Zarr store with its chunks in other files."""

import base64
import functools
import json
import os
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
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
from dask_sidr.io.remote.requests import (
    Range,
    Reply,
    Span,
    Target,
    connect,
    in_background,
    target_at,
)

SIGNATURE = rb'(\xef\xbb\xbf)?\s*\{\s*"'
"""How a file of JSON references starts."""

Table = dict[str, Reference] | ParquetReferences
"""The references of a store, by key."""


def scan(file: File, request: OpenRequest) -> AbstractContextManager[Scan]:
    """Open a file or folder of kerchunk references as a Zarr store.

    The returned context yields a header, which describes the variables and attributes, and a
    function that loads a variable by name.
    """
    if not file.stamp:
        file = replace(file, stamp=stamp_of(file))
    return zarr_store.scan(file, request, References(file))


def is_parquet(file: File) -> bool:
    """Return whether a folder holds kerchunk references in Parquet, and is not a Zarr store.

    A remote folder is judged by its name alone.
    """
    if file.remote:
        return file.name.rstrip("/").endswith((".parq", ".parquet"))
    return os.path.exists(os.path.join(file.path, ".zmetadata")) and not is_zarr_folder(file.path)


def _from_disk(path: str, span: Span | None) -> Reply:
    """Read the bytes ``span`` (start, stop) of a local file. Return them with its size and date.

    If ``span`` is None, no bytes are read.
    """
    start, stop = span or (0, 0)
    with open(path, "rb") as stream:
        stream.seek(start)
        data = stream.read(-1 if stop is None else stop - start)
        status = os.fstat(stream.fileno())
    return Reply(data, {"size": status.st_size, "mtime": status.st_mtime_ns})


def _resolved(url: str) -> str:
    """Return a kerchunk reference's URL as an absolute path if it is local, or else unchanged."""
    if is_url(path := url.removeprefix("file://")):
        return url
    return os.path.abspath(path if os.path.exists(path) else unquote(path))


@functools.lru_cache(maxsize=4)
def _cache_for(version: tuple) -> list[Table]:
    """Return this process's cache slot for one version of a file of kerchunk references.

    The slot is a list, which is empty until the caller appends the parsed references. Each process
    reads them for itself, so that no task carries them.
    """
    return []


def _load(file: File) -> Table:
    """Read kerchunk references from a JSON file or a Parquet folder, for look-up by Zarr key.

    Raise for JSON that holds something else, or that makes its references from templates.
    """
    if file.is_folder:
        return ParquetReferences(file)
    with file.open() as handle:
        found = json.loads(handle.read(0, handle.size))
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
    def _references(self) -> Table:
        """Return the kerchunk references by Zarr key, loading them unless this process has them."""
        if not (cached := _cache_for(self.file.cached_as)):
            cached.append(_load(self.file))
        return cached[0]

    @cached_property
    def _targets(self) -> dict[str, Target]:
        """Return the cache, at first empty, of readers for the files that references point to.

        Its keys are the files' URLs.
        """
        return {}

    @cached_property
    def _servers(self) -> set[str]:
        """Return the servers that the kerchunk references point to. This reads every reference."""
        urls = {at[0] for at in self._references.values() if isinstance(at, list)}
        return set(map(server_of, urls))

    @property
    def other_files(self) -> list[File]:
        """Return the data files that the kerchunk references point to, as far as looked up so far.

        They include all those that a query reads.
        """
        return [File(_resolved(url), selectors={}) for url in list(self._targets)]

    def _target(self, url: str) -> Target:
        """Return a cached object that fetches byte ranges of a file that a reference points to.

        A remote file's server gets only those storage options that the user meant for it.
        """
        if url not in self._targets:
            if is_url(path := _resolved(url)):
                options = options_for(url, self.file, lambda: self._servers)
                self._targets[url] = target_at(*connect(url, options))
            else:
                self._targets[url] = Target(path, partial(in_background, _from_disk, path))
        return self._targets[url]

    def locate(self, key: str, start: int = 0, stop: int | None = None) -> Range | None:
        """Look up the file and range that hold bytes ``start:stop`` of the Zarr object ``key``.

        Return None if the key has no kerchunk reference. Data that is inline in the references
        gives a range that is already fetched.
        """
        if (found := self._references.get(key)) is None:
            return None
        if not isinstance(found, list):
            data, done = _inline(found)[start:stop], Future[Reply]()
            done.set_result(Reply(data, {}))
            return Range(Target("", lambda _span: done), size=len(data), request=done)
        url, offset, size = found if len(found) == 3 else (found[0], 0, None)
        if size is None:
            return Range(self._target(url), start, stop)
        span = range(int(offset), int(offset + size))[start:stop]
        return Range(self._target(url), span.start, span.stop, len(span))

    def names(self, folder: str) -> set[str]:
        """Return the names of the objects and folders in a folder of the store."""
        keys, prefix = self._references.keys(), f"{folder}/".lstrip("/")
        return {key[len(prefix) :].partition("/")[0] for key in keys if key.startswith(prefix)}

    def get(self, key: str, start: int = 0, stop: int | None = None) -> Reply | None:
        """Fetch bytes ``start:stop`` of the Zarr object ``key`` through its kerchunk reference.

        Return None if it has no reference. Raise if the file that it refers to does not exist.
        """
        if (reply := super().get(key, start, stop)) is None and (path := self.path_of(key)):
            raise SidrFileNotFoundError(
                f"{self.file!r} refers to {without_credentials(path)!r}, which does not exist; put "
                "it back, or make the references again"
            )
        return reply

    def read(self, key: str, where: Range) -> Reply | None:
        """Fetch the byte range ``where`` of the file that the kerchunk reference ``key`` points to.

        Return None if that file does not exist. If access is denied, raise an error that says how
        to give its server credentials.
        """
        try:
            return super().read(key, where)
        except OSError as error:
            if not is_denial(error):
                raise
            raise SidrOSError(
                f"{self.file!r} refers to {without_credentials(where.target.path)!r}, to which "
                f"access is denied ({self.file.redact(cause_of(error))}); if you trust its server, "
                "give that its own options, as in storage_options={'remote_options': "
                "{'https://its.server': {...}}}"
            ) from None


def _inline(value: str | bytes | dict) -> bytes:
    """Decode a kerchunk reference that holds its data inline (text, base64 or JSON) to bytes."""
    data = json.dumps(value) if isinstance(value, dict) else value
    data = data.encode() if isinstance(data, str) else data
    return base64.b64decode(data[7:]) if data.startswith(b"base64:") else data
