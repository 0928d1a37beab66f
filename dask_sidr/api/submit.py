"""Starts jobs, and finds those that are running."""

import os
import uuid
from collections.abc import Mapping, Sequence
from numbers import Real

import xarray as xr
from distributed import Client

from dask_sidr import checks
from dask_sidr.api.request import Encoding, Request, needs_store
from dask_sidr.cluster.client.connection import call, install_plugin
from dask_sidr.cluster.client.embedded import embedded_client, is_embedded
from dask_sidr.cluster.client.job import Job
from dask_sidr.cluster.client.runner import Runner
from dask_sidr.cluster.scheduler.block_map import Region
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.labels.hits import Hits


def submit(
    result: xr.DataArray | xr.Dataset | xr.DataTree | Hits,
    client: Client | None = None,
    *,
    first: Region | Sequence[Region] | None = None,
    to: str | os.PathLike | None = None,
    paused: bool = False,
    overwrite: bool = False,
    timeout: float | None = None,
    storage_options: Mapping[str, object] | None = None,
    encoding: Encoding | None = None,
    detach: bool = False,
    update: bool = False,
    resume: bool = False,
    zarr_format: int | None = None,
) -> Job:
    """Start computing a result, block by block, and return a handle at once.

    Parameters
    ----------
    result : DataArray, Dataset, DataTree or Hits
        A query's result, or a lazy xarray object derived from one.
    client : distributed.Client, optional
        By default the current client. If there is none, a cluster starts inside this process.
    first : mapping or list of mappings, optional
        Regions to finish first: dimensions of the result, each with a label or a slice of labels.
    to : path or URL, optional
        A ``.zarr`` store, a ``.nc`` file, or a ``.parquet`` or ``.csv`` table for the result. An
        unfinished store of the same query is resumed. Without an output, the job is cancelled when
        its handle is dropped.
    paused : bool
        Start nothing until :meth:`Job.resume`.
    overwrite : bool
        Replace whatever is at ``to``, once the new result is whole.
    timeout : float, optional
        Seconds, not counting pauses, after which the job fails with a ``TimeoutError``.
    storage_options : mapping, optional
        Options of the fsspec file system that holds ``to``.
    encoding : mapping, optional
        Compression and packing for each variable of ``to``, as in xarray's writers.
    detach : bool
        Let the job outlive its client. It needs a Zarr ``to``, and a cluster of your own.
    update : bool
        Bring a Zarr store of the same query up to date with an input that has grown or changed.
        Only the blocks that depend on the change are computed.
    resume : bool
        Your word that the parts of the query that cannot be checked, such as a function of your
        own, are as they were when the store at ``to`` was written. A query with such a part needs
        it to resume or update a store. All that can be checked must still agree.
    zarr_format : {2, 3}, optional
        The format of a Zarr ``to``; 2 by default. In format 3, ``encoding`` may have ``shards``.

    Returns
    -------
    Job

    Examples
    --------
    >>> import numpy as np, xarray as xr, dask_sidr as sidr
    >>> cells = xr.DataArray(np.arange(8), {"x": np.arange(8)})
    >>> job = sidr.submit(sidr.query(cells, x=2).sum(), first={"x": slice(4, 8)})
    >>> job.result().values
    array([ 1,  5,  9, 13])
    """
    _check_timeout(timeout)
    detach = needs_store("detach", detach, to)
    request = Request(
        result, to, first, overwrite, update, encoding, storage_options, resume, zarr_format
    )
    client = _connected(client)
    if detach and is_embedded(client):
        raise SidrValueError(
            "detach=True needs a cluster that outlives this process, and the embedded one ends "
            "with it; start one with 'dask scheduler' and 'dask worker', and connect to that."
        )
    destination, urgent = request.open()
    runner = Runner(client, uuid.uuid4().hex[:12], destination, detach)
    runner.start(urgent, bool(paused), timeout and float(timeout))
    return Job(client, runner.id, None if detach else runner)


def jobs(client: Client | None = None, *, ended: bool = False) -> list[Job]:
    """Return handles to a cluster's unfinished jobs, oldest first, whoever submitted them.

    They can watch and steer: see :class:`Job`. Dropping one cancels nothing.

    Parameters
    ----------
    client : distributed.Client, optional
        By default the client that :func:`submit` would use.
    ended : bool
        Add the last 100 detached jobs that have ended.

    Examples
    --------
    >>> import numpy as np, xarray as xr, dask_sidr as sidr
    >>> sums = sidr.query(xr.DataArray(np.arange(4), dims="x"), x=2).sum()
    >>> job = sidr.submit(sums, paused=True)
    >>> job.id in [other.id for other in sidr.jobs()]
    True
    >>> job.cancel()
    """
    client = _connected(client)
    return [Job(client, id) for id in call(client, "list", ended=checks.flag("ended", ended)) or ()]


def _check_timeout(timeout: object) -> None:
    """Raise unless ``timeout`` is None or a positive number of seconds."""
    if timeout is None:
        return
    if not isinstance(timeout, Real) or isinstance(timeout, bool):
        raise SidrTypeError(f"timeout={timeout!r} is not a number; give seconds, or None.")
    if not float(timeout) > 0:
        raise SidrValueError(f"timeout={timeout!r} is not positive; give seconds, or None.")


def _connected(client: object) -> Client:
    """Return the given, current or embedded client, after checking it and installing the plugin."""
    if client is None:
        try:
            client = Client.current()
        except ValueError:
            client = embedded_client()
    if not isinstance(client, Client) or client.asynchronous:
        raise SidrTypeError(
            f"client={client!r} is not a synchronous distributed.Client; "
            "pass Client(cluster) or Client(address)."
        )
    if client.status != "running":
        raise SidrValueError(f"client is {client.status}; connect a new distributed.Client.")
    install_plugin(client)
    return client
