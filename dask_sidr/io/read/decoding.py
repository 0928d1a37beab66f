"""Turn stored values into the values that xarray gives, by the CF conventions."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from dask_sidr.compat.xarray import decode_cf_variable
from dask_sidr.io.read import loops

Attrs = Mapping[str, Any]
Number = np.number | float
DecodeTimes = bool | xr.coders.CFDatetimeCoder
"""The ``decode_times`` option, as xarray takes it."""

PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
CODING = (*PACKING, "units", "calendar", "dtype", "_Encoding")
"""The attributes that decide what a stored value means."""

_BLOCK_CELLS = 1 << 15


def coding_of(attrs: Attrs) -> Attrs:
    """Return the attributes that CF decoding uses, such as scale, fill value and units."""
    return {name: attrs[name] for name in CODING if name in attrs}


def coding_key(dtype: np.dtype, attrs: Attrs) -> tuple:
    """Return a key that is equal for variables whose stored values decode alike.

    It holds the attributes' types too, since that of the scale sets the decoded dtype.
    """
    return dtype.str, *(
        (name, type(value).__name__, repr(np.asarray(value).tolist()))
        for name, value in coding_of(attrs).items()
    )


@dataclass(frozen=True)
class Unpacking:
    """Decodes numbers: views them as ``stored``, casts to ``dtype``, masks, scales and shifts."""

    stored: np.dtype
    dtype: np.dtype
    fills: tuple[Number, ...]
    scale: Number | None
    offset: Number | None

    def description(self) -> dict[str, object]:
        """Return the dtypes, fill values, scale and offset as plain data, for hashing."""
        terms = {"fills": self.fills, "scale": self.scale, "offset": self.offset}
        return {"stored": self.stored.name, "dtype": self.dtype.name, **terms}

    @property
    def in_place(self) -> bool:
        """Return whether the values can be decoded in the array that they were read into."""
        return self.stored == self.dtype

    def __call__(self, raw: np.ndarray, out: np.ndarray) -> None:
        """Decode stored numbers ``raw`` into ``out``: mask fill values, scale and add the offset.

        Both arrays are C-contiguous. If ``in_place``, they are the same memory.
        """
        raw, out = raw.reshape(-1).view(self.stored), out.reshape(-1)
        only_masks = self.in_place and self.scale is None and self.offset is None
        if only_masks and (self.dtype == np.float32 or not self.fills):
            for fill in self.fills:
                loops.mask_float32(out, fill)
        elif self.stored == np.int16 and self.dtype in loops.UNPACK_INT16 and len(self.fills) < 2:
            loops.UNPACK_INT16[self.dtype](raw, self._terms(), out)
        else:
            for start in range(0, out.size, _BLOCK_CELLS):
                block = slice(start, start + _BLOCK_CELLS)
                self._unpack(raw[block], out[block])

    def _terms(self) -> np.ndarray:
        """Return the scale, offset and fill value as an array for the compiled loops."""
        scale = 1 if self.scale is None else self.scale
        offset = -0.0 if self.offset is None else self.offset  # +0.0 would change -0.0
        return np.array([scale, offset, self.fills[0] if self.fills else np.nan], self.dtype)

    def _unpack(self, raw: np.ndarray, out: np.ndarray) -> None:
        """Decode ``raw`` into ``out`` with NumPy: cast, mask fill values, scale and offset."""
        if not self.in_place:
            out[...] = raw
        for fill in self.fills:
            np.putmask(out, out == fill, np.nan)
        if self.scale is not None:
            out *= self.scale
        if self.offset is not None:
            out += self.offset


@dataclass(frozen=True)
class LibraryDecoding:
    """Decodes dates, durations, text and booleans with xarray's own coders."""

    dtype: np.dtype
    attrs: Attrs
    # Dask names hash the repr, and this may be an object that shows only its address.
    decode_times: DecodeTimes = field(repr=False)
    in_place = False

    def description(self) -> dict[str, object]:
        """Return the dtype and the attributes as plain data, for hashing."""
        return {"dtype": self.dtype.name, "attrs": self.attrs}

    def __call__(self, raw: np.ndarray, out: np.ndarray) -> None:
        """Decode stored dates, durations, text or booleans from ``raw`` into ``out``, with xarray.

        If ``raw`` has an extra last axis, that holds the characters of strings.
        """
        variable = xr.Variable([f"axis_{n}" for n in range(raw.ndim)], raw, dict(self.attrs))
        out[...] = decode_cf_variable(
            "values", variable, decode_times=self.decode_times, stack_char_dim=raw.ndim > out.ndim
        ).values


Decoding = Unpacking | LibraryDecoding


def decoding_for(
    stored: np.dtype, attrs: Attrs, like: np.dtype, decode_times: DecodeTimes
) -> Decoding:
    """Return the decoder for a variable with this stored dtype and these attributes.

    ``like`` is the dtype that xarray decodes it to, which tells numbers from dates and text.
    """
    coding = coding_of(attrs)
    if stored.kind in "iuf" and like.kind in "iuf":
        return _unpacking(stored, {name: coding[name] for name in PACKING if name in coding})
    if stored.kind in "iuf" and like.kind == "O":
        decode_times = xr.coders.CFDatetimeCoder(use_cftime=True)
    return LibraryDecoding(like, coding, decode_times)


def _unpacking(stored: np.dtype, packing: Attrs) -> Unpacking:
    """Return the decoder for numbers with these CF packing attributes, as xarray reads them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xr.SerializationWarning)  # the dataset has warned once
        dtype = decode_cf_variable("", xr.Variable("x", np.empty(0, stored), packing)).dtype
    fills = [fill for name in ("missing_value", "_FillValue") for fill in _listed(packing, name)]
    flips = {("i", "true"): "u", ("u", "false"): "i"}
    if sign := flips.get((stored.kind, packing.get("_Unsigned", ""))):
        declared = _listed(packing, "_FillValue")
        flipped = np.array(declared, stored).view(f"{sign}{stored.itemsize}")
        fills = [fill for fill in fills if fill not in declared] + flipped.tolist()
        stored = flipped.dtype
    terms = packing.get("scale_factor"), packing.get("add_offset")
    scale, offset = (
        np.asarray(term).item() if term is not None and np.ndim(term) else term for term in terms
    )
    return Unpacking(stored, dtype, matchable(fills, dtype), scale, offset)


def _listed(packing: Attrs, name: str) -> list[Number]:
    """Return the fill values in the attribute ``name`` of ``packing``, as a list of numbers.

    Text and NaN are left out, since they equal no number.
    """
    values = np.ravel(packing.get(name, []))
    return list(values[~np.isnan(values)]) if values.dtype.kind in "iuf" else []


def matchable(fills: Iterable[Number], dtype: np.dtype) -> tuple[Number, ...]:
    """Return the fill values that ``dtype`` can hold exactly, converted to it and sorted."""
    with np.errstate(over="ignore"):
        return tuple(sorted({dtype.type(fill) for fill in fills if dtype.type(fill) == fill}))
