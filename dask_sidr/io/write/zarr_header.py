"""Encodes all of a Zarr output but its blocks, in memory.

It is in Zarr format 2, the one whose specification covers text and consolidated metadata.
"""

import json
from collections.abc import Hashable, Iterable, Mapping

import numcodecs
import numpy as np
import xarray as xr
import zarr
from zarr.storage import MemoryStore

from dask_sidr.errors import SidrValueError
from dask_sidr.io.trees import Tree, key_in, nodes_of
from dask_sidr.io.write.header import encoding_errors
from dask_sidr.io.write.sink import BlockGrid, Grids

GROUP = b'{"zarr_format": 2}'
# Every reader of Zstandard verifies its checksum. The negative level is the quick one.
_COMPRESSOR = numcodecs.Zstd(-1, checksum=True)
_UNCHECKED_COMPRESSOR = numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE)
_NAME_BYTES = 255


def encode_header(header: Tree, grids: Grids, output: str, checksums: bool) -> dict[str, bytes]:
    """Return the files of a finished store by key, all but the chunks of its blocks.

    ``grids`` has the variables whose blocks are to follow. Without ``checksums``, those get the
    default codec of stores from before format 3.
    """
    files: dict = {}
    store = MemoryStore(files)
    options = {"compute": False, "safe_chunks": False, "write_empty_chunks": True}
    for path, node in nodes_of(header).items():
        node = node.copy()
        for group in filter(None, path.split("/")):
            _check_name(group, "group", output)
        for name, variable in node.variables.items():
            _check_name(name, "variable", output)
            if grid := grids.get(key_in(path, name)):
                variable.data = variable.data.astype(grid.dtype)
                variable.encoding["chunks"] = _chunk_shape(name, grid)
            if "compressors" not in variable.encoding:
                variable.encoding |= _default_codecs(variable, checksums or not grid)
        with encoding_errors(output):
            node.to_zarr(  # type: ignore[call-overload]
                store, group=path or None, zarr_format=2, consolidated=False, **options
            )
    zarr.consolidate_metadata(store, zarr_format=2)
    return {key: buffer.to_bytes() for key, buffer in files.items()}


def _default_codecs(variable: xr.Variable, checksum: bool) -> dict[str, tuple]:
    """Return the Zarr compressor and filters for a variable whose user chose no compressor.

    They are Zstandard with a checksum, or without ``checksum`` the Blosc of older stores.
    """
    if not checksum:
        return {"compressors": (_UNCHECKED_COMPRESSOR,)}
    # Numbers compress far better with their bytes shuffled. Only a block's size is certain here.
    size = np.dtype(variable.encoding.get("dtype", variable.dtype)).itemsize
    shuffled = variable.chunks is not None and size > 1 and "filters" not in variable.encoding
    filters = {"filters": (numcodecs.Shuffle(size),)} if shuffled else {}
    return {"compressors": (_COMPRESSOR,), **filters}


def with_fill_values(files: Mapping[str, bytes], names: Iterable[str]) -> dict[str, bytes]:
    """Return a copy of a store's metadata files in which the named variables have fill values.

    Zarr reads an absent chunk as the array's fill value, or as zeros if it has none, and xarray
    masks the fill value. So with these files, readers of an unfinished store see its absent chunks
    as missing.
    """
    summary = json.loads(files[".zmetadata"])
    metadata, changed = summary["metadata"], dict[str, object]()
    for name in names:
        array, attrs = metadata[f"{name}/.zarray"], metadata[f"{name}/.zattrs"]
        if array["fill_value"] is not None:
            continue
        if attrs.get("dtype") == "bool":  # xarray would turn what is missing into True.
            del attrs["dtype"]
        array["dtype"] = array["dtype"].replace("|b1", "|i1")
        array["fill_value"] = attrs.get("missing_value", _unlikely_value(np.dtype(array["dtype"])))
        changed |= {f"{name}/.zarray": array, f"{name}/.zattrs": attrs, ".zmetadata": summary}
    return {**files, **{key: json.dumps(value).encode() for key, value in changed.items()}}


def _unlikely_value(dtype: np.dtype) -> int | str | list[str]:
    """Return a value to stand for missing data, as Zarr's metadata spells it."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min or np.iinfo(dtype).max
    return ["NaN", "NaN"] if dtype.kind == "c" else "NaN"


def _check_name(name: Hashable, kind: str, output: str) -> None:
    """Raise unless ``name`` can name a Zarr group or variable. ``kind`` says which it is."""
    usable = (
        isinstance(name, str)
        and 0 < len(name.encode(errors="replace")) <= _NAME_BYTES
        and not set(name) & set("/\\\0")
        and not name.startswith(".")
        and name != "zarr.json"
    )
    if not usable:
        raise SidrValueError(
            f"{kind} {name!r} cannot be stored in {output!r}: a name in Zarr is a file's name, "
            f"of 1 to {_NAME_BYTES} bytes, with no slash, backslash or leading '.'; rename it."
        )


def _chunk_shape(name: Hashable, grid: BlockGrid) -> tuple[int, ...]:
    """Return the Zarr chunk shape that matches a variable's blocks. Raise if they are uneven."""
    for sizes in grid.chunks:
        if len(set(sizes[:-1])) > 1 or not 0 < sizes[-1] <= sizes[0]:
            raise SidrValueError(
                f"variable {name!r} has Dask chunks of {sorted(set(sizes))} along one axis, so two "
                "writers would share a Zarr chunk; make them equal with .chunk()."
            )
    return tuple(sizes[0] for sizes in grid.chunks)
