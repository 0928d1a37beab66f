"""kerchunk's references, in JSON or Parquet: a Zarr store whose chunks lie in other files."""

import base64
import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from urllib.parse import unquote

import numpy as np

from dask_sidr.errors import SidrFileNotFoundError, SidrOSError, SidrValueError
from dask_sidr.io.files import File, is_url, is_version, without_credentials
from dask_sidr.io.formats import zarr_store
from dask_sidr.io.formats.references_access import options_for, server_of
from dask_sidr.io.formats.references_parquet import ParquetReferences, Reference, stamp_of
from dask_sidr.io.formats.zarr_objects import Objects, is_denial
from dask_sidr.io.read.header import OpenRequest, Scan
from dask_sidr.io.remote.faults import cause_of
from dask_sidr.io.remote.requests import Range, Reply, Target, Url, connect, in_background

SIGNATURE = rb'(\xef\xbb\xbf)?\s*\{\s*"'
"""How a file of JSON references starts."""


@contextmanager
def scan(file: File, request: OpenRequest) -> Iterator[Scan]:
    if not file.stamp:
        file = replace(file, stamp=stamp_of(file))
    with zarr_store.scan(file, request, References(file)) as scanned:
        yield scanned


def is_parquet(file: File) -> bool:
    """Whether a folder holds references. A Zarr store has a file of the same name."""
    if file.remote:
        return file.name.rstrip("/").endswith((".parq", ".parquet"))
    if any(os.path.exists(os.path.join(file.path, n)) for n in (".zgroup", "zarr.json", ".zarray")):
        return False
    return os.path.exists(os.path.join(file.path, ".zmetadata"))


@dataclass(frozen=True)
class _LocalFile:
    path: str

    def fetch(self, start: int, stop: int | None) -> "Future[Reply]":
        return in_background(self._read, start, stop)

    def _read(self, start: int, stop: int | None) -> Reply:
        with open(self.path, "rb") as stream:
            stream.seek(start)
            data = stream.read(-1 if stop is None else stop - start)
            status = os.fstat(stream.fileno())
        return Reply(data, {"size": status.st_size, "mtime": status.st_mtime_ns})


@dataclass(frozen=True)
class _ByVersion:
    """A file, as the key of a cache."""

    key: tuple
    file: File = field(compare=False)


@dataclass(frozen=True)
class _JsonReferences:
    by_key: dict[str, Reference]

    def get(self, key: str) -> Reference | None:
        return self.by_key.get(key)

    def keys(self) -> Iterable[str]:
        return self.by_key

    def urls(self) -> set[str]:
        return {found[0] for found in self.by_key.values() if isinstance(found, list)}


def _is_folder(file: File) -> bool:
    return isinstance(file.stamp[0], tuple)


def _has_version(file: File) -> bool:
    if _is_folder(file):
        return all(is_version(tuple(stamp)) for _, *stamp in file.stamp)
    return file.has_version


@functools.lru_cache(maxsize=4)
def _loaded(key: _ByVersion) -> _JsonReferences | ParquetReferences:
    """Each process reads the references for itself, so that no task has to carry them."""
    file = key.file
    if _is_folder(file):
        return ParquetReferences(file)
    with file.open() as handle:
        handle.read_into(text := np.empty(handle.size, np.uint8), 0)
    found = json.loads(text.tobytes())
    references = found.get("refs", found)
    if found.get("gen") or found.get("templates"):
        raise SidrValueError(
            f"{file!r} makes its references from templates; write them out in full, as "
            "VirtualiZarr does"
        )
    if not references.keys() & {".zgroup", ".zarray", "zarr.json"}:
        raise SidrValueError(f"{file!r} is JSON, but not kerchunk's references; check the path")
    return _JsonReferences(references)


class References(Objects):
    @cached_property
    def _references(self) -> _JsonReferences | ParquetReferences:
        file = self.file
        # Without a version, a new file could pass for the one that was read before.
        opening = _has_version(file) or id(file.stamp)
        return _loaded(_ByVersion((file.path, repr(file.selectors), file.stamp, opening), file))

    @cached_property
    def _targets(self) -> dict[str, Target]:
        return {}

    @cached_property
    def _servers(self) -> Callable[[], set[str]]:
        """Finding them means reading all the references, which is seldom needed."""
        urls = self._references.urls
        return functools.cache(lambda: set(map(server_of, urls())))

    @property
    def has_version(self) -> bool:
        return _has_version(self.file)

    @property
    def other_files(self) -> list[File]:
        """The targets that have been looked up, which a query does for all of its own."""
        targets = list(self._targets.items())
        paths = (each.path if isinstance(each, _LocalFile) else url for url, each in targets)
        return [File(path, selectors={}) for path in paths]

    def _target(self, url: str) -> Target:
        if url not in self._targets:
            path = url.removeprefix("file://")
            if is_url(path):
                self._targets[url] = Url(*connect(url, options_for(url, self.file, self._servers)))
            else:
                path = path if os.path.exists(path) else unquote(path)
                self._targets[url] = _LocalFile(os.path.abspath(path))
        return self._targets[url]

    def locate(self, key: str, start: int = 0, stop: int | None = None) -> Range | None:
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
        keys = self._references.keys()
        prefix = f"{folder}/".lstrip("/")
        return sorted({k[len(prefix) :].partition("/")[0] for k in keys if k.startswith(prefix)})

    def read(self, key: str, where: Range, fetch: Callable[[], Reply]) -> Reply | None:
        if (reply := super().read(key, where, fetch)) is None:
            raise SidrFileNotFoundError(
                f"{self.file!r} refers to {without_credentials(where.target.path)!r}, which does "
                "not exist; put it back, or make the references again"
            )
        return reply

    def _unless_absent(self, key: str, fetch: Callable[[], Reply]) -> Reply | None:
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
    data = json.dumps(value) if isinstance(value, dict) else value
    data = data.encode() if isinstance(data, str) else data
    return base64.b64decode(data[7:]) if data.startswith(b"base64:") else data
