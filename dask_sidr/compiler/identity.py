"""What a result is, apart from how it is computed.

Dask names must differ from plan to plan. An identity does not, so an output that was begun under
one plan can be finished under another.
"""

from __future__ import annotations

from dataclasses import fields
from typing import Any

import dask.array as da
from dask.tokenize import tokenize

from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.operators.statistic import Statistic

_ANNOTATION = "sidr_identity"


def identity_of(array: da.Array) -> str:
    """That of the query which made the array; for any other array, its name."""
    layer = array.dask.layers.get(array.name)
    return (getattr(layer, "collection_annotations", None) or {}).get(_ANNOTATION, array.name)


def identified(array: da.Array, *parts: Any) -> da.Array:
    """Mark a new array as the result that ``parts`` describe."""
    array.dask.layers[array.name].collection_annotations[_ANNOTATION] = fingerprint(*parts)
    return array


def options_of(statistic: Statistic) -> dict[str, Any]:
    """Only those that are set, so that adding an option changes no identity."""
    options = {}
    for field in fields(statistic):
        value = getattr(statistic, field.name)
        if field.name in ("func", "mergeable") and value is not None:
            options[field.name] = tokenize(value)
        elif value is not None and (field.default is None or value != field.default):
            options[field.name] = value
    return options
