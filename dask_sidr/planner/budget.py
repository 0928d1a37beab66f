"""What the planner is told: the limits, the input's storage and the operator's needs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

_MIB = 2**20
# Big enough to hide Python's overhead, small enough to stay in cache.
_PIECE_BYTES, _SLAB_BYTES = 4 * _MIB, 16 * _MIB
# What a task gets where that serves, what it may get to be quicker, and the least that it gets.
_TASK_BYTES, _ROOMY_TASK_BYTES, _LEAST_TASK_BYTES = 256 * _MIB, 1024 * _MIB, 32 * _MIB
_TASKS_HELD = 4
# Dask spills at 0.6 of a worker's memory and pauses at 0.8. The libraries take a fixed part.
_TASKS_SHARE, _HELD_SHARE, _SPILL_SHARE, _LIBRARY_BYTES = 0.65, 0.3, 0.6, 300 * _MIB

THREADS = 4
"""The fewest threads that a long job is planned for, so that a worker that joins finds work."""
AHEAD_SLABS = 2
"""How much a task fetches of remote input before it is needed, in slabs."""


@dataclass(frozen=True)
class Cluster:
    """The workers that a query is planned for. A size of 0 is not known.

    ``scratch`` is a folder or URL that they share, with room for ``scratch_bytes``.
    """

    workers: int = 0
    threads_per_worker: int = 0
    worker_bytes: int = 0
    scratch: str | None = field(default=None, repr=False)
    scratch_bytes: float = math.inf

    @property
    def threads(self) -> int:
        """The number of threads on all the workers, or four if that is not known."""
        return self.workers * self.threads_per_worker or THREADS

    def room_for(self, n_tasks: int) -> int:
        """Return the memory that each task may use, if a worker runs so many at once."""
        if not self.worker_bytes:
            return _TASK_BYTES
        room = _TASKS_SHARE * self.worker_bytes - _LIBRARY_BYTES
        return max(int(room) // max(n_tasks, 1), _LEAST_TASK_BYTES)


@dataclass(frozen=True)
class Budget:
    """The limits that a query is planned for: the user's own, and else those of the cluster.

    ``memory`` limits one task, and ``held`` all intermediate data. ``keyblocks`` is about how many
    blocks the user wants the result to have.
    """

    memory: int | None = None
    held: int | None = None
    keyblocks: int | None = None
    cluster: Cluster = Cluster()
    # A Dataset's variables are mostly alike, so they share the plans made under one budget.
    plans: dict[str, object] = field(default_factory=dict, compare=False, repr=False)

    def on(self, cluster: Cluster) -> Budget:
        """Return a copy with the same limits set by the user, to plan for another cluster."""
        return replace(self, cluster=cluster)

    @property
    def memory_bytes(self) -> int:
        """The most working memory that one task may use."""
        return self.memory or min(
            _TASK_BYTES, self.cluster.room_for(self.cluster.threads_per_worker)
        )

    @property
    def held_bytes(self) -> int:
        """The most intermediate data that should be alive at once."""
        size = self.cluster.worker_bytes
        if self.held or self.memory or not size:
            return self.held or _TASKS_HELD * self.memory_bytes
        each = min(_HELD_SHARE * size, _SPILL_SHARE * size - _LIBRARY_BYTES)
        return self.cluster.workers * max(int(each), _LEAST_TASK_BYTES)

    def larger(self) -> list[Budget]:
        """Return three copies of these limits that give a task more and more memory.

        The first allows up to 1 GiB, the second a thread's whole share of its worker, and the third
        all of a worker's. The list is empty if the user has set the memory.
        """
        share = self.cluster.room_for(self.cluster.threads_per_worker)
        sizes = (
            [] if self.memory else [min(share, _ROOMY_TASK_BYTES), share, self.cluster.room_for(1)]
        )
        return [replace(self, memory=size, held=self.held_bytes) for size in sizes]

    @property
    def piece_bytes(self) -> int:
        """How many bytes of input a task reads at a time, where storage allows."""
        return max(min(_PIECE_BYTES, self.memory_bytes // 8), 1)

    @property
    def slab_bytes(self) -> int:
        """How many bytes a task works on at a time, temporaries included, to stay in cache."""
        return max(min(_SLAB_BYTES, self.memory_bytes // 16), self.piece_bytes)


@dataclass(frozen=True)
class LookedUp:
    """A Dask array, such as one of thresholds, in which the cells of stored input look values up.

    Along each of the input's axes it has ``n_chunks`` that are used, and passes from one to the
    next, as a rule, at a share of the cells, ``changes``.
    """

    chunk_bytes: int
    n_chunks: tuple[int, ...]
    changes: tuple[float, ...]

    def bytes_for(self, shape: Iterable[int]) -> float:
        """Estimate the bytes of a lookup array's chunks that an input box of this shape needs.

        Such an array holds, for example, the thresholds that the input is compared with.
        """
        axes = zip(shape, self.n_chunks, self.changes, strict=True)
        return self.chunk_bytes * math.prod(min(1 + (n - 1) * p, most) for n, most, p in axes)


@dataclass(frozen=True, eq=False)
class Storage:
    """How the input lies.

    Attributes
    ----------
    edges
        The chunks' edges along each axis.
    direct
        Whether tasks read it themselves. Otherwise its chunks are Dask keys.
    sliceable
        Whether part of a chunk can be read without the rest.
    decode_bytes
        What a reader holds beside the box that it returns.
    seconds_per_byte, seconds_per_run
        The estimated cost of producing it, and of starting each contiguous read of a part.
    decoded_ratio
        Bytes decoded for each byte of a chunk.
    operand_bytes
        What is read for each cell of a piece, where its value is computed from other arrays.
    request_seconds
        How long a request takes to be answered, if it is read by requests.
    piece_edges
        For each axis along which a running sum is carried, the chunks' edges. ``edges`` then has
        the places where that sum can begin.
    looked_up
        The Dask arrays that tasks need beside the input that they read themselves.
    """

    edges: tuple[np.ndarray, ...]
    itemsize: int
    direct: bool
    sliceable: bool
    decode_bytes: int
    seconds_per_byte: float
    seconds_per_run: float = 0.0
    decoded_ratio: float = 1.0
    operand_bytes: int = 0
    request_seconds: float = 0.0
    piece_edges: Mapping[int, np.ndarray] = field(default_factory=dict, repr=False)
    looked_up: tuple[LookedUp, ...] = ()


@dataclass(frozen=True)
class Scratch:
    """An operator's temporary bytes for each cell, each cell of each group, and each output."""

    per_cell: float = 0
    per_member: float = 0
    per_output: float = 0

    def __or__(self, other: Scratch) -> Scratch:
        """Return the temporary memory of two operators that take turns on the same values.

        They reuse each other's room for input cells, so the larger counts. Their outputs add up.
        """
        return Scratch(
            max(self.per_cell, other.per_cell),
            max(self.per_member, other.per_member),
            self.per_output + other.per_output,
        )

    def bytes_for(self, cells: float, members: float, outputs: float) -> float:
        """Return an operator's temporary bytes for so many input cells and output cells.

        ``members`` counts each input cell once for every group that it is in.
        """
        return cells * self.per_cell + members * self.per_member + outputs * self.per_output


@dataclass(frozen=True)
class Needs:
    """What an operator asks of memory.

    Attributes
    ----------
    output_bytes
        The size of one finished group.
    state_bytes
        The size of one group's partial state, or None if it has none.
    takes_values
        Whether it can finish groups from their raw values.
    scratch, fold_scratch
        Its temporaries while it finishes raw values, and while it folds them into state.
    fixed_bytes, raw_fixed_bytes
        Temporaries that do not shrink with the work: at all times, and only with raw values.
    fold_seconds_per_byte
        How much longer it takes to fold values into state than to finish them as they are.
    likely_share
        How much of ``output_bytes`` is used as a rule. It only ranks plans.
    regrouped
        Set if finished groups go at once into a second query's, to which ``output_bytes`` then
        refers. For each axis where they are: at most how many of those start at a finished
        group, over a long stretch, and how many there are.
    results_per_group
        For each axis, the most results of ``output_bytes`` that a group gives, if ever above one.
    """

    output_bytes: float
    state_bytes: int | None
    takes_values: bool
    scratch: Scratch
    fold_scratch: Scratch
    fixed_bytes: int = 0
    likely_share: float = 1
    regrouped: tuple[tuple[float, int] | None, ...] = ()
    raw_fixed_bytes: int = 0
    fold_seconds_per_byte: float = 0
    results_per_group: tuple[int, ...] = ()

    @property
    def folds_quickly(self) -> bool:
        """Whether the operator has mergeable partial results that take no extra time to accumulate.

        They are then worth using wherever they fit.
        """
        return self.state_bytes is not None and not self.fold_seconds_per_byte

    def finished_bytes(self, lengths: Iterable[tuple[float, float]]) -> float:
        """Return the bytes that the results of a box of groups take.

        ``lengths`` has for each axis the number of groups, and how many contiguous runs they form.
        The runs matter only if the results go straight into a second query's partial results.
        """
        size = self.output_bytes
        axes = itertools.zip_longest(lengths, self.regrouped, self.results_per_group)
        for (n_groups, runs), larger, each in axes:
            n = n_groups * (each or 1)
            size *= min(n, runs * larger[1], n * larger[0] + 2 * runs) if larger else n
        return size
