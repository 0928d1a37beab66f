"""The checkpoint inside a Zarr output: which query it holds, and which blocks are final.

docs/output.md specifies the format. A change that an older release would misread needs a new
``FORMAT``, and a way to read the old one.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Hashable
from dataclasses import asdict, dataclass
from importlib.metadata import version

from dask_sidr.errors import SidrValueError
from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.io.sinks.place import Place
from dask_sidr.io.sinks.sink import Grid, Position

FORMAT = 1
FOLDER = ".sidr"
RECORD = f"{FOLDER}/record.json"
FINAL = f"{FOLDER}/final"
HITS = f"{FOLDER}/hits"
COMPLETE = f"{FOLDER}/complete"


def key_of(position: Position) -> str:
    """A block's file name, which is also Zarr's name for its chunk."""
    return ".".join(map(str, position)) or "0"


@dataclass(frozen=True)
class Record:
    """What a store says of itself. It is written first and never changes.

    ``blocks`` gives each variable's block lengths along each axis, so that a store can be judged
    without planning its query again.
    """

    fingerprint: str
    sparse: bool
    blocks: dict[str, list[list[int]]]
    written_by: str
    format: int = FORMAT

    @classmethod
    def of(cls, fingerprint: str, sparse: bool, grids: dict[Hashable, Grid]) -> Record:
        blocks = {
            str(name): [[int(size) for size in sizes] for sizes in grid.chunks]
            for name, grid in grids.items()
        }
        return cls(fingerprint, sparse, blocks, version("dask-sidr"))

    @classmethod
    def load(cls, place: Place) -> Record | None:
        """The record at ``place``, or None if nothing there is one."""
        try:
            text = place.get(RECORD)
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            fields = json.loads(text)
            if fields["format"] == FORMAT:
                return cls(**{name: fields[name] for name in cls.__dataclass_fields__})
        except (ValueError, KeyError, TypeError):
            return None
        raise SidrValueError(
            f"output {place.name!r} has checkpoint format {fields['format']!r}, and this release "
            f"reads format {FORMAT}; upgrade dask-sidr, or pass overwrite=True to start again."
        )

    @property
    def owner(self) -> str:
        """Equal for two jobs that may write to the same store."""
        return fingerprint(self.fingerprint, sorted(self.blocks.items()))

    def save(self, place: Place) -> None:
        place.put(RECORD, json.dumps(asdict(self)).encode())

    def finished(self, place: Place) -> set[tuple[str, Position]]:
        """The blocks that were recorded as final, and whose data is still there."""
        committed = is_committed(place)
        found: set[tuple[str, Position]] = set()
        for name, axes in self.blocks.items():
            keys = place.children(f"{HITS}/{name}" if self.sparse else name)
            if not (self.sparse or committed):
                keys &= place.children(f"{FINAL}/{name}")
            found.update((name, p) for p in _positions(axes) if key_of(p) in keys)
        return found

    def is_whole(self, place: Place) -> bool:
        total = sum(len(_positions(axes)) for axes in self.blocks.values())
        return is_committed(place) and len(self.finished(place)) == total


def is_committed(place: Place) -> bool:
    return COMPLETE.rpartition("/")[2] in place.children(FOLDER)


def _positions(axes: list[list[int]]) -> list[Position]:
    return list(itertools.product(*(range(len(sizes)) for sizes in axes)))
