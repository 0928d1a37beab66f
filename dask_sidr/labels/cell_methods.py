"""Records an operator in ``cell_methods``, and in ``comment`` what CF has no way to say there."""

from __future__ import annotations

import re
from collections.abc import Collection, Hashable, Sequence
from typing import Any

from dask_sidr.labels.effects import Effect
from dask_sidr.rules.request import Grouping

# Some names, then all up to the next name that is outside parentheses.
_ENTRY = re.compile(r"((?:[^\s:()]+:\s*)+)((?:\([^)]*\)|(?![^\s:()]+:).)*)", re.DOTALL)


def recorded(
    attrs: dict[Any, Any],
    effect: Effect,
    over: Sequence[Grouping],
    gone: Collection[Hashable],
    area: Collection[Hashable],
) -> dict[Any, Any]:
    """The attributes with the operator added.

    ``gone`` has the input's dimensions and coordinates that the result lacks, and ``area`` the two
    horizontal dimensions, if they are known.
    """
    if not over:
        return attrs
    entries, unsaid = ([], []) if effect.per_cell else _entries(effect, over, area)
    # An earlier method would pass for this one's, along a dimension where this one goes unsaid.
    stale = {str(name) for name in (*gone, *unsaid)}
    kept, notes = _without_names(str(attrs.get("cell_methods", "")), stale)
    if unsaid or effect.per_cell:
        dims = unsaid or [grouping.dim for grouping in over]
        notes.append(f"{effect.phrase} over {', '.join(map(str, dims))}")
    new = {key: value for key, value in attrs.items() if key != "cell_methods"}
    if methods := " ".join([kept, *entries]).strip():
        new["cell_methods"] = methods
    if notes:
        new["comment"] = "; ".join(filter(None, [str(attrs.get("comment", "")), *notes]))
    if unsaid and effect.quantity.offset != "kept":
        # Only its cell method told a sum or a spread from the quantity itself.
        new.pop("standard_name", None)
    return new


def _entries(
    effect: Effect, over: Sequence[Grouping], area: Collection[Hashable]
) -> tuple[list[str], list[Hashable]]:
    """The new entries of ``cell_methods``, and the dimensions that can have none."""
    if effect.method is None:
        return [], [grouping.dim for grouping in over]
    dropped = {grouping.dim for grouping in over if grouping.kind == "whole"}
    whole_area = set(area) if area and dropped >= set(area) else set()
    names, unsaid = ["area"] if whole_area else [], []
    remarks = [] if effect.phrase == effect.method.replace("_", " ") else [effect.phrase]
    for grouping in (grouping for grouping in over if grouping.dim not in whole_area):
        if grouping.dim in dropped or not re.fullmatch(r"\w+", str(grouping.out_dim)):
            unsaid.append(grouping.dim)
            continue
        names.append(str(grouping.out_dim))
        if grouping.kind == "cycle":
            remarks.append(f"over all times of the same {grouping.out_dim}")
    remark = f" ({', '.join(remarks)})" if remarks else ""
    return [f"{': '.join(names)}: {effect.method}{remark}"] if names else [], unsaid


def _without_names(methods: str, stale: Collection[str]) -> tuple[str, list[str]]:
    """The methods without these names, and in words what was taken out."""
    notes = []

    def pruned(entry: re.Match[str]) -> str:
        names = entry[1].replace(":", " ").split()
        if lost := [name for name in names if name in stale]:
            notes.append(f"{entry[2].strip()} over {', '.join(lost)}")
        kept = "".join(f"{name}: " for name in names if name not in stale)
        return kept and kept + entry[2]

    return _ENTRY.sub(pruned, methods).strip(), notes
