"""The handle with which a user watches and steers a job."""

import itertools
import logging
import math
import pickle
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING
from urllib.parse import urljoin

from distributed import Client

from dask_sidr.cluster.client import connection, views
from dask_sidr.cluster.client.connection import ask_about, call
from dask_sidr.cluster.client.progress import ENDED, Progress
from dask_sidr.cluster.client.result import Block, Labelled
from dask_sidr.cluster.client.runner import Runner
from dask_sidr.cluster.scheduler.block_map import BlockMap, Region
from dask_sidr.errors import SidrRuntimeError, SidrTimeoutError, SidrValueError
from dask_sidr.settings import setting_seconds

if TYPE_CHECKING:
    from matplotlib.axes import Axes

logger = logging.getLogger("dask_sidr")

# After this long without an answer, a job's own handle reports what it last heard.
PROGRESS_SECONDS = 5.0


def _progress(client: Client, id: str, runner: Runner | None) -> Progress:
    """Ask the scheduler how far a job has got.

    ``runner`` is given if this process runs the job; its last news serves if the scheduler is slow.
    Without one, a job that cannot be reached is reported as failed.
    """
    if runner is None:
        connection.require_own(client)
        try:
            return Progress(**ask_about(client, id, "progress"))
        except SidrRuntimeError:  # The job or its scheduler has gone.
            return Progress("failed", 0, 0)
    with suppress(SidrTimeoutError):
        if not runner.ended:
            return runner.known_progress(call(client, "progress", PROGRESS_SECONDS, id=id))
    return runner.known_progress()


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

    def __init__(self, client: Client, id: str, runner: Runner | None = None) -> None:
        """Make a handle for watching and steering the job ``id`` on the client's cluster.

        ``runner`` is given if this process runs the job. If the job has no output file or store,
        losing the handle then cancels it.
        """
        self.id = id
        self._client, self._runner = client, runner
        # Views hold this and not the handle, whose loss cancels a job that has no output.
        self._progress = partial(_progress, client, id, runner)
        if runner and not runner.destination.sink:
            weakref.finalize(self, runner.cancel)

    def __repr__(self) -> str:
        """Return the job's id and progress on one line."""
        return f"<dask_sidr.Job {self.id}, {self.progress()}>"

    def _repr_html_(self) -> str:
        """Return a progress bar and a link to the live page, as HTML."""
        return views.as_html(self.progress(), self.url)

    def _ipython_display_(self) -> None:
        """Show the job in a notebook, as a view that keeps itself up to date."""
        views.display_live(self._progress, self.url)

    @property
    def url(self) -> str:
        """Return the address of the job's live page. Whoever has it can see the values and
        steer.
        """
        token = call(self._client, "field", id=self.id, name="token")
        page = f"sidr/jobs/{self.id}?token={token}" if token else "sidr/jobs/"
        return urljoin(self._client.dashboard_link or "", page)

    def progress(self) -> Progress:
        """Return the job's status, its counts of blocks, splits and workers, and the time left."""
        return self._progress()

    def prioritize(
        self, region: Region | Sequence[Region] | None = None, /, **labels: object
    ) -> None:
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
        if (block_map := self._block_map()) is not None:
            numbers = block_map.find(labels if region is None else region, "the region")
            self._steer("prioritize", 0, numbers=numbers)

    def _block_map(self) -> BlockMap | None:
        """Return the numbering of the result's chunks, or None if the job is unknown by now."""
        if self._runner:
            return self._runner.destination.job_result.block_map
        pickled = call(self._client, "field", id=self.id, name="block_map")
        return pickle.loads(pickled) if pickled else None

    def pause(self) -> None:
        """Start nothing more. Returns once the tasks already on workers have finished.

        After the Dask setting ``sidr.pause-timeout``, 30 s by default, it returns with a warning.
        """
        seconds = setting_seconds("pause-timeout")
        reply = self._steer("pause", seconds, seconds=seconds)
        if reply and self._runner:
            self._runner.wait(seconds, blocks=reply["final"])
        if reply and reply["running"]:
            logger.warning(
                "Job %s is paused, but %d of its tasks are still running after %g seconds.",
                *(self.id, reply["running"], seconds),
            )

    def resume(self) -> None:
        """Go on after :meth:`pause`, or after ``submit(paused=True)``."""
        call(self._client, "steer", id=self.id, action="resume")

    def cancel(self) -> None:
        """End the job. Blocks that are in a Zarr store stay, for the next job to build on."""
        if self._runner is None:
            call(self._client, "steer", id=self.id, action="cancel")
        elif not self._runner.ended:
            # The runner may be busy with a block.
            connection.send(self._client, "steer", id=self.id, action="cancel")
            self._runner.cancel()
            self._runner.thread.join()

    def _steer(self, command: str, duration: float, **arguments: object) -> dict | None:
        """Send the scheduler plugin a command, such as pause, about this job; return the reply.

        Return None if there is none because the job is over. Raise if the plugin has gone and the
        job runs on without it. ``duration`` is the seconds that the scheduler may take on purpose.
        """
        seconds = duration + connection.patience()
        if reply := call(self._client, command, seconds, id=self.id, **arguments):
            return reply
        if self._runner and not self._runner.wait(1.0) and self._client.status == "running":
            progress = self.progress()
            if progress.status not in ENDED and progress.keyblocks_done < progress.keyblocks_total:
                raise SidrRuntimeError(
                    f"cannot {command} job {self.id}: the plugin failed or was removed, and Dask "
                    "is running the rest in its own order; wait for it, or cancel and submit again."
                )
        return None

    def _source(self) -> Runner:
        """Return the ``Runner`` through which this handle reads the job's finished chunks.

        Raise if the chunks go only to another handle, the one that ``submit`` returned.
        """
        runner = self._runner or self._follower
        if not runner.ended:
            connection.require_own(self._client)
        return runner

    @cached_property
    def _follower(self) -> Runner:
        """Return a ``Runner`` that tracks a detached job's progress, and reads its Zarr store.

        A detached job runs on without its submitter. Raise for any other job.
        """
        if not (packed := ask_about(self._client, self.id, "field", name="packed")):
            raise SidrRuntimeError(
                f"the blocks of job {self.id} go to the handle that submit returned; "
                "a handle from jobs() can only watch and steer, unless the job is detached."
            )
        return Runner(self._client, self.id, pickle.loads(packed), detached=True)

    def as_completed(self) -> Iterator[Block]:
        """Yield each block once, as it becomes final, starting with those that already are.

        If the job fails or is cancelled, this raises as :meth:`result` does.
        """
        return self._stream(self._source())

    def _stream(self, runner: Runner) -> Iterator[Block]:
        """Yield each labelled output chunk once finished, then raise the job's error, if any."""
        for count in itertools.count():
            runner.wait(math.inf, blocks=count + 1)
            if not (numbers := runner.done[count : count + 1]):
                break
            yield runner.destination.job_result.block(numbers[0], runner.destination.read)
        if runner.error:
            raise runner.error

    def partial(self) -> Labelled:
        """Return the result so far, with NaN where it is not final, or a filter's hits so far."""
        runner = self._source()
        runner.wait(0)
        return runner.destination.job_result.partial(list(runner.done), runner.destination.read)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the result so far, on the matplotlib axes given or on new ones, and return them."""
        return views.draw(self.partial(), str(self.progress()), ax)

    def result(self, timeout: float | None = None) -> Labelled:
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
        runner = self._source()
        seconds = math.inf if timeout is None else timeout

        # The bar shows what was last heard, since asking could outlast the wait.
        if not views.wait_with_bar(runner.wait, runner.known_progress, seconds):
            raise SidrTimeoutError(
                f"job {self.id} has not finished after timeout={timeout:g} seconds "
                f"({runner.known_progress()}); it goes on, so call result() again, or cancel()."
            )
        if runner.error:
            raise runner.error
        return runner.destination.result()
