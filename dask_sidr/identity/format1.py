"""The identity of a result in checkpoint format 1, kept so that stores of that format resume.

It hashes the result's attributes and labels as the release of that format made them. Today's are
more exact, so each result notes both, and ``identify`` undoes the difference. Nothing here may
change what it gives.
"""

import json
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import dask.array as da
import numcodecs
import numpy as np
import xarray as xr
from dask.tokenize import tokenize

from dask_sidr.identity.contents import layers_behind
from dask_sidr.identity.marks import mark, mark_of
from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.io.read.source import Source
from dask_sidr.io.read.stored import StoredSource
from dask_sidr.io.recognise.lazy import SourceLayer
from dask_sidr.io.write.output_path import OutputPath

Attrs = Mapping[Any, Any]
Labelled = xr.DataArray | xr.Dataset
Change = tuple[Attrs, Attrs]
"""Some attributes as they were then, and as they are now."""

_LINKS = ("bounds", "climatology")
_SEAM_LABELS = 2
_METHODS = {
    "min": "minimum",
    "max": "maximum",
    "ptp": "range",
    "var": "variance",
    "std": "standard_deviation",
}


def identity_of(origin: Source | da.Array) -> str:
    """That of the query which made an array, or of stored data. Any other has its Dask name."""
    if isinstance(origin, StoredSource):
        return origin.format1_digest(thorough=True)
    if isinstance(origin, Source):
        return origin.token
    layer = origin.dask.layers.get(origin.name)
    if isinstance(layer, SourceLayer):
        return f"open-{layer.source.format1_digest(thorough=False)}"
    return mark_of(layer, "identity") or origin.name


def query_identity(input: str, rules: tuple, operator: dict[str, Any], weights: str | None) -> str:
    name, operation = operator["name"], list[Any]()
    if name == "filter":
        operation = [[name, operator["above"], operator["below"]]]
    elif (name in ("anomaly", "stretch") and len(operator) > 1) or name == "expand":
        return ""  # That release had no such query.
    elif name in ("anomaly", "stretch"):
        operation = [name]
    else:
        code = {key: tokenize(operator[key]) for key in ("func", "mergeable") if key in operator}
        operation = [operator | code, weights]
    return fingerprint(input, rules, operation)


def note_attributes(
    source: Labelled,
    result: Labelled,
    made: Mapping[Hashable, tuple[Hashable, str]],
    queried: Collection[Hashable],
) -> None:
    """Note on a new result the attributes that it would have had.

    ``made`` has the input variable and the operator behind each statistic.
    """
    before, after = _dataset(source), _dataset(result)
    former = _former_attributes(before)
    shared: dict[Any, Change] = {None: (former[None], dict(after.attrs))}
    for name, variable in after.variables.items():
        # Of the coordinates that a query adds, only a histogram's had an attribute.
        edges = {key: value for key, value in variable.attrs.items() if key == "edges"}
        is_new = name not in former or (name == "quantile" and not before[name].ndim)
        shared[name] = _linked_as(variable, edges if is_new else former[name]), dict(variable.attrs)
    for name, (origin, operator) in made.items():
        dims = [dim for dim in before.variables[_key(source, origin)].dims if dim in queried]
        variable = after.variables[_key(result, name)]
        then = _linked_as(variable, _result_attrs(former[_key(source, origin)], operator, dims))
        mark(variable.data, "attributes", ((then, dict(variable.attrs)), shared))


def _key(obj: Labelled, name: Hashable) -> Hashable:
    return ... if isinstance(obj, xr.DataArray) else name


def _dataset(obj: Labelled) -> xr.Dataset:
    return obj.to_dataset(name=...) if isinstance(obj, xr.DataArray) else obj


def _linked_as(variable: xr.Variable, attrs: Attrs) -> Attrs:
    return {k: v for k, v in attrs.items() if k not in _LINKS or k in variable.attrs}


def _result_attrs(old: Attrs, operator: str, dims: Sequence) -> Attrs:
    attrs = dict(old)
    if dims:
        method = "".join(f"{dim}: " for dim in dims) + _METHODS.get(operator, operator)
        attrs["cell_methods"] = f"{attrs.get('cell_methods', '')} {method}".strip()
    if operator in ("count", "histogram"):
        attrs["units"] = "1"
    elif operator == "var" and str(attrs.get("units", "")) not in ("", "1"):
        attrs["units"] = f"({attrs['units']})^2"
    return attrs


def _former_attributes(dataset: xr.Dataset) -> dict[Any, Attrs]:
    """Those of each variable, and under None the Dataset's own."""
    notes = {name: _nearest_note(variable) for name, variable in dataset.variables.items()}
    shared = {name: change for note in notes.values() if note for name, change in note[1].items()}
    former: dict[Any, Attrs] = {None: _undone(dataset.attrs, shared.get(None))}
    for name, variable in dataset.variables.items():
        note = notes[name]
        former[name] = _undone(variable.attrs, note[0] if note else shared.get(name))
    return former


def _nearest_note(variable: xr.Variable) -> Any:
    if variable.chunks is None or not isinstance(array := variable.data, da.Array):
        return None
    notes = (mark_of(layer, "attributes") for layer in layers_behind(array.dask, array.name))
    return next(filter(None, notes), None)


def _undone(attrs: Attrs, change: Change | None) -> Attrs:
    """Attributes without our own changes, and with whatever the user has changed since."""
    then, now = change or ({}, {})
    if now and attrs.keys().isdisjoint(now):
        return attrs
    ours = {key for key in attrs if key in now and fingerprint(attrs[key]) == fingerprint(now[key])}
    users = {key: value for key, value in attrs.items() if key not in ours}
    return {key: value for key, value in then.items() if key in ours or key not in now} | users


def cell_methods(arrays: Mapping[Hashable, Any], result: Any) -> dict[Hashable, Any]:
    """Those that these variables of a result would have had."""
    if not isinstance(result, xr.Dataset):
        return {}
    given = {name: result[name].variable.copy(data=array) for name, array in arrays.items()}
    former = _former_attributes(result.assign(given))
    return {name: former[name].get("cell_methods") for name in arrays}


def identify(arrays: Mapping[Hashable, Any], result: Any, header: Any, store: OutputPath) -> str:
    """The hash of an output's lazy variables, and of its labels and attributes."""
    if not isinstance(result, xr.Dataset):
        return ""
    given = {name: result[name].variable.copy(data=array) for name, array in arrays.items()}
    former = _former_attributes(result.assign(given))

    def attributes(name: Hashable) -> dict:
        attrs = dict(former[name])
        if name is not None and str(attrs.get("bounds")) not in result.variables:
            attrs.pop("bounds", None)
        return {str(key): attrs[key] for key in sorted(attrs, key=str)}

    variables = sorted(header.variables.items(), key=lambda item: str(item[0]))
    contents = [[n, v.dims, attributes(n), _former_values(n, v, store)] for n, v in variables]
    identities = {str(name): identity_of(arrays[name]) for name in sorted(arrays, key=str)}
    return fingerprint(identities, [attributes(None), *contents])


def _former_values(name: Hashable, variable: xr.Variable, store: OutputPath) -> Any:
    """That release mislabelled the tile on the seam of longitudes, so the store's label counts."""
    if variable.chunks is not None:
        return variable.shape
    if variable.dtype.kind == "f" and "lon" in f"{name} {variable.attrs}".lower():
        with suppress(OSError, ValueError, RuntimeError):
            codec = numcodecs.get_codec(json.loads(store.get(f"{name}/.zarray"))["compressor"])
            stored = np.frombuffer(codec.decode(store.get(f"{name}/0")), variable.dtype)
            if 0 < np.count_nonzero(stored != variable.values) <= _SEAM_LABELS:
                return stored
    return variable.values
