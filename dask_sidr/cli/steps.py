"""Parses the options of ``run`` and ``explain`` into *steps*, each of which is one query."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import xarray as xr

from dask_sidr import checks
from dask_sidr.cli import space
from dask_sidr.cli.sources import one_variable, open_nodes
from dask_sidr.cli.syntax import THEN, Call, as_list, assignments, parse_call, parse_rules
from dask_sidr.errors import SidrValueError
from dask_sidr.io.read.header import OpenRequest
from dask_sidr.operators.table import OPERATORS

OPERATOR_USAGE = {
    **{name: spec.usage for name, spec in OPERATORS.items() if spec.usage is not None},
    "agg": ":min,max",
}
# The label of an operator that is called as a method of its own, and not through ``agg``.
ALONE = ""


class Step(NamedTuple):
    """One query of a command line's chain, as parsed from its options.

    ``rules`` says how to group, by name, and ``operators`` has each ``--op`` by its label. Each of
    ``weighers`` makes weights for the input's grid, for regridding or for polygons.
    """

    rules: dict
    operators: dict[str, Call]
    weighers: list[space.Weigher]

    @property
    def is_filter(self) -> bool:
        """Return whether this query gives a list and no grid, as ``filter`` and ``events`` do."""
        return ALONE in self.operators and OPERATORS[self.operators[ALONE].name].sparse


def parse_steps(*options: Sequence[str]) -> list[Step]:
    """Parse the values of --over, --by, --op, --regrid, --weights and --at into chained queries.

    In each of these ``options``, the value `THEN`, which stands for ``--then``, separates one query
    from the next.
    """
    queries = zip(*map(_split_at_then, options), strict=True)
    steps = [step for parts in queries if any(options) for step in _parse_query(*parts)]
    if any(step.is_filter for step in steps[:-1]):
        raise SidrValueError(
            "--then cannot follow filter or events, which give a list; put that last."
        )
    return steps


def _split_at_then(values: Sequence[str]) -> list[list[str]]:
    """Split the values of an option at each ``--then``, into one list for each query."""
    parts: list[list[str]] = [[]]
    for value in values:
        if value == THEN:
            parts.append([])
        else:
            parts[-1].append(value)
    return parts


def _parse_query(
    over: Sequence[str], by: Sequence[str], ops: Sequence[str], *moves: Sequence[str]
) -> list[Step]:
    """Parse the options between two ``--then`` into one query, or two if it regrids first.

    ``moves`` are the values of --regrid, --weights and --at, which take the data to another grid or
    to stations by a weighted mean, before --over and --by form any groups. If there are no groups,
    the operator of --op takes the place of that mean.
    """
    if not ops and (over or by or not any(moves)):
        raise SidrValueError("each query, before and after any --then, needs an --op; add one.")
    step = Step(parse_rules(over), _parse_operators(ops or ["mean"]), [])
    for name, text in assignments(by, "--by", "NAME=FILE:VARIABLE").items():
        if name in step.rules:
            raise SidrValueError(f"--by and --over both name {name!r}; rename the map.")
        if weigher := space.polygons(name, text):
            step.weighers.append(weigher)
        else:
            step.rules[name] = _label_map(text)
    moving = [space.move(*moves)] if any(moves) else []
    if over or by or step.is_filter:
        return [Step({}, _parse_operators(["mean"]), moving), step] if moving else [step]
    if not moving:
        raise SidrValueError(f"--op {ops[0]} needs groups; add --over, as in --over time=MS.")
    return [step._replace(weighers=moving)]


def _label_map(text: str) -> xr.DataArray:
    """Open the array of group labels that ``FILE:VARIABLE`` names in a value of ``--by``."""
    source, _, variable = text.rpartition(":")
    # The last colon may be that of a drive, a scheme, a port or a password.
    misplaced = re.search(r"//|[\\@?]", variable) or re.fullmatch(r"\w+://[^/]*", source)
    if not source or not variable or misplaced:
        raise SidrValueError(f"--by takes NAME=FILE:VARIABLE, and {text!r} names no variable.")
    nodes = open_nodes([source], OpenRequest(), {variable.rpartition("/")[2]})
    path, name = one_variable(nodes, variable, "--by")
    return nodes[path][name]


def _parse_operators(texts: Sequence[str]) -> dict[str, Call]:
    """Parse the values of one query's ``--op``, each ``[LABEL=]OPERATOR[:VALUES]``, by label.

    Where there are several, one without a label gets its operator's name. A lone one without a
    label gets the empty label `ALONE`, unless it is ``agg``, which is split into its operators.
    """
    operators: dict[str, Call] = {}
    for text in texts:
        match = re.fullmatch(r"\s*(\w+)\s*=(.*)", text, re.DOTALL)
        label, body = match.groups() if match else (None, text)
        call = parse_call(body, f"--op {text}")
        if label in OPERATOR_USAGE and call.name.lower() not in OPERATOR_USAGE:
            raise SidrValueError(f"{call.typed}: values follow a colon; write {label}:{body}.")
        call.name = checks.choice("--op", call.name.lower(), OPERATOR_USAGE)
        if len(texts) == 1 and not label:
            return _parts_of_agg(call) if call.name == "agg" else {ALONE: call}
        if operators.setdefault(label or call.name, call) is not call:
            raise SidrValueError(
                f"two --op results would be named {label or call.name!r}; label them, as in "
                "p95=quantile:0.95."
            )
    return operators


def _parts_of_agg(call: Call) -> dict[str, Call]:
    """Split a parsed ``--op agg:min,max`` or ``agg:low=min`` into operators, by result name."""
    specs = {str(name): name for arg in call.args for name in as_list(arg)} | call.options
    if ALONE in specs:
        raise SidrValueError(f"{call.typed} has an empty part; write agg:min,max.")
    parts = {label: as_list(spec) for label, spec in specs.items()}
    return {label: Call(str(name), args, {}, call.typed) for label, (name, *args) in parts.items()}
