"""The attributes that say what a variable's numbers mean: names, units, packing and ranges."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from dask_sidr.operators.spec import OperatorSpec

Attrs = dict[Any, Any]

# Nothing is read, so no range can be vouched for. One may also be in packed units, or be left over
# from before some arithmetic, and readers mask whatever lies outside it.
_RANGES = re.compile(
    r"(unpacked_)?(valid|actual)_(range|min|max)|DATAM(IN|AX)|STATISTICS_\w+|_ChunkSizes"
)
_NAMES = re.compile(r"standard_name|positive|GRIB_(paramId|cfName|cfVarName|name|shortName)")
_UNITS = re.compile(r"units|units_metadata|unit_long|GRIB_units|BUNIT")
_FLAGS = re.compile(r"flag_\w+")
_PACKING = re.compile(r"scale_factor|add_offset|_Unsigned|scales|offsets")
_MARKERS = ("_FillValue", "missing_value", "nodata")
_EPOCH = re.compile(r"\s+since\s.*", re.IGNORECASE | re.DOTALL)
_SMALLEST_SENTINEL = 99


def without(attrs: Mapping[Any, Any], *patterns: re.Pattern[str]) -> Attrs:
    """The attributes whose names match none of the patterns."""
    return {k: v for k, v in attrs.items() if not any(p.fullmatch(str(k)) for p in patterns)}


def described(old: xr.Variable, spec: OperatorSpec, dtype: np.dtype) -> Attrs:
    """The attributes of ``old`` that are true of a result of type ``dtype``, corrected."""
    applied, subject = _applied(old, spec)
    attrs = without(old.attrs, _RANGES)
    attrs = _with_flags(attrs, applied, old.dtype, dtype)
    attrs = _with_markers(attrs, spec, old.dtype, dtype)
    attrs = _with_packing(attrs, applied, dtype)
    attrs = _with_units(attrs, applied)
    if not applied.named:
        attrs = without(attrs, _NAMES)
    name = old.attrs.get("long_name") or str(old.attrs.get("standard_name", "")).replace("_", " ")
    if name and applied.offset != "kept":
        attrs["long_name"] = f"{spec.phrase} of {subject}{name}"
    return attrs


def with_operand_units(attrs: Attrs, spec: OperatorSpec, old: Attrs, operand: Attrs) -> Attrs:
    """With the units that follow from those of the input and of the operand, if both are plain."""
    if spec.operand == "labels":
        return attrs | {key: operand[key] for key in ("units", "calendar") if key in operand}
    if not spec.units:
        return attrs
    units = [_EPOCH.sub("", str(each.get("units", ""))) for each in (old, operand)]
    packed = "scale_factor" in old or "scale_factor" in operand
    return attrs | {"units": spec.units.format(*units)} if all(units) and not packed else attrs


def _applied(old: xr.Variable, spec: OperatorSpec) -> tuple[OperatorSpec, str]:
    """The record, corrected for this variable, and words for what the operator works on."""
    attrs = old.attrs
    if spec.sparse and old.dtype.kind != "b":
        return spec, ""
    if old.dtype.kind == "b":
        # A comparison inherits the attributes of what was compared.
        if spec.picks and str(attrs.get("standard_name")).endswith("_binary_mask"):
            return spec, ""
        power = None if spec.power is None or spec.picks else 0
        return spec.unrelated(power, spec.picks), "a condition on "
    if not spec.power:
        return spec, ""
    # Operators see stored numbers. A negative scale or a wrong sign changes their order.
    reordered = _number(attrs, "scale_factor", 1) < 0 or _changes_sign(old)
    shifted = _number(attrs, "add_offset", 0) != 0 or _EPOCH.search(str(attrs.get("units")))
    if reordered or (shifted and spec.offset == "adds up"):
        return spec.unrelated(None), "the stored numbers of "
    if not spec.picks and "flag_meanings" in attrs:
        return replace(spec, named=False, offset="cancels"), "the codes of "
    if spec.offset != "kept" and _EPOCH.search(str(attrs.get("units"))):
        return replace(spec, named=False), ""
    return spec, ""


def _number(attrs: Mapping[Any, Any], key: str, default: float) -> float:
    value = np.ravel(attrs.get(key, default))
    return float(value[0]) if value.size and value.dtype.kind in "iuf" else default


def _changes_sign(old: xr.Variable) -> bool:
    unsigned = str(old.attrs.get("_Unsigned")).lower()
    return (unsigned, old.dtype.kind) in (("true", "i"), ("false", "u"))


def _typed(value: Any, dtype: np.dtype) -> Any:
    """CF wants some attributes in their variable's own type."""
    array = np.asarray(value)
    return array.astype(dtype)[()] if array.dtype.kind in "iuf" and dtype.kind == "f" else value


def _with_flags(attrs: Attrs, spec: OperatorSpec, before: np.dtype, dtype: np.dtype) -> Attrs:
    retyped = dtype.kind != before.kind
    if not spec.picks or (retyped and "flag_masks" in attrs):
        return without(attrs, _FLAGS)
    if "flag_values" in attrs:
        return attrs | {"flag_values": _typed(attrs["flag_values"], dtype)}
    return attrs


def _with_markers(attrs: Attrs, spec: OperatorSpec, before: np.dtype, dtype: np.dtype) -> Attrs:
    """Keep a marker of missing cells only where a result equal to it must come from such cells."""
    attrs = dict(attrs)
    for key in attrs.keys() & _MARKERS:
        possible = spec.picks or (spec.offset == "kept" and _is_remote(attrs[key], before))
        if possible and before.kind != "b":
            attrs[key] = _typed(attrs[key], dtype)
        else:
            del attrs[key]
    return attrs


def _is_remote(marker: Any, dtype: np.dtype) -> bool:
    """Whether a marker lies beyond the data, as -9999 does, where no mean of them can fall."""
    values = np.ravel(marker)
    if values.dtype.kind not in "iuf":
        return False
    small = np.abs(values.astype("f8")) < _SMALLEST_SENTINEL
    return not (small & ((values != 0) | (dtype.kind != "u"))).any()


def _with_packing(attrs: Attrs, spec: OperatorSpec, dtype: np.dtype) -> Attrs:
    """The packing that turns a statistic of stored numbers into that of the true ones."""
    if spec.offset == "kept" and dtype.kind in "iu":
        return attrs
    packing = {}
    if spec.power and "scale_factor" in attrs:
        packing["scale_factor"] = _number(attrs, "scale_factor", 1) ** spec.power
    if spec.offset == "kept" and "add_offset" in attrs:
        packing["add_offset"] = _number(attrs, "add_offset", 0)
    real = dtype.type if dtype.kind == "f" else np.float64
    return without(attrs, _PACKING) | {key: real(value) for key, value in packing.items()}


def _with_units(attrs: Attrs, spec: OperatorSpec) -> Attrs:
    if spec.offset == "kept":
        return attrs
    units = _EPOCH.sub("", str(attrs.get("units", "")))
    scale = str(attrs.get("units_metadata", ""))
    attrs = {key: value for key, value in attrs.items() if key != "calendar"}
    if spec.power != 1:
        attrs = without(attrs, _UNITS)
        # xarray's note that undecoded numbers are durations.
        if str(attrs.get("dtype")).startswith("timedelta64"):
            del attrs["dtype"]
    if spec.power == 0:
        attrs["units"] = "1"
    elif spec.power and units:
        plain = spec.power == 1 or units == "1"
        attrs["units"] = units if plain else f"({units})^{spec.power}"
        if scale.startswith("temperature") and spec.offset == "cancels":
            attrs["units_metadata"] = "temperature: difference"
        elif scale.startswith("leap_seconds"):
            attrs.pop("units_metadata", None)
    return attrs
