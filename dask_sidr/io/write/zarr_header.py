"""Encodes all of a Zarr output but its blocks, in memory."""

from collections.abc import Hashable

import numcodecs
import numpy as np
import xarray as xr
from dask.array.core import normalize_chunks
from toolz import dissoc
from zarr.storage import MemoryStore

from dask_sidr.errors import SidrValueError
from dask_sidr.io.trees import Tree, key_in, nodes_of
from dask_sidr.io.write.encoding import SHUFFLES
from dask_sidr.io.write.header import encoding_errors, with_numbered_dates
from dask_sidr.io.write.sink import BlockGrid, Grids
from dask_sidr.io.write.zarr_metadata import ZarrFormat

# Every reader of Zstandard verifies its checksum.
_COMPRESSOR = numcodecs.Zstd(1, checksum=True)
# The default of older stores, and of Zarr format 3, which shuffles bytes only as a part of Blosc.
_BLOSC = numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE)
_NAME_BYTES = 255


def encode_header(
    header: Tree, grids: Grids, output: str, form: ZarrFormat, checksums: bool = True
) -> dict[str, bytes]:
    """Encode a result's metadata and coordinates as Zarr, and return each file's bytes by key.

    These are all the files of a finished store but the chunks of the variables in ``grids``, which
    are written later. Without ``checksums``, those variables get the default codec of stores from
    before checkpoint format 3. ``output`` is the name that errors show.
    """
    files: dict = {}
    store = MemoryStore(files)
    options = {"compute": False, "safe_chunks": False, "write_empty_chunks": True}
    for path, node in nodes_of(header).items():
        with encoding_errors(output):
            node = with_numbered_dates(node)
        for group in filter(None, path.split("/")):
            _check_name(group, "group", output)
        for name, variable in node.variables.items():
            _check_name(name, "variable", output)
            if grid := grids.get(key_in(path, name)):
                variable.data = variable.data.astype(grid.dtype)
                variable.encoding |= _chunking(name, grid, variable.encoding)
            elif shards := variable.encoding.get("shards"):
                whole = BlockGrid(normalize_chunks(shards, variable.shape), variable.dtype)
                variable.encoding |= _chunking(name, whole, variable.encoding)
            if form.number == 3:
                _set_format3_encoding(name, variable)
            elif "compressors" not in variable.encoding:
                variable.encoding |= _default_codecs(variable, checksums or not grid)
        with encoding_errors(output):
            node.to_zarr(  # type: ignore[call-overload]
                store, group=path or None, zarr_format=form.number, consolidated=False, **options
            )
    return form.summarised({key: buffer.to_bytes() for key, buffer in files.items()}, {})


def _set_format3_encoding(name: Hashable, variable: xr.Variable) -> None:
    """Set a variable's encoding in place to types and codecs of Zarr format 3, with CRC32C last."""
    encoding = variable.encoding
    chosen = encoding.get("compressors", [_BLOSC]) or ()
    codecs = [_format3_codec(name, codec) for codec in chosen if codec.codec_id != "crc32c"]
    encoding["compressors"] = (*codecs, {"name": "crc32c"})
    if variable.dtype.kind == "U":  # Text of a fixed width is not in the specification.
        encoding["dtype"] = np.dtypes.StringDType()
    if (fill := (encoding | variable.attrs).get("_FillValue")) is not None:
        encoding["fill_value"] = fill


def _format3_codec(name: Hashable, codec: numcodecs.abc.Codec) -> dict[str, object]:
    """Return the entry in Zarr format 3 metadata for a numcodecs compressor.

    Raise, naming the variable ``name``, unless it is Blosc, Zstandard or gzip.
    """
    if codec.codec_id not in ("blosc", "zstd", "gzip"):
        raise SidrValueError(
            f"{name!r} cannot be compressed with {codec.codec_id!r}, which Zarr format 3 does not "
            "specify; use Blosc, Zstandard or gzip."
        )
    config = dissoc(codec.get_config(), "id", "typesize")
    if codec.codec_id == "blosc":
        config["shuffle"] = SHUFFLES[abs(codec.shuffle)]  # -1 leaves the choice to Blosc.
    return {"name": codec.codec_id, "configuration": config}


def _default_codecs(variable: xr.Variable, checksum: bool) -> dict[str, tuple]:
    """Return the Zarr compressor and filters for a variable whose user chose no compressor.

    They are Zstandard with a checksum, or without ``checksum`` the Blosc of older stores.
    """
    if not checksum:
        return {"compressors": (_BLOSC,)}
    # Numbers compress far better with their bytes shuffled. That needs the stored item size, which
    # is known only for variables that are written in blocks: xarray may still convert the others.
    dtype = variable.encoding.get("dtype", variable.dtype)
    size = 1 if variable.chunks is None else np.dtype(dtype).itemsize
    shuffled = size > 1 and "filters" not in variable.encoding
    filters = {"filters": (numcodecs.Shuffle(size),)} if shuffled else {}
    return {"compressors": (_COMPRESSOR,), **filters}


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


def _chunking(name: Hashable, grid: BlockGrid, encoding: dict) -> dict[str, tuple[int, ...]]:
    """Return the Zarr ``chunks`` and ``shards`` that store each Dask chunk of a variable as a file.

    ``shards`` are given only if ``encoding`` asks for them. ``grid`` has the Dask chunks.
    """
    block = _block_shape(name, grid)
    if not (block and encoding.get("shards")):
        return {"chunks": block}
    shape = tuple(map(sum, grid.chunks))
    chunks = tuple(sizes[0] for sizes in normalize_chunks(encoding["chunks"], shape))
    # A shard is whole chunks, so the only one along an axis may reach past its end.
    shards = tuple(-(-cells // step) * step for cells, step in zip(block, chunks, strict=True))
    if any(len(sizes) > 1 and sizes[0] != n for sizes, n in zip(grid.chunks, shards, strict=True)):
        raise SidrValueError(
            f"the shards of {name!r} are {block}, which do not hold whole chunks of {chunks}; "
            "make each length a multiple of the chunk's."
        )
    return {"chunks": chunks, "shards": shards}


def _block_shape(name: Hashable, grid: BlockGrid) -> tuple[int, ...]:
    """Return the shape of a variable's full Dask chunks. Raise if they are too uneven for Zarr."""
    for sizes in grid.chunks:
        if len(set(sizes[:-1])) > 1 or not 0 < sizes[-1] <= sizes[0]:
            raise SidrValueError(
                f"variable {name!r} has Dask chunks of {sorted(set(sizes))} along one axis, so two "
                "writers would share a Zarr chunk; make them equal with .chunk()."
            )
    return tuple(sizes[0] for sizes in grid.chunks)
