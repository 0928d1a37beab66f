"""The order in which one job's tasks are due: reduce-first scheduling, as plain data.

Blocks are ranked, and each task takes its *place* from the first block that needs it, after its
own inputs. Running ready tasks by place therefore finishes blocks one after another, and starts a
read only because a block that is due needs it.

A block's *cone* is its task and all that this depends on. A *source* is a task that brings new data
into memory. A worker's *lane* is a queue of the sources that are kept for it.
"""

from collections.abc import Callable, Container, Iterable, Mapping
from heapq import heappop, heappush

from dask.typing import Key

Queue = list[tuple[int, Key]]

# A place is (rank of the block << RANK_SHIFT) + position in its cone. Urgent ranks are negative.
RANK_SHIFT = 32
# A cone this small is left to one worker, so that its pieces meet without a transfer.
LANE_TASKS = 12


class ReadyQueue:
    """The tasks of one job that can run now, ordered so that output chunks finish one by one.

    Queues are never searched: an entry is skipped once its task has left ``ready`` or has been
    given another place, so a decision costs the same in a job of any size.
    """

    def __init__(self, inputs: Callable[[Key], Iterable[Key]], ready: Container[Key]) -> None:
        """Start an empty queue of one job's tasks.

        ``inputs`` gives a task's dependencies, and ``ready`` holds the tasks that can run now.
        """
        self._inputs, self._ready = inputs, ready
        self.places: dict[Key, int] = {}
        self._undelivered: dict[Key, int] = {}
        self._blocks: Queue = []
        self._sources: Queue = []
        self._downstream: Queue = []
        self._lanes: dict[str, Queue] = {}
        self._small_cones: set[int] = set()
        self._ranked: dict[int, Key] = {}

    def rank(self, ranks: Mapping[Key, int]) -> Iterable[Key]:
        """Give output chunks, and the tasks that they need, their places in the order of running.

        ``ranks`` maps the keys of new or more urgent chunks to their turns, earliest first. Return
        the keys of the tasks that have new places.
        """
        places: dict[Key, int] = {}
        for block, rank in ranks.items():
            self.delivered(block)
            before, self._ranked[rank], self._undelivered[block] = len(places), block, rank
            self._place_cone(block, rank << RANK_SHIFT, places)
            heappush(self._blocks, (places.get(block, self.places.get(block, 0)), block))
            if rank >= 0 and len(places) - before <= LANE_TASKS:
                self._small_cones.add(rank)
        self.places.update(places)
        self.front()  # Drop the entries of final blocks.
        return places

    def _place_cone(self, block: Key, place: int, places: dict[Key, int]) -> None:
        """Number the task ``block`` and all that it depends on, in the order in which to run them.

        The numbers go into ``places``, inputs first, counting up from ``place``. A task that is
        already there, or has an earlier place, keeps its place.
        """
        known = self.places
        is_placed = block in places or known.get(block, place) < place
        stack = [] if is_placed else [(block, iter(self._inputs(block)))]
        while stack:
            for key in stack[-1][1]:
                if key not in places and known.get(key, place) >= place:
                    stack.append((key, iter(self._inputs(key))))
                    break
            else:
                places[stack.pop()[0]] = place
                place += 1

    def block_of(self, key: Key) -> Key | None:
        """Return the key of the output chunk that gave the task ``key`` its place in the queue.

        That is the most urgent chunk that needs the task. Return None if the chunk has been
        delivered.
        """
        return self._ranked.get(self.places[key] >> RANK_SHIFT)

    def delivered(self, block: Key) -> None:
        """Record that the output chunk with key ``block`` is finished, and no longer awaited."""
        if (rank := self._undelivered.pop(block, None)) is not None:
            self._ranked.pop(rank, None)
            self._small_cones.discard(rank)

    def front(self) -> int:
        """Return the place, in the order of running, of the first unfinished output chunk, or 0.

        All the tasks that this chunk needs lie at or before that place. It is negative if the chunk
        has been prioritised.
        """
        while self._blocks and self._blocks[0][1] not in self._undelivered:
            heappop(self._blocks)
        return self._blocks[0][0] if self._blocks else 0

    def offer(self, key: Key, source: bool) -> None:
        """Queue a task that is ready to run. ``source`` says whether it reads new data."""
        heappush(self._sources if source else self._downstream, (self.places[key], key))

    def peek(self, worker: str, front_only: bool) -> Key | None:
        """Return the key of the next task for a worker without removing it, or None if none is due.

        With ``front_only``, a task that reads new data is returned only if the first unfinished
        output chunk needs it.
        """
        limit = self.front() if front_only else None
        own = self._heads([self._sources, self._lanes.get(worker, [])], limit)
        heads = own + self._heads([self._downstream], None)
        if not heads:
            # Empty lanes are dropped, or every worker that asks would look into those of all.
            self._lanes = {name: lane for name, lane in self._lanes.items() if self._prune(lane)}
            heads = self._heads(self._lanes.values(), limit)
        return min(heads)[1] if heads else None

    def _heads(self, queues: Iterable[Queue], limit: int | None) -> Queue:
        """Return the first ``(place, key)`` of each queue whose task is still ready to run.

        Entries whose place in the order of running is beyond ``limit`` are left out.
        """
        heads = (queue[0] for queue in queues if self._prune(queue))
        return [head for head in heads if limit is None or head[0] <= limit]

    def _prune(self, queue: Queue) -> bool:
        """Pop a queue's leading entries whose tasks are no longer ready or have been reordered.

        Return whether any entry is left.
        """
        while queue:
            place, key = queue[0]
            if key in self._ready and self.places.get(key) == place:
                return True
            heappop(queue)
        return False

    def claim(self, worker: str, key: Key) -> None:
        """Reserve for ``worker`` the other ready reads for the same output chunk as task ``key``.

        This is done only for a chunk that needs few tasks, whose results then meet with no
        transfer.
        """
        rank = self.places[key] >> RANK_SHIFT
        if rank in self._small_cones:
            lane = self._lanes.setdefault(worker, [])
            while self._prune(self._sources) and self._sources[0][0] >> RANK_SHIFT == rank:
                heappush(lane, heappop(self._sources))

    def unclaim(self, worker: str) -> None:
        """Put the reads that were reserved for a worker back in the queue that all workers use."""
        for entry in self._lanes.pop(worker, []):
            heappush(self._sources, entry)
