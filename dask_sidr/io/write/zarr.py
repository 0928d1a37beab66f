"""Zarr output, which workers fill in parallel and a later job can resume."""

import json
import uuid
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from dask_sidr.errors import SidrFileExistsError
from dask_sidr.io.files import File
from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.io.remote.requests import concurrently
from dask_sidr.io.trees import Tree
from dask_sidr.io.write import drafts
from dask_sidr.io.write.chunks import RESUME, BlockWriter, DenseWriter
from dask_sidr.io.write.output_path import SCRATCH, OutputPath
from dask_sidr.io.write.provenance import Provenance, forget
from dask_sidr.io.write.record import FINAL, FOLDER, REPLACES, Block, Record
from dask_sidr.io.write.reopening import open_store
from dask_sidr.io.write.reuse import Comparison, Reuse, occupied
from dask_sidr.io.write.sink import Grids, Position, Sink
from dask_sidr.io.write.zarr_header import GROUP, encode_header, while_unfinished

# A job that takes over a store reads up to this much of it, to find chunks that are damaged but
# have their size. In a larger store, such a chunk fails its checksum when it is read.
_MOST_VERIFIED_BYTES, _MOST_VERIFIED_BLOCKS = 256 * 2**20, 2000


class ZarrSink(Sink):
    """A Zarr format 2 store with one chunk per block.

    To replace something, it fills a draft, which takes the output's place only when it is whole.
    It has none of the query's graph, so a copy of it can read and commit in any process.
    """

    parallel = True
    sparse = False
    _record: Record
    _header_is_unfinished = False

    def __init__(
        self, location: OutputPath, header: Tree, grids: Grids, query: Provenance, reuse: Reuse
    ) -> None:
        super().__init__(location.name, header, grids)
        self._output = self._location = location
        self._draft_lock: drafts.FolderLock | None = None
        # Encoded first, so that nothing is touched for a result that cannot be stored.
        self._use(Record.of(query.fingerprint, self.sparse, self._streamed), self._streamed)
        with location.errors("write", "check the path, its permissions and the free space"):
            with drafts.turn_at(location):
                found = None
                if not reuse.overwrite:
                    found = self._find_unfinished_draft(query, reuse) or self._find_store(query)
                self._take_over(found, reuse) if found else self._begin(query)
            self._open_writers()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_draft_lock": None}

    def commit(self) -> None:
        with self._location.errors("finish", RESUME), drafts.turn_at(self._output):
            self._check_still_ours()
            self._require_all()
            is_whole = self._record.is_whole(self._location)
            if self._header_is_unfinished or not is_whole:
                self._put_header(self._files)
            if not is_whole:
                self._record.seal(self._location, list(self._files))
                for key in FINAL, SCRATCH, REPLACES:
                    with suppress(OSError):  # A straggler may still be writing its copy of a block.
                        self._location.remove(key)
            if self._location != self._output:
                self._output.take_over(self._location)
                self._location = self._output
                self._open_writers()
            self._release_draft()
            drafts.remove_abandoned_drafts(self._output)

    def abort(self) -> None:
        """Every final block is already on record. A draft that has none is of no use."""
        with suppress(OSError):
            if self._location != self._output and not self._written():
                self._location.remove("")
        self._release_draft()

    def open(self) -> Tree:
        with self._location.errors("open", "check that it is still there"):
            self._check_still_ours()
            return open_store(self._location, self._header, self._record.owner)

    def _written(self) -> set[tuple[str, Position]]:
        with self._location.errors("read", RESUME):
            return self._record.finished(self._location)

    def _writer(self, variable: str) -> BlockWriter:
        return self._writers[variable]

    def _read(self, variable: str, position: Position) -> np.ndarray:
        try:
            return self._writers[variable].read(position)
        except OSError:
            if not self._follow_draft():
                raise
            return self._writers[variable].read(position)
        finally:
            # Afterwards, so that no block of a store that has replaced this one is passed off.
            with self._location.errors("read", "check that it is still there"):
                self._check_still_ours()

    def _find_unfinished_draft(self, query: Provenance, reuse: Reuse) -> Comparison | None:
        """Find an interrupted overwrite by this query, if the output is as it was then."""
        for draft, lock in drafts.abandoned_drafts(self._output):
            with suppress(FileNotFoundError, NotADirectoryError):
                record, replaces = Record.load(draft), draft.get(REPLACES)
                if record and (self._output.is_vacant() or replaces == self._output_version()):
                    found = Comparison(self.name, draft, record, query, self._streamed)
                    if not found.difference:
                        found.require_known(reuse)
                        self._location, self._draft_lock = draft, lock
                        return found
        return None

    def _find_store(self, query: Provenance) -> Comparison | None:
        """Find the store of a job at the output's path. Anything else that is there is refused."""
        if record := Record.load(self._output):
            return Comparison(self.name, self._output, record, query, self._streamed)
        if self._output.is_file() or self._output.children() - {FOLDER}:
            raise occupied(self.name, "something that dask_sidr did not write")
        return None

    def _begin(self, query: Provenance) -> None:
        output = self._output
        holds_data = output.is_file() or output.children() - {FOLDER}
        if holds_data or "record.json" in output.children(FOLDER):
            self._location, self._draft_lock = drafts.new_draft(output)
            self._location.put(REPLACES, self._output_version())
        if query.lineage.unknown:
            self._record = replace(self._record, nonce=uuid.uuid4().hex)
        query.save(self._location, self._record)
        self._record.save(self._location)
        self._put_unfinished_header()

    def _take_over(self, found: Comparison, reuse: Reuse) -> None:
        """Make the store an unfinished one of this query, with those blocks that are current.

        A store that has them all and is whole is left as it is. Each step leaves a consistent
        store, so a job that is killed here can be run again.
        """
        location, old = self._location, found.record
        is_update = found.needs_update(reuse)
        grids, current = found.current_blocks(is_update)
        record = Record.of(found.query.fingerprint, self.sparse, grids)
        self._use(replace(record, checksums=old.checksums or not current, nonce=old.nonce), grids)
        kept, damaged = self._verified(old, current)
        if not (is_update or damaged or found.has_outdated_labels) and old.is_whole(location):
            self._record = old
            return
        found.query.save(location, self._record)
        # Another job of the same query may be writing, so a resumed store loses only what is bad.
        dropped = old.block_keys().keys() - kept if is_update else damaged
        old.unseal(location, kept, dropped, drop_header=is_update)
        if self._record != old:
            self._record.save(location)
        if old.fingerprint != record.fingerprint:
            forget(location, old)
        self._put_unfinished_header()

    def _use(self, record: Record, grids: Grids) -> None:
        """Make these the store's record and the grids of its blocks, and encode its header."""
        self._record = record
        self._grids.update(grids)
        self._streamed.update(grids)
        dense = {} if self.sparse else grids
        self._files = encode_header(self._header, dense, self.name, record.checksums)
        self._open_writers()

    def _verified(self, old: Record, current: set[Block]) -> tuple[set[Block], set[Block]]:
        """Return the current blocks that the store has as final: the sound, and the damaged."""
        location, keys = self._location, old.block_keys()
        sizes, unsized = location.sizes(), old.unsized(location) & current
        final = old.finished(location) & current
        is_small = sum(sizes.get(keys[block], 0) for block in final) <= _MOST_VERIFIED_BYTES
        doubted = list(
            unsized | final if is_small and len(final) <= _MOST_VERIFIED_BLOCKS else unsized
        )
        verdicts = concurrently(lambda block: self._writers[block[0]].is_intact(block[1]), doubted)
        damaged = {block for block, intact in zip(doubted, verdicts, strict=True) if not intact}
        return (final | unsized) - damaged, damaged

    def _check_still_ours(self) -> None:
        found = Record.load(self._location)
        if found is None and self._follow_draft():
            return
        if found is None or found.owner != self._record.owner:
            raise SidrFileExistsError(
                f"output {self.name!r} was removed, or overwritten by another query or by this "
                "one in other blocks, while the job ran; give each job its own output."
            )

    def _follow_draft(self) -> bool:
        """Whether another copy of this sink has moved the draft into place, where it is now."""
        if self._location == self._output or Record.load(self._location):
            return False
        found = Record.load(self._output)
        if moved := found is not None and found.owner == self._record.owner:
            self._location = self._output
            self._open_writers()
        return moved

    def _output_version(self) -> bytes:
        return fingerprint(File(self._output.url, self._output.options).listing()).encode()

    def _put_unfinished_header(self) -> None:
        self._header_is_unfinished = True
        self._put_header(
            while_unfinished(self._files, [] if self.sparse else map(str, self._streamed))
        )

    def _put_header(self, header: Mapping[str, bytes]) -> None:
        # As a group, the folder draws no warning from readers that list the store.
        files = {f"{FOLDER}/.zgroup": GROUP, **header}
        for key in sorted(files, key=lambda key: key == ".zmetadata"):
            with suppress(FileNotFoundError):
                if self._location.get(key) == files[key]:
                    continue
            self._location.put(key, files[key])

    def _open_writers(self) -> None:
        self._writers = {name: self._new_writer(name) for name in self._streamed}

    def _new_writer(self, name: Hashable) -> BlockWriter:
        grid, metadata = self._streamed[name], json.loads(self._files[f"{name}/.zarray"])
        return DenseWriter(self._location, self._record.owner, str(name), grid, metadata)

    def _release_draft(self) -> None:
        if self._draft_lock:
            self._draft_lock.release()
