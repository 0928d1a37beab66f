"""The checkpoint inside a Zarr output: which query it holds, and which blocks are final.

A block is *final* once it is fully written. An empty file, its *mark*, says so. When all blocks are
final, the marks give way to one file, the *seal*, which lists the size of every file.

docs/checkpoints.md specifies the formats. A change that an older release would misread needs a new
``FORMAT``, and a way to read the old ones.
"""

import json
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Self

import numpy as np

from dask_sidr.errors import SidrFileExistsError, SidrOSError, SidrValueError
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


def mark_of(key: str, size: int) -> str:
    """Return the path of the empty marker file which says that the chunk ``key`` is fully written.

    The marker's name includes the chunk's ``size`` in bytes. Both paths are within a Zarr store.
    """
    return f"{FINAL}/{key}@{size}"


def key_of(variable: str, position: Position, sparse: bool, form: ZarrFormat) -> str:
    """Return the path within a Zarr output of the file for a variable's chunk at this grid index.

    That is the key of its Zarr chunk or, if ``sparse``, of the file of cells that passed a filter.
    """
    key = form.chunk_key(variable, position)
    return f"{FOLDER}/hits/{key}" if sparse else key


@dataclass(frozen=True)
class Record:
    """The checkpoint of a Zarr output: its ``record.json``, which is written before any chunk.

    ``blocks`` gives each variable's chunk lengths along each axis, so that a store can be judged
    without planning its query again. ``checksums`` is false where a store still has chunks from
    before checkpoint format 3, whose default codec had no checksum. ``nonce`` is random if the
    query has parts that cannot be hashed, since two such queries can differ and still have one
    fingerprint.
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
        """Return the checkpoint record for a new Zarr output.

        ``fingerprint`` is the query's hash, ``grids`` has each variable's chunks, and ``sparse``
        says that the output lists the cells that pass a filter.
        """
        blocks = {str(n): [list(map(int, sizes)) for sizes in g.chunks] for n, g in grids.items()}
        number = ZARR3_FORMAT if zarr_format == 3 else FORMAT
        return cls(fingerprint, sparse, blocks, version("dask-sidr"), number)

    @classmethod
    def load(cls, location: OutputPath) -> Self | None:
        """Read the checkpoint of the Zarr output at ``location``, or return None if it has none.

        A damaged checkpoint counts as none. Raise for a format newer than this release knows.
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
        """Return the description of the Zarr format, 2 or 3, that this checkpoint's store is in."""
        return FORMATS[3 if self.format == ZARR3_FORMAT else 2]

    @property
    def owner(self) -> str:
        """Return a hash of this checkpoint's query and chunks, which says whose Zarr store it is.

        Two jobs have the same hash only if they may both write to the same store.
        """
        return fingerprint(
            self.fingerprint, sorted(self.blocks.items()), self.nonce, self.zarr.number
        )

    def save(self, location: OutputPath) -> None:
        """Write this checkpoint into the Zarr store at ``location``, replacing any old one."""
        location.put(RECORD, json.dumps(asdict(self)).encode())

    def key_of(self, block: Block) -> str:
        """Return the path within the Zarr store of a chunk, given as (variable, grid index)."""
        return key_of(*block, self.sparse, self.zarr)

    def block_keys(self) -> dict[Block, str]:
        """Return the path within the Zarr store of every chunk of the result, written or not.

        The dict is keyed by (variable, grid index).
        """
        return {
            block: self.key_of(block)
            for name, chunks in self.blocks.items()
            for block in blocks_of(name, chunks)
        }

    def finished(self, location: OutputPath) -> dict[Block, int]:
        """Return the size in bytes of each chunk of the result that is fully written in the store.

        A chunk counts if it was recorded as finished, and its file still has the recorded size.
        """
        sizes = location.sizes()
        # The seal is read after the listing, since a job that finishes meanwhile removes its marks.
        sealed = sealed_sizes(location)
        if sealed == {}:  # Format 1 recorded no sizes.
            sealed = sizes
        return {
            block: size
            for block, key in self.block_keys().items()
            if (size := sizes.get(key))
            and (mark_of(key, size) in sizes or (sealed or {}).get(key) == size)
        }

    def unsized(self, location: OutputPath) -> dict[Block, int]:
        """Return the file size of each chunk that an old checkpoint marked as done without a size.

        Such a chunk may have been cut short unnoticed.
        """
        sizes, sealed = location.sizes(), sealed_sizes(location)
        every = sealed == {} or (self.sparse and self.format < FORMAT and sealed is None)
        return {
            block: sizes[key]
            for block, key in self.block_keys().items()
            if key in sizes and (every or f"{FINAL}/{key}" in sizes)
        }

    def is_whole(self, location: OutputPath) -> bool:
        """Return whether the Zarr output was finished, and still has all its files in full."""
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
        """Mark the Zarr output as complete, and list its files' sizes so that a loss is noticed.

        ``header_keys`` are its files other than the result's chunks, such as metadata and
        coordinates.
        """
        sizes, keys = location.sizes(), (*header_keys, *self.block_keys().values())
        seal = {"id": uuid.uuid4().hex, "sizes": {key: sizes[key] for key in keys}}
        location.put(COMPLETE, json.dumps(seal).encode())

    def unseal(
        self,
        location: OutputPath,
        kept: Mapping[Block, int],
        dropped: Iterable[Block],
        drop_header: bool,
    ) -> None:
        """Mark a Zarr output as unfinished, record the ``kept`` chunks as done, delete ``dropped``.

        ``kept`` gives each chunk's size. The marker file of a deleted chunk may stay, since it
        counts only while the chunk exists. With ``drop_header`` the metadata and coordinates are
        deleted too, and before any chunk, so that no reader finds one query's labels beside
        another's values.
        """
        present, stale = location.sizes().keys(), [COMPLETE]
        for mark in {mark_of(self.key_of(block), size) for block, size in kept.items()} - present:
            location.mark(mark)
        if drop_header:
            others = present - {self.zarr.summary, *self.block_keys().values()}
            stale += [self.zarr.summary, *(key for key in others if not key.startswith(FOLDER))]
        for key in (*stale, *map(self.key_of, dropped)):
            if key in present:
                location.remove(key)


def require_owner(location: OutputPath, owner: str) -> None:
    """Raise if the Zarr output at ``location`` has been removed, or overwritten by another query.

    ``owner`` is the `Record.owner` hash that its checkpoint should have. A task or a lazy result
    can outlive its job, and must keep off a store that replaced its own.
    """
    if (record := Record.load(location)) is None:
        raise SidrOSError(
            f"output {location.name!r} was removed, or this process cannot see it; write to a "
            "file system or bucket that the client and all workers share."
        )
    if record.owner != owner:
        raise SidrFileExistsError(
            f"output {location.name!r} has changed while in use: it was overwritten by another "
            "query, or by this one in other blocks; give each job its own output, and load a "
            "result before you overwrite its store."
        )


def is_unfinished(location: OutputPath) -> bool:
    """Return whether ``location`` holds a job's Zarr output that may lack some of its chunks.

    Anything without a dask_sidr checkpoint gives False.
    """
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
    """Return the size of each file of a Zarr output, as recorded when its job finished.

    Return None if the store is unfinished. A finished store of checkpoint format 1 gives an empty
    dict, since that format recorded no sizes.
    """
    try:
        text = location.get(COMPLETE)
        return json.loads(text)["sizes"] if text else {}
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def _format1_header_keys(location: OutputPath) -> list[str]:
    """Return the metadata and coordinate files that a finished store of checkpoint format 1 needs.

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
