"""Runs a job on Dask's threads, for one that would end before a cluster had started."""

import dask.threaded

from dask_sidr.cluster.client.destinations import Destination
from dask_sidr.cluster.client.graph import JobGraph, optimized


def run_on_threads(destination: Destination) -> None:
    """Compute a job's missing output chunks on Dask's threads, store them, and finish the output.

    No cluster is used. All those chunks are in memory together, so the result must be small.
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
