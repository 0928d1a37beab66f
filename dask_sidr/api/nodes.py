"""Resolves a query's rules into groups, for a DataArray, a Dataset or each node of a DataTree."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import xarray as xr

from dask_sidr import checks
from dask_sidr.api.bounds import note_intervals
from dask_sidr.errors import SidrError, SidrValueError
from dask_sidr.inspection import Labelled, named_variables
from dask_sidr.labels.node import NodeQuery
from dask_sidr.labels.variables import as_it_is_now, is_text
from dask_sidr.planner.budget import Budget
from dask_sidr.rules.groupings import Rules, dims_of, nothing_to_group, resolve, rule_names, swapped
from dask_sidr.rules.maps import is_map, map_groupings


def node_query(
    obj: Labelled, rules: Rules, boundary: str, budget: Budget, path: str = ""
) -> NodeQuery:
    """Divide a DataArray or Dataset into groups by the user's ``rules``, and return it with them.

    Raise if a rule does not fit. ``boundary`` says what to do with tiles that cross an end,
    ``budget`` has the limits to plan within, and ``path`` is the object's place in a DataTree, if
    it is a node of one.
    """
    names = rule_names(obj, rules)
    if isinstance(obj, xr.DataArray):
        checks.unwrapped("the array" if obj.name is None else repr(obj.name), obj.variable)
    held = named_variables(obj)
    for name in (name for name in held if names.keys() & held[name].dims):
        checks.unwrapped(repr(name), held[name])
    maps = {name: rule for name, rule in rules.items() if is_map(rule)}
    swaps = {dim: name for dim, name in names.items() if name != dim and name not in maps}
    given = as_it_is_now(obj, names)
    obj = swapped(given, swaps)
    for dim, name in names.items():
        note_intervals(obj, swaps.get(dim, dim), rules[name])
    groupings = {dim: resolve(obj, dim, rules[dim], boundary) for dim in rules if dim not in maps}
    used = []
    for name, rule in maps.items():
        dims = dims_of(obj, name, rule)
        groupings |= map_groupings(obj, name, rule, dims)
        # A variable that served as a map gives its name to a dimension of the result.
        if name in held and name not in obj.sizes and set(held[name].dims) == set(dims):
            used.append(name)
    return NodeQuery(obj.drop_vars(used), groupings, budget, given.drop_vars(used), swaps, path)


def tree_queries(
    tree: xr.DataTree, rules: Rules, boundary: str, budget: Budget
) -> dict[str, NodeQuery]:
    """Divide the nodes of a DataTree into groups, and return each node's query by its path.

    A node gets the rules whose dimensions it has, and is left out if none of its own variables has
    such a dimension. Raise if a rule fits no node.
    """
    datasets = {path: _inherited(node, rules) for path, node in tree.subtree_with_keys}
    for name, rule in rules.items():
        if not any(dims_of(ds, name, rule) for ds in datasets.values()):
            raise nothing_to_group(list(datasets.values()), name, rule)
    queries = {}
    for path, node in tree.subtree_with_keys:
        ds, own = datasets[path], node.to_dataset(inherit=node is tree).sizes
        known = {name: rule for name, rule in rules.items() if dims_of(ds, name, rule)}
        if any(own.keys() & dims_of(ds, name, rule) for name, rule in known.items()):
            with _errors_name_node(node.path):
                queries[path] = _without_lone_text(node_query(ds, known, boundary, budget, path))
    return queries


def tree_result(
    tree: xr.DataTree, queries: Mapping[str, NodeQuery], operate: Callable[[NodeQuery], Labelled]
) -> xr.DataTree:
    """Return a tree with ``operate`` of each node's query, and the other nodes as they are."""
    results = {}
    for path, node in tree.subtree_with_keys:
        results[path] = node.to_dataset(inherit=node is tree)
        if path in queries:
            # The index that a coordinate replaced stays with the ancestor that owns it.
            lent = queries[path].swaps.keys() - results[path].coords.keys()
            with _errors_name_node(node.path):
                results[path] = cast(xr.Dataset, operate(queries[path])).drop_vars(
                    lent, errors="ignore"
                )
    try:
        return xr.DataTree.from_dict(results, name=tree.name)
    except (ValueError, KeyError) as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise SidrValueError(
            f"the nodes' results do not fit in one tree ({cause}); query each node's "
            "to_dataset() by itself"
        ) from error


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
    """Return a DataTree node's query without its queried variables, if all of them hold strings.

    A warning says so. Such a node would otherwise raise an error, and so stop the query of the
    whole tree.
    """
    if not node.inputs or not all(map(is_text, node.inputs.values())):
        return node
    names = checks.listed(node.inputs)
    checks.warn(f"dropped from the result: {names}, since strings have no statistics")
    return replace(node, obj=node.obj.drop_vars(list(node.inputs)))


@contextmanager
def _errors_name_node(path: str) -> Iterator[None]:
    """Put a DataTree node's path before the message of any SidrError raised in the with block."""
    try:
        yield
    except SidrError as error:
        error.args = (f"in the node {path!r}: {error}",)
        raise
