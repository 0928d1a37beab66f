"""What maps send to reduces."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.sizeof import sizeof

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
    payload: Any
    cells: tuple[np.ndarray, ...] = ()


@dataclass(frozen=True, eq=False)
class FragmentSet:
    """The fragments that one task made, by keyblock."""

    fragments: dict[Position, list[Fragment]]

    def __sizeof__(self) -> int:
        # Workers decide what to spill, and the scheduler what to move, by this.
        parts = [fragment.payload for some in self.fragments.values() for fragment in some]
        arrays = [a for part in parts for a in (part if isinstance(part, list) else [part])]
        return sum(sizeof(array) for array in arrays)


def share(
    block: Position, member: Position, fragment_set: FragmentSet, *_after: FragmentSet
) -> FragmentSet:
    """One keyblock's fragments alone. They own their memory, so the rest can be freed.

    ``member`` tells its stage from others that share the map. ``_after`` only orders tasks.
    """
    return FragmentSet({block: fragment_set.fragments[*member, *block]})
