"""What maps send to reduces."""

from dataclasses import dataclass

import numpy as np
from dask.core import flatten
from dask.sizeof import sizeof

from dask_sidr.operators.reducer import State

Position = tuple[int, ...]
"""The place of a split or a keyblock in its grid."""


@dataclass(frozen=True, eq=False)
class Fragment:
    """One split's contribution to a product of groups in one keyblock.

    Attributes
    ----------
    outputs
        The groups' output positions along each axis.
    cut
        Along which axes they reach into other splits. If along none, the payload is finished.
    tally
        The input cells behind the payload; a cell in two groups counts twice.
    payload
        Finished values, partial state, or raw values.
    cells
        For raw values, their input positions along each axis.
    """

    outputs: tuple[np.ndarray, ...]
    cut: tuple[bool, ...]
    tally: int
    payload: np.ndarray | State
    cells: tuple[np.ndarray, ...] = ()


@dataclass(frozen=True, eq=False)
class FragmentSet:
    """The output of a map or merge task: what it sends to each output chunk, by index."""

    fragments: dict[Position, list[Fragment]]

    def __sizeof__(self) -> int:
        """Return the bytes of the values and partial results in this output of a task."""
        # Workers decide what to spill, and the scheduler what to move, by this.
        payloads = [fragment.payload for some in self.fragments.values() for fragment in some]
        return sum(map(sizeof, flatten(payloads)))


def share(
    block: Position, member: Position, fragment_set: FragmentSet, *_after: FragmentSet
) -> FragmentSet:
    """Return the part of a map task's output that is for chunk ``block``, so the rest can be freed.

    ``member`` tells that chunk's pass from others that share the map task. ``_after`` only orders
    Dask's tasks.
    """
    return FragmentSet({block: fragment_set.fragments[*member, *block]})
