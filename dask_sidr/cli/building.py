"""Builds the lazy result that the options of ``run`` and ``explain`` describe."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import xarray as xr

import dask_sidr as sidr
from dask_sidr import checks
from dask_sidr.cli.regions import check_names, parse_region, select
from dask_sidr.cli.sources import open_nodes
from dask_sidr.cli.syntax import Call, parse_call, parse_rules
from dask_sidr.errors import SidrValueError
from dask_sidr.io.trees import key_in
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
    variables: Sequence[str],
    sel: Sequence[str],
    over: Sequence[str],
    ops: Sequence[str],
    **settings: Any,
) -> Any:
    """``settings`` go to ``query`` as they are."""
    rules, operator = parse_rules(over), _operator(ops)
    sparse = operator.name in OPERATORS and OPERATORS[operator.name].sparse
    if not rules and not sparse:
        raise SidrValueError(f"{operator.typed} needs groups; add --over, as in --over time=MS.")
    region = parse_region(sel, "--sel")
    nodes = open_nodes(sources, group, concat_dim=concat_dim, overlap=overlap)
    wanted = _chosen_variables(nodes, variables)
    check_names(region, nodes.values(), "--sel", "input")
    if "weights" in operator.options:
        found = _named(nodes, str(operator.options["weights"]), "weights")
        path, name = _only(found, "a weighted operator", "weights=")
        # Cell areas are often missing over land, and a shell has no way to fill them.
        filled = select(nodes[path], region)[name].fillna(0)
        operator = replace(operator, options={**operator.options, "weights": filled})
        wanted = wanted if variables else [at for at in wanted if at != (path, name)]
    used = set(nodes) if len(nodes) == 1 else {path for path, _ in wanted}
    nodes = {
        path: select(node, region) if path in used else xr.Dataset(attrs=node.attrs)
        for path, node in nodes.items()
    }
    if sparse:
        path, name = _only(wanted, operator.name, "--var")
        obj: Any = nodes[path][name]
    else:
        obj = _input(nodes, wanted)
    return operator.to(getattr(sidr.query(obj, rules, **settings), operator.name))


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
