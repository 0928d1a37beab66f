"""Random queries on bare arrays, each with its groups listed the slow and obvious way."""

import itertools
import warnings

import numpy as np
from dask.highlevelgraph import HighLevelGraph

from dask_sidr.explanation.survey import survey
from dask_sidr.planner.axes import Listed, Regular, ring


def listed(n, members):
    cells = np.array([cell for group in members for cell in group], int)
    return Listed(n, np.cumsum([0, *map(len, members)]), cells, cells + 1)


def random_rule(rng, n):
    """An axis of length n, or None, and the cells of each of its groups."""
    kind = rng.choice(
        ["keep", "keep", "tiles", "rolling", "bins", "cycle", "all", "repeat", "ring"]
    )
    size = int(rng.integers(1, n + 1))
    if kind == "keep":
        return None, [[i] for i in range(n)]
    if kind == "all":
        return Regular(n, 1, n, n), [list(range(n))]
    if kind == "repeat":
        return Regular(n, 3 * n, times=3), [[j // 3] for j in range(3 * n)]
    if kind == "ring":
        offset = -int(rng.integers(size))
        return ring(n, size, offset), [
            [(j + offset + k) % n for k in range(size)] for j in range(n)
        ]
    if kind == "bins":
        edges = np.sort(np.r_[0, rng.integers(0, n + 1, rng.integers(0, 6)), n])
        members = [list(range(a, b)) for a, b in itertools.pairwise(edges)]
        return Listed(n, np.arange(len(edges)), edges[:-1], edges[1:]), members
    if kind == "cycle":
        near = range(-1, 2) if rng.random() < 0.5 else [0]
        members = [
            [i + k for i in range(j, n, size) for k in near if 0 <= i + k < n] for j in range(size)
        ]
        return listed(n, members), members
    stride = 1 if kind == "rolling" else int(rng.choice([size, rng.integers(1, n + 2)]))
    offset = int(rng.integers(1 - size, 1 if kind == "rolling" else n))
    starts = range(offset, offset + n if kind == "rolling" else n, stride)
    members = [[i for i in range(start, start + size) if 0 <= i < n] for start in starts]
    return Regular(n, len(members), size, stride, offset), members


def random_chunks(rng, n):
    if rng.random() < 0.5:
        return int(rng.integers(1, n + 1))
    return tuple(np.diff(np.unique(np.r_[0, rng.integers(0, n, 4), n])).tolist())


def by_group(function, values, members, extra=(), empty=np.nan):
    out = np.full([*map(len, members), *extra], empty, float)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for index in np.ndindex(*map(len, members)):
            cells = [along[j] for along, j in zip(members, index, strict=True)]
            if all(cells):
                out[index] = function(values[np.ix_(*cells)].astype(float))
    return out


def stages_of(*arrays):
    """The stages that compute some Dask arrays together, upstream first."""
    graph = HighLevelGraph.merge(*(array.dask for array in arrays))
    return [stage for lowering in survey(graph, arrays).lowerings for stage in lowering.stages]
