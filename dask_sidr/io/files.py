"""Name a local or remote file, read its bytes, and notice when it has changed."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import IO, Any

import fsspec
import numpy as np

from dask_sidr.errors import SidrError, SidrFileNotFoundError, SidrImportError, SidrOSError

_URL_SECRETS = re.compile(r"(?<=://)[^/@\s]*@|\?[^\s'\"]*=[^\s'\"]*")
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "LastModified", "Last-Modified", "mtime")
_SECRET_OPTION = re.compile("key|secret|token|pass|auth|credential|connection", re.IGNORECASE)
_REMOTE_BLOCK_BYTES = 1 << 20


def is_url(path: str) -> bool:
    return "://" in path


def version_of(info: Mapping[str, Any]) -> tuple[str, ...]:
    """The parts of an fsspec listing that change when the object is rewritten."""
    return tuple(str(info[name]) for name in _VERSION_FIELDS if name in info)


@dataclass(frozen=True, repr=False)
class File:
    """A file or store. Show it by ``name``: ``path`` and ``options`` may hold credentials.

    ``stamp`` identifies the version of the file whose header was read.
    """

    path: str
    options: Mapping[str, Any] = field(default_factory=dict)
    stamp: tuple = ()

    def __repr__(self) -> str:
        return repr(self.name)

    @property
    def remote(self) -> bool:
        return is_url(self.path)

    @property
    def name(self) -> str:
        return _URL_SECRETS.sub("", self.path) if self.remote else self.path

    def locate(self) -> tuple[fsspec.AbstractFileSystem, str]:
        """The file system, and the path within it."""
        return fsspec.url_to_fs(self.path, **self.options)

    def stamped(self) -> File:
        return replace(self, stamp=self._current_stamp())

    def check_unchanged(self) -> None:
        if self._current_stamp() != self.stamp:
            raise self.changed()

    def _current_stamp(self) -> tuple:
        if not self.remote:
            return _stamp_of(os.stat(self.path))
        system, path = self.locate()
        system.invalidate_cache(path)
        return version_of(system.info(path))

    @contextmanager
    def open(self) -> Iterator[Handle]:
        """The file's bytes, provided that it is still the stamped version."""
        if self.remote:
            self.check_unchanged()
            system, path = self.locate()
            stream = system.open(path, "rb", block_size=_REMOTE_BLOCK_BYTES)
        else:
            stream = open(self.path, "rb", buffering=0)  # noqa: SIM115
        with stream:
            handle = Handle(self, stream)
            handle.check_unchanged()
            yield handle

    def changed(self) -> SidrOSError:
        return SidrOSError(
            f"{self!r} has changed since it was opened; open it again with sidr.open, "
            "and leave it alone while queries run"
        )

    def damaged(self, cause: str) -> SidrOSError:
        return SidrOSError(f"cannot read {self!r}: {cause}; fetch or write the file again")

    @contextmanager
    def blamed(self, what: str) -> Iterator[None]:
        """Turn whatever a library raises into a refusal that names this file and ``what``."""
        try:
            yield
        except SidrError:
            raise
        except Exception as error:
            # A remote error's chain may quote signed URLs and request headers.
            raise self._refusal(what, error) from (None if self.remote else error)

    def _refusal(self, what: str, error: Exception) -> SidrError:
        cause = f"{type(error).__name__}: {self._redact(str(error))}"
        if isinstance(error, FileNotFoundError):
            return SidrFileNotFoundError(f"{self!r} does not exist or was removed; check the path")
        if isinstance(error, ImportError):
            return SidrImportError(f"cannot read {self!r} ({cause}); install what is missing")
        if self.remote or isinstance(error, PermissionError):
            advice = "the address and storage_options" if self.remote else "its permissions"
            return SidrOSError(f"cannot read {what} of {self!r} ({cause}); check {advice}")
        return self.damaged(f"{what} is damaged or truncated ({cause})")

    def _redact(self, text: str) -> str:
        for secret in _secrets(self.options):
            text = text.replace(secret, "***")
        return " ".join(_URL_SECRETS.sub("", text).split())


class Handle:
    """An open file. It is read and never mapped, so truncation is an error and not a SIGBUS."""

    def __init__(self, file: File, stream: IO[bytes] | Any) -> None:
        self.file = file
        self.stream: Any = stream
        self.size: int = stream.seek(0, os.SEEK_END)
        stream.seek(0)

    def read_into(self, buffer: np.ndarray, offset: int) -> None:
        """Fill the byte array ``buffer`` from ``offset`` on."""
        end = offset + buffer.size
        if offset >= 0 and end <= self.size:
            self.stream.seek(offset)
            while buffer.size and (count := self.stream.readinto(buffer)):
                buffer = buffer[count:]
        if buffer.size:
            self.check_unchanged()
            raise self.file.damaged(f"it is truncated, and ends before byte {end:,}")

    def check_unchanged(self) -> None:
        if self.file.remote or not self.file.stamp:
            return
        if _stamp_of(os.fstat(self.stream.fileno())) != self.file.stamp:
            raise self.file.changed()


def _stamp_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and value and _SECRET_OPTION.search(str(name)):
            yield value
