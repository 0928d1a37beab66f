"""Builds the lazy result that the options of ``run`` and ``explain`` describe.

The input is held as *nodes*: a Dataset for each group of the file, by its path. A *map* is an array
of labels to group by, such as the country of each cell.
"""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import xarray as xr

import dask_sidr as sidr
from dask_sidr import checks
from dask_sidr.api.limits import budget_of
from dask_sidr.api.rechunk import rechunked
from dask_sidr.cli import space
from dask_sidr.cli.expressions import derived, names_in
from dask_sidr.cli.regions import Region, baseline, check_names, parse_region, select
from dask_sidr.cli.sources import open_nodes
from dask_sidr.cli.syntax import THEN, Call, assignments, parse_call, parse_rules, parse_value
from dask_sidr.errors import SidrValueError
from dask_sidr.io.read.header import OpenRequest
from dask_sidr.io.trees import key_in, nodes_of
from dask_sidr.labels.directions import directions
from dask_sidr.operators.table import OPERATORS

OPERATOR_USAGE = {
    **{name: spec.usage for name, spec in OPERATORS.items() if spec.usage is not None},
    "agg": ":min,max",
}
_LINKS = ("bounds", "climatology", "grid_mapping")

Nodes = Mapping[str, xr.Dataset]
# A variable: the path of its node, and its name there.
VariablePath = tuple[str, Hashable]
# The operators of one query by the names of their results. One without a name has the key _ALONE.
Operators = dict[str, Call]
_ALONE = ""


class _Step(NamedTuple):
    """One query: its rules by name, its operators, and what makes its weights if it has any."""

    rules: dict
    operators: Operators
    weigher: space.Weigher | None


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
    """Open the sources, and return the lazy result of the queries that the options describe.

    The arguments are the command's options. In those from ``over`` to ``at``, the value `THEN`
    separates one query from the next, which takes the former's result as its input. With no query
    at all, the result is a copy of the input.
    """
    typed = over, by, ops, regrid, weights, at
    queries = zip(*map(_split_at_then, typed), strict=True)
    steps = [step for parts in queries if any(typed) for step in _parse_query(*parts)]
    sizes = parse_lengths(chunks, "--chunks")
    if any(_is_filter(step.operators) for step in steps[:-1]):
        raise SidrValueError(
            "--then cannot follow filter or events, which give a list; put that last."
        )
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
        nodes = {
            path: node.assign({name: derived(node, name, text)}) for path, node in nodes.items()
        }
    wanted = _chosen_variables(nodes, variables or list(formulas))
    check_names(region, nodes.values(), "--sel", "input")
    for rules, operators, _ in steps:
        operands = [at for call in operators.values() for at in _load_operands(call, nodes, region)]
        wanted = wanted if variables else [at for at in wanted if at not in operands] or wanted
        rules.update({name: _cut_map(rule, nodes, region) for name, rule in rules.items()})
        if formulas and not any(isinstance(rule, sidr.Rolling) for rule in rules.values()):
            # A sum of only missing values is then missing, and not 0.
            for call in operators.values():
                if call.name == "sum":
                    call.options.setdefault("min_count", 1)
    used = set(nodes) if len(nodes) == 1 else {path for path, _ in wanted}
    nodes = {
        path: select(node, region) if path in used else xr.Dataset(attrs=node.attrs)
        for path, node in nodes.items()
    }
    obj: Any = None
    for rules, operators, weigher in steps:
        if _is_filter(operators):
            if obj is not None:
                nodes = nodes_of(obj, inherit=True)
                wanted = _chosen_variables(nodes, ())
            path, variable = _only(wanted, operators[_ALONE].name, "--var")
            obj = nodes[path][variable]
        elif obj is None:
            obj = _input(nodes, wanted)
        _parse_baseline(operators, obj)
        if weigher and isinstance(obj, xr.DataTree):
            raise SidrValueError(
                "weights are made for the grid of one group; name it with --group."
            )
        if weigher:
            made = weigher(obj)
            rules[made] = made  # Weights have no name, so they are their own key.
        query = sidr.query(obj, rules, boundary=boundary, memory=memory, keyblocks=keyblocks)
        obj = _apply(operators, query)
    if sizes and isinstance(obj, sidr.Hits):
        raise SidrValueError("--chunks needs a result on a grid, and this is a list; leave it out.")
    if sizes or not steps:
        obj = obj if steps else _input(nodes, wanted)
        obj = rechunked(obj, sizes, budget_of(memory, None))
    return obj


def parse_lengths(texts: Sequence[str], option: str) -> dict[Hashable, object]:
    """Return the sizes by dimension that the values of an option, as ``time=-1,lat=20``, give."""
    parts = (part for text in texts for part in text.split(","))
    found = assignments(parts, option, "DIM=LENGTH")
    return {dim: parse_value(text) for dim, text in found.items()}


def _apply(operators: Operators, query: sidr.Query) -> xr.Dataset | xr.DataTree | sidr.Hits:
    """Return the result of the one unnamed operator on a query, or else ``agg`` of them all."""
    if call := operators.get(_ALONE):
        return call.to(getattr(query, call.name))
    return query.agg(**{label: (c.name, *c.args, c.options) for label, c in operators.items()})


def _names_in_values(texts: Sequence[str]) -> set[str]:
    """Return the names in an option's values. A comma may part two names, or belong to one."""
    return {name.strip() for text in texts for name in (text, *text.split(","))}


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
) -> list[_Step]:
    """Return the steps of one query, from its --over, --by, --op, --regrid, --weights and --at.

    The last three move the values by a weighted mean, before any groups are formed. If there are no
    groups, an operator takes the place of that mean.
    """
    if weigher := space.move(*moves):
        operators = _parse_operators(ops or ["mean"])
        if not (over or by or _is_filter(operators)):
            return [_Step({}, operators, weigher)]
        return [
            _Step({}, _parse_operators(["mean"]), weigher),
            *_parse_query(over, by, ops, [], [], []),
        ]
    if not ops:
        raise SidrValueError("each query, before and after any --then, needs an --op; add one.")
    rules, operators = parse_rules(over), _parse_operators(ops)
    for name, text in assignments(by, "--by", "NAME=FILE:VARIABLE").items():
        if name in rules:
            raise SidrValueError(f"--by and --over both name {name!r}; rename the map.")
        if not (shapes := space.polygons(name, text)):
            rules[name] = _label_map(text)
        elif weigher:
            raise SidrValueError("a query takes one file of polygons; leave out a --by.")
        else:
            weigher = shapes
    if not rules and not weigher and not _is_filter(operators):
        raise SidrValueError(f"--op {ops[0]} needs groups; add --over, as in --over time=MS.")
    return [_Step(rules, operators, weigher)]


def _is_filter(operators: Operators) -> bool:
    """Return whether a query's operator gives a list and not a grid, as ``filter`` does."""
    return _ALONE in operators and OPERATORS[operators[_ALONE].name].sparse


def _label_map(text: str) -> xr.DataArray:
    """Open the array of labels that ``FILE:VARIABLE`` names in a value of ``--by``."""
    source, _, variable = text.rpartition(":")
    # The last colon may be that of a drive, a scheme, a port or a password.
    misplaced = re.search(r"//|[\\@?]", variable) or re.fullmatch(r"\w+://[^/]*", source)
    if not source or not variable or misplaced:
        raise SidrValueError(f"--by takes NAME=FILE:VARIABLE, and {text!r} names no variable.")
    nodes = open_nodes([source], OpenRequest(), {variable.rpartition("/")[2]})
    path, name = _only(_named(nodes, variable, "--by"), "--by", "its path")
    return nodes[path][name]


def _cut_map(rule: object, nodes: Nodes, region: Region) -> object:
    """Cut a map as ``--sel`` cuts the input, and return any other rule as it is.

    Dimensions of length 1 that only date the map, such as a time, are dropped. ``query`` matches a
    map by its coordinates, so only selections that leave no coordinate to match are made here.
    """
    if not isinstance(rule, xr.DataArray):
        return rule
    sizes = {dim: size for node in nodes.values() for dim, size in node.sizes.items()}
    coords = {name for node in nodes.values() for name in node.coords}
    times = directions(rule, rule.dims)[0]
    stamps = [d for d in rule.dims if rule.sizes[d] == 1 and (d in times or sizes.get(d) != 1)]
    labels = rule.squeeze(stamps, drop=True).to_dataset(name="<labels>")
    for name, text in region.items():
        one_label = name in labels.coords and isinstance(text, str)
        unlabelled = name in sizes and name not in coords and name not in labels.coords
        if one_label or (unlabelled and labels.sizes.get(name) == sizes[name]):
            labels = select(labels, {name: text})
    return labels["<labels>"].rename(rule.name)


def _parse_baseline(operators: Operators, obj: xr.Dataset | xr.DataTree) -> None:
    """Replace the text of an operator's ``baseline=DIM=START..STOP`` by a mapping, in place."""
    options = operators[_ALONE].options if _ALONE in operators else {}
    if (typed := options.get("baseline")) is not None:
        region = parse_region(map(str, _as_list(typed)), "baseline")
        datasets = [node for node in nodes_of(obj, inherit=True).values() if node.data_vars]
        options["baseline"] = baseline(region, datasets)


def _load_operands(call: Call, nodes: Nodes, region: Region) -> list[VariablePath]:
    """Replace the names of an operator's further arrays, such as weights, by those variables.

    The call is changed in place. Return the variables' paths.
    """
    key = str(OPERATORS[call.name].operand) if call.name in OPERATORS else ""
    if key == "other" and call.args and key not in call.options:
        call.options[key] = call.args.pop(0)
    keys = [key, "weights"] if key == "other" else [key]
    return [_load_operand(call, each, nodes, region) for each in keys if each in call.options]


def _load_operand(call: Call, key: str, nodes: Nodes, region: Region) -> VariablePath:
    """Replace the name that a call gives as ``key`` by that variable, and return its path."""
    path, name = _only(_named(nodes, str(call.options[key]), key), call.name, f"{key}=")
    array = select(nodes[path], region)[name]
    # Cell areas are often missing over land, and a shell has no way to fill them.
    call.options[key] = array.fillna(0) if key == "weights" else array
    return path, name


def _input(nodes: Nodes, wanted: list[VariablePath]) -> xr.Dataset | xr.DataTree:
    """Return the wanted variables and their bounds as a Dataset, or a tree if there are groups."""
    chosen = {
        path: _with_companions(node, [name for at, name in wanted if at == path])
        for path, node in nodes.items()
        if not path or any(f"{at}/".startswith(f"{path}/") for at, _ in wanted)
    }
    if len(nodes) == 1:
        return chosen[""]
    try:
        return xr.DataTree.from_dict({f"/{path}": node for path, node in chosen.items()})
    except ValueError as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise SidrValueError(
            f"the input's groups do not fit in one tree ({cause}); name one with --group."
        ) from error


def _parse_operators(texts: Sequence[str]) -> Operators:
    """Parse the values of one query's ``--op``. Several are named by label or by operator."""
    operators: Operators = {}
    for label, call in map(_parse_labelled, texts):
        if len(texts) == 1 and not label:
            return _parts_of_agg(call) if call.name == "agg" else {_ALONE: call}
        label = label or call.name
        if label in operators:
            raise SidrValueError(
                f"two --op results would be named {label!r}; label them, as in p95=quantile:0.95."
            )
        operators[label] = call
    return operators


def _parse_labelled(text: str) -> tuple[str | None, Call]:
    """Parse ``[LABEL=]OPERATOR[:VALUES]`` into the label or None, and the operator's call."""
    match = re.fullmatch(r"\s*(\w+)\s*=(.*)", text, re.DOTALL)
    label, body = match.groups() if match else (None, text)
    call = parse_call(body, f"--op {text}")
    if label in OPERATOR_USAGE and call.name.lower() not in OPERATOR_USAGE:
        raise SidrValueError(f"{call.typed}: values follow a colon; write {label}:{body}.")
    call.name = checks.choice("--op", call.name.lower(), OPERATOR_USAGE)
    return label, call


def _parts_of_agg(call: Call) -> Operators:
    """Return the operators in ``agg:min,max`` or ``agg:low=min``, by their results' names."""
    specs = {str(name): name for arg in call.args for name in _as_list(arg)} | call.options
    if _ALONE in specs:
        raise SidrValueError(f"{call.typed} has an empty part; write agg:min,max.")
    parts = {label: _as_list(spec) for label, spec in specs.items()}
    return {label: Call(str(name), args, {}, call.typed) for label, (name, *args) in parts.items()}


def _as_list(value: object) -> list[object]:
    """Return a parsed value as it is if it is a list, and else as a list of one."""
    return value if isinstance(value, list) else [value]


def _chosen_variables(nodes: Nodes, typed: Sequence[str]) -> list[VariablePath]:
    """Return the variables that ``--var`` names, or by default all but bounds and grid mappings."""
    if not typed:
        wanted = [
            (path, name)
            for path, node in nodes.items()
            for companions in [_companions(node, list(node.variables))]
            for name in node.data_vars
            if name not in companions
        ]
        if not wanted:
            raise SidrValueError("the input has no variables; check SOURCE and --group.")
        return wanted
    names = {name for node in nodes.values() for name in node.variables}
    parts = [part for text in typed for part in ([text] if text in names else text.split(","))]
    return list(dict.fromkeys(at for part in parts for at in _named(nodes, part.strip(), "--var")))


def _named(nodes: Nodes, typed: str, option: str) -> list[VariablePath]:
    """Return the variables with the name ``typed`` in any node, or the one with that path.

    If there is none, raise an error that names ``option``.
    """
    wanted = [
        (path, name)
        for path, node in nodes.items()
        for name in (node.data_vars if option == "--var" else node.variables)
        if typed == name or typed.lstrip("/") == key_in(path, name)
    ]
    if not wanted:
        known = [key_in(path, name) for path, node in nodes.items() for name in node.data_vars]
        raise SidrValueError(
            f"{option} names the unknown variable {typed!r}{checks.suggestion(typed, known)}; "
            f"the input has {checks.listed(known)}."
        )
    return wanted


def _only(wanted: list[VariablePath], taker: str, option: str) -> VariablePath:
    """Return the only variable in ``wanted``, or raise an error that ``taker`` takes just one."""
    if len(wanted) > 1:
        keys = [key_in(*at) for at in wanted]
        raise SidrValueError(
            f"{taker} takes one variable; pass {option}, one of {checks.listed(keys)}."
        )
    return wanted[0]


def _companions(dataset: xr.Dataset, names: list[Hashable]) -> list[Hashable]:
    """Return the data variables that these variables name as their bounds or grid mappings."""
    links = " ".join(str(dataset[name].attrs.get(key, "")) for name in names for key in _LINKS)
    linked = set(links.replace(":", " ").split())
    return [name for name in dataset.data_vars if name in linked]


def _with_companions(dataset: xr.Dataset, names: list[Hashable]) -> xr.Dataset:
    """Return the named variables of a dataset, together with their bounds and grid mappings."""
    companions = _companions(dataset, list(dataset[names].variables))
    return dataset[list(dict.fromkeys(names + companions))]
