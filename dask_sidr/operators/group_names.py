"""Names a group by its labels, for the error that a user's function raises in it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd


@dataclass(frozen=True, eq=False)
class GroupNames:
    """The named labels of the groups along some axes, and the number of the first of each."""

    labels: Mapping[int, pd.Index] = field(default_factory=dict)
    firsts: Mapping[int, int] = field(default_factory=dict)

    def within(self, box: Mapping[int, range]) -> Self:
        """Return the names of only a range of groups along some of the axes."""
        cut = {a: self.labels[a][box[a].start : box[a].stop] for a in box if a in self.labels}
        return type(self)({**self.labels, **cut}, {a: side.start for a, side in box.items()})

    def described(self, groups: Mapping[int, np.ndarray]) -> str:
        """Return words for one group or a box of them, given its first and last along each axis."""
        parts = []
        for a, labels in sorted(self.labels.items()):
            ends = labels[np.unique(groups[a]) - self.firsts.get(a, 0)]
            for level, name in enumerate(labels.names):
                parts.append(f"{name}={' to '.join(map(str, ends.get_level_values(level)))}")
        which = "groups" if any(np.ptp(ends) for ends in groups.values()) else "group"
        return f"the {which} at {', '.join(parts)}" if parts else "the one group of all cells"
