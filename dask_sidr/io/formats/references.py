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
    """Return a context with the header of the described store, and a way to load a variable."""
    if not file.stamp:
        file = replace(file, stamp=stamp_of(file))
    return zarr_store.scan(file, request, References(file))


def is_parquet(file: File) -> bool:
    """Return whether a folder holds Parquet references, and is not a Zarr store."""
    if file.remote:
        return file.name.rstrip("/").endswith((".parq", ".parquet"))
    return os.path.exists(os.path.join(file.path, ".zmetadata")) and not is_zarr_folder(file.path)


def _from_disk(path: str, span: Span | None) -> Reply:
    """Return a span of a local file's bytes, or for None no bytes, with its size and date."""
    start, stop = span or (0, 0)
    with open(path, "rb") as stream:
        stream.seek(start)
        data = stream.read(-1 if stop is None else stop - start)
        status = os.fstat(stream.fileno())
    return Reply(data, {"size": status.st_size, "mtime": status.st_mtime_ns})


def _resolved(url: str) -> str:
    """Return the absolute path of the local file that a reference names, or else its URL."""
    if is_url(path := url.removeprefix("file://")):
        return url
    return os.path.abspath(path if os.path.exists(path) else unquote(path))


@functools.lru_cache(maxsize=4)
def _cache_for(version: tuple) -> list[Table]:
    """Return the list in which this process keeps one version of some references, once read.

    Each process reads them for itself, so that no task carries them.
    """
    return []


def _load(file: File) -> Table:
    """Read a JSON file or a Parquet folder of references. Refuse JSON of any other kind."""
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
        """Return the references by key, from this process's cache if it has this version."""
        if not (cached := _cache_for(self.file.cached_as)):
            cached.append(_load(self.file))
        return cached[0]

    @cached_property
    def _targets(self) -> dict[str, Target]:
        """Return the cache of the files and URLs that have been looked up, by their URLs."""
        return {}

    @cached_property
    def _servers(self) -> set[str]:
        """Return all the servers that the references name, which means reading all of those."""
        urls = {at[0] for at in self._references.values() if isinstance(at, list)}
        return set(map(server_of, urls))

    @property
    def other_files(self) -> list[File]:
        """Return the targets that have been looked up, which include all that a query reads."""
        return [File(_resolved(url), selectors={}) for url in list(self._targets)]

    def _target(self, url: str) -> Target:
        """Return the local file or the connected URL that a reference points to."""
        if url not in self._targets:
            if is_url(path := _resolved(url)):
                options = options_for(url, self.file, lambda: self._servers)
                self._targets[url] = target_at(*connect(url, options))
            else:
                self._targets[url] = Target(path, partial(in_background, _from_disk, path))
        return self._targets[url]

    def locate(self, key: str, start: int = 0, stop: int | None = None) -> Range | None:
        """Return where the bytes ``[start:stop]`` of an object are, or None if it is absent."""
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
        """Fetch the bytes ``[start:stop]`` of an object, or return None if it has no reference.

        Raise if the file that it refers to does not exist.
        """
        if (reply := super().get(key, start, stop)) is None and (path := self.path_of(key)):
            raise SidrFileNotFoundError(
                f"{self.file!r} refers to {without_credentials(path)!r}, which does not exist; put "
                "it back, or make the references again"
            )
        return reply

    def read(self, key: str, where: Range) -> Reply | None:
        """Wait for a range, or return None if its target does not exist. Explain any denial."""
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
    """Return the bytes of an object that is written out in the references themselves."""
    data = json.dumps(value) if isinstance(value, dict) else value
    data = data.encode() if isinstance(data, str) else data
    return base64.b64decode(data[7:]) if data.startswith(b"base64:") else data
