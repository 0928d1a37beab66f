"""Draws a plan's dependencies. A keyblock needs a split if it does so in every axis's panel."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from dask_sidr.errors import SidrImportError
from dask_sidr.planner.links import Links
from dask_sidr.planner.stage_plan import StagePlan

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# More than this cannot be told apart on a page, so an even sample is drawn.
_MOST_MARKS = 2000
_SPLIT_COLOURS = ("#2a6f97", "#61a5c2")
_BLOCK_COLOURS = ("#c8553d", "#f28f3b")


def load_pyplot() -> ModuleType:
    """Import and return ``matplotlib.pyplot``, or raise an error that says how to install it."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise SidrImportError(
            "plot needs matplotlib; install it with: pip install 'dask-sidr[plot]'"
        ) from error
    return pyplot


def draw(plan: StagePlan) -> Figure:
    """Return a figure of which input boxes feed which output chunks, with a panel for each axis."""
    count = len(plan.links)
    figure = load_pyplot().figure(figsize=(8, 0.7 + 1.5 * count), layout="constrained")
    figure.suptitle(
        f"{plan.operator}, by {plan.strategy}: {plan.n_splits:,} splits, "
        f"{plan.n_keyblocks:,} keyblocks, {plan.n_edges:,} edges"
    )
    for number, links in enumerate(plan.links):
        panel = figure.add_subplot(count, 1, number + 1)
        lengths = f"{plan.in_shape[number]:,} cells to {plan.out_shape[number]:,}"
        panel.set_title(f"axis {number}: {lengths}", loc="left", fontsize="medium")
        _draw_axis(panel, links)
    return figure


def _draw_axis(panel: Axes, links: Links) -> None:
    """Draw one array axis: input boxes above, output chunks below, and a line per dependency."""
    splits, blocks = (edges / max(edges[-1], 1) for edges in (links.split_edges, links.block_edges))
    _draw_boxes(panel, splits, np.unique(links.split), 1, _SPLIT_COLOURS)
    _draw_boxes(panel, blocks, np.arange(len(blocks) - 1), -0.3, _BLOCK_COLOURS)
    split, block = _sample(links.split), _sample(links.block)
    ends = [(splits[split] + splits[split + 1]) / 2, (blocks[block] + blocks[block + 1]) / 2]
    # NaN lifts the pen, so that all the dependencies are one line.
    x = np.column_stack([*ends, np.full(len(split), np.nan)]).ravel()
    panel.plot(x, np.tile([1, 0, np.nan], len(split)), color="0.35", linewidth=0.6, alpha=0.7)
    panel.set(xlim=(0, 1), ylim=(-0.3, 1.3), xticks=[], frame_on=False)
    panel.set_yticks([1.15, -0.15], ["splits", "keyblocks"])
    panel.tick_params(length=0)


def _draw_boxes(
    panel: Axes, edges: np.ndarray, used: np.ndarray, bottom: float, colours: tuple[str, str]
) -> None:
    """Draw the ``used`` intervals between ``edges`` as a row of boxes in alternating colours."""
    shown = _sample(used)
    widths = np.maximum(np.diff(edges)[shown], 1 / _MOST_MARKS)
    boxes = list(zip(edges[shown], widths, strict=True))
    panel.broken_barh(boxes, (bottom, 0.3), facecolors=colours)


def _sample(items: np.ndarray) -> np.ndarray:
    """Return evenly spaced items of an array, no more than a picture can show (2,000)."""
    return items[np.linspace(0, len(items) - 1, min(len(items), _MOST_MARKS)).round().astype(int)]
