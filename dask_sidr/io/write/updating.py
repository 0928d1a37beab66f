"""Turns the store of a query into the unfinished store of the same query on a newer input.

Each step leaves a store that is consistent, so an update that is killed can be run again.
"""

import itertools
import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numcodecs
import numpy as np
from dask.array.core import normalize_chunks

from dask_sidr.io.write.output_path import OutputPath
from dask_sidr.io.write.record import COMPLETE, FINAL, FOLDER, HITS, Record, sealed_sizes
from dask_sidr.io.write.sink import Chunks, Grids, Position

LINEAGE = f"{FOLDER}/lineage"


class Lineage(Protocol):
    """See ``identity.lineage``."""

    def query(self) -> dict[str, Any]: ...

    def digests(self, name: str, edges: Sequence[Sequence[int]], steps: Any = None) -> list: ...


class Updates(NamedTuple):
    """What a store needs to be updated, now if that is ``wanted``, or by a later job."""

    lineage: Callable[[], Lineage]
    cell_methods: Callable[[], dict[str, tuple]]
    # A digest of the encoding.
    settings: str
    wanted: bool


def _edges(chunks: Sequence[Sequence[int]]) -> list[list[int]]:
    return [list(itertools.accumulate(sizes, initial=0)) for sizes in chunks]


def save_lineage(location: OutputPath, record: Record, lineage: Lineage, settings: str) -> None:
    """It is named after its record, so the two need not change at the same moment."""
    blocks = {} if record.sparse else record.blocks
    digests = {name: lineage.digests(name, _edges(chunks)) for name, chunks in blocks.items()}
    saved = {**lineage.query(), "settings": settings, "digests": digests}
    location.put(f"{LINEAGE}/{record.fingerprint}.json", json.dumps(saved).encode())


def load_lineage(location: OutputPath, record: Record) -> dict[str, Any] | None:
    try:
        return json.loads(location.get(f"{LINEAGE}/{record.fingerprint}.json"))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def query_difference(old: Mapping[str, Any], lineage: Lineage, settings: str) -> str | None:
    new = lineage.query()
    if old["settings"] != settings:
        return "this or another query in another encoding"
    if old["steps"] != new["steps"] or len(old["selections"]) != len(new["selections"]):
        return "the result of another query"
    for was, now in zip(old["selections"], new["selections"], strict=True):
        # Where an axis has grown, a selection may go on into the new part.
        if was != now and (was[0] == now[0] or was[1] != now[1]):
            return "the result of another selection from the input"
    if old["files"] and new["files"] and set(old["files"]).isdisjoint(new["files"]):
        return "the result of other files"
    return None


def header_difference(
    location: OutputPath, record: Record, files: Mapping[str, bytes], methods: Mapping[str, Any]
) -> str | None:
    """For a store with no lineage: whether its metadata shows that it is of another query.

    ``files`` are the new header's, and ``methods`` has each variable's possible cell methods.
    """
    held = "the result of another query, as far as a store of its format can show"
    if record.blocks.keys() != methods.keys():
        return held
    if record.sparse:
        return f"a filter's hits in format {record.format}, which cannot be updated"
    try:
        for name in record.blocks:
            was, now = (
                json.loads(get(f"{name}/.zattrs")) for get in (location.get, files.__getitem__)
            )
            dims = now["_ARRAY_DIMENSIONS"]
            if was["_ARRAY_DIMENSIONS"] != dims or was.get("cell_methods") not in methods[name]:
                return held
            for label in (*dims, *now.get("coordinates", "").split()):
                if f"{label}/.zarray" in files and not _continues(label, location, files):
                    return held
    except (FileNotFoundError, KeyError, ValueError):
        return held
    return None


def _continues(label: str, location: OutputPath, files: Mapping[str, bytes]) -> bool:
    """Whether a coordinate starts as it did. Its last tile may have been a short one."""
    arrays = []
    for get in location.get, files.__getitem__:
        array = json.loads(get(f"{label}/.zarray"))
        if len(array["shape"]) > 1 or np.dtype(array["dtype"]).kind not in "iuf":
            return True
        try:
            data = numcodecs.get_codec(array["compressor"]).decode(get(f"{label}/0"))
        except FileNotFoundError:  # Format 1 left out a chunk that was all fill value.
            return True
        arrays.append(np.frombuffer(data, array["dtype"])[: (array["shape"] or [1])[0]])
    was, now = arrays
    shared = max(len(was) - 1, 1)
    return np.array_equal(was[:shared], now[:shared], equal_nan=True)


def reusable(
    location: OutputPath, record: Record, old: Mapping[str, Any], grids: Grids, lineage: Lineage
) -> tuple[dict[Hashable, Chunks], set[tuple[str, Position]]]:
    """The store's own blocks over the new shape, where any is up to date, and which those are."""
    blocks, clean, final = {}, set(), record.finished(location)
    for key, grid in grids.items():
        name, shape = str(key), tuple(map(sum, grid.chunks))
        if not (saved := old.get("digests", {}).get(name)) or len(record.blocks[name]) != len(
            shape
        ):
            continue
        chunks = normalize_chunks(tuple(sizes[0] for sizes in record.blocks[name]), shape)
        steps = [step for step, _ in saved]
        same = [
            {n for n, pair in enumerate(zip(was, now, strict=False)) if pair[0] == pair[1]}
            for (_, was), (_, now) in zip(
                saved, lineage.digests(name, _edges(chunks), steps), strict=True
            )
        ]
        own = {
            (name, position)
            for position in itertools.product(*(range(len(sizes)) for sizes in chunks))
            if any(
                i // step in kept
                for i, step, kept in zip(position or (0,), steps, same, strict=True)
            )
        }
        if own := own & final:
            blocks[key] = chunks
            clean |= own
    return blocks, clean


def discard_all_but(location: OutputPath, record: Record, clean: set[tuple[str, Position]]) -> None:
    """Leave an unfinished store of the old record that has only the ``clean`` blocks."""
    keys, sealed = record.block_keys(), sealed_sizes(location) or {}
    for block in clean:
        location.mark(f"{FINAL}/{keys[block]}")
    location.remove(COMPLETE)
    kept, present = {keys[block] for block in clean}, location.sizes()
    stale = [key for key in keys.values() if key not in kept]
    # The header is written anew. Without its metadata, no reader mixes the two versions.
    header = [key for key in (*sealed, *present) if not key.startswith(FOLDER) and key not in kept]
    for key in dict.fromkeys([*(f"{FINAL}/{key}" for key in stale), ".zmetadata", *stale, *header]):
        if key in present:
            location.remove(key)
    location.remove(HITS)
