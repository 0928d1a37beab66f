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
        Compression and packing for each variable of ``to``, as in xarray's writers. In Zarr,
        ``chunks`` also sets the job's blocks, and in NetCDF they are fitted to ``chunksizes``. Your
        own ``compressors`` replace Zarr's default codec, and in format 2 its checksum too. Workers
        apply NetCDF's zlib. The client compresses alone if a variable has another compressor, or
        quantisation.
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

    Notes
    -----
    **Trees and lists.** A DataTree is written as groups. A filter's hits or a table of events are
    written chunk by chunk, and in NetCDF a long list has an unlimited dimension.

    **Attributes.** NetCDF has no boolean, null or nested attributes, so those are written as JSON
    text.

    **Dates.** Times keep their calendar and units, unless those units would round them. Dates of a
    model's calendar with gaps among them, as ``idxmax`` gives on masked data, are refused, because
    xarray would read each gap back as a date. Fill the gaps, or compute the result and save its
    ``to_dataframe()``. Text and a model's dates are computed by the client before the job starts,
    so the live page does not show them when they are all that a stored result holds.

    **Zarr format 3.** ``shards`` needs ``chunks``, and each of its lengths is a multiple of the
    chunk's, or -1 for a whole dimension. The default codec is Blosc LZ4. ``compressors`` may be
    Blosc, Zstandard or gzip, and there are no ``filters``. Every chunk ends with a CRC32C checksum.
    Text is stored with variable length, and the metadata is consolidated as zarr-python does it.

    **Tables.** The rows follow the order of the variables' dimensions, and are not numbered. The
    bounds of coordinates are left out, since they would repeat every row. A table cannot hold a
    DataTree or complex numbers, and takes no ``encoding``. Blocks wait uncompressed in a scratch
    file on the output's disk. `Job.result` reads its values from that file, whose space is freed
    when the job and its result are dropped.

    **Small blocks.** Very small blocks are computed in bundles with their neighbours, but still
    arrive one by one. `Job.prioritize` moves whole bundles. A job that starts paused has none.

    **Large jobs.** A job of more than 20,000 tasks goes to the scheduler in waves. A wave has at
    least one whole block, so a block that needs all the input brings all those tasks at once. The
    exception is a quantile of stored data through scratch files: if over 20,000 tasks write those
    files, they go in waves of their own, before any of the job's blocks. A job goes whole if it has
    Dask annotations, a persisted input or a peer-to-peer rechunk.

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
    """Return a running, synchronous Dask client, with dask_sidr's scheduler plugin installed.

    If ``client`` is None, use the current client or else that of a cluster inside this process,
    which is started if need be. Raise if the client is of no use.
    """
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
