"""Names a group by its labels, for the error that a user's function raises in it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pandas as pd


@dataclass(frozen=True, eq=False)
class GroupNames:
    """The coordinate labels of groups, by axis, with which an error message names a group.

    ``firsts`` has the number of the group that each axis's labels start at.
    """

    labels: Mapping[int, pd.Index] = field(default_factory=dict)
    firsts: Mapping[int, int] = field(default_factory=dict)

    def within(self, box: Mapping[int, range]) -> Self:
        """Return a copy with only the labels of the groups in ``box``, a range for some axes."""
        cut = {a: self.labels[a][box[a].start : box[a].stop] for a in box if a in self.labels}
        return type(self)({**self.labels, **cut}, {a: side.start for a, side in box.items()})

    def described(self, groups: Mapping[int, np.ndarray]) -> str:
        """Return a phrase such as "the group at time=2001", for an error message.

        ``groups`` has for each axis the number of one group, or of the first and last of several.
        """
        parts = []
        for a, labels in sorted(self.labels.items()):
            ends = labels[np.unique(groups[a]) - self.firsts.get(a, 0)]
            for level, name in enumerate(labels.names):
                parts.append(f"{name}={' to '.join(map(str, ends.get_level_values(level)))}")
        which = "groups" if any(np.ptp(ends) for ends in groups.values()) else "group"
        return f"the {which} at {', '.join(parts)}" if parts else "the one group of all cells"
