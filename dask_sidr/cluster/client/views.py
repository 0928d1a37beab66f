"""Ways to watch a job: a bar in a terminal, a live view in a notebook, and a picture."""

import html
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import xarray as xr
from tqdm import tqdm

from dask_sidr.cluster.client.progress import ENDED, Progress
from dask_sidr.cluster.client.result import Labelled
from dask_sidr.explanation.plot import load_pyplot
from dask_sidr.io.trees import nodes_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

REFRESH_SECONDS = 0.25


def wait_with_bar(
    wait: Callable[[float], bool], progress: Callable[[], Progress], seconds: float
) -> bool:
    """Wait up to ``seconds`` for a job to end, with a progress bar in a terminal, and return
    whether it has.

    ``wait`` waits for the seconds that it is given, and returns whether the job has ended.
    """
    deadline = time.monotonic() + seconds
    if wait(min(seconds, REFRESH_SECONDS)):
        return True
    total = progress().keyblocks_total
    with tqdm(total=total, disable=None, leave=False, bar_format="{bar:20} {desc}") as bar:
        while (left := deadline - time.monotonic()) > 0:
            if not bar.disable:
                now = progress()
                bar.n = now.keyblocks_done
                bar.set_description_str(str(now))
            if wait(min(left, REFRESH_SECONDS)):
                return True
    return False


def as_html(progress: Progress, url: str) -> str:
    """Return a progress bar and a link to the job's live page, as HTML."""
    return f'{progress._repr_html_()}<a href="{html.escape(url)}" target="_blank">live page</a>'


def _formats(progress: Progress, url: str) -> dict[str, str]:
    """Return a job's progress as text and as HTML, by MIME type, for IPython to choose from."""
    return {"text/plain": str(progress), "text/html": as_html(progress, url)}


def display_live(progress: Callable[[], Progress], url: str) -> None:
    """Show a job's progress bar and link in a notebook, and update them until the job ends."""
    from IPython import get_ipython
    from IPython.display import display

    def refresh(shown: Progress) -> None:
        """Update the notebook's view whenever the progress differs from that ``shown``, until
        the job ends.
        """
        while shown.status not in ENDED:
            time.sleep(2 * REFRESH_SECONDS)
            if (now := progress()) != shown:
                shown = now
                view.update(_formats(now, url), raw=True)

    first = progress()
    view = display(_formats(first, url), raw=True, display_id=True)
    if hasattr(get_ipython(), "kernel"):  # a terminal would print each update anew
        threading.Thread(target=refresh, args=(first,), daemon=True).start()


def draw(partial: Labelled, title: str, ax: "Axes | None") -> "Axes":
    """Plot a result's largest variable as a line or an image, and return the axes.

    The variable is averaged over any dimensions after its first two.
    """
    ax = ax or load_pyplot().subplots(layout="constrained")[1]
    arrays = [partial]
    if not isinstance(partial, xr.DataArray):
        arrays = [v for node in nodes_of(partial, inherit=True).values() for v in node.values()]
    array = max(arrays, key=lambda each: each.size).squeeze()
    # xarray cannot put strings or the dates of model calendars on an axis.
    array = array.drop_vars([dim for dim in array.dims if array[dim].dtype.kind in "OSU"])
    if array.ndim > 2:
        array = array.mean(array.dims[2:], keep_attrs=True)
    if array.ndim == 2 and array.size:
        array.plot.pcolormesh(ax=ax)
    elif array.size:
        (array if array.ndim else array.expand_dims("result")).plot.line(".", ax=ax)
    ax.set_title(title, fontsize="medium")
    return ax
