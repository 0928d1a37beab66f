"""Zarr output, which workers fill in parallel and a later job can resume."""

import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import cast

import numpy as np
import xarray as xr
from toolz import dissoc

from dask_sidr.io.files import File
from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.io.remote.requests import concurrently
from dask_sidr.io.trees import Tree
from dask_sidr.io.write import drafts
from dask_sidr.io.write.chunk_codec import ChunkCodec
from dask_sidr.io.write.chunks import RESUME, BlockWriter
from dask_sidr.io.write.existing_store import ExistingStore
from dask_sidr.io.write.header import header_of
from dask_sidr.io.write.output_path import SCRATCH, OutputPath
from dask_sidr.io.write.provenance import Provenance, remove_lineage
from dask_sidr.io.write.record import FINAL, FOLDER, REPLACES, Record, require_owner
from dask_sidr.io.write.reopening import open_store
from dask_sidr.io.write.reuse import Reuse, current_blocks, difference, needs_update, occupied
from dask_sidr.io.write.sink import Block, Grids, Position, Sink
from dask_sidr.io.write.zarr_header import encode_header
from dask_sidr.io.write.zarr_hits import write_table

# A job that takes over a store reads up to this much of it, to find chunks that are damaged but
# have their size. In a larger store, such a chunk fails its checksum when it is read.
_MOST_VERIFIED_BYTES, _MOST_VERIFIED_BLOCKS = 256 * 2**20, 2000


class ZarrSink(Sink):
    """Writes a job's result to a Zarr store, with one stored chunk or shard per Dask chunk.

    To replace an existing output, it fills a *draft*: a hidden store beside it, which takes the
    output's place only when it is complete. It holds none of the query's graph, so a pickled copy
    can read and commit in any process.
    """

    parallel = True
    _record: Record
    _header_is_unfinished = False

    def __init__(
        self, output: OutputPath, query: Provenance, grids: Grids, sparse: bool, reuse: Reuse
    ) -> None:
        """Begin a new Zarr store at ``output``, or resume or update one as ``reuse`` allows.

        ``query`` identifies the result and has its metadata, and ``grids`` has each variable's
        chunks. With ``sparse`` the output lists the cells that pass a filter.
        """
        super().__init__(output, query.header, grids, query.options, sparse)
        # Where the blocks go. That is the output itself, or a draft that will replace it.
        self._location = output
        # The chunks of a sparse output that were written apart from its header.
        self._table_keys: list[str] = []
        self._draft_lock = drafts.FolderLock()
        # Encoded first, so that nothing is touched for a result that cannot be stored.
        record = Record.of(query.fingerprint, sparse, self._streamed, query.options.zarr_format)
        self._adopt_record(record, self._streamed)
        way_out = "check the path, its permissions and the free space"
        with output.errors("write", way_out), drafts.exclusive_access(output):
            try:
                if not reuse.overwrite and (found := self._find_earlier_work(query)):
                    self._take_over(found, reuse)
                else:
                    self._begin(query)
            except BaseException:
                # The traceback may keep this sink alive, and the next try must find the draft.
                self._draft_lock.close()
                raise

    def stream_hits(self, chunks: Iterable[xr.Dataset], sample: xr.Dataset) -> None:
        """Write the cells that passed a filter, with one Zarr chunk for each of ``chunks``.

        The encodings are chosen for ``sample``, whose rows have all the labels that can occur.
        """

        def put(key: str, data: bytes) -> None:
            """Write one chunk of a column to the Zarr store. Raise if the store was replaced."""
            self._check_still_ours()
            self._location.put(key, data)
            self._table_keys.append(key)

        self._header, self._table_keys = self._options.applied(header_of(sample), self._output), []
        with self._location.errors("write", RESUME):
            self._files = write_table(
                chunks, cast(xr.Dataset, self._header), put, self.name, self._record.zarr
            )

    def commit(self) -> None:
        """Mark the Zarr store as complete. Raise if a chunk is missing.

        A store that was written in a hidden folder, to replace an output, is then moved into place.
        """
        with self._location.errors("finish", RESUME), drafts.exclusive_access(self._output):
            self._check_still_ours()
            self._require_all()
            is_whole = self._record.is_whole(self._location)
            if self._header_is_unfinished or not is_whole:
                self._put_header(self._files)
            if not is_whole:
                self._record.seal(self._location, [*self._files, *self._table_keys])
                for key in FINAL, SCRATCH, REPLACES:
                    with suppress(OSError):  # A straggler may still be writing its copy of a block.
                        self._location.remove(key)
            if self._location != self._output:
                self._output.take_over(self._location)
                self._location = self._output
            self._draft_lock.close()
            drafts.remove_abandoned_drafts(self._output)

    def abort(self) -> None:
        """Stop writing the unfinished Zarr store, and keep its chunks for a later job to resume.

        A hidden replacement for an existing output is deleted if it has no chunks yet.
        """
        with suppress(OSError):
            if self._location != self._output and not self._written():
                self._location.remove("")
        self._draft_lock.close()

    def open(self) -> Tree:
        """Open the finished store lazily. Raise if another job has replaced it."""
        with self._location.errors("open", "check that it is still there"):
            self._check_still_ours()
            return open_store(self._location, self._header, self._record)

    def _written(self) -> set[Block]:
        """Return the variable and grid index of each chunk that the store records as written."""
        with self._location.errors("read", RESUME):
            return set(self._record.finished(self._location))

    def _writer(self, variable: str) -> BlockWriter:
        """Return a picklable object that writes and reads the Zarr chunks of ``variable``."""
        form, grid = self._record.zarr, self._streamed[variable]
        codec = None if self._sparse else ChunkCodec.of(form.array_in(self._files, variable))
        return BlockWriter(self._location, self._record.owner, variable, grid, form, codec)

    def _read(self, variable: str, position: Position) -> np.ndarray:
        """Read back the chunk at this grid index. Raise if another job has replaced the store.

        This works even if another process has just moved the store to its final path.
        """
        try:
            return self._writer(variable).read(position)
        except OSError:
            self._check_still_ours()
            return self._writer(variable).read(position)
        finally:
            # Afterwards, so that no block of a store that has replaced this one is passed off.
            self._check_still_ours()

    def _find_earlier_work(self, query: Provenance) -> ExistingStore | None:
        """Return a Zarr store that the query may be able to resume or update, or None if none is.

        First choice is the hidden store of an interrupted overwrite by this query, if the output is
        as it was then. Writing then goes on in that hidden store. Next comes a job's store at the
        output's path. Anything else at that path is refused.
        """
        for draft, lock in drafts.abandoned_drafts(self._output):
            with suppress(FileNotFoundError, NotADirectoryError):
                record, replaces = Record.load(draft), draft.get(REPLACES)
                if record and (self._output.is_vacant() or replaces == self._output_version()):
                    found = ExistingStore(draft, record, query, self._streamed)
                    if not difference(found):
                        self._location, self._draft_lock = draft, lock
                        return found
        if record := Record.load(self._output):
            return ExistingStore(self._output, record, query, self._streamed)
        if self._output.is_file() or self._output.children() - {FOLDER}:
            raise occupied(self.name, "something that dask_sidr did not write")
        return None

    def _begin(self, query: Provenance) -> None:
        """Write the checkpoint, metadata and coordinates of a new Zarr store.

        If the output's path is occupied, they go into a hidden store beside it, which replaces it
        when complete.
        """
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

    def _take_over(self, found: ExistingStore, reuse: Reuse) -> None:
        """Prepare an existing Zarr store for this job, keeping its valid and intact chunks.

        Raise if the user's flags in ``reuse`` do not allow that. A complete store that needs no
        change is left as it is. Each step leaves a consistent store, so a job that is killed here
        can be run again.
        """
        location, old = self._location, found.record
        is_update = needs_update(found, reuse, self.name)
        grids, current = current_blocks(found, is_update)
        record = Record.of(found.query.fingerprint, self._sparse, grids, old.zarr.number)
        self._adopt_record(
            replace(record, checksums=old.checksums or not current, nonce=old.nonce), grids
        )
        kept, damaged = self._sort_out_damage(old, current)
        if not (is_update or damaged or found.has_outdated_labels()) and old.is_whole(location):
            self._record = old
            return
        found.query.save(location, self._record)
        # Another job of the same query may be writing, so a resumed store loses only what is bad.
        dropped = old.block_keys().keys() - kept if is_update else damaged
        old.unseal(location, kept, dropped, drop_header=is_update)
        if self._record != old:
            self._record.save(location)
        if old.fingerprint != record.fingerprint:
            remove_lineage(location, old)
        self._put_unfinished_header()

    def _adopt_record(self, record: Record, grids: Grids) -> None:
        """Use this checkpoint and these variables' chunks from now on, and re-encode the metadata.

        Nothing is written to the store.
        """
        self._record = record
        self._streamed = grids
        self._encode_header()

    def _encode_header(self) -> None:
        """Encode the store's metadata and coordinates as Zarr files, and keep them in memory."""
        dense = {} if self._sparse else self._streamed
        record = self._record
        self._files = encode_header(self._header, dense, self.name, record.zarr, record.checksums)

    def _sort_out_damage(
        self, old: Record, current: set[Block]
    ) -> tuple[dict[Block, int], set[Block]]:
        """Sort those of the chunks ``current`` that the store has into the intact and the damaged.

        Return the sizes of the former, and a set of the latter. ``old`` is the store's checkpoint.
        Chunks are read to check them if the store is small, or if their sizes were not recorded.
        """
        unsized = old.unsized(self._location)
        stored = {b: n for b, n in (old.finished(self._location) | unsized).items() if b in current}
        is_small = sum(stored.values()) <= _MOST_VERIFIED_BYTES
        checks_all = is_small and len(stored) <= _MOST_VERIFIED_BLOCKS
        doubted = [block for block in stored if checks_all or block in unsized]
        verdicts = concurrently(self._is_intact, doubted)
        damaged = {block for block, intact in zip(doubted, verdicts, strict=True) if not intact}
        return dissoc(stored, *damaged), damaged

    def _is_intact(self, block: Block) -> bool:
        """Return whether a stored chunk, given as (variable, grid index), decodes without error.

        Decoding tests the chunk's checksum.
        """
        variable, position = block
        return self._writer(variable).is_intact(position)

    def _check_still_ours(self) -> None:
        """Raise if another job has removed or overwritten the Zarr store since this one opened it.

        If the hidden store that was being written is gone, it is looked for at the output's path,
        where a copy of this object in another process moves it on finishing.
        """
        with self._output.errors("read", "check that it is still there"):
            if self._location != self._output and not Record.load(self._location):
                self._location = self._output
            require_owner(self._location, self._record.owner)

    def _output_version(self) -> bytes:
        """Return a hash of the listing of the output's path, which changes when its files do."""
        return fingerprint(File(self._output.url, self._output.options).listing()).encode()

    def _put_unfinished_header(self) -> None:
        """Write the metadata and coordinates, with fill values so absent chunks read as missing."""
        self._header_is_unfinished = True
        dense = [] if self._sparse else map(str, self._streamed)
        self._put_header(self._record.zarr.with_fill_values(self._files, dense))

    def _put_header(self, header: Mapping[str, bytes]) -> None:
        """Write those of the metadata and coordinate files in ``header`` that the store lacks.

        A file with other contents is replaced. The consolidated metadata is written last.
        """
        form = self._record.zarr
        # As a group, the folder draws no warning from readers that list the store.
        files = {f"{FOLDER}/{form.group}": form.empty_group, **header}
        for key in sorted(files, key=lambda key: key == form.summary):
            with suppress(FileNotFoundError):
                if self._location.get(key) == files[key]:
                    continue
            self._location.put(key, files[key])
