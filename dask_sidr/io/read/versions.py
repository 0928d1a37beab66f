"""Hash the versions of a Zarr array's objects, for the digests that checkpoints hold.

An *object* is the file or key that holds one chunk or one shard.
"""

import hashlib
import math
from collections.abc import Callable, Sequence

import numpy as np

from dask_sidr.io.fingerprint import fingerprint

# A box that lacks more objects than this is hashed by those that it has. Checkpoints rest on it.
_MOST_ABSENT = 1000
# So many entries of a folder are listed in the time that one object's version takes.
_ENTRIES_PER_LOOKUP = 10


class ObjectVersions:
    """A grid with a hash of the version of each object of an array, looked up when first indexed.

    ``edges`` has where the objects start along each axis of the array, and where the last ends.
    """

    def __init__(
        self,
        identity: list,
        shape: tuple[int, ...],
        unit: tuple[int, ...],
        look_up: Callable[[np.ndarray], list],
        present: Callable[[int], np.ndarray | None] = lambda _most: None,
        absent: str = "",
    ) -> None:
        """Set up a lazy lookup of the versions of a Zarr array's objects: its chunk or shard files.

        The array has this ``shape``, and each object holds a box of shape ``unit``. ``identity``
        tells the array from any other. The objects are numbered row by row. ``look_up`` is given
        sorted numbers, and returns the versions that those objects have now. ``present`` returns
        the places in the grid of the objects that exist, as one row for each axis, or None if it
        cannot tell by listing the given number of entries. ``absent`` is the version of an object
        that does not exist.
        """
        self.edges = [np.append(np.arange(0, n, k), n) for n, k in zip(shape, unit, strict=True)]
        self._name = fingerprint(identity, unit)
        self._look_up, self._list, self._absent = look_up, present, absent
        self._known: dict[int, int] = {}
        # The places of the objects that exist, and the most entries listed to find them.
        self._present: np.ndarray | None = None
        self._listed = 0

    def sparse(self, met: Sequence[np.ndarray]) -> list[object] | None:
        """Return data to hash for a box of a Zarr array that lacks many chunks, from those it has.

        ``met`` has the distinct grid indexes of the box's chunks or shards along each axis. Return
        None if few of those are absent, or if listing the store would cost more than to look up the
        version of each.
        """
        if (size := math.prod(map(len, met))) <= _MOST_ABSENT:
            return None
        if self._present is None and self._listed < _ENTRIES_PER_LOOKUP * size:
            self._listed = _ENTRIES_PER_LOOKUP * size
            self._present = self._list(self._listed)
        if (places := self._present) is None:
            return None
        for axis, along in enumerate(met):
            places = places[:, np.isin(places[axis], along, kind="table")]
        lacks_many = size - places.shape[1] > _MOST_ABSENT
        return [self._name, self._absent, self[tuple(places)]] if lacks_many else None

    def __getitem__(self, index: tuple[np.ndarray, ...]) -> np.ndarray:
        """Return a hash of the version of each Zarr chunk or shard at these grid indexes.

        Each version is looked up in the store the first time that it is asked for.
        """
        grid = [len(along) - 1 for along in self.edges]
        numbers = np.ravel_multi_index(index, grid)
        wanted = numbers.ravel().tolist()
        if fresh := sorted(set(wanted).difference(self._known)):
            places = np.transpose(np.unravel_index(fresh, grid)).tolist()
            for n, at, version in zip(fresh, places, self._look_up(np.array(fresh)), strict=True):
                self._known[n] = hash64(f"{self._name}{tuple(at)}{version}")
        return np.array([self._known[n] for n in wanted], "<u8").reshape(numbers.shape)


def hash64(text: str) -> int:
    """Return the first 64 bits of a text's SHA-256 hash."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")
