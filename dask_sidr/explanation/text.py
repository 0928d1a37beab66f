"""A plan as text and as HTML. Both show the same titled tables."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from dask.utils import format_bytes, format_time

from dask_sidr.graph.stage import Maps, Stage
from dask_sidr.planner.stage_plan import StagePlan

if TYPE_CHECKING:
    from dask_sidr.explanation.plan import Plan

Rows = tuple[tuple[str, str], ...]
"""The rows of a table, each a label and its value."""
Tables = list[tuple[str, Rows]]
"""Tables, each with its title."""


_WIDTH = 88
_INDENT = 16


def tables(totals: Plan, maps: Sequence[Maps], names: Mapping[str, str]) -> Tables:
    """Return the titled tables of a printed plan, one for each distinct map-and-reduce pass.

    If there are several passes, a table of the ``totals`` follows. ``maps`` has the passes, grouped
    by the map tasks that they share, and ``names`` maps each query's layer name to its variable's.
    """
    alike: dict[tuple[str, Rows], list[str]] = {}
    n_stages = sum(len(each.stages) for each in maps)
    for stage, sharing in ((stage, len(each.stages)) for each in maps for stage in each.stages):
        n_tasks = stage.n_tasks_after_maps + stage.plan.n_splits * (not stage.is_one_to_one)
        costs = _costs(stage.plan, n_tasks) if n_stages > 1 else _costs(totals, totals.n_tasks)
        rows = _geometry(stage.plan) + _reading(stage, sharing) + costs
        served = dict.fromkeys(names.get(query, "") for query in stage.queries)
        alike.setdefault((stage.plan.operator, rows), []).append(", ".join(filter(None, served)))
    found = [(_title(operator, served), rows) for (operator, rows), served in alike.items()]
    if n_stages > 1:
        counts = ("splits", f"{totals.n_splits:,}"), ("keyblocks", f"{totals.n_keyblocks:,}")
        found.append((f"Total of {n_stages} stages", counts + _costs(totals, totals.n_tasks)))
    return found


def obstacles(stage: Stage) -> list[str]:
    """Return the names of the Dask operations that keep a pass from reading straight from storage.

    The map tasks of ``stage`` must take Dask's computed chunks of those operations instead.
    """
    sources = (view.source for view in stage.input.views())
    return sorted({name for source in sources if (name := getattr(source, "obstacle", None))})


def _title(operator: str, names: list[str]) -> str:
    """Return a heading such as "Plan for mean of tas", from an operator's and variables' names."""
    named = ", ".join(filter(None, names))
    each = "each of " if len(names) > 1 else ""
    return f"Plan for {operator} of {each}{named}" if named else f"Plan for {operator}"


def shape_text(lengths: Sequence[int]) -> str:
    """Return a shape as text, such as ``3 x 4``."""
    return " x ".join(map(str, lengths)) or "one cell"


def _geometry(plan: StagePlan) -> Rows:
    """Return a printed plan's rows on one pass: shapes, strategy, input boxes and output chunks."""
    sides = zip(plan.axes, plan.links, strict=True)
    block = [int(np.diff(axis.result_edges(links.block_edges)).max()) for axis, links in sides]
    return (
        ("shape", f"{shape_text(plan.in_shape)} -> {shape_text(plan.out_shape)}"),
        ("strategy", f"{plan.strategy}: {plan.reason}"),
        ("splits", f"{plan.n_splits:,} of up to {shape_text(plan.split_shape)}"),
        ("keyblocks", f"{plan.n_keyblocks:,} of up to {shape_text(block)}"),
    )


def _reading(stage: Stage, sharing: int) -> Rows:
    """Return a printed plan's rows on anything unusual in how one pass reads its input.

    They tell of Dask operations that prevent direct reads, of Dask chunks that tasks look values up
    in, and of shared reads. ``sharing`` is how many passes use the same map tasks.
    """
    rows: Rows = ()
    if steps := ", ".join(map(repr, obstacles(stage))):
        rows = (("input", f"through Dask's chunks, since the step {steps} cannot be traced"),)
    if stage.plan.storage.looked_up:
        sizes = (each.bytes_for(stage.plan.split_shape) for each in stage.plan.storage.looked_up)
        size = format_bytes(round(sum(sizes)))
        rows += (("looked up", f"about {size} of Dask's chunks for a task, beside its memory"),)
    if sharing > 1:
        rows += (("shared", f"{sharing} stages use the same reads"),)
    return rows


def _costs(costs: Plan | StagePlan, n_tasks: int) -> Rows:
    """Return a printed plan's rows on tasks, bytes, memory and time, for one pass or for all."""
    return (
        ("edges", f"{costs.n_edges:,} from splits to keyblocks"),
        ("tasks", f"{n_tasks:,}"),
        ("read", f"{format_bytes(costs.bytes_read)}, decoded"),
        ("moved", format_bytes(costs.bytes_moved)),
        *[("scratch", format_bytes(costs.bytes_staged))] * bool(costs.bytes_staged),
        ("task memory", f"{format_bytes(costs.peak_task_bytes)} at most"),
        ("held at once", f"{format_bytes(costs.peak_held_bytes)} at most"),
        ("time", f"about {format_time(float(f'{costs.seconds:.2g}'))}"),
    )


def as_text(found: Tables) -> str:
    """Format a plan's titled tables of labels and values as plain text."""
    return "\n\n".join(
        "\n".join([textwrap.fill(title, _WIDTH), *(_line(*row) for row in rows)])
        for title, rows in found
    )


def _line(label: str, value: str) -> str:
    """Format one row of a printed plan as text, with the value wrapped beside its label."""
    first = f"  {label}".ljust(_INDENT)
    return textwrap.fill(value, _WIDTH, initial_indent=first, subsequent_indent=" " * _INDENT)


def as_html(found: Tables) -> str:
    """Format a plan's titled tables of labels and values as HTML."""
    return "".join(
        f'<table><thead><tr><th colspan="2" style="text-align:left">{html.escape(title)}</th></tr>'
        f"</thead><tbody>{''.join(_cells(*row) for row in rows)}</tbody></table>"
        for title, rows in found
    )


def _cells(label: str, value: str) -> str:
    """Format a label and its value as one row of an HTML table, with the value escaped."""
    return f'<tr><th>{label}</th><td style="text-align:left">{html.escape(value)}</td></tr>'
