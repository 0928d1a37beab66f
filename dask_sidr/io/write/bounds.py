"""Gives an output the CF bounds of its calendar bins and cycles, where the result has none.

They follow from the query, so they are no part of a store's identity.
"""

import itertools
from collections.abc import Collection, Hashable

import xarray as xr

from dask_sidr.inspection import BOUNDS_KEYS, bounds_links
from dask_sidr.io.trees import Tree, key_in, map_nodes, nodes_of, variables_of

PERIODS = "periods"
"""The key under which a coordinate's encoding has the ``rules.periods.Periods`` of its labels."""


def with_bounds(node: xr.Dataset) -> xr.Dataset:
    """Return a Dataset with CF bounds added to each coordinate of calendar periods that has none.

    The periods, such as months, come from the coordinate's encoding. The labels of a cycle, such as
    the month of the year, are not dates, so the Dataset also gets the time coordinate that CF links
    climatological bounds to. All are added as coordinates, so that xarray still finds the same data
    variables.
    """
    for dim, index in node.indexes.items():
        labels = node.variables[dim].copy(deep=False)
        periods = labels.encoding.get(PERIODS)
        has_own = any(name in node.variables for name in bounds_links(labels))
        if periods is None or has_own or (edges := periods.of(index)) is None:
            continue
        owner, link, name = dim, "bounds", f"{dim}_bnds"
        if periods.recurring:
            owner, link, name = "climatology_time", "climatology", "climatology_bounds"
            labels = xr.Variable([dim], edges[:, 0], {"standard_name": "time"})
        vertices = "bnds" if node.sizes.get("bnds", 2) == 2 else f"{name}_vertices"
        if ({name, owner} - {dim}).isdisjoint({*node.variables, *node.sizes}):
            labels.attrs[link] = name
            labels.encoding.pop(link, None)
            node = node.assign_coords({owner: labels, name: ((dim, vertices), edges)})
    return node


def added_bounds(result: Tree) -> frozenset[Hashable]:
    """Return the paths of the CF bounds, and their time coordinates, that writing adds to a result.

    These are the variables that `with_bounds` adds to each node of the Dataset or DataTree.
    """
    return frozenset(variables_of(map_nodes(with_bounds, result)).keys() - variables_of(result))


def drop_bounds(tree: Tree, added: Collection[Hashable]) -> None:
    """Remove the coordinates at the paths ``added`` from a Dataset or DataTree, in place.

    The ``bounds`` and ``climatology`` attributes that name them are removed too.
    """
    for path, node in nodes_of(tree).items():
        names = [name for name in node.coords if key_in(path, name) in added]
        for variable, key in itertools.product(node.variables.values(), BOUNDS_KEYS):
            if str(variable.attrs.get(key)) in names:
                del variable.attrs[key]
        for name in names:
            del (tree[path] if path else tree).coords[name]
