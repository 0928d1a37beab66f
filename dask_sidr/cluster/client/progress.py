"""The record of how far a job has got, and its text and HTML forms."""

import html
from dataclasses import dataclass

from dask.utils import format_time

ENDED = ("done", "cancelled", "failed")


@dataclass(frozen=True)
class Progress:
    """How far a job has got, as :meth:`Job.progress` returns it.

    Attributes
    ----------
    status : str
        ``waiting`` (for workers), ``running``, ``paused``, ``done``, ``cancelled`` or ``failed``.
    keyblocks_done, keyblocks_total : int
        Blocks of the result, including those that an earlier job left in the output.
    splits_done, splits_total : int
        Pieces of the input that this job has to read.
    recomputed : int
        Tasks that ran again, because their result was lost or they straggled.
    workers : int
        Workers that are accepting tasks.
    eta : float or None
        Seconds to the end at the present rate, if the job is running and the rate is known.

    Examples
    --------
    >>> import numpy as np, xarray as xr, dask_sidr as sidr
    >>> job = sidr.submit(sidr.query(xr.DataArray(np.arange(4), dims="x"), x=2).sum())
    >>> _ = job.result()
    >>> job.progress().status
    'done'
    """

    status: str
    keyblocks_done: int
    keyblocks_total: int
    splits_done: int = 0
    splits_total: int = 0
    recomputed: int = 0
    workers: int = 0
    eta: float | None = None

    def __str__(self) -> str:
        """Return the status and the counts as one line for people to read."""
        parts = [
            f"{self.keyblocks_done}/{self.keyblocks_total} blocks",
            f"{self.splits_done}/{self.splits_total} splits",
            f"{self.workers} worker{'s' * (self.workers != 1)}",
            f"{self.recomputed} recomputed" if self.recomputed else "",
            f"{format_time(self.eta)} left" if self.eta else "",
        ]
        status = "waiting for workers" if self.status == "waiting" else self.status
        return f"{status}: {', '.join(filter(None, parts))}"

    def _repr_html_(self) -> str:
        """Return a progress bar and the text of the progress, as HTML."""
        bar = f'<progress value="{self.keyblocks_done}" max="{self.keyblocks_total}"></progress>'
        return f"<div>{bar} {html.escape(str(self))}</div>"
