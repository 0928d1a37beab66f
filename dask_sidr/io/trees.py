"""Treats a Dataset as a DataTree of one node, so that jobs and outputs serve both alike."""

from collections.abc import Callable, Hashable
from typing import Any

import xarray as xr

Tree = xr.Dataset | xr.DataTree


def nodes_of(tree: Tree, inherit: bool = False) -> dict[str, xr.Dataset]:
    """Return the groups of a tree as Datasets by path, parents first. The root's path is empty.

    The Datasets share the tree's variables. With ``inherit`` they have their parents' coordinates.
    """
    if isinstance(tree, xr.Dataset):
        return {"": tree}
    return {
        "" if node is tree else path: node.to_dataset(inherit=inherit or node is tree)
        for path, node in tree.subtree_with_keys
    }


def key_in(path: str, name: Hashable) -> Hashable:
    """Return the path in the whole tree of the variable ``name`` in the group at ``path``."""
    return f"{path}/{name}" if path else name


def variables_of(tree: Tree) -> dict[Hashable, xr.Variable]:
    """Return the variables of all groups of a Dataset or DataTree, by their paths."""
    return {
        key_in(path, name): variable
        for path, node in nodes_of(tree).items()
        for name, variable in node.variables.items()
    }


def map_nodes(change: Callable[[xr.Dataset], xr.Dataset], tree: Tree) -> Any:
    """Apply ``change`` to a Dataset, or to each group of a DataTree, and return the same kind."""
    if isinstance(tree, xr.Dataset):
        return change(tree)
    nodes = {f"/{path}": change(node) for path, node in nodes_of(tree).items()}
    return xr.DataTree.from_dict(nodes, name=tree.name)
