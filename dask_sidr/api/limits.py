"""Finds the limits that a query is planned for: the user's own, and the size of the cluster."""

from distributed import Client

from dask_sidr import checks
from dask_sidr.cluster.client.size import size_of
from dask_sidr.planner.budget import Budget, Cluster
from dask_sidr.settings import setting


def budget_of(memory: object, keyblocks: object) -> Budget:
    """Return the limits that a query is planned within: memory, output chunks and cluster size.

    ``memory`` (for one task) and ``keyblocks`` (the number of output chunks) are the user's
    arguments to ``query``, which are checked here, and None means the default. The rest comes from
    Dask's settings and the current cluster.
    """
    held = setting("held-memory")
    return Budget(
        memory=None if memory is None else checks.size_bytes("memory", memory),
        held=None if held is None else checks.size_bytes("sidr.held-memory", held),
        keyblocks=None if keyblocks is None else checks.whole("keyblocks", keyblocks, least=1),
        cluster=current_cluster(),
    )


def current_cluster() -> Cluster:
    """Return the size of the current client's cluster or, with no client, of this machine."""
    try:
        return size_of(Client.current())
    except ValueError:
        return size_of(None)
