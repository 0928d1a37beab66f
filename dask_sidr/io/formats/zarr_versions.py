"""Record the versions of a Zarr array's objects, so that reads can refuse any other version.

An object whose version has been recorded is *pinned*.
"""

import datetime
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from dask_sidr.io.files import File, version_of, without_credentials
from dask_sidr.io.remote.faults import seconds_of_date
from dask_sidr.io.remote.requests import Info

Versions = Mapping[str, Info | None]
"""The version of each file or URL by its path, or None if it is absent."""
_DATES = ("LastModified", "Last-Modified", "updated", "last_modified", "mtime", "created")


@dataclass(frozen=True, eq=False)
class Pins:
    """The versions that reads of an array's objects must find.

    ``numbers`` has the pinned objects' places in the array's grid, counted row by row and sorted,
    ``hashes`` has their versions, and ``sizes`` their bytes, or 0 where those are not known. Any
    other object must not be dated after ``opened_seconds``, unless that is 0.
    """

    opened_seconds: float
    numbers: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    sizes: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    def holds(self, numbers: np.ndarray) -> np.ndarray:
        """Return whether each of the objects with these numbers is pinned."""
        if not self.numbers.size:
            return np.zeros(len(numbers), bool)
        return self.numbers.take(self.numbers.searchsorted(numbers), mode="clip") == numbers

    def adding(self, numbers: np.ndarray, infos: Sequence[Info | None]) -> Self | None:
        """Return the pins with these objects too, or None if one is pinned to another version."""
        hashes, held = np.fromiter(map(_hash, infos), np.uint64), self.holds(numbers)
        places = self.numbers.searchsorted(numbers)
        if (self.hashes[places[held]] != hashes[held]).any():
            return None
        sizes = np.array([(info and info.get("size")) or 0 for info in infos], np.int64)
        return replace(
            self,
            numbers=np.insert(self.numbers, places[~held], numbers[~held]),
            hashes=np.insert(self.hashes, places[~held], hashes[~held]),
            sizes=np.insert(self.sizes, places[~held], sizes[~held]),
        )

    def only(self, numbers: np.ndarray) -> Self:
        """Return the pins of these objects alone."""
        places = self.numbers.searchsorted(numbers[self.holds(numbers)])
        return type(self)(
            self.opened_seconds, self.numbers[places], self.hashes[places], self.sizes[places]
        )

    def size_of(self, number: int) -> int:
        """Return the bytes of a pinned object, or 0 if they are not known."""
        place = self._place_of(number)
        return 0 if place is None else int(self.sizes[place])

    def _place_of(self, number: int) -> int | None:
        """Return where an object is in ``numbers``, or None if it is not pinned."""
        place = int(self.numbers.searchsorted(number))
        return place if place < self.numbers.size and self.numbers[place] == number else None

    def allow(self, number: int, info: Info | None) -> bool:
        """Return whether a read may find this version of an object, or its absence."""
        if (place := self._place_of(number)) is not None:
            return int(self.hashes[place]) == _hash(info)
        return not (info and self.opened_seconds) or seconds_of(info) <= self.opened_seconds


def digest_of(versions: Versions, file: File) -> str:
    """Return a hash of the versions of a store's objects. Checkpoints hold it."""
    known = ((without_credentials(path), info) for path, info in versions.items())
    listed = sorted((path, file.recorded_version(info)) for path, info in known if info)
    return hashlib.sha256(repr(listed).encode()).hexdigest()


def tag_of(info: Info) -> str | None:
    """Return the ETag or generation that a server gives to an object, if it gives any."""
    return info.get("ETag") or info.get("etag") or info.get("generation")


def agreed_version(info: Info | None) -> object:
    """Return the part of an object's version that is the same in a listing and in a read."""
    return None if info is None else tag_of(info) or version_of(info)


def _hash(info: Info | None) -> int:
    """Return a 64-bit hash of an object's version, or of its absence."""
    text = repr(agreed_version(info)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


def seconds_of(info: Info, names: Iterable[str] = _DATES) -> float:
    """Return the time at which an object was written, or 0 if that is not known."""
    date = next((info[name] for name in names if info.get(name)), 0)
    if isinstance(date, str):
        if (seconds := seconds_of_date(date)) is not None:
            return seconds
        try:
            date = datetime.datetime.fromisoformat(date)
        except ValueError:
            return 0
    return date.timestamp() if isinstance(date, datetime.datetime) else date
