"""Records an operator in ``cell_methods``, and in ``comment`` what CF has no way to say there."""

import re
from collections.abc import Collection, Hashable, Sequence

from dask_sidr.labels.quantities import Attrs
from dask_sidr.labels.references import Names
from dask_sidr.operators.spec import OperatorSpec
from dask_sidr.rules.rule import Grouping

# Some names, then all up to the next name that is outside parentheses.
_ENTRY = re.compile(r"((?:[^\s:()]+:\s*)+)((?:\([^)]*\)|(?![^\s:()]+:).)*)", re.DOTALL)


def recorded(
    attrs: Attrs, spec: OperatorSpec, over: Sequence[Grouping], gone: Names, area: Names
) -> Attrs:
    """Return ``attrs`` with the operator ``spec`` recorded in CF's ``cell_methods`` or ``comment``.

    The comment takes what CF has no way to say. ``over`` has the groups of the reduced dimensions,
    ``gone`` the input's dimensions and coordinates that the result lacks, and ``area`` the two
    horizontal dimensions, if they are known.
    """
    if not over:
        return attrs
    entries, unsaid = ([], []) if spec.per_cell else _entries(spec, over, area)
    # Where this operator gets no entry, a reader would take an earlier entry to describe the
    # result, so earlier entries for those dimensions move to the comment.
    stale = {str(name) for name in (*gone, *unsaid)}
    kept, notes = _without_names(str(attrs.get("cell_methods", "")), stale)
    if unsaid or spec.per_cell:
        dims = unsaid or [grouping.dim for grouping in over]
        notes.append(f"{spec.phrase} over {', '.join(map(str, dims))}")
    new = {key: value for key, value in attrs.items() if key != "cell_methods"}
    if methods := " ".join([kept, *entries]).strip():
        new["cell_methods"] = methods
    if notes:
        new["comment"] = "; ".join(filter(None, [str(attrs.get("comment", "")), *notes]))
    if unsaid and spec.offset != "kept":
        # With a standard name and no cell method, a sum or a spread would read as the quantity.
        new.pop("standard_name", None)
    return new


def _entries(
    spec: OperatorSpec, over: Sequence[Grouping], area: Names
) -> tuple[list[str], list[Hashable]]:
    """Return an operator's new entries of ``cell_methods``, and the dimensions that get none.

    An entry is text such as "time: mean". ``over`` has the groups of the reduced dimensions, and
    ``area`` names the two horizontal ones. CF allows an entry only for one of its own methods,
    along "area" or a dimension of the result.
    """
    if spec.cell_method is None:
        return [], [grouping.dim for grouping in over]
    dropped = {g.dim for g in over if g.dimension == "dropped" or g.merged or g.weights}
    whole_area = set(area) if area and dropped >= set(area) else set()
    names, unsaid = ["area"] if whole_area else [], []
    remarks = [] if spec.phrase == spec.cell_method.replace("_", " ") else [spec.phrase]
    for grouping in (grouping for grouping in over if grouping.dim not in whole_area):
        if grouping.dim in dropped or not re.fullmatch(r"\w+", str(grouping.out_dim)):
            unsaid.append(grouping.dim)
            continue
        names += map(str, grouping.labels or [grouping.dim])
        remarks += [grouping.remark] if grouping.remark else []
    remark = f" ({', '.join(remarks)})" if remarks else ""
    return [f"{': '.join(names)}: {spec.cell_method}{remark}"] if names else [], unsaid


def _without_names(methods: str, stale: Collection[str]) -> tuple[str, list[str]]:
    """Remove the ``stale`` dimensions from the text of ``cell_methods``.

    Return the rest of the text, and phrases such as "mean over time" for what was removed.
    """
    notes = []

    def pruned(entry: re.Match[str]) -> str:
        """Return one entry of ``cell_methods``, such as "x: y: mean", without the stale dimensions.

        The result is empty if none is left. A phrase such as "mean over x" is added to the
        enclosing ``notes`` for those removed.
        """
        names = entry[1].replace(":", " ").split()
        if lost := [name for name in names if name in stale]:
            notes.append(f"{entry[2].strip()} over {', '.join(lost)}")
        kept = "".join(f"{name}: " for name in names if name not in stale)
        return kept and kept + entry[2]

    return _ENTRY.sub(pruned, methods).strip(), notes
