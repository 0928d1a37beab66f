"""Builds the lazy result that the options of ``run`` and ``explain`` describe."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import xarray as xr

import dask_sidr as sidr
from dask_sidr.api import checks
from dask_sidr.cli.regions import select
from dask_sidr.cli.syntax import Call, parse_call, parse_rules
from dask_sidr.errors import SidrValueError

OPERATORS = (
    *("count", "sum", "mean", "min", "max", "ptp", "var", "std", "median", "quantile"),
    *("histogram", "sort", "anomaly", "filter", "agg"),
)
_LINKS = ("bounds", "climatology", "grid_mapping")


def build(
    sources: Sequence[str],
    *,
    group: str | None,
    variables: Sequence[str],
    sel: Sequence[str],
    over: Sequence[str],
    ops: Sequence[str],
    **settings: Any,
) -> Any:
    """``settings`` go to ``query`` as they are."""
    rules, operator = parse_rules(over), _operator(ops)
    if not rules and operator.name != "filter":
        raise SidrValueError(f"{operator.typed} needs groups; add --over, as in --over time=MS.")
    whole = select(sidr.open(sources[0] if len(sources) == 1 else list(sources), group=group), sel)
    names = _names(whole, variables)
    if "weights" in operator.options:
        weights = _variable(whole, str(operator.options["weights"]), "weights")
        # Cell areas are often missing over land, and a shell has no way to fill them.
        filled = whole[weights].fillna(0)
        operator = replace(operator, options={**operator.options, "weights": filled})
        names = names if variables else [name for name in names if name != weights]
    obj: Any = whole[_only(names)] if operator.name == "filter" else _with_companions(whole, names)
    return operator.to(getattr(sidr.query(obj, rules, **settings), operator.name))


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
    if label in OPERATORS and call.name.lower() not in OPERATORS:
        raise SidrValueError(f"{call.typed}: values follow a colon; write {label}:{body}.")
    return label, replace(call, name=checks.choice("--op", call.name.lower(), OPERATORS))


def _inline_agg(call: Call) -> Call:
    """``agg:min,max`` names each result after its operator."""
    names = [name for arg in call.args for name in (arg if isinstance(arg, list) else [arg])]
    return replace(call, args=(), options={**{str(name): name for name in names}, **call.options})


def _names(dataset: xr.Dataset, typed: Sequence[str]) -> list[Hashable]:
    if not typed:
        companions = _companions(dataset, list(dataset.variables))
        if not (names := [name for name in dataset.data_vars if name not in companions]):
            raise SidrValueError("the input has no variables; name an HDF5 group with --group.")
        return names
    parts = [part for text in typed for part in ([text] if text in dataset else text.split(","))]
    return list(dict.fromkeys(_variable(dataset, part.strip(), "--var") for part in parts))


def _variable(dataset: xr.Dataset, name: str, option: str) -> str:
    if name not in (dataset.data_vars if option == "--var" else dataset.variables):
        raise SidrValueError(
            f"{option} names the unknown variable {name!r}"
            f"{checks.suggestion(name, dataset.data_vars)}; "
            f"the input has {checks.listed(dataset.data_vars)}."
        )
    return name


def _only(names: list[Hashable]) -> Hashable:
    if len(names) > 1:
        raise SidrValueError(
            f"filter takes one variable; pass --var, one of {checks.listed(names)}."
        )
    return names[0]


def _companions(dataset: xr.Dataset, names: list[Hashable]) -> list[Hashable]:
    """The bounds and grid mappings that these variables name."""
    links = " ".join(str(dataset[name].attrs.get(key, "")) for name in names for key in _LINKS)
    linked = set(links.replace(":", " ").split())
    return [name for name in dataset.data_vars if name in linked]


def _with_companions(dataset: xr.Dataset, names: list[Hashable]) -> xr.Dataset:
    companions = _companions(dataset, list(dataset[names].variables))
    return dataset[list(dict.fromkeys(names + companions))]
