"""The tasks that write a job's blocks, and that make those blocks too where they can."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import cast

import numpy as np
from dask.task_spec import Task, TaskRef
from dask.typing import Key

from dask_sidr.graph.bundles import Bundle
from dask_sidr.graph.stage import UnfusedTask
from dask_sidr.io.write.sink import Position, Writer


class WriteTask(UnfusedTask):
    """A task that gives the one chunk which it needs to an output's writer."""

    __slots__ = ()


def write_task(key: Key, writer: Writer, where: Bundle | Position, chunk: Key) -> Task:
    """Return the task that writes the block, or the bundle of blocks, with the key ``chunk``."""
    return WriteTask(key, partial(_write, writer, where), TaskRef(chunk))


def join_writes(tasks: dict[Key, Task], kept: Iterable[Key]) -> None:
    """Merge each write with the query's task that makes its chunk, if nothing else needs that.

    The chunk then never waits in memory or moves to another worker. The merged task has the key of
    the write and the arguments of the other, by which the scheduler's plugin knows a map.
    """
    uses = Counter(key for task in tasks.values() for key in task.dependencies)
    uses.update(kept)
    for write in [task for task in tasks.values() if isinstance(task, WriteTask)]:
        (chunk,) = write.dependencies
        if uses[chunk] == 1 and isinstance(tasks.get(chunk), UnfusedTask):
            maker = tasks.pop(chunk)
            both = partial(_make_and_write, cast(Callable, maker.func), cast(Callable, write.func))
            tasks[write.key] = type(maker)(write.key, both, *maker.args)


def _make_and_write(
    make: Callable[..., np.ndarray], write: Callable[[np.ndarray], list[object]], *args: object
) -> list[object]:
    """Make a chunk from ``args``, and write it."""
    return write(make(*args))


def _write(writer: Writer, where: Bundle | Position, chunk: np.ndarray) -> list[object]:
    """Give the writer a block, or each block of a bundle, and return what it makes of them."""
    if isinstance(where, Bundle):
        return list(map(writer, where.positions, where.blocks(chunk)))
    return [writer(where, chunk)]
