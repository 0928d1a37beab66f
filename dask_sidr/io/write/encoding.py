"""How a user wants an output stored: compression, packing, and a line for its history."""

import datetime
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numcodecs
import numpy as np
import xarray as xr
from dask.array.core import normalize_chunks

from dask_sidr import checks
from dask_sidr.compat.xarray import decode_cf_variable, encode_cf_variable
from dask_sidr.errors import SidrTypeError, SidrValueError
from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.io.trees import Tree, map_nodes, variables_of
from dask_sidr.io.write.output_path import OutputPath

_FILLS = ("_FillValue", "missing_value")
_PACKING = ("dtype", "scale_factor", "add_offset", *_FILLS)
_DATES = ("units", "calendar")
_CODECS = ("compressors", "compressor", "filters")
_NETCDF = (
    *("zlib", "compression", "complevel", "shuffle", "fletcher32", "chunksizes", "blosc_shuffle"),
    *("least_significant_digit", "significant_digits", "quantize_mode"),
)
_ALLOWED: dict[str, tuple[str, ...]] = {
    "NetCDF": _NETCDF,
    "Zarr format 2": (*_CODECS, "chunks"),
    "Zarr format 3": ("compressors", "compressor", "chunks", "shards"),
}
SHUFFLES: tuple[Literal["noshuffle", "shuffle", "bitshuffle"], ...] = (
    "noshuffle",
    "shuffle",
    "bitshuffle",
)
"""What Zarr format 3 calls the ways of shuffling that Blosc numbers."""
VALID_RANGES = frozenset({"valid_range", "valid_min", "valid_max"})

Settings = Mapping[str, Any]
"""The encoding of one variable, as xarray takes it, such as ``{"dtype": "float32"}``."""


@dataclass(frozen=True)
class WriteOptions:
    """The user's choices about how an output is stored.

    ``encoding`` holds xarray's settings by variable, or by path in a tree. ``command`` is the
    command line to add to the ``history`` attribute. ``zarr_format`` is that of a Zarr output.
    """

    encoding: Mapping[Hashable, Settings] = field(default_factory=dict)
    command: str | None = None
    zarr_format: int = 2

    @classmethod
    def of(cls, encoding: object, command: str | None, zarr_format: int = 2) -> Self:
        """Build the options for writing an output from the user's arguments, checking ``encoding``.

        An encoding that is nested by DataTree group is flattened to one entry for each variable's
        path. ``command`` is the command line to add to the ``history`` attribute.
        """
        given = {} if encoding is None else encoding
        if not isinstance(given, Mapping) or not all(
            isinstance(v, Mapping) for v in given.values()
        ):
            raise SidrTypeError(
                f"encoding is {checks.shown(encoding)}, but it maps variables to their settings; "
                "write it like {'tas': {'dtype': 'float32'}}."
            )
        flat: dict[Hashable, Settings] = {}
        for name, settings in given.items():
            # xarray's writers of trees take the variables group by group.
            if settings and all(isinstance(each, Mapping) for each in settings.values()):
                flat |= {f"{name}/{key}".lstrip("/"): each for key, each in settings.items()}
            else:
                flat[name.lstrip("/") if isinstance(name, str) else name] = settings
        return cls(flat, command, zarr_format)

    def with_chunks(self, chunks: Mapping[Hashable, tuple[int, ...]]) -> Self:
        """Return a copy in which variables get these Zarr chunk shapes, unless the user set some.

        The shapes become part of the encoding, so a store with other chunks will not be resumed.
        """
        added = {key: {"chunks": chunks[key], **self.encoding.get(key, {})} for key in chunks}
        return replace(self, encoding={**self.encoding, **added})

    def blocks(self, variables: Mapping[Hashable, xr.Variable]) -> dict[Hashable, tuple]:
        """Return the Dask chunks that variables must have to suit the user's encoding of chunks.

        In Zarr a Dask chunk must be one of the ``chunks``, or of the ``shards``, so that each file
        has one writer. In NetCDF it must hold whole ``chunksizes``, so that a worker can compress
        those. Variables on which the encoding makes no demand are left out.
        """
        found = {}
        for key in self.encoding.keys() & variables.keys():
            settings = self.encoding[key]
            if settings.get("shards") and (self.zarr_format != 3 or not settings.get("chunks")):
                raise SidrValueError(
                    f"the shards of {key!r} need a Zarr store with zarr_format=3, and the chunks "
                    "that they are to hold; give both."
                )
            for unit in (unit for unit in ("chunks", "shards") if settings.get(unit) is not None):
                try:
                    found[key] = normalize_chunks(settings[unit], variables[key].shape)
                except (ValueError, TypeError, NotImplementedError):
                    raise SidrValueError(
                        f"the {unit} of {key!r} cannot be {checks.shown(settings[unit])}; give a "
                        f"length for each of {checks.listed(variables[key].dims)}."
                    ) from None
            if whole := _whole_chunks(variables[key], settings.get("chunksizes")):
                found[key] = whole
        return found

    def stamped(self, digest: str) -> str:
        """Return the hash ``digest`` combined with the user's encoding, or unchanged without one.

        This keeps a store from being resumed in another encoding.
        """
        plain = sorted(
            [str(name), key, _for_hashing(key, value)]
            for name, settings in self.encoding.items()
            for key, value in settings.items()
        )
        return fingerprint(digest, plain) if self.encoding else digest

    def applied(self, header: Tree, location: OutputPath) -> Tree:
        """Return a copy of a Dataset or DataTree with the user's encoding set on its variables.

        Any command line is added to the ``history`` attribute. The suffix of ``location`` decides
        whether the settings of Zarr or of NetCDF are allowed.
        """
        header = map_nodes(xr.Dataset.copy, header)
        variables = variables_of(header)
        form = f"Zarr format {self.zarr_format}" if location.suffix == ".zarr" else "NetCDF"
        for name, settings in self.encoding.items():
            if name not in variables:
                raise SidrValueError(
                    f"encoding names {name!r}{checks.suggestion(name, variables)}, which the "
                    f"result lacks; it has {checks.listed(variables)}."
                )
            _apply(name, variables[name], settings, form)
        if self.command:
            now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
            earlier = header.attrs.get("history", "")
            header.attrs["history"] = f"{now}: {self.command}\n{earlier}".strip()
        return header


def _whole_chunks(variable: xr.Variable, chunksizes: object) -> tuple[int, ...] | None:
    """Return a Dask chunk shape that holds whole NetCDF chunks, and is near the present size.

    Return None if ``variable`` needs no rechunking, or if ``chunksizes`` are absent or invalid.
    Invalid ones are left for the NetCDF library to report.
    """
    if not (variable.chunks and isinstance(chunksizes, Sequence)) or variable.dtype.names:
        return None
    pairs = zip(chunksizes, variable.shape, strict=False)
    fits = [isinstance(step, int | np.integer) and 0 < step <= length for step, length in pairs]
    if len(chunksizes) != variable.ndim or not all(fits):
        return None
    steps, old = np.array(chunksizes), np.array(variable.data.chunksize)
    whole_axis = old == variable.shape
    if (whole_axis | (old % steps == 0)).all():
        return None
    shape = np.where(whole_axis, old, np.maximum(np.round(old / steps), 1) * steps)
    # Where a chunk is much longer than a block was, the block gives way along other axes.
    for a, step in enumerate(steps):
        if (growth := (shape / old).prod()) > 2:
            shape[a] = max(shape[a] / growth // step, 1) * step
    return tuple(map(int, shape))


def _for_hashing(key: str, value: Any) -> object:
    """Return the value of one encoding setting in a form that is the same for all its spellings."""
    if key in _CODECS:
        return [codec.get_config() for codec in _codecs(value)]
    return np.dtype(value).str if key == "dtype" else value


def _apply(name: Hashable, variable: xr.Variable, settings: Settings, form: str) -> None:
    """Set a user's encoding on ``variable`` in place. Raise for a setting that is not supported.

    ``form`` names the file format, such as "NetCDF" or "Zarr format 2".
    """
    allowed = _ALLOWED[form]
    if variable.dtype.kind in "biuf" or variable.chunks is None:
        allowed = (*allowed, *_PACKING, *(_DATES if variable.dtype.kind in "mMO" else ()))
    for key, value in settings.items():
        if key not in allowed:
            raise SidrValueError(
                f"the encoding of {name!r} in {form} cannot have {key!r}"
                f"{checks.suggestion(key, allowed)}; use {checks.listed(allowed)}."
            )
        if key in _CODECS:
            key, value = "filters" if key == "filters" else "compressors", _codecs(value) or None
        variable.encoding[key] = checks.numeric_dtype(key, value) if key == "dtype" else value
        variable.attrs.pop(key, None)
    if settings.keys() & {"scale_factor", "add_offset"}:
        # CF would read the valid range as one of packed numbers, which it is not.
        variable.attrs = {k: v for k, v in variable.attrs.items() if k not in VALID_RANGES}


def _codecs(given: Any) -> tuple[numcodecs.abc.Codec, ...]:
    """Return a user's codec, list of codecs or None as a tuple of numcodecs codecs."""
    several = given if isinstance(given, list | tuple) else [given] * (given is not None)
    return tuple(map(_codec, several))


def _codec(given: Any) -> numcodecs.abc.Codec:
    """Return a user's codec from numcodecs or Zarr as one of numcodecs. Refuse anything else."""
    try:
        return given if isinstance(given, numcodecs.abc.Codec) else as_numcodec(given.to_dict())
    except (AttributeError, KeyError, TypeError, ValueError):
        raise SidrTypeError(
            f"{checks.shown(given)} is no codec for an output; pass one from numcodecs, "
            "such as numcodecs.Zstd(5)."
        ) from None


def as_numcodec(named: Mapping) -> numcodecs.abc.Codec:
    """Return the numcodecs codec that matches a codec's JSON entry in Zarr format 3 metadata."""
    config = {**named.get("configuration", {}), "id": named["name"].removeprefix("numcodecs.")}
    if isinstance(shuffle := config.get("shuffle"), str):
        config["shuffle"] = SHUFFLES.index(shuffle)
        del config["typesize"]
    return numcodecs.get_codec(config)


@dataclass(frozen=True)
class Packing:
    """A variable's stored dtype, scale, offset and fill value, as CF defines packed data.

    It packs blocks as xarray does, but refuses a value that xarray would let overflow.
    """

    name: Hashable
    encoding: Settings

    @classmethod
    def of(cls, name: Hashable, variable: xr.Variable) -> Self | None:
        """Return the stored dtype, scale, offset and fill values from a variable's encoding.

        Return None if the encoding has none of these, or the variable is not numeric.
        """
        encoding = {k: v for k in _PACKING if (v := variable.encoding.get(k)) is not None}
        return cls(name, encoding) if encoding and variable.dtype.kind in "biuf" else None

    def pack(self, values: np.ndarray) -> np.ndarray:
        """Return ``values`` scaled and cast for storage, with the fill value in place of NaN.

        Raise if a value does not fit the stored dtype, or would be read back as missing.
        """
        dtype = self.encoding.get("dtype", values.dtype)
        fills = [self.encoding[key] for key in _FILLS if key in self.encoding]
        scaling = {k: v for k, v in self.encoding.items() if k in ("scale_factor", "add_offset")}
        numbers = encode_cf_variable(xr.Variable("cell", values.ravel(), encoding=scaling)).values
        absent = numbers != numbers
        if dtype.kind in "iu" and numbers.dtype.kind == "f":
            numbers = numbers.round()
        with np.errstate(all="ignore"):
            stored = numbers.astype(dtype)
        lost = np.isinf(stored) & ~np.isinf(numbers) if dtype.kind == "f" else stored != numbers
        if (lost := (lost | np.isin(stored, fills)) & ~absent).any():
            raise SidrValueError(
                f"the encoding of {self.name!r} cannot hold the value {values.ravel()[lost][0]}; "
                "change its dtype, scale_factor, add_offset or _FillValue."
            )
        if absent.any() and not fills and dtype.kind != "f":
            raise SidrValueError(
                f"{self.name!r} has missing values, which {dtype} cannot hold; add a _FillValue "
                "to its encoding."
            )
        if fills:
            stored[absent] = fills[0]
        return stored.reshape(values.shape)

    def unpack(self, stored: np.ndarray) -> np.ndarray:
        """Return the values that stored numbers stand for, with NaN in place of the fill value."""
        attrs = {key: value for key, value in self.encoding.items() if key != "dtype"}
        attrs |= {key: stored.dtype.type(attrs[key]) for key in attrs.keys() & _FILLS}
        decoded = decode_cf_variable(self.name, xr.Variable("cell", stored.ravel(), attrs))
        return decoded.values.reshape(stored.shape)
