"""What a result will cost, summed over the stages of its graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from dask_sidr.explanation import plot, text
from dask_sidr.explanation.reads import decoded_bytes
from dask_sidr.explanation.survey import Survey
from dask_sidr.graph.stage import Maps

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Plan:
    """What computing a result will read, move and hold, as `explain` returns it.

    Print it, show it in a notebook, or call `plot`. Over several variables or chained queries,
    counts and totals add up, shared reads count once, and
    ``peak_task_bytes`` and ``strategy`` are the costliest one's.

    Attributes
    ----------
    n_splits : int
        Boxes of input, each read by one task.
    n_keyblocks : int
        Blocks of output, each finished by one task.
    n_edges : int
        Dependencies of keyblocks on splits.
    n_tasks : int
        The tasks of the queries that the scheduler will run, without those that make a Dask input.
    bytes_read : int
        What is decoded of the input. One query's result is not counted when the next reads it.
    bytes_moved : int
        Intermediate data that goes from splits to keyblocks.
    bytes_staged : int
        What is written to files in the scratch folder, and so the room that is needed there.
    seconds : float
        An estimate of the time from start to end, for cores and storage of ordinary speed.
    peak_task_bytes : int
        The most working memory that one task uses.
    peak_held_bytes : int
        The most intermediate data that is alive at once.
    strategy : {"route", "window", "shuffle", "passes"}
        How groups are brought together. The printed plan says why.
    direct : bool
        Whether every stored input is read in place. If not, the printed plan names the step.

    Examples
    --------
    >>> import dask.array as da, xarray as xr, dask_sidr as sidr
    >>> cells = xr.DataArray(da.zeros(1000, chunks=100), dims="x")
    >>> plan = sidr.explain(sidr.query(cells, x=10, keyblocks=10).mean())
    >>> plan.n_keyblocks, plan.bytes_read, plan.strategy
    (10, 8000, 'route')
    """

    def __init__(self, survey: Survey, names: Mapping[str, str]) -> None:
        """Add up the estimated tasks, bytes, memory and time of all the passes of a computation.

        ``survey`` has its graph and its queries' plans. ``names`` maps the name of each query's
        Dask layer to its variable's name, for the titles of the printed tables.
        """
        maps = [each for lowering in survey.lowerings for each in lowering.maps]
        stages = [stage for lowering in survey.lowerings for stage in lowering.stages]
        plans = [stage.plan for stage in stages]
        self._costliest = max(plans, key=lambda plan: plan.peak_task_bytes)
        self.direct = not any(map(text.obstacles, stages))
        self.n_splits = sum(map(len, maps))
        self.n_keyblocks = sum(plan.n_keyblocks for plan in plans)
        self.n_edges = sum(plan.n_edges for plan in plans)
        self.n_tasks = sum(lowering.n_tasks for lowering in survey.lowerings)
        if survey.keys is not None:
            made = {name for lowering in survey.lowerings for name in lowering.names}
            self.n_tasks = sum(len(survey.keys[name]) for name in made)
        self.bytes_read = decoded_bytes(survey)
        self.bytes_moved = sum(plan.bytes_moved for plan in plans)
        self.bytes_staged = sum(plan.bytes_staged for plan in plans)
        self.seconds = sum(map(_seconds, maps))
        self.peak_held_bytes = sum(plan.peak_held_bytes for plan in plans)
        self.peak_task_bytes = self._costliest.peak_task_bytes
        self.strategy = self._costliest.strategy
        self._tables = text.tables(self, maps, names)

    def __repr__(self) -> str:
        """Return the plan's shapes and estimated costs as tables of plain text."""
        return text.as_text(self._tables)

    def _repr_html_(self) -> str:
        """Return the plan's shapes and estimated costs as HTML tables, for a notebook."""
        return text.as_html(self._tables)

    def plot(self) -> Figure:
        """Draw which boxes of input (splits) feed which output chunks (keyblocks), axis by axis.

        It shows the pass over the data whose tasks need the most memory. It needs matplotlib, and
        returns the figure.
        """
        return plot.draw(self._costliest)


def _seconds(maps: Maps) -> float:
    """Return the estimated seconds of the map-and-reduce passes that share these map tasks.

    Their input is decoded only once, so that time is counted once.
    """
    plans = [stage.plan for stage in maps.stages]
    decoding = [
        plan.bytes_read
        * plan.storage.seconds_per_byte
        / min(plan.n_splits or 1, stage.budget.cluster.threads)
        for plan, stage in zip(plans, maps.stages, strict=True)
    ]
    return sum(plan.seconds for plan in plans) - sum(decoding) + max(decoding)
