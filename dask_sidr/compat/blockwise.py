"""Reads what a Blockwise layer needs, and marks one that a later query reads as a tree."""

from dask.blockwise import Blockwise
from dask.highlevelgraph import Layer
from dask.task_spec import TaskRef


class _TracedBlockwise(Blockwise):
    """A Blockwise layer with the ``traced`` and ``lookup`` of the layer that it replaces."""

    traced: object = None
    lookup: object = None


def mark_traced(layer: Layer, traced: object, lookup: object) -> None:
    """Attach to a new Blockwise layer, in place, a description of what it computes.

    The description is the attributes ``traced`` and ``lookup``. With it, a later query can read the
    layer's own inputs, and need not wait for its chunks.
    """
    layer.__class__ = _TracedBlockwise
    vars(layer).update(traced=traced, lookup=lookup)


def _inputs(layer: Blockwise) -> set[tuple[str, tuple]]:
    """Return the name of each Dask array that a layer reads, with the indices of its axes."""
    arrays = ((name, indices) for name, indices in layer.indices if indices is not None)
    return {(str(name), tuple(indices)) for name, indices in arrays if name not in layer.io_deps}


def is_chunkwise(layer: Blockwise) -> bool:
    """Return whether each task of a layer needs one chunk of each input, and no other key."""
    inputs = _inputs(layer)
    return (
        len(dict(inputs)) == len(inputs)
        and all(set(indices) <= set(layer.output_indices) for _, indices in inputs)
        and not any(isinstance(argument, TaskRef) for argument, _ in layer.indices)
        and not any(each.produces_keys for each in layer.io_deps.values())
    )


def input_axes(layer: Blockwise) -> dict[str, list[int]]:
    """Return, by the name of each array that a layer reads, where its axes lie in the output.

    The list has the number of an output axis for each axis of the array. ``is_chunkwise`` must be
    true of the layer.
    """
    return {name: list(map(layer.output_indices.index, axes)) for name, axes in _inputs(layer)}
