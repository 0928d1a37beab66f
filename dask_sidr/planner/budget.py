"""What the planner is told: the user's limits, the input's storage and the operator's needs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

# Big enough to hide Python's overhead, small enough to stay in cache.
_PIECE_BYTES, _SLAB_BYTES = 4 * 2**20, 16 * 2**20
THREADS = 4
"""Workers come and go without changing a plan, so as a rule it is made for so many threads."""
AHEAD_SLABS = 2
"""How much a task fetches of remote input before it is needed, in slabs."""


_TASK_BYTES, _TASKS_HELD = 256 * 2**20, 4
# Dask starts to spill at 0.6 of a worker's memory. Its libraries and running tasks take the rest.
_SAFE_SHARE = 0.3


@dataclass(frozen=True)
class Cluster:
    """The threads and the memory of all the workers together. A size of 0 is not known."""

    threads: int = 0
    memory_bytes: int = 0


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
    plans: dict[str, object] = field(default_factory=dict, init=False, compare=False, repr=False)

    def on(self, cluster: Cluster) -> Budget:
        """Return the same limits of the user's, on another cluster."""
        return self if cluster == self.cluster else replace(self, cluster=cluster)

    @property
    def memory_bytes(self) -> int:
        """The most working memory that one task may use."""
        return self.memory or _TASK_BYTES

    @property
    def held_bytes(self) -> int:
        """The most intermediate data that should be alive at once."""
        if self.memory or not self.cluster.memory_bytes:
            return self.held or _TASKS_HELD * self.memory_bytes
        # A power of two, so that clusters of nearly the same size get the same plan.
        return self.held or 2 ** int(math.log2(_SAFE_SHARE * self.cluster.memory_bytes))

    @property
    def threads(self) -> int:
        """The threads to plan a brief job for. A lone split would leave a second thread idle."""
        return min(max(self.cluster.threads or THREADS, 2), THREADS)

    @property
    def piece_bytes(self) -> int:
        """How much a task reads at a time, where storage allows."""
        return max(min(_PIECE_BYTES, self.memory_bytes // 8), 1)

    @property
    def slab_bytes(self) -> int:
        """How much a task works on at a time, with the operator's temporaries."""
        return max(min(_SLAB_BYTES, self.memory_bytes // 16), self.piece_bytes)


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


@dataclass(frozen=True)
class Scratch:
    """An operator's temporary bytes for each cell, each cell of each group, and each output."""

    per_cell: float = 0
    per_member: float = 0
    per_output: float = 0

    def __or__(self, other: Scratch) -> Scratch:
        return Scratch(
            max(self.per_cell, other.per_cell),
            max(self.per_member, other.per_member),
            self.per_output + other.per_output,
        )

    def bytes_for(self, cells: float, members: float, outputs: float) -> float:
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

    @property
    def folds_quickly(self) -> bool:
        """Whether it has state that is worth using wherever it fits."""
        return self.state_bytes is not None and not self.fold_seconds_per_byte

    def finished_bytes(self, lengths: Iterable[tuple[float, float]]) -> float:
        """The size of finished groups, given along each axis as a number and in how many runs."""
        size = self.output_bytes
        for (n, runs), larger in itertools.zip_longest(lengths, self.regrouped):
            size *= min(n, runs * larger[1], n * larger[0] + 2 * runs) if larger else n
        return size
