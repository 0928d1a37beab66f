"""A plan as text and as HTML. Both show the same titled tables."""

import html
import textwrap
from collections.abc import Sequence
from typing import Any

from dask.utils import format_bytes

from dask_sidr.graph.stage import Stage
from dask_sidr.planner.stage_plan import StagePlan

Rows = tuple[tuple[str, str], ...]
Tables = list[tuple[str, Rows]]

_WIDTH = 88
_INDENT = 16


def tables(totals: Any, stages: Sequence[tuple[str, Stage]]) -> Tables:
    """One table for each distinct stage, and the totals if there are several stages."""
    alike: dict[tuple[str, Rows], list[str]] = {}
    for name, stage in stages:
        plan = stage.plan
        rows = _geometry(plan) + _reading(stage) + _costs(plan if len(stages) > 1 else totals)
        alike.setdefault((plan.operator, rows), []).append(name)
    found = [(_title(operator, names), rows) for (operator, rows), names in alike.items()]
    if len(stages) > 1:
        counts = ("splits", f"{totals.n_splits:,}"), ("keyblocks", f"{totals.n_keyblocks:,}")
        found.append((f"Total of {len(stages)} stages", counts + _costs(totals)))
    return found


def _title(operator: str, names: list[str]) -> str:
    named = ", ".join(filter(None, names))
    each = "each of " if len(names) > 1 else ""
    return f"Plan for {operator} of {each}{named}" if named else f"Plan for {operator}"


def shape_text(lengths: Sequence[int]) -> str:
    return " x ".join(map(str, lengths)) or "one cell"


def _geometry(plan: StagePlan) -> Rows:
    return (
        ("shape", f"{shape_text(plan.in_shape)} -> {shape_text(plan.out_shape)}"),
        ("strategy", f"{plan.strategy}: {plan.reason}"),
        ("splits", f"{plan.n_splits:,} of up to {shape_text(plan.split_shape)}"),
        ("keyblocks", f"{plan.n_keyblocks:,} of up to {shape_text(plan.keyblock_shape)}"),
    )


def _reading(stage: Stage) -> Rows:
    rows: Rows = ()
    if steps := ", ".join(map(repr, stage.obstacles)):
        rows = (("input", f"through Dask's chunks, since the step {steps} cannot be traced"),)
    if stage.shared:
        rows += (("shared", f"{len(stage.shared[0].stages)} stages use the same reads"),)
    return rows


def _costs(costs: Any) -> Rows:
    return (
        ("edges", f"{costs.n_edges:,} from splits to keyblocks"),
        ("tasks", f"{costs.n_tasks:,}"),
        ("read", f"{format_bytes(costs.bytes_read)}, decoded"),
        ("moved", format_bytes(costs.bytes_moved)),
        ("task memory", f"{format_bytes(costs.peak_task_bytes)} at most"),
        ("held at once", f"{format_bytes(costs.peak_held_bytes)} at most"),
    )


def as_text(found: Tables) -> str:
    return "\n\n".join(
        "\n".join([textwrap.fill(title, _WIDTH), *(_line(*row) for row in rows)])
        for title, rows in found
    )


def _line(label: str, value: str) -> str:
    first = f"  {label}".ljust(_INDENT)
    return textwrap.fill(value, _WIDTH, initial_indent=first, subsequent_indent=" " * _INDENT)


def as_html(found: Tables) -> str:
    return "".join(
        f'<table><thead><tr><th colspan="2" style="text-align:left">{html.escape(title)}</th></tr>'
        f"</thead><tbody>{''.join(_cells(*row) for row in rows)}</tbody></table>"
        for title, rows in found
    )


def _cells(label: str, value: str) -> str:
    return f'<tr><th>{label}</th><td style="text-align:left">{html.escape(value)}</td></tr>'
