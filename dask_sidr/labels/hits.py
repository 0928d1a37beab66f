"""Defines the lazy, sparse result of a filter. A *hit* is a cell that passes the filter.

Each chunk of that result is a record array with the flat "index" and the "value" of its hits.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from dask.base import DaskMethodsMixin, tokenize
from dask.core import flatten
from dask.typing import Graph, NestedKeys

from dask_sidr.inspection import load_here
from dask_sidr.labels.directions import directions
from dask_sidr.labels.metadata import result_encoding
from dask_sidr.labels.quantities import described
from dask_sidr.labels.references import relink
from dask_sidr.operators.table import OPERATORS
from dask_sidr.positions import unravelled

Records = np.ndarray | Mapping[str, np.ndarray]
"""A record array, or its fields by name."""


class Hits(DaskMethodsMixin):
    """The cells that pass a filter, or the events of a condition, as a lazy Dask collection.

    ``compute()`` gives a Dataset along ``hit``, in row-major order, with the value and every
    coordinate of each cell; or one along ``event``, as `Query.events` describes. ``sidr.explain``
    and ``sidr.submit`` take it like any other result.

    Examples
    --------
    >>> import xarray as xr, dask_sidr as sidr
    >>> wind = xr.DataArray([1.0, 4.0, 2.0, 5.0], {"x": [10, 20, 30, 40]}, name="wind")
    >>> hits = sidr.query(wind).filter(above=3).compute()
    >>> hits.wind.values, hits.x.values
    (array([4., 5.]), array([20, 40]))
    """

    __dask_optimize__ = staticmethod(da.optimize)
    __dask_scheduler__ = staticmethod(da.Array.__dask_scheduler__)

    def __init__(self, blocks: da.Array, label: HitLabels, as_records: bool = False) -> None:
        """Wrap a Dask array whose chunks list the cells that pass a filter, or a query's events.

        ``label`` turns the computed chunks into a Dataset. With ``as_records``, Dask computes them
        to a plain list of record arrays instead.
        """
        self._blocks = blocks
        self._label = label
        self._finish = list if as_records else label

    @property
    def _grid(self) -> xr.DataArray:
        """Return the Dask array behind this sparse result as a DataArray on the input's grid.

        It serves only to look up labels and chunks, as those of a region, and cannot be computed.
        """
        label = self._label
        return xr.DataArray(self._blocks, label.coords, tuple(label.sizes), name=label.name)

    def __repr__(self) -> str:
        """Return the name and the sizes of the filtered array, without computing anything."""
        sizes = ", ".join(f"{dim}: {n}" for dim, n in self._label.sizes.items())
        return f"<dask_sidr.Hits of {self._label.name!r} ({sizes}); call compute() for the cells>"

    def compute(self, **kwargs: Any) -> xr.Dataset:
        """Compute the cells that pass the filter, or the events, and return them as a Dataset.

        Keywords are passed to ``dask.compute``.
        """
        # Coordinates take several times the bytes of positions, so the client adds them itself.
        (records,) = dask.compute(Hits(self._blocks, self._label, as_records=True), **kwargs)
        return self._label(records)

    def __dask_graph__(self) -> Graph:
        """Return the task graph that computes this sparse result's chunks."""
        return self._blocks.__dask_graph__()

    def __dask_layers__(self) -> Sequence[str]:
        """Return the names of the graph's output layers."""
        return self._blocks.__dask_layers__()

    def __dask_keys__(self) -> NestedKeys:
        """Return the Dask keys of this sparse result's chunks, nested as those of an array."""
        return self._blocks.__dask_keys__()

    def __dask_tokenize__(self) -> tuple[str, str]:
        """Return the two strings by which Dask identifies this lazy list of matching cells.

        They are the name of the Dask array that finds the cells, and a hash of the function that
        gives them their coordinates.
        """
        return self._blocks.name, tokenize(self._finish)

    def __dask_postcompute__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        """Return the function, and its arguments, that Dask calls on the computed chunks.

        It joins them into a labelled Dataset or, if plain records were asked for, a list.
        """
        return self._finish, ()

    def __dask_postpersist__(self) -> tuple[Callable[..., Hits], tuple[object, ...]]:
        """Return the function, and its arguments, that rebuilds this collection after persist."""
        return _persisted, (self._label, *self._blocks.__dask_postpersist__())


def _persisted(
    graph: Graph,
    label: HitLabels,
    rebuild: Callable[..., da.Array],
    args: tuple[object, ...],
    **options: object,
) -> Hits:
    """Rebuild a filter's lazy result, a `Hits`, from its persisted ``graph``.

    ``rebuild`` and ``args`` come from the ``__dask_postpersist__`` of the Dask array inside it.
    """
    return Hits(rebuild(graph, *args, **options), label)


class HitLabels:
    """Turns the flat indexes and values of the cells that pass a filter into a Dataset.

    It holds only coordinates and attributes, and none of the data.
    """

    dim = "hit"

    def __init__(self, source: xr.DataArray) -> None:
        """Keep the name, sizes, coordinates and attributes of the array that is filtered."""
        taken = {None, "hit", *source.coords, *source.dims}
        self.name: Hashable = "value" if source.name in taken else source.name
        self.sizes: Mapping[Hashable, int] = dict(source.sizes)
        self.coords = source.coords.to_dataset().coords
        self._no_grid = directions(source, source.dims)._replace(changed=dict.fromkeys(source.dims))
        empty = np.empty(0, source.dtype.newbyteorder("="))
        self.no_value = self._like(source.variable, xr.Variable("hit", empty))
        # Hits carry their own cells' labels, so no coordinate counts as changed.
        at_hit = dict.fromkeys(self.coords, xr.Variable((), 0))
        relink(self.no_value, at_hit, self.coords, self._no_grid)

    def __dask_tokenize__(self) -> str:
        """Return a hash of the labels and attributes that a filter's computed result will get."""
        return tokenize(self.name, self.sizes, self.coords.to_dataset(), self.no_value)

    def __call__(self, parts: list[np.ndarray]) -> xr.Dataset:
        """Return the cells that pass a filter as a Dataset along ``hit``.

        ``parts`` holds record arrays of flat indexes and values, and may be nested, as Dask's
        chunks are. The cells are put in row-major order, and each gets all its coordinates.
        """
        index = np.concatenate([np.empty(0, np.int64), *(part["index"] for part in flatten(parts))])
        values = np.concatenate([self.no_value.values, *(part["value"] for part in flatten(parts))])
        if (index[1:] < index[:-1]).any():
            order = np.argsort(index, kind="stable")
            index, values = index[order], values[order]
        # CF wants a name on every variable, so positions get one if the values have one.
        named = bool(self.no_value.attrs.keys() & {"long_name", "standard_name"})
        value = xr.Variable("hit", values, self.no_value.attrs, self.no_value.encoding)
        return xr.Dataset({self.name: value}, self._coords_at(self._cells(index), named))

    def sort_keys(self, records: Records) -> list[np.ndarray]:
        """Return arrays by which to sort these records into row-major order, the main key first.

        They are the positions of the records' cells along each dimension.
        """
        return list(self._cells(records["index"]).values()) or [records["index"]]

    def sample(self, dtype: np.dtype) -> xr.Dataset:
        """Return a made-up result of a filter, in which every coordinate label occurs.

        A writer picks the output's encodings from it. ``dtype`` is that of the computed records.
        """
        return self([self._sample_records(dtype, 1)])

    def _sample_records(self, dtype: np.dtype, least: int) -> np.ndarray:
        """Return made-up records of cells, in which every position of every dimension occurs.

        Only their flat "index" is set, to cells along the grid's diagonal. There are at least
        ``least``, or none if that is 0 or the grid is empty.
        """
        shape = tuple(self.sizes.values())
        records = np.zeros(max([least, *shape]) if least and all(shape) else 0, dtype)
        if shape and len(records):
            places = [np.arange(len(records))] * len(shape)
            records["index"] = np.ravel_multi_index(places, shape, mode="wrap")
        return records

    def _cells(self, index: np.ndarray) -> dict[Hashable, np.ndarray]:
        """Unravel flat indexes into the filtered array, and return the positions by dimension."""
        return dict(zip(self.sizes, unravelled(index, tuple(self.sizes.values())), strict=True))

    def _coords_at(
        self, cells: Mapping[Hashable, np.ndarray], named: bool
    ) -> dict[Hashable, xr.Variable]:
        """Return the coordinates of the cells at the positions ``cells`` along each dimension.

        A coordinate along a dimension that ``cells`` lacks is left out, and a dimension without a
        coordinate gets the positions. With ``named``, those get a ``long_name``.
        """
        at = {dim: xr.Variable(self.dim, cell) for dim, cell in cells.items()}
        coords = {
            dim: xr.Variable(
                self.dim, cell, {"long_name": f"position along {dim}"} if named else {}
            )
            for dim, cell in cells.items()
        }
        for name, source in self._loaded_coords.items():
            if set(source.dims) <= at.keys():
                coords[name] = (
                    source.isel(at, missing_dims="ignore") if source.ndim else source.copy()
                )
        return coords

    @cached_property
    def _loaded_coords(self) -> dict[Hashable, xr.Variable]:
        """Return the input's coordinates in memory, with metadata fit for scattered cells."""
        found = {}
        for name, old in self.coords.variables.items():
            zoned = old.ndim and isinstance(old.dtype, pd.DatetimeTZDtype)
            values = pd.DatetimeIndex(old.data) if zoned else load_here(old)
            found[name] = self._like(old, xr.Variable(old.dims, values))
        return found

    def _like(self, old: xr.Variable, new: xr.Variable) -> xr.Variable:
        """Give ``new`` the metadata of ``old`` that holds for scattered cells, and return it."""
        new.attrs = self._no_grid.corrected(described(old, OPERATORS["filter"], new.dtype))
        new.encoding = result_encoding(old, new.dtype)
        # Hits carry no bounds, and this link would stop xarray from listing the coordinate.
        new.encoding.pop("bounds", None)
        return new
