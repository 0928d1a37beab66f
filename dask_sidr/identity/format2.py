"""The fingerprint that checkpoint format 2 gave a filter, so that such a store still resumes.

Other stores of that format are compared by their lineage, but a filter's had no digests. Users'
stores hold the result of this module, so it must never change.
"""

from collections.abc import Mapping

import xarray as xr
from toolz import valmap

from dask_sidr.expression.sources import AnySource, DaskChunks
from dask_sidr.identity.derivation import Derivation
from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.io.write.provenance import loaded_values, with_sorted_keys

# Format 2 was written before coordinates had these attributes.
_NEWER_ATTRIBUTES = ("cycle_calendar", "cycle_leap", "stamp_position")


def by_name(dask_name: str) -> dict[str, object]:
    """Return the data that the old checkpoint format 2 hashed for an in-memory Dask array.

    The array is identified by its Dask name alone.
    """
    return {"dask": dask_name, "files": [], "code": []}


def filter_fingerprint(hits: Mapping[str, Derivation], coordinates: xr.Dataset) -> str:
    """Return the hash by which the old checkpoint format 2 identified a filter's Zarr output.

    ``hits`` maps the variable's name to the record of how the filter computes it. ``coordinates``
    are those of the filter's input.
    """
    variables = {
        name: {
            "dims": variable.dims,
            "attrs": {k: v for k, v in variable.attrs.items() if k not in _NEWER_ATTRIBUTES},
            "shape": variable.shape,
            "values": loaded_values(variable),
        }
        for name, variable in coordinates.variables.items()
    }
    header = {"": {"attrs": coordinates.attrs, "variables": variables}}
    return fingerprint(with_sorted_keys({"values": valmap(_described, hits), "header": header}))


def _described(part: object) -> object:
    """Return a query's input, groups and operator as the data that checkpoint format 2 hashed.

    ``part`` is the query's `Derivation`. Anything else is returned unchanged.
    """
    if not isinstance(part, Derivation):
        return part

    def of_source(source: AnySource) -> object:
        """Return plain data that identifies one input array of a query, for hashing.

        A Dask array is described by how it was computed or, if that is unknown, by its name.
        """
        if isinstance(source, DaskChunks):
            return _described(part.behind.get(source.token) or by_name(source.token))
        return source.description()

    values = _described(part.lookup or part.trees[0].description(of_source))
    if part.operator is None:
        return values
    query = {
        "input": values,
        "groups": [rule and rule.description() for rule in part.rules],
        "dropped": part.drop,
        "operator": valmap(_described, part.operator),
    }
    return query | ({"weights": part.trees[1].description(of_source)} if part.trees[1:] else {})
