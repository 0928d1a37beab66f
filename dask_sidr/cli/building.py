"""Builds the lazy result that the options of ``run`` and ``explain`` describe.

A *node* is the Dataset of one group of the input. A *map* is an array of labels to group by, such
as the country of each cell.
"""

import re
from collections.abc import Sequence
from typing import Any

import xarray as xr

import dask_sidr as sidr
from dask_sidr.api.limits import budget_of
from dask_sidr.api.rechunk import rechunked
from dask_sidr.cli.expressions import derived, names_in
from dask_sidr.cli.regions import Region, baseline, check_names, parse_region, select
from dask_sidr.cli.sources import (
    Nodes,
    VariablePath,
    chosen_variables,
    one_variable,
    only,
    open_nodes,
    with_companions,
)
from dask_sidr.cli.steps import ALONE, Step, parse_steps
from dask_sidr.cli.syntax import Call, as_list, assignments, parse_lengths, parse_value
from dask_sidr.errors import SidrValueError
from dask_sidr.io.read.header import OpenRequest
from dask_sidr.io.trees import nodes_of
from dask_sidr.labels.directions import directions
from dask_sidr.operators.table import OPERATORS


def build(
    sources: Sequence[str],
    *,
    group: str | None,
    concat_dim: str | None,
    overlap: str | None,
    drop_variables: Sequence[str],
    no_decode_times: bool,
    filter_by_keys: Sequence[str],
    variables: Sequence[str],
    sel: Sequence[str],
    exprs: Sequence[str],
    over: Sequence[str],
    by: Sequence[str],
    ops: Sequence[str],
    regrid: Sequence[str],
    weights: Sequence[str],
    at: Sequence[str],
    boundary: str,
    memory: str | None,
    chunks: Sequence[str],
    keyblocks: int | None,
) -> xr.Dataset | xr.DataTree | sidr.Hits:
    """Open the input files, and return the lazy result that a command line describes.

    The arguments are the options of ``dask-sidr run`` and ``explain``. In those from ``over`` to
    ``at``, the value `THEN` separates one query from the next, which takes the former's result as
    its input. With no query at all, the result is a copy of the input.
    """
    steps = parse_steps(over, by, ops, regrid, weights, at)
    sizes = parse_lengths(chunks, "--chunks")
    region, formulas = parse_region(sel, "--sel"), assignments(exprs, "--expr", "NAME=EXPRESSION")
    keys = assignments(filter_by_keys, "--filter-by-keys", "KEY=VALUE")
    request = OpenRequest(
        group=(group or "").strip("/"),
        drop_variables=frozenset(_names_in_values(drop_variables)),
        decode_times=not no_decode_times,
        filter_by_keys={key: parse_value(text) for key, text in keys.items()},
        concat_dim=concat_dim or None,
        overlap=overlap,
    )
    needed = _names_in_values(variables).union(*map(names_in, formulas.values()))
    if needed:  # The other options may name further variables and coordinates.
        needed.update(*(re.split("[:=]", text) for text in (*sel, *over, *ops)))
    nodes = open_nodes(sources, request, {name.rpartition("/")[2].strip() for name in needed})
    if formulas and len(nodes) > 1:
        raise SidrValueError("--expr takes the variables of one group; name one with --group.")
    for name, text in formulas.items():
        nodes[""] = nodes[""].assign({name: derived(nodes[""], name, text)})
    wanted = chosen_variables(nodes, variables or list(formulas))
    check_names(region, nodes.values(), "--sel", "input")
    calls = [call for step in steps for call in step.operators.values()]
    operands = [found for call in calls for found in _load_operands(call, nodes, region)]
    if not variables:
        wanted = [each for each in wanted if each not in operands] or wanted

    obj: Any = _input(nodes, wanted, region)
    for step in steps:
        rules: dict = {name: _cut_map(rule, nodes, region) for name, rule in step.rules.items()}
        # Weights have no name, so they are their own key.
        rules |= {made: made for made in (weigher(obj) for weigher in step.weighers)}
        if formulas and not any(isinstance(rule, sidr.Rolling) for rule in rules.values()):
            # A sum of only missing values is then missing, and not 0.
            for call in step.operators.values():
                if call.name == "sum":
                    call.options.setdefault("min_count", 1)
        groups = nodes_of(obj, inherit=True)
        if step.is_filter:
            path, variable = only(chosen_variables(groups, ()), step.operators[ALONE].name, "--var")
            obj = groups[path][variable]
        query = sidr.query(obj, rules, boundary=boundary, memory=memory, keyblocks=keyblocks)
        obj = _apply(step, query, groups)
    if sizes and isinstance(obj, sidr.Hits):
        raise SidrValueError("--chunks needs a result on a grid, and this is a list; leave it out.")
    return rechunked(obj, sizes, budget_of(memory, None)) if sizes or not steps else obj


def _apply(step: Step, query: sidr.Query, nodes: Nodes) -> xr.Dataset | xr.DataTree | sidr.Hits:
    """Apply the ``--op`` operators of one step of a command to a query, and return the lazy result.

    ``nodes`` has the query's input Datasets by group path, in which any ``baseline`` is looked up.
    """
    if not (call := step.operators.get(ALONE)):
        return query.agg(**{k: (c.name, *c.args, c.options) for k, c in step.operators.items()})
    if "baseline" in call.options:
        region = parse_region(map(str, as_list(call.options["baseline"])), "baseline")
        call.options["baseline"] = baseline(region, [n for n in nodes.values() if n.data_vars])
    return call.to(getattr(query, call.name))


def _names_in_values(texts: Sequence[str]) -> set[str]:
    """Return the variable names that the values of an option such as ``--var`` may mean.

    A comma may part two names or belong to one, so both a whole value and its parts are included.
    """
    return {name.strip() for text in texts for name in (text, *text.split(","))}


def _cut_map(rule: object, nodes: Nodes, region: Region) -> object:
    """Apply the ``--sel`` selection ``region`` to a ``rule`` that is an array of group labels.

    Any other rule is returned as it is. ``nodes`` has the input's Datasets. Dimensions of length 1
    that only date the labels, such as a time, are dropped. ``query`` matches labels to the input by
    their coordinates, so only selections that leave no coordinate to match are made here.
    """
    if not isinstance(rule, xr.DataArray):
        return rule
    sizes = {dim: size for node in nodes.values() for dim, size in node.sizes.items()}
    coords = {name for node in nodes.values() for name in node.coords}
    times = directions(rule, rule.dims)[0]
    stamps = [d for d in rule.dims if rule.sizes[d] == 1 and (d in times or sizes.get(d) != 1)]
    labels = rule.squeeze(stamps, drop=True).to_dataset(name="<labels>")
    for name, ends in region.items():
        one_label = name in labels.coords and len(ends) == 1
        unlabelled = name in sizes and name not in coords and name not in labels.coords
        if one_label or (unlabelled and labels.sizes.get(name) == sizes[name]):
            labels = select(labels, {name: ends})
    return labels["<labels>"].rename(rule.name)


def _load_operands(call: Call, nodes: Nodes, region: Region) -> list[VariablePath]:
    """Replace variable names among an operator's arguments, as in ``weights=area``, by the arrays.

    The parsed ``--op`` in ``call`` is changed in place. The arrays come from the input's Datasets
    ``nodes``, cut to the ``--sel`` selection ``region``, and missing weights become 0. Return the
    group path and name of each.
    """
    operand = OPERATORS[call.name].operand if call.name in OPERATORS else None
    if operand == "other" and call.args and operand not in call.options:
        call.options["other"] = call.args.pop(0)
    keys = [key for key in call.options if key in (operand, "weights")]
    found = {key: one_variable(nodes, str(call.options[key]), key) for key in keys}
    for key, (path, name) in found.items():
        array = select(nodes[path], region)[name]
        # Cell areas are often missing over land, and a shell has no way to fill them.
        call.options[key] = array.fillna(0) if key == "weights" else array
    return list(found.values())


def _input(nodes: Nodes, wanted: list[VariablePath], region: Region) -> xr.Dataset | xr.DataTree:
    """Return the ``wanted`` variables, cut to the ``--sel`` selection ``region``, as one object.

    Their bounds and grid mappings come with them. ``nodes`` has a Dataset for each group of the
    file, and if there are several, the result is a DataTree.
    """
    chosen = {}
    for path, node in nodes.items():
        if names := [name for at, name in wanted if at == path]:
            chosen[path] = with_companions(select(node, region), names)
        elif not path or any(at.startswith(f"{path}/") for at, _ in wanted):
            chosen[path] = xr.Dataset(attrs=node.attrs)
    if len(nodes) == 1:
        return chosen[""]
    try:
        return xr.DataTree.from_dict({f"/{path}": node for path, node in chosen.items()})
    except ValueError as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise SidrValueError(
            f"the input's groups do not fit in one tree ({cause}); name one with --group."
        ) from error
