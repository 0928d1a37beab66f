"""Decides whether a job may resume or update a store, and which of its blocks are still valid.

To *resume* is to write the missing blocks of the same query on the same input. To *update* is to
recompute the blocks whose input has changed. A *lineage* is what a result's values depend on.
Nothing here writes, so a store that is refused is untouched.
"""

from dataclasses import dataclass, replace

import numpy as np
from dask.array.core import normalize_chunks

from dask_sidr.errors import SidrFileExistsError
from dask_sidr.io.write.existing_store import ExistingStore
from dask_sidr.io.write.sink import Block, Chunks, Grids, blocks_of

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


def difference(store: ExistingStore) -> str | None:
    """Return a phrase for what an existing Zarr store holds, if not the new query's result.

    The phrase is for an error message. None means that the store may hold that result.
    """
    other = _other_format(store) or (store.is_unverifiable and _other_query(store))
    return other or (None if store.may_hold_result() else _CHANGED)


def needs_update(store: ExistingStore, reuse: Reuse, output: str) -> bool:
    """Return whether an existing Zarr store must be updated, not just resumed, for a new query.

    Resuming writes only the missing chunks. Updating also recomputes those whose input has changed.
    Raise if the user's flags in ``reuse`` do not allow what is needed. The message calls the store
    ``output``.
    """
    held = difference(store)
    # An update cannot tell which blocks of an unverifiable store are valid, and redoes all.
    is_update = reuse.update and (bool(held) or store.is_unverifiable)
    if is_update:
        held = _other_format(store) or _other_query(store) or _lost_labels(store)
    if held:
        raise occupied(output, held)
    if (parts := _unchecked(store, is_update)) and not reuse.resume:
        raise SidrFileExistsError(
            f"output {output!r} may hold this query's result, but there is no way to check "
            f"{' and '.join(parts[:3])}; pass resume=True if that has not changed since the store "
            "was written, or overwrite=True to start again."
        )
    return is_update


def current_blocks(store: ExistingStore, is_update: bool) -> tuple[Grids, set[Block]]:
    """Return each variable's chunking for a job on an existing store, and the reusable chunks.

    Those chunks need no recomputing if the store has them. ``is_update`` says that the input may
    have changed. A variable keeps the store's chunk lengths, unless an update leaves none of its
    chunks valid.
    """
    grids, current = {}, set[Block]()
    for key, grid in store.grids.items():
        name, lengths = str(key), store.record.blocks[str(key)]
        chunks = tuple(map(tuple, lengths))
        kept = set(blocks_of(name, chunks))
        if is_update and len(chunks) == len(grid.chunks):
            shape = tuple(map(sum, grid.chunks))
            chunks = normalize_chunks(tuple(sizes[0] for sizes in lengths), shape)
            kept = _unchanged(store, name, chunks, kept)
        elif is_update:
            kept = set()
        # A block that a shorter axis cut off is not the shard that the encoding asks for now.
        if chunks != grid.chunks and store.query.options.encoding.get(key, {}).get("shards"):
            kept = set()
        dtype = store.dtype_for(name, grid) or grid.dtype
        grids[key] = replace(grid, chunks=chunks, dtype=dtype) if kept or not is_update else grid
        current |= kept
    return grids, current


def _unchanged(store: ExistingStore, name: str, chunks: Chunks, blocks: set[Block]) -> set[Block]:
    """Return those of a variable's stored chunks, ``blocks``, whose input has not changed.

    The store has a hash of the input behind each slice of chunks along each axis. A chunk is
    unchanged if any slice that holds it has the same hash now, when the variable is cut into the
    lengths ``chunks``.
    """
    if store.saved is None or store.is_unverifiable or store.record.sparse:
        return set()
    saved, unchanged = store.saved.digests.get(name, []), set[Block]()
    now = store.lineage.digests(name, chunks, saved)
    for axis, (was, new) in enumerate(zip(saved, now, strict=False)):
        pairs = enumerate(zip(was.digests, new.digests, strict=False))
        same = {number for number, (before, after) in pairs if before == after}
        # A scalar counts as one block along one axis.
        unchanged |= {(name, at) for _, at in blocks if (at or (0,))[axis] // was.blocks in same}
    return unchanged


def _other_format(store: ExistingStore) -> str | None:
    """Return a phrase for an error if the store's Zarr format is not the job's, or else None."""
    if (number := store.record.zarr.number) == store.query.options.zarr_format:
        return None
    return f"a result in Zarr format {number}, which only zarr_format={number} can continue"


def _other_query(store: ExistingStore) -> str | None:
    """Return a phrase for an error if a different query wrote the existing store, or else None.

    An input that has only grown or been corrected does not make another query.
    """
    if (
        store.record.blocks.keys() != set(map(str, store.grids))
        or store.record.sparse != any(grid.dtype.names for grid in store.grids.values())
        or ((store.is_unverifiable or not store.saved) and store.has_other_operator())
    ):
        return _ANOTHER_QUERY
    if store.saved is None:
        return None
    old, new = store.saved.outline, store.lineage.outline
    if store.saved.settings != store.query.settings:
        return "this or another query in another encoding"
    same_steps = old.steps == new.steps and len(old.selections) == len(new.selections)
    if not (same_steps or store.is_unverifiable):
        return _ANOTHER_QUERY
    # Where an axis has grown at either end, the same labels lie at other positions.
    pairs = zip(old.selections, new.selections, strict=False)
    if any(was.axis_length == now.axis_length and was != now for was, now in pairs):
        return "the result of another selection from the input"
    if old.files and new.files and set(old.files).isdisjoint(new.files):
        return "the result of other files"
    return None


def _lost_labels(store: ExistingStore) -> str | None:
    """Return a phrase for an error if an update would lose results in the store, or else None.

    That happens if the store covers coordinate labels that the new input or output lacks.
    """
    ours = store.query.labels
    for key, old in store.labels().items():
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


def _unchecked(store: ExistingStore, is_update: bool) -> list[str]:
    """Return a phrase for each thing that cannot be checked before resuming or updating a store.

    An example is a user's function, which may have changed since the store was written.
    """
    if unknown := store.query.lineage.unknown:
        return unknown
    if store.is_unverifiable:
        return [f"the query of a store of checkpoint format {store.record.format}"]
    if is_update and store.saved and store.saved.labels is None:
        old, new = store.saved.outline, store.lineage.outline
        pairs = zip(old.selections, new.selections, strict=False)
        is_shorter = any(now.axis_length < was.axis_length for was, now in pairs)
        if is_shorter or not set(old.files) <= set(new.files):
            return ["that the input covers all that it did, as some of it is gone"]
    return []
