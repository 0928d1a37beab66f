"""The census of a computation agrees with a walk through its tasks, one by one."""

from collections import Counter

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import dask_sidr as sidr
from dask_sidr.graph.on_demand import OnDemand
from dask_sidr.planner.budget import Cluster

STEPS = {
    "cell-wise": lambda x: [x - 273],
    "shared": lambda x: [x, x + 1, (x + 1) * 2, (x + 1).T],
    "broadcast": lambda x: [x - x[:1], x * x[0, 0], x[0, 0] + 1],
    "twice": lambda x: [x * x, x + x.T],
    "contracted": lambda x: [x @ x + 1, (x + 1).sum(0) + (x + 1)],
    "created": lambda x: [x + da.ones(6, chunks=2)],
}


@pytest.mark.parametrize("kind", STEPS)
def test_tasks_and_their_uses_are_counted(kind):
    cells = xr.DataArray(da.ones((12, 12), chunks=4), dims=["y", "x"])
    arrays = STEPS[kind](sidr.query(cells, y=2, x=2).max().data.rechunk(2))
    rng, graph = (
        np.random.default_rng(0),
        xr.Dataset(
            {n: ([f"{n}{a}" for a in range(x.ndim)], x) for n, x in enumerate(arrays)}
        ).__dask_graph__(),
    )
    wanted = {x.name: np.argwhere(rng.random(x.numblocks) < (0.7 if x.ndim else 1)) for x in arrays}
    source = OnDemand(graph, set(wanted), Cluster())
    due = [(name, *at) for name, places in wanted.items() for at in places.tolist()]
    uses = Counter(due)
    while due:
        ((_, task),) = source.tasks([due.pop()])
        due += [key for key in task.dependencies if key not in uses]
        uses.update(task.dependencies)
    census = source.census(wanted)
    assert census.n_tasks == len(uses)
    assert census.shared == {key: n for key, n in uses.items() if n > 1}
