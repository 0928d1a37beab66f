"""Builds the lazy result that the options of ``run`` and ``explain`` describe."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import xarray as xr

import dask_sidr as sidr
from dask_sidr import checks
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
    **settings: Any,
) -> Any:
    """``THEN`` parts the values of each query from the next one's. ``settings`` go to ``query``."""
    steps = [_step(*parts) for parts in zip(*map(_parted, (over, by, ops)), strict=True)]
    if any(_is_sparse(operator) for _, operator in steps[:-1]):
        raise SidrValueError("--then cannot follow filter, which gives a list; put filter last.")
    region, formulas = parse_region(sel, "--sel"), assignments(exprs, "--expr", "NAME=EXPRESSION")
    keys = assignments(filter_by_keys, "--filter-by-keys", "KEY=VALUE")
    request = OpenRequest(
        group=(group or "").strip("/"),
        drop_variables=frozenset(_split(drop_variables)),
        decode_times=not no_decode_times,
        filter_by_keys={key: parse_value(text) for key, text in keys.items()},
        concat_dim=concat_dim or None,
        overlap=overlap,
    )
    needed = _split(variables).union(*map(names_in, formulas.values()))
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
    for number, (rules, operator) in enumerate(steps):
        operator, operands = _with_operands(operator, nodes, region)
        rules = {name: _fitted(rule, nodes, region) for name, rule in rules.items()}
        if formulas and not any(isinstance(rule, sidr.Rolling) for rule in rules.values()):
            operator = _without_empty_sums(operator)
        steps[number] = rules, operator
        wanted = wanted if variables else [at for at in wanted if at not in operands] or wanted
    used = set(nodes) if len(nodes) == 1 else {path for path, _ in wanted}
    nodes = {
        path: select(node, region) if path in used else xr.Dataset(attrs=node.attrs)
        for path, node in nodes.items()
    }
    obj: Any = None
    for rules, operator in steps:
        if _is_sparse(operator):
            if obj is not None:
                nodes = nodes_of(obj, inherit=True)
                wanted = _chosen_variables(nodes, ())
            path, variable = _only(wanted, operator.name, "--var")
            obj = nodes[path][variable]
        elif obj is None:
            obj = _input(nodes, wanted)
        if "baseline" in operator.options:
            operator = _with_baseline(operator, obj)
        obj = operator.to(getattr(sidr.query(obj, rules, **settings), operator.name))
    return obj


def _split(texts: Sequence[str]) -> set[str]:
    """Return the names in an option's values. A comma may part two names, or belong to one."""
    return {name.strip() for text in texts for name in (text, *text.split(","))}


def _parted(values: Sequence[str]) -> list[list[str]]:
    parts: list[list[str]] = [[]]
    for value in values:
        parts.append([]) if value == THEN else parts[-1].append(value)
    return parts


def _step(over: Sequence[str], by: Sequence[str], ops: Sequence[str]) -> tuple[dict, Call]:
    if not ops:
        raise SidrValueError("each query before and after --then needs its own --op; add one.")
    rules, operator = parse_rules(over), _operator(ops)
    for name, text in assignments(by, "--by", "NAME=FILE:VARIABLE").items():
        if name in rules:
            raise SidrValueError(f"--by and --over both name {name!r}; rename the map.")
        rules[name] = _label_map(text)
    if not rules and not _is_sparse(operator):
        raise SidrValueError(f"{operator.typed} needs groups; add --over, as in --over time=MS.")
    return rules, operator


def _is_sparse(operator: Call) -> bool:
    return operator.name in OPERATORS and OPERATORS[operator.name].sparse


def _label_map(text: str) -> xr.DataArray:
    source, _, variable = text.rpartition(":")
    # The last colon may be that of a drive, a scheme, a port or a password.
    misplaced = re.search(r"//|[\\@?]", variable) or re.fullmatch(r"\w+://[^/]*", source)
    if not source or not variable or misplaced:
        raise SidrValueError(f"--by takes NAME=FILE:VARIABLE, and {text!r} names no variable.")
    nodes = open_nodes([source], OpenRequest(), {variable.rpartition("/")[2]})
    path, name = _only(_named(nodes, variable, "--by"), "--by", "its path")
    return nodes[path][name]


def _fitted(rule: object, nodes: Nodes, region: Region) -> object:
    """Cut a map as ``--sel`` cuts the input, and drop its stamps, such as a time of length 1.

    The library matches a map by its coordinates, so only the cuts that leave none are made here.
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


def _without_empty_sums(operator: Call) -> Call:
    """Make the sum of only missing values missing, and not 0, unless ``min_count`` is given."""
    if operator.name == "sum":
        return replace(operator, options={"min_count": 1, **operator.options})
    if operator.name != "agg":
        return operator
    statistics = dict(operator.options)
    for label, spec in statistics.items():
        name, *args, options = spec if isinstance(spec, tuple) else (spec, {})
        if name == "sum":
            statistics[label] = (name, *args, {"min_count": 1, **options})
    return replace(operator, options=statistics)


def _with_baseline(operator: Call, obj: xr.Dataset | xr.DataTree) -> Call:
    """Turn ``baseline=DIM=START..STOP``, or several with commas between, into a mapping."""
    typed = operator.options["baseline"]
    region = parse_region(map(str, typed if isinstance(typed, list) else [typed]), "baseline")
    datasets = [node for node in nodes_of(obj, inherit=True).values() if node.data_vars]
    return replace(operator, options={**operator.options, "baseline": baseline(region, datasets)})


def _with_operands(operator: Call, nodes: Nodes, region: Any) -> tuple[Call, list[VariablePath]]:
    """With the input's variables in place of their names, and which those were."""
    used = []

    def resolved(name: str, args: Sequence[Any], options: dict[str, Any]) -> tuple[tuple, dict]:
        key = str(OPERATORS[name].operand) if name in OPERATORS else ""
        if key == "other" and args and key not in options:
            args, options = args[1:], {**options, key: args[0]}
        if key not in options:
            return tuple(args), options
        found = _named(nodes, str(options[key]), key)
        used.append(_only(found, name, f"{key}="))
        array = select(nodes[used[-1][0]], region)[used[-1][1]]
        # Cell areas are often missing over land, and a shell has no way to fill them.
        return tuple(args), {**options, key: array.fillna(0) if key == "weights" else array}

    if operator.name != "agg":
        args, options = resolved(operator.name, operator.args, operator.options)
        return replace(operator, args=args, options=options), used
    statistics = dict(operator.options)
    for label, spec in statistics.items():
        if isinstance(spec, tuple):
            args, options = resolved(spec[0], spec[1:-1], spec[-1])
            statistics[label] = (spec[0], *args, options)
    return replace(operator, options=statistics), used


def _input(nodes: Nodes, wanted: list[VariablePath]) -> xr.Dataset | xr.DataTree:
    """The chosen variables, in a tree if the input is one."""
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


def _operator(texts: Sequence[str]) -> Call:
    """One operator, or ``agg`` of several."""
    labelled = [_labelled(text) for text in texts]
    if len(labelled) == 1 and labelled[0][0] is None:
        call = labelled[0][1]
        return _inline_agg(call) if call.name == "agg" else call
    statistics: dict[str, Any] = {}
    for label, call in labelled:
        label = label or call.name
        if label in statistics:
            raise SidrValueError(
                f"two --op results would be named {label!r}; label them, as in p95=quantile:0.95."
            )
        statistics[label] = (call.name, *call.args, call.options)
    return Call("agg", (), statistics, "--op")


def _labelled(text: str) -> tuple[str | None, Call]:
    match = re.fullmatch(r"\s*(\w+)\s*=(.*)", text, re.DOTALL)
    label, body = match.groups() if match else (None, text)
    call = parse_call(body, f"--op {text}")
    if label in OPERATOR_USAGE and call.name.lower() not in OPERATOR_USAGE:
        raise SidrValueError(f"{call.typed}: values follow a colon; write {label}:{body}.")
    return label, replace(call, name=checks.choice("--op", call.name.lower(), OPERATOR_USAGE))


def _inline_agg(call: Call) -> Call:
    """``agg:min,max`` names each result after its operator."""
    names = [name for arg in call.args for name in (arg if isinstance(arg, list) else [arg])]
    return replace(call, args=(), options={**{str(name): name for name in names}, **call.options})


def _chosen_variables(nodes: Nodes, typed: Sequence[str]) -> list[VariablePath]:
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
    """The variables of this name in any node, or the one at this path."""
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
    if len(wanted) > 1:
        keys = [key_in(*at) for at in wanted]
        raise SidrValueError(
            f"{taker} takes one variable; pass {option}, one of {checks.listed(keys)}."
        )
    return wanted[0]


def _companions(dataset: xr.Dataset, names: list[Hashable]) -> list[Hashable]:
    """The bounds and grid mappings that these variables name."""
    links = " ".join(str(dataset[name].attrs.get(key, "")) for name in names for key in _LINKS)
    linked = set(links.replace(":", " ").split())
    return [name for name in dataset.data_vars if name in linked]


def _with_companions(dataset: xr.Dataset, names: list[Hashable]) -> xr.Dataset:
    companions = _companions(dataset, list(dataset[names].variables))
    return dataset[list(dict.fromkeys(names + companions))]
