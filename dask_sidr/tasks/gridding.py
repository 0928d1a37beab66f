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
    """Wrap the buffer factory ``inner`` for an operator that gives a result for each input cell.

    The wrapper translates the numbers of the groups in ``box`` to the positions of their cells. If
    every group gives just one result, ``inner`` is returned as it is.
    """
    edges = {
        a: (side.start, axis.result_edges(np.arange(side.start, side.stop + 1)))
        for a, (axis, side) in enumerate(zip(axes, box, strict=True))
        if axis.on_grid
    }
    return partial(_GridBuffer, inner, edges) if edges else inner


class _GridBuffer(OutputBuffer):
    """An output buffer for results per cell, which translates group numbers to cells' positions."""

    def __init__(
        self,
        inner: NewOutputBuffer,
        edges: dict[int, tuple[int, np.ndarray]],
        reducer: Reducer,
        outputs: Sequence[np.ndarray],
    ) -> None:
        """Make with ``inner`` a buffer that has a result for each cell of the groups ``outputs``.

        ``edges`` has, for each axis with results per cell, a first group's number and the edges in
        the result of the groups from that one on.
        """
        self._edges = edges
        self._inner = inner(reducer, [self._cells(*along) for along in enumerate(outputs)])

    def _cells(self, a: int, outputs: np.ndarray) -> np.ndarray:
        """Return the result positions of all cells of the groups ``outputs`` on axis ``a``."""
        if a not in self._edges:
            return outputs
        first, edges = self._edges[a]
        return spread(edges[outputs - first], np.diff(edges)[outputs - first])

    @property
    def values(self) -> object:
        """The results collected so far, as the wrapped output buffer holds them."""
        return self._inner.values

    @values.setter
    def values(self, values: object) -> None:
        """Replace the results that the wrapped output buffer holds."""
        self._inner.values = values

    def place(self, a: int, outputs: np.ndarray) -> object:
        """Return where the cells of the groups ``outputs`` on axis ``a`` go in the buffer."""
        return self._inner.place(a, self._cells(a, outputs))

    def put_at(self, places: Sequence[object], values: np.ndarray) -> None:
        """Store results at ``places``, which ``place`` gave for each axis."""
        self._inner.put_at(places, values)

    def put_empty(self, outputs: Sequence[np.ndarray]) -> None:
        """Store the result of an empty group in all cells of the groups at ``outputs``."""
        self._inner.put_empty([self._cells(*along) for along in enumerate(outputs)])

    def block(self, drop: tuple[int, ...]) -> np.ndarray:
        """Return the collected results as a Dask chunk, without the axes in ``drop``."""
        return self._inner.block(drop)
