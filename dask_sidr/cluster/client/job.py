"""The handle with which a user watches and steers a job."""

import logging
import math
import pickle
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urljoin

import dask
from dask.utils import parse_timedelta
from distributed import Client

from dask_sidr.cluster.client import connection, views
from dask_sidr.cluster.client.block_map import BlockMap, Region
from dask_sidr.cluster.client.connection import call
from dask_sidr.cluster.client.destinations import MemoryDestination
from dask_sidr.cluster.client.driver import Driver
from dask_sidr.cluster.client.follower import Follower, ask_about
from dask_sidr.cluster.client.progress import ENDED, Progress
from dask_sidr.cluster.client.result import Block
from dask_sidr.errors import SidrRuntimeError, SidrTimeoutError, SidrValueError

logger = logging.getLogger("dask_sidr")

# After this long without an answer, a job's own handle reports what it last heard.
PROGRESS_SECONDS = 5.0


def _progress(client: Client, id: str, driver: Driver | None) -> Progress:
    if driver is None:
        connection.require_own(client)
        try:
            return Progress(**ask_about(client, id, "progress"))
        except SidrRuntimeError:  # The job or its scheduler has gone.
            return Progress("failed", 0, 0)
    reply = None
    if not driver.ended:
        with suppress(SidrTimeoutError):
            sent = connection.send(client, "progress", id=id)
            reply = connection.answer(client, sent, PROGRESS_SECONDS)
    return _own_progress(driver, reply)


def _own_progress(driver: Driver, reply: dict | None = None) -> Progress:
    if driver.ended:
        return driver.progress
    # The job has not ended until its driver has, whatever the scheduler has heard.
    known = Progress(**reply) if reply else driver.progress
    status = "running" if known.status in ("done", "failed") else known.status
    return replace(known, status=status, keyblocks_done=len(driver.done))


class Job:
    """A query that is running on a cluster. Made by :func:`submit` and :func:`jobs`.

    A handle from ``jobs`` can watch and steer. Unless the job is detached, the blocks go only to
    the handle that ``submit`` returned, so ``as_completed``, ``partial``, ``plot`` and ``result``
    need that one.

    Attributes
    ----------
    id : str
        The job's name on the cluster.

    Examples
    --------
    >>> import numpy as np, xarray as xr, dask_sidr as sidr
    >>> cells = xr.DataArray(np.arange(8), {"x": np.arange(8)})
    >>> job = sidr.submit(sidr.query(cells, x=2).sum(), paused=True)
    >>> job.progress().status
    'paused'
    >>> job.partial().values
    array([nan, nan, nan, nan])
    >>> job.prioritize(x=slice(4, 8))
    >>> job.resume()
    >>> job.result().values
    array([ 1,  5,  9, 13])
    """

    def __init__(self, client: Client, id: str, driver: Driver | None = None) -> None:
        self.id = id
        self._client, self._driver = client, driver
        self._follower: Follower | None = None
        # Views hold this and not the handle, whose loss cancels a job that has no output.
        self._progress = partial(_progress, client, id, driver)
        if driver and isinstance(driver.destination, MemoryDestination):
            weakref.finalize(self, driver.cancel)

    def __repr__(self) -> str:
        return f"<dask_sidr.Job {self.id}, {self.progress()}>"

    def _repr_html_(self) -> str:
        return views.JobView(self.progress(), self.url)._repr_html_()

    def _ipython_display_(self) -> None:
        views.display_live(self._progress, self.url)

    @property
    def url(self) -> str:
        """The job's live page. Whoever has this address can see the job's values and steer it."""
        token = call(self._client, "token", id=self.id)
        page = f"sidr/jobs/{self.id}?token={token}" if token else "sidr/jobs/"
        return urljoin(self._client.dashboard_link or "", page)

    def progress(self) -> Progress:
        """The job's status, its counts of blocks, splits and workers, and the time left."""
        return self._progress()

    def prioritize(self, region: Region | Sequence[Region] | None = None, /, **labels: Any) -> None:
        """Run the blocks of a region next, ahead of those of any earlier call.

        Parameters
        ----------
        region : mapping or list of mappings, optional
            Dimensions of the result, each with a label or a slice of labels, as in ``.sel``.
        **labels
            The same, as keywords.
        """
        if (region is None) == (not labels):
            raise SidrValueError(
                "prioritize takes one region, as a mapping or as keywords; "
                "write it like prioritize(time='2020')."
            )
        if block_map := self._block_map():
            chosen: Any = labels if region is None else region
            numbers = block_map.find(chosen, "the region")
            self._steer("prioritize", 0, numbers=numbers)

    def _block_map(self) -> BlockMap | None:
        if self._driver:
            return self._driver.destination.job_result.block_map
        pickled = call(self._client, "block_map", id=self.id)
        return pickle.loads(pickled) if pickled else None

    def pause(self) -> None:
        """Start nothing more. Returns once the tasks already on workers have finished.

        After the Dask setting ``sidr.pause-timeout``, 30 s by default, it returns with a warning.
        """
        seconds = parse_timedelta(dask.config.get("sidr.pause-timeout", "30s"))
        reply = self._steer("pause", seconds, seconds=seconds)
        if reply and reply["running"]:
            logger.warning(
                "Job %s is paused, but %d of its tasks are still running after %g seconds.",
                *(self.id, reply["running"], seconds),
            )

    def resume(self) -> None:
        """Go on after :meth:`pause`, or after ``submit(paused=True)``."""
        call(self._client, "resume", id=self.id)

    def cancel(self) -> None:
        """End the job. Blocks that are in a Zarr store stay, for the next job to build on."""
        if self._driver is None:
            call(self._client, "cancel", id=self.id)
        elif not self._driver.ended:
            # The driver may be busy with a block.
            connection.send(self._client, "cancel", id=self.id)
            self._driver.cancel_and_wait()

    def _steer(self, command: str, duration: float, **arguments: Any) -> Any:
        """``duration`` is the time that the scheduler may take on purpose."""
        sent = connection.send(self._client, command, id=self.id, **arguments)
        if reply := connection.answer(self._client, sent, duration + connection.patience()):
            return reply
        if self._driver and not self._own().wait(1.0) and self._client.status == "running":
            progress = self.progress()
            if progress.status not in ENDED and progress.keyblocks_done < progress.keyblocks_total:
                raise SidrRuntimeError(
                    f"cannot {command} job {self.id}: the plugin failed or was removed, and Dask "
                    "is running the rest in its own order; wait for it, or cancel and submit again."
                )
        return None

    def _own(self) -> Driver | Follower:
        if self._driver:
            if not self._driver.ended:
                connection.require_own(self._client)
            return self._driver
        if self._follower is None:
            if not (packed := ask_about(self._client, self.id, "follow")):
                raise SidrRuntimeError(
                    f"the blocks of job {self.id} go to the handle that submit returned; "
                    "a handle from jobs() can only watch and steer, unless the job is detached."
                )
            self._follower = Follower(self._client, self.id, packed)
        return self._follower

    def as_completed(self) -> Iterator[Block]:
        """Yield each block once, as it becomes final, starting with those that already are.

        If the job fails or is cancelled, this raises as :meth:`result` does.
        """
        return self._stream(self._own())

    def _stream(self, driver: Driver | Follower) -> Iterator[Block]:
        count = 0
        while (number := driver.wait_for_block(count)) is not None:
            yield driver.destination.job_result.block(number, driver.destination.read(number))
            count += 1
        if driver.error:
            raise driver.error

    def partial(self) -> Any:
        """The result so far, with NaN where it is not final. For a filter, the hits so far."""
        driver = self._own()
        return driver.destination.job_result.partial(driver.final_blocks(), driver.destination.read)

    def plot(self, ax: Any = None) -> Any:
        """Draw the result so far, on the matplotlib axes given or on new ones, and return them."""
        return views.draw(self.partial(), str(self.progress()), ax)

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the job, and return the loaded result, or with ``to=`` the output, lazily.

        Parameters
        ----------
        timeout : float, optional
            Seconds to wait before raising ``TimeoutError``. The job goes on.

        Raises
        ------
        concurrent.futures.CancelledError
            If the job was cancelled. If a task failed, its own exception is raised.
        """
        driver = self._own()
        seconds = math.inf if timeout is None else timeout

        def last_heard() -> Progress:  # Asking the scheduler could outlast the wait.
            return _own_progress(driver) if isinstance(driver, Driver) else driver.progress

        if not views.wait_with_bar(driver.wait, last_heard, seconds):
            raise SidrTimeoutError(
                f"job {self.id} has not finished after timeout={timeout:g} seconds "
                f"({last_heard()}); it goes on, so call result() again, or cancel()."
            )
        if driver.error:
            raise driver.error
        return driver.destination.result()
