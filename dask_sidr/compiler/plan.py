"""What a result will cost, summed over the stages of its graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from dask_sidr.compiler import plan_plot, plan_text
from dask_sidr.planner.layout import Layout

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Plan:
    """What computing a result will read, move and hold, as `explain` returns it.

    Print it, show it in a notebook, or call `plot`. Over several variables or chained queries,
    counts and totals add up, and ``peak_task_bytes`` and ``strategy`` are the costliest one's.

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
        Input, as decoded.
    bytes_moved : int
        Intermediate data that goes from splits to keyblocks.
    peak_task_bytes : int
        The most working memory that one task uses.
    peak_held_bytes : int
        The most intermediate data that is alive at once.
    strategy : {"route", "window", "shuffle", "passes"}
        How groups are brought together. The printed plan says why.

    Examples
    --------
    >>> import dask.array as da, xarray as xr, dask_sidr as sidr
    >>> cells = xr.DataArray(da.zeros(1000, chunks=100), dims="x")
    >>> plan = sidr.explain(sidr.query(cells, x=10, keyblocks=10).mean())
    >>> plan.n_keyblocks, plan.bytes_read, plan.strategy
    (10, 8000, 'route')
    """

    def __init__(self, stages: Sequence[tuple[str, Layout]]) -> None:
        self._stages = stages
        layouts = [layout for _, layout in stages]
        self._costliest = max(layouts, key=lambda layout: layout.peak_task_bytes)
        self.n_splits = sum(int(layout.n_splits) for layout in layouts)
        self.n_keyblocks = sum(int(layout.n_keyblocks) for layout in layouts)
        self.n_edges = sum(int(layout.n_edges) for layout in layouts)
        self.n_tasks = sum(int(layout.n_tasks) for layout in layouts)
        self.bytes_read = sum(int(layout.bytes_read) for layout in layouts)
        self.bytes_moved = sum(int(layout.bytes_moved) for layout in layouts)
        self.peak_held_bytes = sum(int(layout.peak_held_bytes) for layout in layouts)
        self.peak_task_bytes = int(self._costliest.peak_task_bytes)
        self.strategy = self._costliest.strategy

    def __repr__(self) -> str:
        return plan_text.as_text(plan_text.tables(self, self._stages))

    def _repr_html_(self) -> str:
        return plan_text.as_html(plan_text.tables(self, self._stages))

    def plot(self) -> Figure:
        """Draw which splits feed which keyblocks, along each axis of the costliest stage.

        It needs matplotlib, and returns the figure.
        """
        return plan_plot.draw(self._costliest)
