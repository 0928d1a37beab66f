"""Runs a job on Dask's threads, for one that would end before a cluster had started."""

import dask.threaded

from dask_sidr.cluster.client.destinations import Destination
from dask_sidr.cluster.client.graph import JobGraph


def run_on_threads(destination: Destination) -> None:
    """All the missing blocks are in memory together, so the result must be small."""
    job_result = destination.job_result
    try:
        numbers = set(range(len(job_result.block_map.addresses))).difference(destination.finished())
        if numbers:
            graph = JobGraph(job_result, sorted(numbers))
            keys = list(graph.keys.values())
            blocks = dask.threaded.get(graph.__dask_optimize__(graph.__dask_graph__(), keys), keys)
            for number, block in zip(graph.keys, blocks, strict=True):
                destination.put(number, block)
        destination.commit()
    except BaseException:
        destination.abort()
        raise
