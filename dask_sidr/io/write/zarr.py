"""Zarr output, which workers fill in parallel and a later job can resume."""

import json
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from dask_sidr.errors import SidrFileExistsError
from dask_sidr.io.files import File
from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.io.trees import Tree
from dask_sidr.io.write import drafts, updating
from dask_sidr.io.write.chunks import RESUME, BlockWriter, DenseWriter
from dask_sidr.io.write.output_path import SCRATCH, OutputPath
from dask_sidr.io.write.record import FINAL, FOLDER, FORMAT, REPLACES, Record
from dask_sidr.io.write.reopening import open_store
from dask_sidr.io.write.sink import BlockGrid, Grids, Position, Sink
from dask_sidr.io.write.zarr_header import GROUP, encode_header

_START_AGAIN = "choose another path, or pass overwrite=True to replace it"
OTHER_PLAN = (
    "this query in other blocks, because memory, keyblocks or the release differ; finish it with "
    "the settings and the release that began it"
)


class ZarrSink(Sink):
    """A Zarr format 2 store with one chunk per block.

    To replace something, it fills a draft, which takes the output's place only when it is whole.
    ``identify`` gives the query's fingerprint in a checkpoint format.
    """

    parallel = True
    sparse = False

    def __init__(
        self,
        location: OutputPath,
        header: Tree,
        grids: Grids,
        *,
        identify: Callable[[int, OutputPath], str],
        overwrite: bool,
        updates: updating.Updates | None = None,
    ) -> None:
        super().__init__(location.name, header, grids)
        self._output = self._location = location
        self._identify, self._updates = identify, updates
        self._record = Record.of(identify(FORMAT, location), self.sparse, self._streamed)
        self._draft_lock: drafts.FolderLock | None = None
        # Encoded first, so that nothing is touched for a result that cannot be stored.
        self._files = encode_header(header, self._streamed, self.name)
        with location.errors("write", "check the path, its permissions and the free space"):
            with drafts.turn_at(location):
                found = None if overwrite else self._find_unfinished_draft() or self._find_store()
                self._resume(found) if found else self._begin()
            self._open_writers()

    def __getstate__(self) -> dict[str, Any]:
        """A copy can read and commit, in any process. It has none of the query's graph."""
        return {**vars(self), "_identify": _unknown, "_updates": None, "_draft_lock": None}

    def commit(self) -> None:
        with self._location.errors("finish", RESUME), drafts.turn_at(self._output):
            self._check_still_ours()
            self._require_all()
            if not self._record.is_whole(self._location):
                self._put_header()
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
            return open_store(self._location, self._header, self._record.fingerprint)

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

    def _find_unfinished_draft(self) -> Record | None:
        """That of an interrupted overwrite by this query, if the output is as it was then."""
        for draft, lock in drafts.abandoned_drafts(self._output):
            with suppress(FileNotFoundError, NotADirectoryError):
                found, replaces = Record.load(draft), draft.get(REPLACES)
                allowed = self._output.is_vacant() or replaces == self._output_version()
                if found and allowed and not self._difference(found):
                    self._location, self._draft_lock = draft, lock
                    return found
        return None

    def _find_store(self) -> Record | None:
        """The record of this query, if it has begun here. Anything else here is refused."""
        unused = not self._output.is_file() and self._output.children() <= {FOLDER}
        found = Record.load(self._output)
        if (found or not unused) and (held := self._difference(found)):
            if found and self._updates and self._updates.wanted:
                return self._update(found, self._updates)
            raise self._occupied(held)
        return found

    def _update(self, found: Record, updates: updating.Updates) -> Record:
        """Make the store an unfinished one of this query, with the blocks that are up to date."""
        location, lineage = self._output, updates.lineage()
        if old := updating.load_lineage(location, found):
            held = updating.query_difference(old, lineage, updates.settings)
        else:
            held = updating.header_difference(location, found, self._files, updates.cell_methods())
        if held:
            raise self._occupied(held)
        blocks, clean = updating.reusable(location, found, old or {}, self._streamed, lineage)
        grids = {n: replace(g, chunks=blocks.get(n, g.chunks)) for n, g in self._streamed.items()}
        record = Record.of(self._record.fingerprint, self.sparse, grids)
        if not old:  # Its header is about to go, and with it the proof of whose store it is.
            updating.save_lineage(location, replace(found, blocks={}), lineage, updates.settings)
        updating.save_lineage(location, record, lineage, updates.settings)
        updating.discard_all_but(location, found, clean)
        record.save(location)
        location.remove(f"{updating.LINEAGE}/{found.fingerprint}.json")
        self._record = record
        return record

    def _difference(self, found: Record | None) -> str | None:
        if found is None:
            return "something that dask_sidr did not write"
        current = found.format == self._record.format
        ours = self._record.fingerprint if current else self._identify(found.format, self._output)
        if found.fingerprint != ours:
            held = "the result of another query, or of an input that has changed since"
            held += " (which update=True brings up to date)"
            return held if current else f"{held}, or of a plan that only its own release makes"
        return None

    def _check_still_ours(self) -> None:
        found = Record.load(self._location)
        if found is None and self._follow_draft():
            return
        if found is None or found.owner != self._record.owner:
            raise self._occupied(self._difference(found) or OTHER_PLAN)

    def _follow_draft(self) -> bool:
        """Whether another copy of this sink has moved the draft into place, where it is now."""
        if self._location == self._output or Record.load(self._location):
            return False
        found = Record.load(self._output)
        if moved := found is not None and found.owner == self._record.owner:
            self._location = self._output
            self._open_writers()
        return moved

    def _occupied(self, held: str) -> SidrFileExistsError:
        return SidrFileExistsError(f"output {self.name!r} already holds {held}; {_START_AGAIN}.")

    def _output_version(self) -> bytes:
        return fingerprint(File(self._output.url, self._output.options).listing()).encode()

    def _begin(self) -> None:
        output = self._output
        holds_data = output.is_file() or output.children() - {FOLDER}
        if holds_data or "record.json" in output.children(FOLDER):
            self._location, self._draft_lock = drafts.new_draft(output)
            self._location.put(REPLACES, self._output_version())
        if updates := self._updates:
            updating.save_lineage(self._location, self._record, updates.lineage(), updates.settings)
        self._record.save(self._location)
        self._put_header()

    def _resume(self, found: Record) -> None:
        """Take the store's own blocks, and restore whatever else it lacks."""
        self._record, location = found, self._location
        for name, grid in self._streamed.items():
            chunks = tuple(map(tuple, found.blocks[str(name)]))
            self._grids[name] = self._streamed[name] = replace(grid, chunks=chunks)
        if found.is_whole(location):
            return
        if "complete" in location.children(FOLDER):
            found.unseal(location)
        grids = {name: self._as_stored(name) for name in self._streamed}
        self._files = encode_header(self._header, grids, self.name)
        self._put_header()

    def _as_stored(self, name: Hashable) -> BlockGrid:
        """A variable that was begun as floats stays so, even if this release gives integers."""
        with suppress(FileNotFoundError, ValueError):
            dtype = np.dtype(self._metadata(name)["dtype"])
            if dtype.kind == "f" and not self._streamed[name].packing:
                return replace(self._streamed[name], dtype=dtype)
        return self._streamed[name]

    def _metadata(self, name: Hashable) -> Any:
        return json.loads(self._location.get(f"{name}/.zarray"))

    def _put_header(self) -> None:
        # As a group, the folder draws no warning from readers that list the store.
        files = {f"{FOLDER}/.zgroup": GROUP, **self._files}
        for key in sorted(files, key=lambda key: key == ".zmetadata"):
            with suppress(FileNotFoundError):
                if self._location.get(key) == files[key]:
                    continue
            self._location.put(key, files[key])

    def _open_writers(self) -> None:
        self._writers = {name: self._new_writer(name) for name in self._streamed}

    def _new_writer(self, name: Hashable) -> BlockWriter:
        grid, metadata = self._streamed[name], self._metadata(name)
        return DenseWriter(self._location, self._record.owner, str(name), grid, metadata)

    def _release_draft(self) -> None:
        if self._draft_lock:
            self._draft_lock.release()


def _unknown(format: int, output: OutputPath) -> str:
    return ""
