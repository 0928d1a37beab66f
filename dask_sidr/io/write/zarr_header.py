"""Encodes all of a Zarr output but its blocks, in memory.

It is in Zarr format 2, the one whose specification covers text and consolidated metadata.
"""

from collections.abc import Hashable

import numcodecs
import zarr
from zarr.storage import MemoryStore

from dask_sidr.errors import SidrValueError
from dask_sidr.io.trees import Tree, key_in, nodes_of
from dask_sidr.io.write.header import encoding_errors
from dask_sidr.io.write.sink import BlockGrid, Grids

GROUP = b'{"zarr_format": 2}'
_COMPRESSOR = numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE)
_NAME_BYTES = 255


def encode_header(header: Tree, grids: Grids, output: str) -> dict[str, bytes]:
    """The store's files by key. ``grids`` has the variables whose blocks are to follow."""
    files: dict = {}
    store = MemoryStore(files)
    options = {"compute": False, "safe_chunks": False, "write_empty_chunks": True}
    for path, node in nodes_of(header).items():
        node = node.copy()
        for group in filter(None, path.split("/")):
            _check_name(group, "group", output)
        for name, variable in node.variables.items():
            _check_name(name, "variable", output)
            variable.encoding.setdefault("compressors", (_COMPRESSOR,))
            if grid := grids.get(key_in(path, name)):
                variable.data = variable.data.astype(grid.dtype)
                variable.encoding["chunks"] = _chunk_shape(name, grid)
        with encoding_errors(output):
            node.to_zarr(  # type: ignore[call-overload]
                store, group=path or None, zarr_format=2, consolidated=False, **options
            )
    zarr.consolidate_metadata(store, zarr_format=2)
    return {key: buffer.to_bytes() for key, buffer in files.items()}


def _check_name(name: Hashable, kind: str, output: str) -> None:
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
    for sizes in grid.chunks:
        if len(set(sizes[:-1])) > 1 or not 0 < sizes[-1] <= sizes[0]:
            raise SidrValueError(
                f"variable {name!r} has Dask chunks of {sorted(set(sizes))} along one axis, so two "
                "writers would share a Zarr chunk; make them equal with .chunk()."
            )
    return tuple(sizes[0] for sizes in grid.chunks)
