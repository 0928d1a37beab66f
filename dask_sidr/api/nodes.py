"""Resolves a query's rules into groups, for a DataArray, a Dataset or each node of a DataTree."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import xarray as xr
from xarray.groupers import SeasonGrouper

from dask_sidr import checks
from dask_sidr.api.bounds import with_intervals
from dask_sidr.errors import SidrError, SidrValueError
from dask_sidr.inspection import Labelled, named_variables
from dask_sidr.labels.results import NodeQuery
from dask_sidr.labels.variables import as_it_is_now, is_text
from dask_sidr.planner.budget import Budget
from dask_sidr.rules.groupings import check_names, replaced_dims, resolve, swapped
from dask_sidr.rules.intervals import at_middles
from dask_sidr.rules.maps import by_dimension, is_map, mapped_dims
from dask_sidr.rules.rule import touching

Rules = Mapping[Hashable, object]


def node_query(obj: Labelled, rules: Rules, boundary: str, budget: Budget) -> NodeQuery:
    """Check the rules against a DataArray or Dataset, and return it with its groups."""
    checks.no_query_planning(*([obj.variable] if isinstance(obj, xr.DataArray) else []))
    obj, rules = _with_maps(obj, rules)
    check_names([obj], rules)
    swaps = replaced_dims(obj, rules)
    given = as_it_is_now(obj, {*rules, *swaps})
    obj = with_intervals(swapped(given, swaps), rules)
    groupings = {dim: resolve(obj, dim, rule, boundary) for dim, rule in rules.items()}
    if isinstance(obj, xr.DataArray):
        checks.unwrapped("the array" if obj.name is None else repr(obj.name), obj.variable)
    for name, variable in named_variables(obj).items():
        if touching(variable, groupings):
            checks.unwrapped(repr(name), variable)
    return NodeQuery(obj, groupings, budget, given, swaps)


def _with_maps(obj: Labelled, rules: Rules) -> tuple[Labelled, Rules]:
    """Rekey each rule that is an array of labels, or an xarray grouper, by its dimensions.

    Return the object and the new rules. Seasons are assigned by the middle of the time bounds, as
    for any calendar rule.
    """
    found = dict(rules)
    for dim, rule in rules.items():
        if isinstance(rule, SeasonGrouper) and dim in obj.sizes:
            dated = at_middles(with_intervals(obj, {dim: rule}), dim)
            _, seasons = by_dimension(dated, {dim: rule})
            found |= seasons
    return by_dimension(obj, found)


@dataclass(frozen=True, eq=False)
class TreeQuery:
    """A DataTree, with a `NodeQuery` for each path whose own variables have a queried dimension."""

    given: xr.DataTree
    nodes: Mapping[str, NodeQuery]

    @classmethod
    def of(cls, tree: xr.DataTree, rules: Rules, boundary: str, budget: Budget) -> Self:
        """Resolve the rules for each node of a tree. A node gets those whose dimensions it has."""
        datasets = {path: _inherited(node, rules) for path, node in tree.subtree_with_keys}
        check_names(list(datasets.values()), [name for name in rules if not is_map(rules[name])])
        for name, rule in rules.items():
            if is_map(rule) and not any(mapped_dims(ds, name, rule) for ds in datasets.values()):
                raise SidrValueError(
                    f"no node has all that the groups of {name!r} need; give labels on the grid "
                    "of some node, or name one of its variables"
                )
        nodes = {}
        for path, node in tree.subtree_with_keys:
            ds = datasets[path]
            own = ds.sizes if node is tree else node.to_dataset(inherit=False).sizes
            dims = {name: _dims_of(ds, name, rule) for name, rule in rules.items()}
            known = {name: rule for name, rule in rules.items() if dims[name]}
            if any(dim in own for name in known for dim in dims[name]):
                with _errors_name_node(node.path):
                    nodes[path] = _without_lone_text(node_query(ds, known, boundary, budget))
        return cls(tree.copy(deep=False), nodes)

    def mapped(self, operate: Callable[[NodeQuery], Labelled]) -> xr.DataTree:
        """Return a tree with ``operate`` of each queried node, and the other nodes as they are."""
        results: dict[str, xr.Dataset] = {}
        for path, node in self.given.subtree_with_keys:
            if path not in self.nodes:
                results[path] = node.to_dataset(inherit=node is self.given)
                continue
            with _errors_name_node(node.path):
                result = operate(self.nodes[path])
            assert isinstance(result, xr.Dataset)
            # The index that a coordinate replaced stays with the ancestor that owns it.
            own = node.to_dataset(inherit=node is self.given).coords
            lent = [dim for dim in self.nodes[path].swaps if dim not in own]
            results[path] = result.drop_vars(lent, errors="ignore")
        try:
            return xr.DataTree.from_dict(results, name=self.given.name)
        except (ValueError, KeyError) as error:
            cause = str(error).partition("\n")[0].rstrip(":")
            raise SidrValueError(
                f"the nodes' results do not fit in one tree ({cause}); query each node's "
                "to_dataset() by itself"
            ) from error


def _dims_of(ds: xr.Dataset, name: Hashable, rule: object) -> tuple[Hashable, ...]:
    """Return the dimensions of a node's Dataset that the rule for ``name`` would group.

    There are none if the node lacks that name, or has it as a scalar coordinate.
    """
    if is_map(rule):
        return mapped_dims(ds, name, rule)
    return ds[name].dims if name in {*ds.sizes, *ds.coords} else ()


def _inherited(node: xr.DataTree, rules: Rules) -> xr.Dataset:
    """Return a node's Dataset, with any coordinates of its ancestors that the rules name.

    xarray itself hands down only the coordinates that are indexes.
    """
    ds = node.to_dataset()
    for parent in node.parents:
        for name in rules:
            if name in parent.coords and name not in ds.variables:
                coordinate = parent.variables[name]
                if coordinate.ndim == 1 and coordinate.dims[0] in ds.sizes:
                    ds = ds.assign_coords({name: coordinate})
    return ds


def _without_lone_text(node: NodeQuery) -> NodeQuery:
    """Drop a node's queried variables, with a warning, if all of them hold strings.

    Such a node would otherwise raise an error, and so stop the query of the whole tree.
    """
    if not node.inputs or not all(map(is_text, node.inputs.values())):
        return node
    names = checks.listed(node.inputs)
    checks.warn(f"dropped from the result: {names}, since strings have no statistics")
    return replace(node, obj=node.obj.drop_vars(list(node.inputs)))


@contextmanager
def _errors_name_node(path: str) -> Iterator[None]:
    """Put a node's path in front of the message of any SidrError raised in the block."""
    try:
        yield
    except SidrError as error:
        error.args = (f"in the node {path!r}: {error}",)
        raise
