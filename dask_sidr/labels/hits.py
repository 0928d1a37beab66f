"""The lazy, sparse result of a filter."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from dask.array.optimization import optimize
from dask.base import DaskMethodsMixin, tokenize
from dask.core import flatten

from dask_sidr.inspection import load_here
from dask_sidr.labels.directions import directions
from dask_sidr.labels.georeferencing import Regridding
from dask_sidr.labels.metadata import result_encoding
from dask_sidr.labels.quantities import described
from dask_sidr.labels.references import relink
from dask_sidr.operators.table import OPERATORS


class _Lists(DaskMethodsMixin):
    """The chunks of a filter, which are not dense: each lists its hits' flat index and value."""

    __dask_optimize__ = staticmethod(optimize)
    __dask_scheduler__ = staticmethod(da.Array.__dask_scheduler__)

    def __init__(self, blocks: da.Array) -> None:
        self._blocks = blocks

    def __dask_graph__(self) -> Any:
        return self._blocks.__dask_graph__()

    def __dask_layers__(self) -> Any:
        return self._blocks.__dask_layers__()

    def __dask_keys__(self) -> Any:
        return self._blocks.__dask_keys__()

    def __dask_tokenize__(self) -> Any:
        return "lists", self._blocks.name

    def __dask_postcompute__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _gathered, (list,)


class Hits(_Lists):
    """The cells that pass a filter, as a lazy Dask collection.

    ``compute()`` gives a Dataset along ``hit``, in row-major order, with the value and every
    coordinate of each cell. ``sidr.explain`` and ``sidr.submit`` take it like any other result.

    Examples
    --------
    >>> import xarray as xr, dask_sidr as sidr
    >>> wind = xr.DataArray([1.0, 4.0, 2.0, 5.0], {"x": [10, 20, 30, 40]}, name="wind")
    >>> hits = sidr.query(wind).filter(above=3).compute()
    >>> hits.wind.values, hits.x.values
    (array([4., 5.]), array([20, 40]))
    """

    def __init__(self, blocks: da.Array, label: HitLabels) -> None:
        super().__init__(blocks)
        self._label = label

    @property
    def _grid(self) -> xr.DataArray:
        """The keyblocks on the input's grid, to find those of a region. It cannot be computed."""
        label = self._label
        return xr.DataArray(self._blocks, label.coords, tuple(label.sizes), name=label.name)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{dim}: {n}" for dim, n in self._label.sizes.items())
        return f"<dask_sidr.Hits of {self._label.name!r} ({sizes}); call compute() for the cells>"

    def compute(self, **kwargs: Any) -> xr.Dataset:
        """The hits as a Dataset. The arguments are those of ``dask.compute``."""
        # Coordinates take several times the bytes of positions, so the client adds them itself.
        return self._label(_Lists(self._blocks).compute(**kwargs))

    def __dask_tokenize__(self) -> Any:
        return self._blocks.name, self._label.__dask_tokenize__()

    def __dask_postcompute__(self) -> tuple[Callable[..., xr.Dataset], tuple[Any, ...]]:
        return _gathered, (self._label,)

    def __dask_postpersist__(self) -> tuple[Callable[..., Hits], tuple[Any, ...]]:
        return _persisted, (self._label, *self._blocks.__dask_postpersist__())


def _gathered(nested: list[Any], label: Callable[[list], Any]) -> Any:
    return label(list(flatten(nested)))


def _persisted(graph: Any, label: HitLabels, rebuild: Any, args: Any, **options: Any) -> Hits:
    return Hits(rebuild(graph, *args, **options), label)


class HitLabels:
    """Turns lists of flat positions and values into a Dataset. It holds none of the data."""

    def __init__(self, source: xr.DataArray) -> None:
        taken = {None, "hit", *source.coords, *source.dims}
        self.name: Hashable = "value" if source.name in taken else source.name
        self.sizes: Mapping[Hashable, int] = dict(source.sizes)
        self.coords = source.coords.to_dataset().coords
        self._no_grid = Regridding(*directions(source, source.dims), dict.fromkeys(source.dims), {})
        empty = np.empty(0, source.dtype.newbyteorder("="))
        self.no_value = self._copied(source.variable, empty)
        names = set(self.coords)
        relink(self.no_value, names, names, names, self._no_grid)

    def __dask_tokenize__(self) -> str:
        return tokenize(self.name, self.sizes, self.coords.to_dataset(), self.no_value)

    def __call__(self, parts: list[np.ndarray]) -> xr.Dataset:
        index = np.concatenate([np.empty(0, np.int64), *(part["index"] for part in parts)])
        values = np.concatenate([self.no_value.values, *(part["value"] for part in parts)])
        if (index[1:] < index[:-1]).any():
            order = np.argsort(index, kind="stable")
            index, values = index[order], values[order]
        cells = np.unravel_index(index, tuple(self.sizes.values())) if self.sizes else ()
        at = dict(zip(self.sizes, cells, strict=True))
        # CF wants a name on every variable, so positions get one if the values have one.
        named = self.no_value.attrs.keys() & {"long_name", "standard_name"}
        coords = {
            dim: xr.Variable("hit", cell, {"long_name": f"position along {dim}"} if named else {})
            for dim, cell in at.items()
        }
        for name, (dims, source, like) in self._sources.items():
            picked = _picked(source, [at[dim] for dim in dims])
            coords[name] = xr.Variable(["hit"] if dims else [], picked, like.attrs, like.encoding)
        value = xr.Variable("hit", values, self.no_value.attrs, self.no_value.encoding)
        return xr.Dataset({self.name: value}, coords)

    @cached_property
    def _sources(self) -> dict[Hashable, tuple[tuple, Any, xr.Variable]]:
        """Each coordinate's dimensions and values, and a variable with the hits' metadata."""
        found = {}
        for name, old in self.coords.variables.items():
            zoned = old.ndim and isinstance(old.dtype, pd.DatetimeTZDtype)
            values = pd.DatetimeIndex(old.data) if zoned else load_here(old)
            none = _picked(values, [np.empty(0, np.int64)] * old.ndim)
            found[name] = old.dims, values, self._copied(old, none)
        return found

    def _copied(self, old: xr.Variable, values: Any) -> xr.Variable:
        attrs = self._no_grid.corrected(described(old, OPERATORS["filter"], values.dtype))
        dims = ["hit"] if values.ndim else []
        encoding = result_encoding(old, values.dtype)
        # Hits carry no bounds, and this link would stop xarray from listing the coordinate.
        encoding.pop("bounds", None)
        return xr.Variable(dims, values, attrs, encoding)


def _picked(values: Any, cells: list[np.ndarray]) -> Any:
    # An index of pandas takes no tuple.
    return values[cells[0] if len(cells) == 1 else tuple(cells)] if cells else values.copy()
