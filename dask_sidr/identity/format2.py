"""The fingerprint that checkpoint format 2 gave a filter, so that such a store still resumes.

Other stores of that format are compared by their lineage, but a filter's had no digests. Users'
stores hold the result of this module, so it must never change.
"""

from collections.abc import Mapping

import xarray as xr

from dask_sidr.expression.nodes import Node
from dask_sidr.expression.sources import AnySource, DaskChunks
from dask_sidr.identity.derivation import Derivation
from dask_sidr.io.fingerprint import fingerprint

# Format 2 was written before coordinates had these attributes.
_NEWER_ATTRIBUTES = ("cycle_calendar", "cycle_leap", "stamp_position")


def by_name(dask_name: str) -> dict[str, object]:
    """Return what format 2 hashed for a Dask array that holds its values in its graph."""
    return {"dask": dask_name, "files": [], "code": []}


def filter_fingerprint(hits: Mapping[str, Derivation], coordinates: xr.Dataset) -> str:
    """Return the fingerprint of a filter's store, given the coordinates of its input."""
    variables = {
        str(name): {
            "dims": variable.dims,
            "attrs": {k: v for k, v in variable.attrs.items() if k not in _NEWER_ATTRIBUTES},
            "shape": variable.shape,
            "values": [values, getattr(next(iter(values.flat), None), "calendar", None)],
        }
        for name, variable in coordinates.variables.items()
        for values in [variable.values]
    }
    header = {"": {"attrs": coordinates.attrs, "variables": variables}}
    return fingerprint(_plain({"values": hits, "header": header}))


def _plain(part: object) -> object:
    """Return plain data, with derivations described and the keys of mappings sorted."""
    if isinstance(part, Derivation):
        return _plain(_described(part))
    if isinstance(part, Mapping):
        return {str(key): _plain(part[key]) for key in sorted(part, key=str)}
    return [_plain(item) for item in part] if isinstance(part, list | tuple) else part


def _described(each: Derivation) -> object:
    """Return a derivation's input, groups and operator, as format 2 described them."""

    def of_source(source: AnySource) -> object:
        """Describe a stored or loaded array, or give a Dask array's derivation or name."""
        if isinstance(source, DaskChunks):
            return each.behind.get(source.token) or by_name(source.token)
        return source.description()

    def of_tree(tree: Node) -> object:
        """Describe an expression tree and the arrays that it reads."""
        return tree.description(of_source)

    values = each.lookup or of_tree(each.trees[0])
    if each.operator is None:
        return values
    groups = [rule and rule.description() for rule in each.rules]
    query = {"input": values, "groups": groups, "dropped": each.drop, "operator": each.operator}
    return query | ({"weights": of_tree(each.trees[1])} if each.trees[1:] else {})
