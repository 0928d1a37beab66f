"""How a user wants an output stored: compression, packing, and a line for its history."""

import datetime
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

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
_ZARR = ("compressors", "compressor", "filters", "chunks")
_NETCDF = (
    *("zlib", "compression", "complevel", "shuffle", "fletcher32", "chunksizes", "blosc_shuffle"),
    *("least_significant_digit", "significant_digits", "quantize_mode"),
)
_RANGES = ("valid_range", "valid_min", "valid_max")


@dataclass(frozen=True)
class WriteOptions:
    """``encoding`` is by variable, or by path in a tree. ``command`` goes into ``history``."""

    encoding: Mapping[Hashable, Mapping[str, Any]] = field(default_factory=dict)
    command: str | None = None

    @classmethod
    def of(cls, encoding: object, command: str | None) -> Self:
        given: Any = {} if encoding is None else encoding
        if not isinstance(given, Mapping) or not all(
            isinstance(v, Mapping) for v in given.values()
        ):
            raise SidrTypeError(
                f"encoding is {checks.shown(encoding)}, but it maps variables to their settings; "
                "write it like {'tas': {'dtype': 'float32'}}."
            )
        flat: dict[Hashable, Any] = {}
        for name, settings in given.items():
            # xarray's writers of trees take the variables group by group.
            if settings and all(isinstance(each, Mapping) for each in settings.values()):
                flat |= {f"{name}/{key}".lstrip("/"): each for key, each in settings.items()}
            else:
                flat[name.lstrip("/") if isinstance(name, str) else name] = settings
        return cls(flat, command)

    def blocks(self, variables: Mapping[Hashable, xr.Variable]) -> dict[Hashable, tuple]:
        """The blocks of the variables whose Zarr chunks are given, since those are the same."""
        found = {}
        for key in self.encoding.keys() & variables.keys():
            if (chunks := self.encoding[key].get("chunks")) is not None:
                try:
                    found[key] = normalize_chunks(chunks, variables[key].shape)
                except (ValueError, TypeError, NotImplementedError):
                    raise SidrValueError(
                        f"the chunks of {key!r} cannot be {checks.shown(chunks)}; give a length "
                        f"for each of {checks.listed(variables[key].dims)}."
                    ) from None
        return found

    def stamped(self, digest: str) -> str:
        """Return a hash that covers the encoding too, so that no store mixes two encodings."""
        plain = sorted(
            [str(name), key, _plain(key, value)]
            for name, settings in self.encoding.items()
            for key, value in settings.items()
        )
        return fingerprint(digest, plain) if self.encoding else digest

    def applied(self, header: Tree, location: OutputPath) -> Tree:
        header = map_nodes(xr.Dataset.copy, header)
        variables = variables_of(header)
        for name, settings in self.encoding.items():
            if name not in variables:
                raise SidrValueError(
                    f"encoding names {name!r}{checks.suggestion(name, variables)}, which the "
                    f"result lacks; it has {checks.listed(variables)}."
                )
            _apply(name, variables[name], settings, location.suffix == ".zarr")
        if self.command:
            now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
            earlier = header.attrs.get("history", "")
            header.attrs["history"] = f"{now}: {self.command}\n{earlier}".strip()
        return header


def _plain(key: str, value: Any) -> Any:
    if key in _ZARR[:3]:
        return [codec.get_config() for codec in _codecs(value)]
    return np.dtype(value).str if key == "dtype" else value


def _apply(name: Hashable, variable: xr.Variable, settings: Mapping[str, Any], zarr: bool) -> None:
    allowed: tuple[str, ...] = _ZARR if zarr else _NETCDF
    if variable.dtype.kind in "biuf" or variable.chunks is None:
        allowed = (*allowed, *_PACKING, *(_DATES if variable.dtype.kind in "mMO" else ()))
    for key, value in settings.items():
        if key not in allowed:
            raise SidrValueError(
                f"the encoding of {name!r} in {'Zarr' if zarr else 'NetCDF'} cannot have {key!r}"
                f"{checks.suggestion(key, allowed)}; use {checks.listed(allowed)}."
            )
        if key in _ZARR[:3]:
            key, value = "filters" if key == "filters" else "compressors", _codecs(value) or None
        variable.encoding[key] = checks.numeric_dtype(key, value) if key == "dtype" else value
        variable.attrs.pop(key, None)
    if settings.keys() & {"scale_factor", "add_offset"}:
        # CF takes these to be in the packed numbers.
        variable.attrs = {k: v for k, v in variable.attrs.items() if k not in _RANGES}


def _codecs(given: Any) -> tuple[numcodecs.abc.Codec, ...]:
    """Outputs are in Zarr format 2, so a codec of format 3 gives way to its numcodecs twin."""
    several = given if isinstance(given, list | tuple) else [given] * (given is not None)
    found = []
    for codec in several:
        try:
            if not isinstance(codec, numcodecs.abc.Codec):
                named = codec.to_dict()
                config = {**named["configuration"], "id": named["name"].removeprefix("numcodecs.")}
                if isinstance(shuffle := config.get("shuffle"), str):
                    config["shuffle"] = ("noshuffle", "shuffle", "bitshuffle").index(shuffle)
                    del config["typesize"]
                codec = numcodecs.get_codec(config)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise SidrTypeError(
                f"{checks.shown(codec)} is no codec of Zarr format 2; pass one from numcodecs, "
                "such as numcodecs.Zstd(5)."
            ) from None
        found.append(codec)
    return tuple(found)


@dataclass(frozen=True)
class Packing:
    """Turns blocks into the numbers that are stored, as xarray does, but refuses what it wraps."""

    name: Hashable
    encoding: dict[str, Any]

    @classmethod
    def of(cls, name: Hashable, variable: xr.Variable) -> Self | None:
        encoding = {k: v for k in _PACKING if (v := variable.encoding.get(k)) is not None}
        return cls(name, encoding) if encoding and variable.dtype.kind in "biuf" else None

    def pack(self, values: np.ndarray) -> np.ndarray:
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
        attrs = {key: value for key, value in self.encoding.items() if key != "dtype"}
        attrs |= {key: stored.dtype.type(attrs[key]) for key in attrs.keys() & _FILLS}
        decoded = decode_cf_variable(self.name, xr.Variable("cell", stored.ravel(), attrs))
        return decoded.values.reshape(stored.shape)
