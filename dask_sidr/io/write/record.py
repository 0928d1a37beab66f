"""The checkpoint inside a Zarr output: which query it holds, and which blocks are final.

A block is *final* once it is fully written. An empty file, its *mark*, says so. When all blocks are
final, the marks give way to one file, the *seal*, which lists the size of every file.

docs/checkpoints.md specifies the formats. A change that an older release would misread needs a new
``FORMAT``, and a way to read the old ones.
"""

import json
import operator
import re
import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Self

import numpy as np

from dask_sidr.errors import SidrValueError
from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.io.formats.zarr_objects import is_denial
from dask_sidr.io.write.output_path import OutputPath
from dask_sidr.io.write.sink import Block, Grids, Position, blocks_of
from dask_sidr.io.write.zarr_metadata import FORMATS, ZarrFormat, is_metadata

FORMAT = 3
# The same checkpoint in a store of Zarr format 3, whose keys older releases would not find.
ZARR3_FORMAT = 4
FOLDER = ".sidr"
RECORD = f"{FOLDER}/record.json"
FINAL = f"{FOLDER}/final"
COMPLETE = f"{FOLDER}/complete"
REPLACES = f"{FOLDER}/replaces"
_SIZE = re.compile(r"@\d+$")
# A block's variable and position, in its key in each format of Zarr.
_KEYS = {2: re.compile(r"(.+)/([\d.]+)", re.DOTALL), 3: re.compile(r"(.+)/c((?:/\d+)*)", re.DOTALL)}


def mark_of(key: str, size: int) -> str:
    """Return the key of the empty file which says that ``key`` is fully written, at this size."""
    return f"{FINAL}/{key}@{size}"


def key_of(variable: str, position: Position, sparse: bool, form: ZarrFormat) -> str:
    """Return a block's key in a store: that of its Zarr chunk, or of its hits if ``sparse``."""
    key = form.chunk_key(variable, position)
    return f"{FOLDER}/hits/{key}" if sparse else key


@dataclass(frozen=True)
class Record:
    """The contents of a store's ``record.json``, which is written before any block.

    ``blocks`` gives each variable's block lengths along each axis, so that a store can be judged
    without planning its query again. ``checksums`` is false where a store still has chunks from
    before checkpoint format 3, whose default codec had no checksum. ``nonce`` is random if the
    query has unknown parts, since two such queries can differ and still have one fingerprint.
    """

    fingerprint: str
    sparse: bool
    blocks: dict[str, list[list[int]]]
    written_by: str
    format: int = FORMAT
    checksums: bool = True
    nonce: str = ""

    @classmethod
    def of(cls, fingerprint: str, sparse: bool, grids: Grids, zarr_format: int) -> Self:
        """Return the record for a new store of the query with this fingerprint and these blocks."""
        blocks = {str(n): [list(map(int, sizes)) for sizes in g.chunks] for n, g in grids.items()}
        number = ZARR3_FORMAT if zarr_format == 3 else FORMAT
        return cls(fingerprint, sparse, blocks, version("dask-sidr"), number)

    @classmethod
    def load(cls, location: OutputPath) -> Self | None:
        """Read the record of the store at ``location``. Return None if it has no readable one.

        A record in a format newer than this release knows is refused.
        """
        try:
            fields = json.loads(location.get(RECORD))
            if fields["format"] in range(1, ZARR3_FORMAT + 1):
                return cls(**{"checksums": False, **fields})
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            return None
        raise SidrValueError(
            f"output {location.name!r} has checkpoint format {fields['format']!r}, and this "
            f"release reads up to {ZARR3_FORMAT}; upgrade dask-sidr, or pass overwrite=True."
        )

    @property
    def zarr(self) -> ZarrFormat:
        """Return the format of Zarr that the store is in."""
        return FORMATS[3 if self.format == ZARR3_FORMAT else 2]

    @property
    def owner(self) -> str:
        """Return a hash that two jobs share only if they may both write to the same store."""
        return fingerprint(
            self.fingerprint, sorted(self.blocks.items()), self.nonce, self.zarr.number
        )

    def save(self, location: OutputPath) -> None:
        """Write this record into the store at ``location``, replacing any that is there."""
        location.put(RECORD, json.dumps(asdict(self)).encode())

    def key_of(self, block: Block) -> str:
        """Return a block's key in the store."""
        return key_of(*block, self.sparse, self.zarr)

    def block_keys(self) -> dict[Block, str]:
        """Return the key in the store of every block, whether or not it has been written."""
        return {
            block: self.key_of(block)
            for name, chunks in self.blocks.items()
            for block in blocks_of(name, chunks)
        }

    def blocks_among(self, keys: Iterable[str]) -> dict[Block, str]:
        """Return those of a store's keys that hold a block, by block."""
        found = {}
        for key in keys:
            parts = _KEYS[self.zarr.number].fullmatch(key.removeprefix(f"{FOLDER}/hits/"))
            if parts and (name := parts[1]) in self.blocks:
                counts = list(map(len, self.blocks[name]))
                at = tuple(map(int, re.findall(r"\d+", parts[2])))[: len(counts)]
                is_inside = len(at) == len(counts) and all(map(operator.lt, at, counts))
                if is_inside and key == self.key_of((name, at)):
                    found[name, at] = key
        return found

    def finished(self, location: OutputPath) -> set[Block]:
        """Return the blocks that were recorded as fully written, and still have their size."""
        sizes = location.sizes()
        # The seal is read after the listing, since a job that finishes meanwhile removes its marks.
        sealed = sealed_sizes(location)
        if sealed == {}:  # Format 1 recorded no sizes.
            sealed = sizes
        return {
            block
            for block, key in self.blocks_among(sizes).items()
            if (size := sizes[key])
            and (mark_of(key, size) in sizes or (sealed or {}).get(key) == size)
        }

    def unsized(self, location: OutputPath) -> set[Block]:
        """Return the blocks that an earlier format recorded as written, but without their size."""
        sizes, sealed = location.sizes(), sealed_sizes(location)
        every = sealed == {} or (self.sparse and self.format < 3 and sealed is None)
        keys = self.blocks_among(sizes).items()
        return {block for block, key in keys if every or f"{FINAL}/{key}" in sizes}

    def is_whole(self, location: OutputPath) -> bool:
        """Return whether the store's job finished, and all its files are still there in full."""
        if (sealed := sealed_sizes(location)) is None:
            return False
        sizes = location.sizes()
        needed = [
            *self.block_keys().values(),
            self.zarr.summary,
            *(sealed or _format1_header_keys(location)),
        ]
        # Users may edit attributes, which changes the size of the metadata.
        chunks = (key for key in sealed if not is_metadata(key))
        return all(map(sizes.get, needed)) and all(sizes[key] == sealed[key] for key in chunks)

    def seal(self, location: OutputPath, header_keys: list[str]) -> None:
        """Mark the store as complete, and list its files' sizes so that a loss is noticed."""
        sizes, keys = location.sizes(), (*header_keys, *self.block_keys().values())
        seal = {"id": uuid.uuid4().hex, "sizes": {key: sizes[key] for key in keys}}
        location.put(COMPLETE, json.dumps(seal).encode())

    def unseal(
        self, location: OutputPath, kept: set[Block], dropped: set[Block], drop_header: bool
    ) -> None:
        """Mark the store as unfinished, with the ``kept`` blocks written and ``dropped`` deleted.

        With ``drop_header`` its metadata and coordinates are deleted too, and before any chunk, so
        that no reader finds one query's labels beside another's values.
        """
        sizes = location.sizes()
        keys = self.blocks_among(sizes)
        for mark in {mark_of(keys[block], sizes[keys[block]]) for block in kept} - sizes.keys():
            location.mark(mark)
        chunks, every_chunk = set(map(self.key_of, dropped)), set(keys.values())
        marks = (key for key in sizes if key.startswith(FINAL))
        stale = [key for key in marks if _SIZE.sub("", key[len(FINAL) + 1 :]) in chunks]
        if drop_header:
            stale += [
                self.zarr.summary,
                *(k for k in sizes.keys() - every_chunk if not k.startswith(FOLDER)),
            ]
        for key in dict.fromkeys([COMPLETE, *stale, *chunks]):
            if key in sizes:
                location.remove(key)


def is_unfinished(location: OutputPath) -> bool:
    """Return whether a job's store is at ``location``, and is not known to have all its blocks."""
    try:
        record = Record.load(location)
    except Exception as error:
        if is_denial(error):  # A bucket that may not be listed says so of a key that is absent.
            return False
        raise
    if record is None:
        return False
    # A web server has no listings, so there the seal alone decides.
    is_web = location.url.rpartition("::")[2].startswith("http")
    return sealed_sizes(location) is None if is_web else not record.is_whole(location)


def sealed_sizes(location: OutputPath) -> dict[str, int] | None:
    """Return the size of each file as recorded when the store was finished, or None if it is not.

    A finished store of format 1 gives an empty dict, since that format recorded no sizes.
    """
    try:
        text = location.get(COMPLETE)
        return json.loads(text)["sizes"] if text else {}
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def _format1_header_keys(location: OutputPath) -> list[str]:
    """Return the keys of the metadata and coordinates that a finished format 1 store must have.

    That format left out any chunk that was all fill value. So only a coordinate of several labels,
    and its bounds, are known to have had chunks. If ``.zmetadata`` is unreadable, the result is one
    key that no store has.
    """
    try:
        metadata = json.loads(location.get(".zmetadata"))["metadata"]
    except (FileNotFoundError, ValueError, KeyError):
        return [""]
    keys = [key for key in metadata if not key.startswith(FOLDER)]
    for name in (key.removesuffix("/.zarray") for key in metadata if key.endswith("/.zarray")):
        attrs = metadata.get(f"{name}/.zattrs", {})
        if attrs.get("_ARRAY_DIMENSIONS") == [name] and metadata[f"{name}/.zarray"]["shape"][0] > 1:
            for label in (name, attrs.get("bounds")):
                array = metadata.get(f"{label}/.zarray", {"shape": [0], "chunks": [1]})
                counts = np.ceil(np.divide(array["shape"], array["chunks"])).astype(int)
                keys += [FORMATS[2].chunk_key(label, position) for position in np.ndindex(*counts)]
    return keys
