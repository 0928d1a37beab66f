"""Runs a job on Dask's threads, for one that would end before a cluster had started."""

import dask.threaded

from dask_sidr.cluster.client.destinations import Destination
from dask_sidr.cluster.client.graph import JobGraph


def run_on_threads(destination: Destination) -> None:
    """Compute the blocks that a destination lacks on Dask's threads, store them, and commit it.

    All those blocks are in memory together, so the result must be small.
    """
    try:
        if (wanted := destination.job_result.block_map.all_but(destination.finished())).any():
            graph = JobGraph(destination.job_result, wanted)
            by_number = graph.whole()
            keys = list(by_number.values())
            blocks = dask.threaded.get(graph.__dask_optimize__(graph.__dask_graph__(), keys), keys)
            for number, block in zip(by_number, blocks, strict=True):
                destination.put(number, block)
        destination.commit()
    except BaseException:
        destination.abort()
        raise
