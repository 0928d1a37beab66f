"""A step made by ``dask.array.blockwise`` that a later query reads as a tree."""

from dask.blockwise import Blockwise
from dask.highlevelgraph import Layer


class _TracedBlockwise(Blockwise):
    """A Blockwise layer with the ``traced`` and ``lookup`` of the layer that it replaces."""

    traced: object = None
    lookup: object = None


def mark_traced(layer: Layer, traced: object, lookup: object) -> None:
    """Make a new Blockwise layer offer a tree and a lookup, as the layer of an expansion does."""
    layer.__class__ = _TracedBlockwise
    vars(layer).update(traced=traced, lookup=lookup)
