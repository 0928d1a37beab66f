"""Bring files that say the same thing in different ways to one form, before they are compared.

Where files differ, the first one that has the variable sets the form.
"""

from dataclasses import replace

import numpy as np

from dask_sidr.inspection import BOUNDS_KEYS
from dask_sidr.io.opening.reversal import reversed_along
from dask_sidr.io.opening.units import same_unit
from dask_sidr.io.read.header import Header, OpenRequest


def harmonise(headers: list[Header], request: OpenRequest) -> None:
    """Give all files the same names of bounds, spellings of units and directions of coordinates.

    The headers are changed in place. No value loses its coordinates or its meaning.
    """
    _name_bounds_alike(headers)
    _spell_units_alike(headers)
    _order_alike(headers, request)
    scalars = {name for header in headers for name, e in header.entries.items() if e.scalar}
    for name in scalars:
        _spread([header for header in headers if name in header.entries], name)


def _name_bounds_alike(headers: list[Header]) -> None:
    """Rename each coordinate's bounds and their vertex dimension as the first file has them.

    The headers are changed in place.
    """
    names: dict[tuple[str, str], tuple[str, str]] = {}
    vertex_dims = set()
    for header in headers:
        entries = header.entries
        links = [(n, e, k) for n, e in entries.items() for k in BOUNDS_KEYS if k in e.attrs]
        for owner, coordinate, key in links:
            own = str(coordinate.attrs[key])
            dims = entries[own].dims if own in entries else ()
            if not dims or dims[-1] in coordinate.dims:
                continue
            vertex_dims.add(dims[-1])
            name, vertices = names.setdefault((owner, key), (own, dims[-1]))
            if vertices not in dims:
                entries[own].dims = (*dims[:-1], vertices)
            if name not in entries:
                entries[name], coordinate.attrs[key] = entries.pop(own), name
    # Some writers number the vertices with a coordinate, and others do not.
    for dim in vertex_dims:
        if any(dim not in header.entries for header in headers):
            for header in headers:
                header.entries.pop(dim, None)


def _spell_units_alike(headers: list[Header]) -> None:
    """Give each variable's ``units`` the first file's spelling, if both mean the same unit."""
    spellings: dict[str, str] = {}
    for header in headers:
        for name, entry in header.entries.items():
            if isinstance(units := entry.attrs.get("units"), str):
                first = spellings.setdefault(name, units)
                if units != first and not entry.dated and same_unit(units, first):
                    entry.attrs["units"] = first


def _order_alike(headers: list[Header], request: OpenRequest) -> None:
    """Flip each file's variables along any dimension whose coordinate opposes the first file's.

    The headers are changed in place. The dimension ``concat_dim`` is left alone.
    """
    rising: dict[str, bool] = {}
    for header in headers:
        for dim in header.indexes:
            values = header.entries[dim].load()
            if values.size < 2 or values.dtype.kind not in "iuf" or dim == request.concat_dim:
                continue
            rises = bool(values[0] < values[-1])
            if rising.setdefault(dim, rises) != rises and _is_monotonic(values):
                along = {name: e for name, e in header.entries.items() if dim in e.dims}
                header.entries |= {name: reversed_along(e, dim) for name, e in along.items()}


def _is_monotonic(values: np.ndarray) -> bool:
    """Return whether the values strictly rise or strictly fall."""
    return bool((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all())


def _spread(holders: list[Header], name: str) -> None:
    """Broadcast the variable ``name`` where it is scalar to the dimension that other files give it.

    ``holders`` are the headers of the files that have it, and are changed in place. ERA5's
    ``expver`` needs this.
    """
    entries = [header.entries[name] for header in holders]
    if len({(entry.dims, entry.layout.shape) for entry in entries}) == 1:
        return
    if any(len(entry.dims) > 1 + (entry.layout.dtype == "S1") for entry in entries):
        return
    # Values of different forms, texts of different lengths among them, are joined in memory.
    for entry in entries:
        entry.values = entry.load()
    dim = next((entry.dims[0] for entry in entries if not entry.scalar), None)
    for header, entry in zip(holders, entries, strict=True):
        if entry.scalar and dim in header.sizes and dim not in entry.dims:
            values = np.repeat(entry.load()[np.newaxis], header.sizes[dim], axis=0)
            layout = replace(entry.layout, shape=values.shape)
            header.entries[name] = replace(
                entry, dims=(dim, *entry.dims), layout=layout, values=values, decoded=None
            )
