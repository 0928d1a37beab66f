"""Refuses an operator whose needs a query's groups do not meet."""

from dask_sidr import checks
from dask_sidr.errors import SidrValueError
from dask_sidr.labels.node import NodeQuery
from dask_sidr.operators.table import OPERATORS, require_matrix
from dask_sidr.rules.rule import Grouping

# The operators that put each cell in one group, with the advice to give if groups overlap.
_NEED_DISJOINT = {
    "anomaly": "compute the mean and subtract it from the input instead",
    "expand": "use a rule in which each cell has one group",
    "transform": "use apply, or pass the overlapping groups as a further query",
    "cumsum": "use tiles, calendar bins or ...",
    "events": "use tiles, calendar bins or ...",
}


def check_groups(operator: str, node: NodeQuery) -> None:
    """Raise an error unless the named operator, or ``expand``, can work on a query's groups.

    An operator may forbid weights, ``leap="interpolate"``, groups that overlap, or groups that do
    not follow the order of one dimension.
    """
    spec = OPERATORS.get(operator)
    for dim, grouping in node.groupings.items():
        if grouping.weights:
            require_matrix(operator)
        if grouping.interpolates and spec and not spec.interpolates:
            raise SidrValueError(
                f"leap='interpolate' has no meaning for {operator}; pass leap='ordinal'"
            )
        # These two give each step of a windowed cycle the value of its own date.
        by_date = grouping.steps and operator in ("anomaly", "expand")
        if operator in _NEED_DISJOINT and not (grouping.axis.disjoint or by_date):
            raise SidrValueError(
                f"{operator} needs disjoint groups, which share no cell, but those of {dim!r} "
                f"overlap; {_NEED_DISJOINT[operator]}"
            )
    if spec and spec.ordered and node.inputs and not only_grouping(operator, node).axis.ascending:
        raise SidrValueError(
            f"{operator} follows the order of {checks.listed(node.groupings)}, but a group takes "
            "its cells in another order, or twice; call sortby on that dimension first, and use no "
            "window that wraps or meets its own group again"
        )


def only_grouping(operator: str, node: NodeQuery) -> Grouping:
    """Return the groups of a query's only grouped dimension.

    If it has several or none, raise an error that names ``operator``.
    """
    if len(node.groupings) != 1:
        raise SidrValueError(
            f"{operator} works along one dimension, but the query has rules for "
            f"{checks.listed(node.groupings)}; give one a rule, and query the result for any other"
        )
    return next(iter(node.groupings.values()))
