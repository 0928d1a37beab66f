"""What a result will cost, summed over the stages of its graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from dask_sidr.explanation import plot, text
from dask_sidr.graph.stage import Stage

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
        The query's own tasks, without those that make a Dask-backed input.
    bytes_read : int
        What is decoded of the input. One query's result is not counted when the next reads it.
    bytes_moved : int
        Intermediate data that goes from splits to keyblocks.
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

    def __init__(self, stages: Sequence[tuple[str, Stage]], bytes_read: int) -> None:
        self._stages = stages
        stage_plans = [stage.plan for _, stage in stages]
        self._costliest = max(stage_plans, key=lambda plan: plan.peak_task_bytes)
        maps = {s.name("map"): len(s.shared[0]) if s.shared else s.plan.n_splits for _, s in stages}
        self.n_splits = int(sum(maps.values()))
        self.direct = not any(stage.obstacles for _, stage in stages)
        self.n_keyblocks = sum(int(plan.n_keyblocks) for plan in stage_plans)
        self.n_edges = sum(int(plan.n_edges) for plan in stage_plans)
        self.n_tasks = self.n_splits + sum(
            int(plan.n_tasks - plan.n_splits) for plan in stage_plans
        )
        self.bytes_read = bytes_read
        self.bytes_moved = sum(int(plan.bytes_moved) for plan in stage_plans)
        self.peak_held_bytes = sum(int(plan.peak_held_bytes) for plan in stage_plans)
        self.peak_task_bytes = int(self._costliest.peak_task_bytes)
        self.strategy = self._costliest.strategy

    def __repr__(self) -> str:
        return text.as_text(text.tables(self, self._stages))

    def _repr_html_(self) -> str:
        return text.as_html(text.tables(self, self._stages))

    def plot(self) -> Figure:
        """Draw which splits feed which keyblocks, along each axis of the costliest stage.

        It needs matplotlib, and returns the figure.
        """
        return plot.draw(self._costliest)
