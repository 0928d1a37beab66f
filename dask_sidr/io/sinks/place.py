"""Where an output goes: a local path or an fsspec URL, and safe writes beneath it."""

from __future__ import annotations

import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec

from dask_sidr.errors import (
    SidrError,
    SidrImportError,
    SidrOSError,
    SidrTypeError,
    SidrValueError,
)

SCRATCH = ".sidr/scratch"
"""Holds local files until they are whole, so that a killed writer leaves none among the chunks."""

_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]*")


def locate(to: Any, storage_options: Mapping[str, Any] | None = None) -> Place:
    """The place that a user's path or URL names."""
    if not isinstance(to, str | os.PathLike):
        raise SidrTypeError(f"an output is a path or URL, not {type(to).__name__}; pass a string.")
    text = os.fspath(to).removeprefix("file://")
    if "://" in text:
        return Place(text.rstrip("/"), dict(storage_options or {}))
    # Workers may have another working directory.
    return LocalPlace(os.path.abspath(os.path.expanduser(text)))


@dataclass(frozen=True)
class Place:
    """A tree of keys on object storage, where a put is atomic and durable by itself."""

    url: str = field(repr=False)
    options: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        return _CREDENTIALS.sub("", self.url)

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix.lower()

    def spellings(self) -> set[PurePosixPath]:
        """The forms of this place to compare with another's."""
        return {PurePosixPath(self.name.rpartition("::")[2])}

    def is_file(self) -> bool:
        fs, root = self._resolve()
        return fs.isfile(root)

    def get(self, key: str) -> bytes:
        fs, root = self._resolve()
        return fs.cat_file(f"{root}/{key}")

    def put(self, key: str, data: bytes) -> None:
        fs, root = self._resolve()
        fs.pipe_file(f"{root}/{key}", data)

    def mark(self, key: str) -> None:
        """Create an empty key, whose loss in a crash would only cost work."""
        self.put(key, b"")

    def children(self, key: str = "") -> set[str]:
        fs, root = self._resolve()
        folder = f"{root}/{key}".rstrip("/")
        fs.invalidate_cache()
        try:
            paths = {path.rstrip("/") for path in fs.ls(folder, detail=False)}
        except (FileNotFoundError, NotADirectoryError):
            return set()
        return {path.rpartition("/")[2] for path in paths - {folder}}

    def remove(self, key: str) -> None:
        fs, root = self._resolve()
        fs.invalidate_cache()
        with suppress(FileNotFoundError):
            fs.rm(f"{root}/{key}".rstrip("/"), recursive=True)

    @contextmanager
    def errors(self, verb: str, way_out: str) -> Iterator[None]:
        """Report a failure of the storage, whose libraries each have their own classes."""
        try:
            yield
        except SidrError:
            raise
        except Exception as error:
            cause = _CREDENTIALS.sub("", getattr(error, "strerror", None) or str(error))
            failure = SidrOSError(f"cannot {verb} output {self.name!r}: {cause}; {way_out}.")
            raise failure from (error if self.name == self.url else None)

    def _resolve(self) -> tuple[fsspec.AbstractFileSystem, str]:
        protocol = self.url.partition("://")[0]
        if protocol not in fsspec.available_protocols():
            raise SidrValueError(
                f"output {self.name!r} has the unknown protocol {protocol!r}; "
                "use a local path or a URL such as s3://bucket/out.zarr."
            )
        try:
            return fsspec.url_to_fs(self.url, **self.options)
        except ImportError as error:
            raise SidrImportError(f"output {self.name!r} needs a package: {error}.") from None


class LocalPlace(Place):
    """A path on a POSIX-like file system, where atomic and durable take a rename and a sync."""

    @property
    def name(self) -> str:
        return self.url

    def spellings(self) -> set[PurePosixPath]:
        return {PurePosixPath(path) for path in (self.url, os.path.realpath(self.url))}

    def is_file(self) -> bool:
        return os.path.isfile(self.url)

    def get(self, key: str) -> bytes:
        return Path(self.url, key).read_bytes()

    def put(self, key: str, data: bytes) -> None:
        draft, target = Path(self.url, SCRATCH, uuid.uuid4().hex), Path(self.url, key)
        draft.parent.mkdir(parents=True, exist_ok=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(data)
            publish(draft, target)
        finally:
            draft.unlink(missing_ok=True)

    def mark(self, key: str) -> None:
        target = Path(self.url, key)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch()

    def children(self, key: str = "") -> set[str]:
        try:
            return set(os.listdir(Path(self.url, key)))
        except (FileNotFoundError, NotADirectoryError):
            return set()

    def remove(self, key: str) -> None:
        target = Path(self.url, key)
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        else:
            target.unlink(missing_ok=True)


def publish(draft: Path, target: Path) -> None:
    """Give a file its final name, such that a power cut leaves the old file or all of the new."""
    _sync(draft, os.O_RDWR)
    draft.replace(target)
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder.
        _sync(target.parent, os.O_RDONLY)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
