"""Runs a job on Dask's threads, for one that would end before a cluster had started."""

import dask.threaded

from dask_sidr.cluster.client.destinations import Destination
from dask_sidr.cluster.client.graph import JobGraph, optimized


def run_on_threads(destination: Destination) -> None:
    """Compute the blocks that a destination lacks on Dask's threads, store them, and commit it.

    All those blocks are in memory together, so the result must be small.
    """
    try:
        if (wanted := destination.job_result.block_map.all_but(destination.finished())).any():
            graph = JobGraph(destination.job_result, wanted)
            keys = graph.whole()
            values = dask.threaded.get(optimized(graph.graph, list(keys)), list(keys))
            for numbers, value in zip(keys.values(), values, strict=True):
                for number in numbers:
                    destination.put(number, value)
        destination.commit()
    except BaseException:
        destination.abort()
        raise
