"""Treats a Dataset as a DataTree of one node, so that jobs and outputs serve both alike."""

from collections.abc import Callable, Hashable
from typing import Any

import xarray as xr

Tree = xr.Dataset | xr.DataTree


def nodes_of(tree: Tree, inherit: bool = False) -> dict[str, xr.Dataset]:
    """The nodes by path, parents first; the root's is empty. They share the tree's variables."""
    if isinstance(tree, xr.Dataset):
        return {"": tree}
    return {
        "" if node is tree else path: node.to_dataset(inherit=inherit or node is tree)
        for path, node in tree.subtree_with_keys
    }


def key_in(path: str, name: Hashable) -> Hashable:
    """What a node's variable is called in the whole tree."""
    return f"{path}/{name}" if path else name


def variables_of(tree: Tree) -> dict[Hashable, xr.Variable]:
    """The variables of all nodes, by key."""
    return {
        key_in(path, name): variable
        for path, node in nodes_of(tree).items()
        for name, variable in node.variables.items()
    }


def map_nodes(change: Callable[[xr.Dataset], xr.Dataset], tree: Tree) -> Any:
    """A tree of the same kind, made of each node as ``change`` returns it."""
    if isinstance(tree, xr.Dataset):
        return change(tree)
    nodes = {f"/{path}": change(node) for path, node in nodes_of(tree).items()}
    return xr.DataTree.from_dict(nodes, name=tree.name)
