"""Count each group's cells into the bins of a histogram."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dask_sidr.kernels.compiled import loop
from dask_sidr.kernels.stencil import Ranges, Stencil, find_rows, laid_out


@loop
def _count(values: np.ndarray, s: Stencil, edges: np.ndarray, counts: np.ndarray) -> None:
    """Add each cell to its group's histogram, a row of ``counts``, by a binary search of ``edges``.

    ``s`` says where the groups lie in the flat ``values``.
    """
    n_bins = len(edges) - 1
    for outer in range(s.n_outer):
        for row in range(find_rows(s, outer)):
            for g in range(s.n_groups):
                to = (outer * s.n_groups + g) * s.lanes
                for r in range(s.ptr[g], s.ptr[g + 1]):
                    for i in range(s.starts[r], s.stops[r]):
                        for k in range(s.lanes):
                            x = values[s.rows[row] + i * s.pitch + k]
                            low, width = 0, n_bins
                            while width > 1:
                                half = width // 2
                                low += half * (x >= edges[low + half])
                                width -= half
                            counts[to + k, low] += (x >= edges[0]) & (x <= edges[n_bins])


def count(
    counts: np.ndarray, values: np.ndarray, groups: Sequence[Ranges], edges: np.ndarray
) -> None:
    """Add each group's values to its histogram in the contiguous ``counts``.

    The last bin includes its upper edge, and NaN is in no bin.
    """
    _count(*laid_out(values, groups), edges, counts.reshape(-1, counts.shape[-1]))
