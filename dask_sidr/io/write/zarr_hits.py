"""Writes a long list of hits to a Zarr store chunk by chunk, so that it is never held whole."""

import json
from collections.abc import Callable, Iterable

import numpy as np
import xarray as xr

from dask_sidr.io.write.header import uneven_rows, with_values
from dask_sidr.io.write.zarr_header import encode_header
from dask_sidr.io.write.zarr_metadata import ZarrFormat


def write_table(
    chunks: Iterable[xr.Dataset],
    like: xr.Dataset,
    put: Callable[[str, bytes], None],
    output: str,
    form: ZarrFormat,
) -> dict[str, bytes]:
    """Store a long table as Zarr arrays, and return its metadata and scalars as files by key.

    ``chunks`` are consecutive rows, equally many in all but the last. Each column of each is passed
    to ``put`` as one Zarr chunk. ``like`` has the attributes and encodings of the table, and
    ``output`` is the name that errors show.
    """
    (dim,), n_rows, length, first = like.dims, 0, 0, dict[str, bytes]()
    columns = [name for name, variable in like.variables.items() if variable.ndim]
    for number, chunk in enumerate(chunks):
        length, n_rows = length or chunk.sizes[dim], n_rows + chunk.sizes[dim]
        # Zarr stores a last chunk at full size, and so all of them have the same metadata.
        padded = np.minimum(np.arange(length), chunk.sizes[dim] - 1)
        rows = with_values(like, {name: chunk[name].values[padded] for name in columns})
        for variable in rows.variables.values():
            variable.encoding["chunks"] = variable.shape
            variable.encoding.pop("shards", None)
        files = encode_header(rows, {}, output, form)
        data = {name: files.pop(form.chunk_key(name, [0])) for name in columns}
        first = first or files
        if json.loads(files[form.summary]) != json.loads(first[form.summary]):
            raise uneven_rows(output)
        for name in columns:
            put(form.chunk_key(name, [number]), data[name])
    arrays = {f"{n}/{form.array}": form.array_in(first, n) | {"shape": [n_rows]} for n in columns}
    return form.summarised(first, arrays)
