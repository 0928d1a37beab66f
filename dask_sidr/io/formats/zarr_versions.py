"""Record the versions of a Zarr array's objects, so that reads can refuse any other version.

An object whose version has been recorded is *pinned*.
"""

import datetime
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from dask_sidr.io.files import File, version_of, without_credentials
from dask_sidr.io.read.versions import hash64
from dask_sidr.io.remote.faults import seconds_of_date
from dask_sidr.io.remote.requests import Info

Versions = Mapping[str, Info | None]
"""The version of each file or URL by its path, or None if it is absent."""
_DATES = ("LastModified", "Last-Modified", "updated", "last_modified", "mtime", "created")


_PIN = np.dtype([("number", np.int64), ("hash", np.uint64), ("size", np.int64)])


@dataclass(eq=False)
class Pins:
    """The versions that reads of an array's objects must find. More are added as they are learnt.

    Attributes
    ----------
    opened_seconds
        An object that is not pinned must not be dated after this time, unless that is 0.
    digest
        A hash of all the objects' versions, once all have been looked at. It is empty if they have
        no files or URLs of their own.
    unversioned
        Whether the store, or one of the objects that were looked at, has no version.
    rows
        For each pinned object, sorted by its ``number`` in the array's grid, the ``hash`` of its
        version, and its ``size`` in bytes or else 0.
    """

    opened_seconds: float
    digest: str | None
    unversioned: bool
    rows: np.ndarray = field(default_factory=lambda: np.empty(0, _PIN))

    def of(self, numbers: np.ndarray | list[int]) -> np.ndarray:
        """Return the recorded index, version hash and size of some Zarr chunks or shards.

        ``numbers`` are their flat grid indexes. Those without a recorded version are left out.
        """
        rows = self.rows
        places = rows["number"].searchsorted(numbers)
        return rows[places[places < rows["number"].searchsorted(numbers, "right")]]

    def add(self, numbers: np.ndarray, infos: Sequence[Info | None]) -> bool:
        """Record the versions that later reads must find for some Zarr chunks or shards.

        ``numbers`` are their flat grid indexes, and ``infos`` has fsspec's details of each, or None
        if it is absent. Return False, and record nothing, if one already has another version
        recorded.
        """
        sizes = ((info and info.get("size")) or 0 for info in infos)
        new = np.fromiter(zip(numbers.tolist(), map(_hash, infos), sizes, strict=True), _PIN)
        rows = np.concatenate([self.rows, new])
        _, first, which = np.unique(rows["number"], return_index=True, return_inverse=True)
        if (rows["hash"][first][which] != rows["hash"]).any():
            return False
        self.rows = rows[first]
        return True

    def allow(self, number: int, info: Info | None) -> bool:
        """Return whether a Zarr chunk or shard that was just read can be taken as unchanged.

        ``number`` is its flat grid index, and ``info`` its size, date and ETag, or None if it is
        absent. That must match its recorded version. If none is recorded, it must not be dated
        after the store was opened, where that time is kept.
        """
        if pinned := self.of([number])["hash"].tolist():
            return pinned == [_hash(info)]
        return not (info and self.opened_seconds) or seconds_of(info) <= self.opened_seconds


def digest_of(versions: Versions, file: File) -> str:
    """Return one hash of the paths and versions (size, date, ETag) of files of the store ``file``.

    Absent files and credentials are left out. Resumable outputs keep this hash.
    """
    known = ((without_credentials(path), info) for path, info in versions.items())
    listed = sorted((path, file.recorded_version(info)) for path, info in known if info)
    return hashlib.sha256(repr(listed).encode()).hexdigest()


def tag_of(info: Info) -> str | None:
    """Return the ETag or generation that a server gives to an object, if it gives any."""
    return info.get("ETag") or info.get("etag") or info.get("generation")


def agreed_version(info: Info | None) -> object:
    """Return a stored object's version in a form that is the same from a listing and from a read.

    That is its ETag or generation, or else its size and date. Return None if fsspec's ``info`` is
    empty or None, which stands for an absent object.
    """
    return (tag_of(info) or version_of(info)) if info else None


def _hash(info: Info | None) -> int:
    """Return a 64-bit hash of a file's ETag, or else its size and date. None means it is absent."""
    return hash64(repr(agreed_version(info)))


def seconds_of(info: Info, names: Iterable[str] = _DATES) -> float:
    """Return the first of the named dates in an fsspec listing as seconds since 1970, or else 0.

    By default that is the time at which the object was written.
    """
    date = next((info[name] for name in names if info.get(name)), 0)
    if isinstance(date, str):
        with suppress(ValueError):
            return seconds_of_date(date) or datetime.datetime.fromisoformat(date).timestamp()
        return 0
    return date.timestamp() if isinstance(date, datetime.datetime) else date
