"""The output of an operator that gives a result for each cell of a group, on the input's grid."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from dask_sidr.operators.reducer import NewOutputBuffer, OutputBuffer, Reducer
from dask_sidr.planner.axes import Axis
from dask_sidr.planner.groups import spread


def grid_buffer(
    inner: NewOutputBuffer, axes: Sequence[Axis], box: Sequence[range]
) -> NewOutputBuffer:
    """Return what makes the buffer of a box of groups, whose cells' results go to ``inner``."""
    edges = {
        a: (side.start, axis.result_edges(np.arange(side.start, side.stop + 1)))
        for a, (axis, side) in enumerate(zip(axes, box, strict=True))
        if axis.on_grid
    }
    return partial(_GridBuffer, inner, edges) if edges else inner


class _GridBuffer(OutputBuffer):
    """Is told the positions of groups, and tells another buffer those of their cells.

    ``edges`` has, for each axis on the input's grid, a first group and the edges from that one on.
    """

    def __init__(
        self,
        inner: NewOutputBuffer,
        edges: dict[int, tuple[int, np.ndarray]],
        reducer: Reducer,
        outputs: Sequence[np.ndarray],
    ) -> None:
        self._edges = edges
        self._inner = inner(reducer, [self._cells(*along) for along in enumerate(outputs)])

    def _cells(self, a: int, outputs: np.ndarray) -> np.ndarray:
        """Return the positions in the result that some groups of one axis give."""
        if a not in self._edges:
            return outputs
        first, edges = self._edges[a]
        return spread(edges[outputs - first], np.diff(edges)[outputs - first])

    @property
    def values(self) -> object:
        """What the other buffer holds."""
        return self._inner.values

    @values.setter
    def values(self, values: object) -> None:
        self._inner.values = values

    def place(self, a: int, outputs: np.ndarray) -> object:
        """Return where the cells of some groups of one axis go in the other buffer."""
        return self._inner.place(a, self._cells(a, outputs))

    def put_at(self, places: Sequence[object], values: np.ndarray) -> None:
        """Store results at ``places``, which ``place`` gave for each axis."""
        self._inner.put_at(places, values)

    def put_empty(self, outputs: Sequence[np.ndarray]) -> None:
        """Store the result of an empty group at a product of output positions."""
        self._inner.put_empty([self._cells(*along) for along in enumerate(outputs)])

    def block(self, drop: tuple[int, ...]) -> np.ndarray:
        """Return the other buffer's Dask chunk."""
        return self._inner.block(drop)
