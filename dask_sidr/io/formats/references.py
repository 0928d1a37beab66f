"""kerchunk's references, in JSON or Parquet: a Zarr store whose chunks lie in other files."""

import base64
import functools
import json
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import numpy as np
from fsspec.implementations.reference import LazyReferenceMapper

from dask_sidr.errors import SidrFileNotFoundError, SidrValueError
from dask_sidr.io.files import File, is_url, without_credentials
from dask_sidr.io.formats import zarr_store
from dask_sidr.io.formats.zarr_objects import Objects
from dask_sidr.io.read.header import OpenRequest, Scan
from dask_sidr.io.remote.requests import Range, Reply, Url, connect, in_background

SIGNATURE = rb'(\xef\xbb\xbf)?\s*\{\s*"'
"""How a file of JSON references starts."""
_TARGET_OPTIONS = "remote_options"


@contextmanager
def scan(file: File, request: OpenRequest) -> Iterator[Scan]:
    if not file.stamp:
        file = replace(file, stamp=tuple(map(tuple, file.listing())))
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

    def head(self) -> "Future[Reply]":
        return self.fetch(0, 0)

    def _read(self, start: int, stop: int | None) -> Reply:
        with open(self.path, "rb") as stream:
            stream.seek(start)
            data = stream.read(-1 if stop is None else stop - start)
            status = os.fstat(stream.fileno())
        return Reply(data, {"size": status.st_size, "mtime": status.st_mtime_ns})


class _ByVersion:
    """A file, as the key of a cache."""

    def __init__(self, file: File) -> None:
        self.file, self._key = file, (file.path, file.stamp)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: Any) -> bool:
        return self._key == other._key


@functools.lru_cache(maxsize=4)
def _loaded(key: _ByVersion) -> Mapping[str, Any]:
    """Each process reads the references for itself, so that no task has to carry them."""
    file = key.file
    if isinstance(file.stamp[0], tuple):
        if tuple(map(tuple, file.listing())) != file.stamp:
            raise file.changed()
        system, root = file.locate()
        return LazyReferenceMapper(root, system, engine="pyarrow")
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
    return references


class References(Objects):
    @cached_property
    def _references(self) -> Mapping[str, Any]:
        return _loaded(_ByVersion(self.file))

    @cached_property
    def _targets(self) -> dict[str, Any]:
        return {}

    @property
    def local_files(self) -> list[File]:
        """Those that have been looked up, which a query does for all of its own."""
        return [File(each.path) for each in self._targets.values() if isinstance(each, _LocalFile)]

    def _target(self, url: str) -> Any:
        if url not in self._targets:
            path = url.removeprefix("file://")
            if is_url(path):
                options = self.file.options.get(_TARGET_OPTIONS, self.file.options)
                self._targets[url] = Url(*connect(url, options))
            else:
                path = path if os.path.exists(path) else unquote(path)
                self._targets[url] = _LocalFile(os.path.abspath(path))
        return self._targets[url]

    def locate(self, key: str, start: int = 0, stop: int | None = None) -> Range | None:
        try:
            found = self._references[key]
        except KeyError:
            return None
        if isinstance(found, list | tuple):
            url, offset, size = found if len(found) == 3 else (found[0], 0, None)
            if size is None:
                return Range(self._target(url), start, stop, 0)
            span = range(int(offset), int(offset + size))[start:stop]
            return Range(self._target(url), span.start, span.stop, len(span))
        data = _inline(found)[start:stop]
        return Range(_LocalFile(""), 0, None, len(data), Reply(data, {}))

    def names(self, folder: str) -> list[str]:
        keys = getattr(self._references, "zmetadata", self._references)
        prefix = f"{folder}/".lstrip("/")
        return sorted({k[len(prefix) :].partition("/")[0] for k in keys if k.startswith(prefix)})

    def refusal_of_absent(self, path: str) -> Exception:
        return SidrFileNotFoundError(
            f"{self.file!r} refers to {without_credentials(path)!r}, which does not exist; put "
            "it back, or make the references again"
        )


def _inline(value: Any) -> bytes:
    data = json.dumps(value) if isinstance(value, dict) else value
    data = data.encode() if isinstance(data, str) else data
    return base64.b64decode(data[7:]) if data.startswith(b"base64:") else data
