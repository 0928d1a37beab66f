"""Notes on a result's Dask layer that say which query made it.

Dask names must differ from plan to plan. These notes do not, so an output that was begun under
one plan can be finished under another.
"""

from typing import Any

import dask.array as da
from dask.highlevelgraph import Layer


def mark(array: da.Array, key: str, value: Any) -> da.Array:
    """Put a note on a new array."""
    array.dask.layers[array.name].collection_annotations[f"sidr_{key}"] = value
    return array


def mark_of(layer: Layer | None, key: str) -> Any:
    """A layer's note, or None."""
    return (getattr(layer, "collection_annotations", None) or {}).get(f"sidr_{key}")
