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
    """A task that writes one computed chunk to a job's output."""

    __slots__ = ()


def write_task(key: Key, writer: Writer, where: Bundle | Position, chunk: Key) -> Task:
    """Return the task that writes the Dask chunk with the key ``chunk`` to a job's output.

    ``where`` is that chunk's index in the result, or the set of small result chunks that it holds.
    """
    return WriteTask(key, partial(_write, writer, where), TaskRef(chunk))


def join_writes(tasks: dict[Key, Task], kept: Iterable[Key]) -> None:
    """Fuse each write task with the query's task that makes its chunk, if no other needs that.

    ``tasks`` is changed in place, and ``kept`` has keys that must stay. The chunk then never waits
    in memory or moves to another worker. The fused task has the key of the write and the arguments
    of the other, by which the scheduler's plugin recognises a map task.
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
    """Write a chunk, or each small chunk bundled in it, and list what ``writer`` returns."""
    if isinstance(where, Bundle):
        return list(map(writer, where.positions, where.blocks(chunk)))
    return [writer(where, chunk)]
