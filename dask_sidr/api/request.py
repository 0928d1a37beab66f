"""What a job is to compute and where that goes, checked before any cluster is needed."""

import math
import os
from collections.abc import Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import dask.array as da
import xarray as xr

from dask_sidr import checks
from dask_sidr.api.limits import budget_of
from dask_sidr.cluster.client.destinations import Destination, MemoryDestination, SinkDestination
from dask_sidr.cluster.client.result import HitsResult, JobResult
from dask_sidr.cluster.scheduler.block_map import Region
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.graph.rechunking import is_asked_for, rerouted
from dask_sidr.identity.inputs import input_paths
from dask_sidr.io.trees import nodes_of
from dask_sidr.io.write import open_sink
from dask_sidr.io.write.encoding import WriteOptions
from dask_sidr.io.write.output_path import locate
from dask_sidr.io.write.reuse import Reuse
from dask_sidr.labels.hits import Hits

# The settings of each variable of an output, as xarray's writers take them.
Encoding = Mapping[Any, Mapping[str, object]]

COMMAND: ContextVar[str | None] = ContextVar("command", default=None)
"""The command line that is being run, which outputs record in their ``history``."""


class Request:
    """The checked arguments of ``submit``. No output is touched before ``open``."""

    def __init__(
        self,
        result: object,
        to: str | os.PathLike | None,
        first: Region | Sequence[Region] | None = None,
        overwrite: bool = False,
        update: bool = False,
        encoding: Encoding | None = None,
        storage_options: Mapping[str, object] | None = None,
        resume: bool = False,
        zarr_format: int | None = None,
    ) -> None:
        """Check the arguments of ``submit``, which starts a job, and keep them for it.

        Raise if they contradict one another. The lazy ``result`` is rechunked to suit the output
        ``to``, but that is not yet touched.
        """
        self._reuse = Reuse(
            overwrite=checks.flag("overwrite", overwrite or False),
            update=needs_store("update", update, to),
            resume=needs_store("resume", resume, to),
        )
        if overwrite and (update or resume):
            raise SidrValueError(
                f"{'update' if update else 'resume'}=True keeps a store and overwrite=True "
                "replaces it; pass one."
            )
        if encoding is not None and to is None:
            raise SidrValueError(
                "encoding applies to an output; pass to= as well, or leave it out."
            )
        if zarr_format is not None and (to is None or locate(to).suffix != ".zarr"):
            raise SidrValueError("zarr_format needs a Zarr store as its output; end that in .zarr.")
        if zarr_format not in (None, 2, 3):
            raise SidrValueError(f"zarr_format is {checks.shown(zarr_format)}; pass 2 or 3.")
        self._to, self._storage_options = to, storage_options
        self._options = WriteOptions.of(encoding, COMMAND.get(), int(zarr_format or 2))
        self._result = _job_result(result, regular=to is not None)
        if to is not None and locate(to).suffix == ".zarr":
            self._options = self._options.with_chunks(_chosen_chunks(self._result))
        self._result.cut(self._options.blocks(self._result.variables))
        self._regions = [] if first is None else first
        # A bad region must be refused before an output is made.
        self._result.block_map.find(self._regions, "first")

    def open(self) -> tuple[Destination, list[int]]:
        """Create or reopen a job's output, if any, and rechunk the result to match that.

        Return where the job is to put its finished chunks, which is this process's memory if there
        is no output. Also return the flat indexes of the chunks that the user asked to have
        computed first.
        """
        job_result = self._result
        destination: Destination = MemoryDestination(job_result)
        if self._to is not None:
            sink = open_sink(
                self._to,
                job_result.dataset,
                lineage_of=job_result.lineage,
                inputs=input_paths(job_result.dataset, guess=self._reuse.overwrite),
                reuse=self._reuse,
                storage_options=self._storage_options,
                sparse=job_result.sparse,
                options=self._options,
            )
            job_result.cut(sink.chunks)
            destination = SinkDestination(job_result, sink)
        budget = budget_of(None, None)
        for variable in map(job_result.variables.__getitem__, job_result.block_map.homes):
            variable.data = rerouted(variable.data, budget)
        return destination, job_result.block_map.find(self._regions, "first")


def needs_store(name: str, value: object, to: object) -> bool:
    """Return the argument ``name``'s ``value`` as a bool, but refuse True unless ``to`` is Zarr.

    ``to`` is the path of a job's output, or None.
    """
    if (wanted := checks.flag(name, value)) and (to is None or locate(to).suffix != ".zarr"):
        raise SidrValueError(f"{name}=True needs a Zarr store as its output; end that in .zarr.")
    return wanted


def _chosen_chunks(job_result: JobResult) -> dict[Hashable, tuple[int, ...]]:
    """Return the chunk shape of each variable of a job's result that came from ``sidr.rechunk``."""
    arrays = {key: job_result.variables[key].data for key in job_result.block_map.homes}
    return {key: array.chunksize for key, array in arrays.items() if is_asked_for(array)}


def _job_result(result: object, regular: bool) -> JobResult:
    """Wrap a lazy xarray object, or a filter's result, in the form that a job computes.

    Raise unless it is backed by Dask and its chunks are known. With ``regular``, it is rechunked
    into chunks of equal size, as a store needs.
    """
    if isinstance(result, Hits):
        return HitsResult(result)
    if not isinstance(result, xr.DataArray | xr.Dataset | xr.DataTree):
        raise SidrTypeError(
            f"result is a {type(result).__name__}, but submit takes a query's result, such as "
            "sidr.query(obj, time='MS').mean(), or a lazy xarray object derived from one."
        )
    nodes = [{"": result}] if isinstance(result, xr.DataArray) else nodes_of(result).values()
    arrays = [array for node in nodes for array in node.values()]
    checks.no_query_planning(*(array.variable for array in arrays))
    lazy = [array.data for array in arrays if array.chunks is not None]
    if not lazy or not all(isinstance(array, da.Array) for array in lazy):
        raise SidrTypeError(
            f"result is a {type(result).__name__} that is not backed by Dask, so there is nothing "
            "to run; submit a query's result before computing or loading it."
        )
    if any(math.isnan(array.size) for array in lazy):
        raise SidrValueError(
            "result has chunks of unknown size, so its blocks have no place; "
            "call compute_chunk_sizes() on its Dask array first."
        )
    return JobResult(result, regular)
