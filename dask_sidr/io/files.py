"""Name a local or remote file, read its bytes, and notice when it has changed."""

import hashlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import IO, Any, Self
from urllib.parse import parse_qsl

import fsspec
import numpy as np

from dask_sidr.errors import SidrError, SidrFileNotFoundError, SidrImportError, SidrOSError
from dask_sidr.io.remote import stream as blocks
from dask_sidr.io.remote.faults import cause_of, is_transient, retried, status_of
from dask_sidr.io.remote.listing import files_under
from dask_sidr.io.remote.requests import (
    Info,
    Target,
    connect,
    current_info,
    is_concurrent,
    is_http,
    target_at,
)
from dask_sidr.io.remote.secrets import redacted, without_credentials

# A login, and a query string of named fields. The fields that choose data are kept as selectors.
_LOGIN_AND_FIELDS = re.compile(r"(?<=://)[^/\s]*@|\?.*=.*")
# On these servers a path is relative to the user's home.
_URL_USER = re.compile(r"(?:ftp|ssh)://([^/@:\s]+)[^/@\s]*@")
_PATH = str | os.PathLike
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "LastModified", "Last-Modified", "mtime")
# Where a listing has none of those but the size, the first of these that it has is the version.
_OTHER_VERSION_FIELDS = (
    *("e_tag", "md5Hash", "crc32c", "CRC", "Content-MD5", "Digest", "sha", "hex", "blob_id"),
    *("version_id", "snapshot", "updated", "last_modified", "modified", "modify"),
    *("modificationTime", "modification_time", "created"),
)
# What says who is asking or how, and not for which data. The short names are those of signed URLs.
_ACCESS = re.compile(
    r"(.*[_-])?(api|access|account|secret)?[_-]?(key|key[_-]?id|key[_-]?pair[_-]?id)"
    r"|.*(secret|token|passw|passphrase|auth|credential|signature|cookie|block_size|cache).*"
    r"|x-(amz|goog)-.*|.*access(key)?id|anon|profile|requester_pays|skip_instance_cache"
    r"|expires|policy|sig|s[eiprstv]|spr|srt|sk[a-z]+",
    re.IGNORECASE,
)
_CONNECTION_SECRETS = re.compile(r"(AccountKey|SharedAccessSignature)=[^;]*", re.IGNORECASE)
_REMOTE_BLOCK_BYTES = 1 << 20

NODE_METADATA = ("zarr.json", ".zarray", ".zgroup")
"""Every Zarr array or group has one of these objects."""


def is_zarr_folder(path: str) -> bool:
    """Return whether a local folder has the metadata of a Zarr group or array."""
    return any(os.path.exists(os.path.join(path, name)) for name in NODE_METADATA)


def is_url(path: str) -> bool:
    """Return whether a path is a URL, and not a plain local path."""
    return "://" in path


def version_of(info: Info) -> tuple[str, ...]:
    """Return the fields of fsspec's ``info`` on a file that change when the file is rewritten.

    They are its size and, where given, its ETag, date or checksum. Resumable outputs store hashes
    of the result, so a result that already tells versions apart must not change in later releases.
    """
    version = tuple(str(info[name]) for name in _VERSION_FIELDS if name in info)
    if is_version(version):
        return version
    found = (info[name] for name in _OTHER_VERSION_FIELDS if info.get(name) not in (None, ""))
    if (other := next(found, None)) is None:
        return version
    # One file system gives a time as a date when asked for one file, and as seconds in a listing.
    return *version, str(other.timestamp() if isinstance(other, datetime) else other)


def is_version(stamp: tuple[object, ...]) -> bool:
    """Return whether a file's recorded version holds more than a size, so that edits change it.

    ``stamp`` is the file's size, followed by any date, ETag or checksum.
    """
    return any(part not in ("None", "") for part in stamp[1:])


@dataclass(frozen=True, repr=False)
class File:
    """A file or store. Show it by ``name``: ``path`` and ``options`` may hold credentials.

    ``stamp`` identifies the version of the file whose header was read. ``selectors`` holds what
    else decides which data a URL gives: options, a query string, and an archive with its version.
    """

    path: str
    options: Mapping[str, Any] = field(default_factory=dict)
    stamp: tuple = ()
    selectors: Any = None

    def __post_init__(self) -> None:
        """Fill in ``selectors``, unless given: what decides a URL's data, besides its path.

        These are storage options, query fields and the like. A local path in fsspec's option ``fo``
        is first made absolute.
        """
        if self.selectors is None:
            if isinstance(archive := self.options.get("fo"), str | os.PathLike):
                # Workers may have another working directory.
                whole = archive if is_url(str(archive)) else os.path.abspath(archive)
                object.__setattr__(self, "options", {**self.options, "fo": whole})
            object.__setattr__(self, "selectors", self._current_selectors())

    def __repr__(self) -> str:
        """Return the file's path or URL in quotes, without credentials."""
        return repr(self.name)

    @property
    def remote(self) -> bool:
        """Return whether the file is named by a URL, and so is read through fsspec."""
        return is_url(self.path)

    @property
    def name(self) -> str:
        """Return the path without any login or query string, which is safe to show."""
        return without_credentials(self.path)

    @property
    def has_version(self) -> bool:
        """Return whether the file's recorded version is sure to change if it is rewritten.

        That is so if it holds an ETag, checksum, generation or snapshot, or a size and time. A
        member of a local zip archive has the archive's size and time. A folder needs such a version
        for each of its files.
        """
        if self.is_folder:
            return all(is_version(tuple(stamp)) for _, *stamp in self.stamp)
        return is_version(self.stamp) or self._in_local_zip

    @property
    def is_folder(self) -> bool:
        """Return whether this is a folder for which the version of each file has been recorded.

        ``stamp`` then lists their paths and versions. A folder without that record gives False.
        """
        return bool(self.stamp) and isinstance(self.stamp[0], tuple)

    @property
    def _in_local_zip(self) -> bool:
        """Return whether the file is a member of a zip archive on the local disk."""
        return "zip://" in self.path and "archives" in self.selectors

    def recorded_version(self, info: Info) -> tuple[str, ...]:
        """Return the version to record for this file (size, ETag, date), from fsspec's ``info``.

        ``info`` may also be on a file beneath this path. Resumable outputs keep the result. A
        member of a local zip archive gets only its size, since the archive's own version is kept in
        ``selectors``.
        """
        return version_of(info)[: 1 if self._in_local_zip else None]

    @property
    def archives(self) -> list[str]:
        """Return the paths of the local archives that this URL points into, as ``zip://`` does."""
        inner = [self.path.rpartition("::")[2], *_values_named("fo", self.options)]
        paths = (getattr(each, "name", None) if hasattr(each, "read") else each for each in inner)
        local = (os.fspath(p).removeprefix("file://") for p in paths if isinstance(p, _PATH))
        return [os.path.abspath(path) for path in local if self.remote and os.path.isfile(path)]

    def description(self) -> list:
        """Return plain data that identifies this file, the same whichever credentials are used.

        It is the path without a login, and the options and query fields that choose the data. Any
        part of a query string that may choose the data is kept, so show only a hash of the result.
        """
        return [_LOGIN_AND_FIELDS.sub("", self.path) if self.remote else self.path, self.selectors]

    def _current_selectors(self) -> dict[str, Any]:
        """Return what decides which data this URL gives, apart from its path and credentials.

        That is a dict of storage options, query fields, the FTP or SSH user, and the present
        version of any local archive that holds the file. It is empty for a local path.
        """
        if not self.remote:
            return {}
        user = _URL_USER.search(self.path)
        found = {
            "options": _selecting(self.options),
            "query": [
                [name, value]
                for query in re.findall(r"\?(.*?)(?=::|$)", self.path)
                for name, value in parse_qsl(query)
                if not _ACCESS.fullmatch(name)
            ],
            "user": user and user[1],
            "archives": [[path, *_stamp_of(os.stat(path))] for path in self.archives],
        }
        return {name: value for name, value in found.items() if value}

    def listing(self) -> list:
        """List the relative path, size and present version of this file, or of each in this folder.

        The list is empty on a web server, which has no listings.
        """
        with self.blamed("the listing"):
            system, root = self.locate()
            found = {} if is_http(system) else files_under(system, root)
            return sorted([p[len(root) :], *self.recorded_version(i)] for p, i in found.items())

    def locate(self) -> tuple[fsspec.AbstractFileSystem, str]:
        """Return the fsspec file system that holds the file, and the file's path on it."""
        if not self.remote:
            return fsspec.filesystem("file"), self.path
        # That option is for the files that references point to.
        return connect(self.path, {k: v for k, v in self.options.items() if k != "remote_options"})

    @property
    def url(self) -> Target | None:
        """Return an object that fetches byte ranges of this remote file concurrently.

        Return None for a local file, or if the file system cannot serve many requests at once.
        """
        place = self.locate() if self.remote else None
        return target_at(*place) if place and is_concurrent(place[0]) else None

    def stamped(self) -> Self:
        """Return a copy of this File that records its present version (size, and date or ETag).

        The version goes in ``stamp``. For a remote file, the same request fetches and caches the
        first bytes.
        """
        if not (url := self.url):
            return replace(self, stamp=self._current_stamp())
        # Every format starts with its header, so one request gets both.
        try:
            data, info = url.fetch(0, blocks.BLOCK_BYTES).result()
        except OSError as error:
            if status_of(error) != 416:  # It is empty.
                raise
            data, info = url.head().result()
        stamped = replace(self, stamp=version_of(info))
        blocks.remember(stamped.cached_as, 0, data)
        return stamped

    @property
    def cached_as(self) -> tuple:
        """Return the key under which the contents of this version of the file are cached."""
        # Without a date or a tag, a new version could pass for the old one.
        return self.path, repr(self.selectors), self.stamp, self.has_version or id(self.stamp)

    def check_reply(self, info: Info, stamp: tuple | None = None) -> None:
        """Raise if a server's reply shows that a file has changed since its version was recorded.

        ``info`` has the size, ETag and date in the reply. They are compared with ``stamp``, the
        recorded version of a file within this folder, or by default with this file's own. The date
        is ignored where there is an ETag, since mirrors and listings may differ in it.
        """
        known = 2 if "ETag" in info else None
        if self.recorded_version(info)[:known] != (self.stamp if stamp is None else stamp)[:known]:
            raise self.changed()

    def check_unchanged(self) -> None:
        """Raise if the file, or an archive around it, no longer has its recorded version."""
        self.check_archives()
        if self._current_stamp() != self.stamp:
            raise self.changed()

    def check_archives(self) -> None:
        """Raise if a local archive that holds the file has been replaced."""
        for path, *stamp in self.selectors.get("archives", ()):
            if _stamp_of(os.stat(path)) != tuple(stamp):
                raise self.changed()

    def _current_stamp(self) -> tuple:
        """Ask the file system for the file's present size and version."""
        if not self.remote:
            return _stamp_of(os.stat(self.path))
        return self.recorded_version(retried(current_info, *self.locate()))

    @contextmanager
    def open(self) -> Iterator["Handle"]:
        """Open the file for reading bytes, or raise if it no longer has its recorded version."""
        stream: IO[bytes] | io.RawIOBase
        if url := self.url:
            size = int(self.stamp[0])
            stream = blocks.RemoteStream(url, self.cached_as, size, self.check_reply)
        elif self.remote:
            self.check_unchanged()
            system, path = self.locate()
            stream = system.open(path, "rb", block_size=_REMOTE_BLOCK_BYTES)
        else:
            stream = open(self.path, "rb", buffering=0)  # noqa: SIM115
        with stream:
            handle = Handle(self, stream)
            handle.check_unchanged()
            try:
                yield handle
            finally:
                with self.blamed("a part"):
                    handle.check_requests()

    def changed(self) -> SidrOSError:
        """Return, without raising it, an error that the file has changed since it was opened."""
        return SidrOSError(
            f"{self!r} has changed since it was opened; open it again with sidr.open, "
            "and leave it alone while queries run"
        )

    def damaged(self, cause: str) -> SidrOSError:
        """Return, without raising it, an error that the file is damaged, as ``cause`` tells."""
        return SidrOSError(f"cannot read {self!r}: {cause}; fetch or write the file again")

    @contextmanager
    def blamed(self, what: str) -> Iterator[None]:
        """Turn other libraries' errors in the ``with`` block into SidrErrors that name this file.

        ``what`` is the part that was being read, such as "the header".
        """
        try:
            yield
        except SidrError:
            raise
        except Exception as error:
            # A remote error's chain may quote signed URLs and request headers.
            raise self._refusal(what, error) from (None if self.remote else error)

    def _refusal(self, what: str, error: Exception) -> SidrError:
        """Convert a library's error in reading this file to a SidrError with advice and no secrets.

        ``what`` is the part that was being read, such as "the header".
        """
        text = cause_of(error) if self.remote else str(error)
        cause = ("" if status_of(error) else f"{type(error).__name__}: ") + self.redact(text)
        if isinstance(error, FileNotFoundError):
            status = " (status 404)" * self.path.startswith("http")
            return SidrFileNotFoundError(
                f"{self!r} does not exist or was removed{status}; check the path"
            )
        if isinstance(error, ImportError):
            return SidrImportError(f"cannot read {self!r} ({cause}); install what is missing")
        if self.remote or isinstance(error, PermissionError):
            advice = "the address and storage_options" if self.remote else "its permissions"
            advice = "the service, and try again" if is_transient(error) else advice
            return SidrOSError(f"cannot read {what} of {self!r} ({cause}); check {advice}")
        return self.damaged(f"{what} is damaged or truncated ({cause})")

    def redact(self, text: str) -> str:
        """Return the text with this file's credentials removed."""
        return redacted(text, self.path, self.options)


class Handle:
    """An open file. It is read and never mapped, so truncation is an error and not a SIGBUS."""

    def __init__(self, file: File, stream: IO[bytes] | io.RawIOBase) -> None:
        """Wrap an open stream of ``file``, and measure its size."""
        self.file = file
        self.stream: Any = stream
        self.size: int = stream.seek(0, os.SEEK_END)
        stream.seek(0)

    def read_into(self, buffer: np.ndarray, offset: int) -> None:
        """Fill the byte array ``buffer`` from the file at ``offset``, or raise if it ends."""
        end = offset + buffer.size
        if offset >= 0 and end <= self.size:
            self.stream.seek(offset)
            while buffer.size and (count := self.stream.readinto(buffer)):
                buffer = buffer[count:]
        if buffer.size:
            self.check_unchanged()
            raise self.file.damaged(f"it is truncated, and ends before byte {end:,}")

    def read(self, offset: int, most: int) -> bytes:
        """Read ``most`` bytes of the file from ``offset`` on, or fewer if it ends before that."""
        data = np.empty(min(self.size - offset, most), np.uint8)
        self.read_into(data, offset)
        return data.tobytes()

    def check_requests(self) -> None:
        """Raise the first error met in fetching this remote file's bytes, if there was one.

        A library that was reading the file may have swallowed that error.
        """
        if failure := getattr(self.stream, "failure", None):
            raise failure

    def check_unchanged(self) -> None:
        """Raise if this open file has changed on the local disk, or if a request for it failed.

        A change is one of size or date since the file's version was recorded.
        """
        self.check_requests()
        if self.file.remote or not self.file.stamp:
            return
        if _stamp_of(os.fstat(self.stream.fileno())) != self.file.stamp:
            raise self.file.changed()


def _stamp_of(status: os.stat_result) -> tuple[int, int]:
    """Return the version of a local file: its size, and its modification time in nanoseconds."""
    return status.st_size, status.st_mtime_ns


def _values_named(name: str, options: Mapping[str, object]) -> Iterator[object]:
    """Yield the value of each option called ``name``, at any depth of nested options."""
    for key, value in options.items():
        if key == name:
            yield value
        elif isinstance(value, Mapping):
            yield from _values_named(name, value)


def _selecting(value: object) -> object:
    """Return the parts of a storage option that may choose the data, as plain data for hashing.

    Credentials, and other settings that only say who is asking or how, are left out.
    """
    if isinstance(value, Mapping):
        kept = {str(k): _selecting(v) for k, v in value.items() if not _ACCESS.fullmatch(str(k))}
        return {name: kept[name] for name in sorted(kept) if kept[name] not in (None, {})}
    if isinstance(value, list | tuple):
        return [_selecting(item) for item in value]
    if isinstance(value, _PATH):
        text = _CONNECTION_SECRETS.sub("", os.fspath(value))
        return File(text).description() if is_url(text) else text
    if isinstance(value, io.BytesIO):
        value = value.getvalue()
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    # Other objects are sessions and the like, or file systems, which have options of their own.
    options = getattr(value, "storage_options", None)
    return value if isinstance(value, int | float) else options and _selecting(options)
