"""Decides whether a job may resume or update a store, and which of its blocks are still valid.

To *resume* is to write the missing blocks of the same query on the same input. To *update* is to
recompute the blocks whose input has changed. A *lineage* is what a result's values depend on.
Nothing here writes, so a store that is refused is untouched.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import xarray as xr
from dask.array.core import normalize_chunks

from dask_sidr.errors import SidrFileExistsError
from dask_sidr.io.write.older_stores import StoredHeader
from dask_sidr.io.write.output_path import OutputPath
from dask_sidr.io.write.provenance import Lineage, Provenance, SavedLineage
from dask_sidr.io.write.record import FORMAT, Record
from dask_sidr.io.write.sink import Block, BlockGrid, Chunks, Grids, blocks_of

_ANOTHER_QUERY = "the result of another query"
_CHANGED = (
    f"{_ANOTHER_QUERY}, or of an input that has changed since (which update=True brings up to date)"
)


@dataclass(frozen=True)
class Reuse:
    """What the user allows a job to do with a store that exists. These are flags of ``submit``."""

    overwrite: bool = False
    update: bool = False
    resume: bool = False


def occupied(output: str, held: str) -> SidrFileExistsError:
    """Return the error for an output that already holds what ``held`` describes."""
    return SidrFileExistsError(
        f"output {output!r} already holds {held}; choose another path, or pass overwrite=True to "
        "replace it."
    )


@dataclass
class Comparison:
    """Compares an existing store with the query of a new job.

    ``record`` is the checkpoint of the store at ``location``, ``grids`` are the blocks of the
    query's variables, and ``output`` is the name that messages show.
    """

    output: str
    location: OutputPath
    record: Record
    query: Provenance
    grids: Grids

    @cached_property
    def _saved(self) -> SavedLineage | None:
        """Return what the store has saved about its query and input, or None if it has nothing."""
        return SavedLineage.load(self.location, self.record)

    @cached_property
    def _header(self) -> StoredHeader:
        """Return the store's own attributes and coordinates, read back for comparison."""
        return StoredHeader(self.location, self.record, self.query)

    @cached_property
    def _lineage(self) -> Lineage:
        """Return what the new query's values depend on, hashed as the store's format did it."""
        return self.query.lineage.as_format2() if self.record.format == 2 else self.query.lineage

    @cached_property
    def _is_proven(self) -> bool:
        """Return whether the hashes of a store of an earlier format match this query and input."""
        if self._saved is None or self._saved.settings != self.query.settings:
            return False
        if self.record.sparse:
            assert isinstance(self.query.header, xr.Dataset)
            ours = self._lineage.format2_fingerprint(self.query.header)
            return self.query.options.stamped(ours) == self.record.fingerprint
        return self._has_same_shapes and all(
            self._lineage.digests(name, chunks, saved) == saved
            for name, chunks in self.record.blocks.items()
            for saved in [self._saved.digests.get(name, [])]
        )

    @property
    def _has_same_shapes(self) -> bool:
        """Return whether the store and the query have the same variables, of the same shapes."""
        stored = {name: list(map(sum, chunks)) for name, chunks in self.record.blocks.items()}
        return stored == {str(key): list(map(sum, grid.chunks)) for key, grid in self.grids.items()}

    @cached_property
    def _is_unverifiable(self) -> bool:
        """Return whether the store is of an earlier format whose hashes cannot confirm the query.

        Such a store either saved no lineage, or hashed parts of the query in a way that cannot be
        repeated.
        """
        if self.record.format >= FORMAT or self._is_proven:
            return False
        return self._saved is None or bool(self._lineage.unknown)

    @cached_property
    def difference(self) -> str | None:
        """Describe the store's contents if they are known not to be this result, or give None."""
        if other := self._other_format():
            return other
        if self.record.format >= FORMAT:
            return None if self.record.fingerprint == self.query.fingerprint else _CHANGED
        if self._is_unverifiable and (other := self._other_query()):
            return other
        same = self._is_proven or (self._is_unverifiable and self._has_same_shapes)
        same = same and all(self._stored_dtype(str(key), grid) for key, grid in self.grids.items())
        return None if same and not self._header.has_other_labels() else _CHANGED

    @property
    def has_outdated_labels(self) -> bool:
        """Return whether the store is of format 1, and has a label that needs correcting.

        The release that wrote that format mislabelled some tiles.
        """
        return self.record.format == 1 and bool(self._header.differing())

    def needs_update(self, reuse: Reuse) -> bool:
        """Return whether the store must be updated, and not just resumed.

        Raise if the user's flags in ``reuse`` do not allow what is needed.
        """
        # An update cannot tell which blocks of an unverifiable store are valid, and redoes all.
        is_update = reuse.update and (bool(self.difference) or self._is_unverifiable)
        held = self.difference
        if is_update:
            held = self._other_format() or self._other_query() or self._lost_labels()
        if held:
            raise occupied(self.output, held)
        self.require_known(reuse, self._lost_input() if is_update else "")
        return is_update

    def require_known(self, reuse: Reuse, further: str = "") -> None:
        """Raise if part of the query cannot be checked, unless the user passed ``resume``.

        ``further`` describes one more thing that cannot be checked, if there is one.
        """
        older = f"the query of a store of checkpoint format {self.record.format}"
        parts = (
            self.query.lineage.unknown
            or [older] * self._is_unverifiable
            or [further] * bool(further)
        )
        if parts and not reuse.resume:
            raise SidrFileExistsError(
                f"output {self.output!r} may hold this query's result, but there is no way to "
                f"check {' and '.join(parts[:3])}; pass resume=True if that has not "
                "changed since the store was written, or overwrite=True to start again."
            )

    def _other_format(self) -> str | None:
        """Describe the store if it is in another format of Zarr than the job's, or give None."""
        if (number := self.record.zarr.number) == self.query.options.zarr_format:
            return None
        return f"a result in Zarr format {number}, which only zarr_format={number} can continue"

    def _other_query(self) -> str | None:
        """Describe the store's contents if another query made them, or give None."""
        if self.record.blocks.keys() != set(map(str, self.grids)):
            return _ANOTHER_QUERY
        if self.record.sparse != any(grid.dtype.names for grid in self.grids.values()):
            return _ANOTHER_QUERY
        if (self._is_unverifiable or not self._saved) and self._header.has_other_operator():
            return _ANOTHER_QUERY
        if self._saved is None:
            return None
        old, new = self._saved.outline, self._lineage.outline
        if self._saved.settings != self.query.settings:
            return "this or another query in another encoding"
        same_steps = old.steps == new.steps and len(old.selections) == len(new.selections)
        if not (same_steps or self._is_unverifiable):
            return _ANOTHER_QUERY
        # Where an axis has grown at either end, the same labels lie at other positions.
        pairs = zip(old.selections, new.selections, strict=False)
        if any(was.axis_length == now.axis_length and was != now for was, now in pairs):
            return "the result of another selection from the input"
        if old.files and new.files and set(old.files).isdisjoint(new.files):
            return "the result of other files"
        return None

    def _lost_labels(self) -> str | None:
        """Describe the store's labels that an update would drop or leave empty, or give None."""
        ours, kept = self.query.labels, self._saved and self._saved.labels
        for key, old in (kept or self._header.labels()).items():
            side, _, dim = key.partition(" ")
            new = ours.get(key, old if side == "input" else old[:0])
            # The label of a last tile moves while the tile fills.
            fills = side == "output" and f"input {dim}" in ours and len(new) >= len(old)
            if lost := np.count_nonzero(~np.isin(old[: len(old) - fills], new)):
                return (
                    f"results for {lost} label(s) along {dim!r} that the {side} no longer has, "
                    "and an update never drops those"
                )
        return None

    def _lost_input(self) -> str:
        """Describe what cannot be checked if the input has shrunk and the store saved no labels.

        Return an empty string in any other case.
        """
        if self._saved is None or self._saved.labels is not None:
            return ""
        old, new = self._saved.outline, self._lineage.outline
        pairs = zip(old.selections, new.selections, strict=False)
        shorter = any(now.axis_length < was.axis_length for was, now in pairs)
        lost = shorter or not set(old.files) <= set(new.files)
        return "that the input covers all that it did, as some of it is gone" if lost else ""

    def current_blocks(self, is_update: bool) -> tuple[Grids, set[Block]]:
        """Return how the job is to cut each variable, and the blocks that need no recomputing.

        Those blocks are valid if the store has them. A variable keeps the store's block lengths,
        unless an update leaves none of its blocks valid.
        """
        grids, current = {}, set[Block]()
        for key, grid in self.grids.items():
            name, lengths = str(key), self.record.blocks[str(key)]
            chunks = tuple(map(tuple, lengths))
            kept = set(blocks_of(name, chunks))
            if is_update and len(chunks) == len(grid.chunks):
                shape = tuple(map(sum, grid.chunks))
                chunks = normalize_chunks(tuple(sizes[0] for sizes in lengths), shape)
                kept = self._unchanged(name, chunks, kept)
            elif is_update:
                kept = set()
            # A block that a shorter axis cut off is not the shard that the encoding asks for now.
            if chunks != grid.chunks and self.query.options.encoding.get(key, {}).get("shards"):
                kept = set()
            dtype = self._stored_dtype(name, grid) or grid.dtype
            grids[key] = (
                replace(grid, chunks=chunks, dtype=dtype) if kept or not is_update else grid
            )
            current |= kept
        return grids, current

    def _unchanged(self, name: str, chunks: Chunks, blocks: set[Block]) -> set[Block]:
        """Return those of a variable's stored blocks that an update need not compute again.

        The store has a digest for each slice of blocks along each axis. A block is unchanged if
        any slice that holds it has the same digest now, when the variable is cut into ``chunks``.
        """
        if self._saved is None or self._is_unverifiable or self.record.sparse:
            return set()
        saved = self._saved.digests.get(name, [])
        now = self._lineage.digests(name, chunks, saved) if saved else []
        unchanged = set[Block]()
        for axis, (was, new) in enumerate(zip(saved, now, strict=False)):
            pairs = enumerate(zip(was.digests, new.digests, strict=False))
            same = {number for number, (before, after) in pairs if before == after}
            # A scalar counts as one block along one axis.
            unchanged |= {
                (name, at) for _, at in blocks if (at or (0,))[axis] // was.blocks in same
            }
        return unchanged

    def _stored_dtype(self, name: str, grid: BlockGrid) -> np.dtype | None:
        """Return the dtype to store a variable in, or None if the store's cannot hold it.

        Format 1 gave floats for some results that are now integers. Those stay floats.
        """
        if self.record.format >= FORMAT and self.record.checksums:
            return grid.dtype
        stored = np.dtype(self._header.metadata(name, ".zarray").get("dtype", grid.dtype))
        if self.record.sparse or grid.packing or stored == grid.dtype or grid.dtype.kind in "bMm":
            return grid.dtype
        return stored if stored.kind == "f" and grid.dtype.kind in "iu" else None
