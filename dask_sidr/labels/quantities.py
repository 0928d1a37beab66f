"""Corrects the attributes that say what a variable's numbers mean: names, units, packing, ranges.

A *marker* is a value that stands for missing cells, such as ``_FillValue``. *Packing* is the scale
and offset that turn stored numbers into true ones; it is among the attributes of undecoded input.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from dask_sidr.operators.spec import OperatorSpec

Attrs = dict[str, Any]
"""The attributes of an xarray object, whose values may be of any type."""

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


def without(attrs: Attrs, pattern: re.Pattern[str]) -> Attrs:
    """Return a copy of the attributes without those whose whole name matches the pattern."""
    return {k: v for k, v in attrs.items() if not pattern.fullmatch(str(k))}


def described(old: xr.Variable, spec: OperatorSpec, dtype: np.dtype) -> Attrs:
    """Return the attributes for the result of the operator ``spec`` on the variable ``old``.

    Names, units, flags, missing values and packing are kept, corrected or dropped, so that they
    are true of the result, whose type is ``dtype``.
    """
    applied, subject = _applied(old, spec)
    attrs = without(old.attrs, _RANGES)
    if not applied.picks or (dtype.kind != old.dtype.kind and "flag_masks" in attrs):
        attrs = without(attrs, _FLAGS)
    for key in attrs.keys() & _MARKERS:
        # A marker stays only where a result that equals it must come from missing cells.
        safe = spec.picks or (spec.offset == "kept" and _is_remote(attrs[key], old.dtype))
        if not safe or old.dtype.kind == "b":
            del attrs[key]
    # CF wants these in their variable's own type.
    for key in attrs.keys() & {"flag_values", *_MARKERS}:
        if dtype.kind == "f" and (value := np.asarray(attrs[key])).dtype.kind in "iuf":
            attrs[key] = value.astype(dtype)[()]
    if applied.offset != "kept" or dtype.kind not in "iu":
        attrs = _with_packing(attrs, applied, dtype)
    if not applied.named:
        attrs = without(attrs, _NAMES)
    if applied.offset == "kept":
        return attrs
    attrs = _with_units(attrs, applied)
    name = old.attrs.get("long_name") or str(old.attrs.get("standard_name", "")).replace("_", " ")
    if name:
        attrs["long_name"] = f"{spec.phrase} of {subject}{name}"
    return attrs


def with_operand_units(attrs: Attrs, spec: OperatorSpec, old: Attrs, operand: Attrs) -> Attrs:
    """Return ``attrs`` with the units of a statistic of two variables, such as a slope.

    ``old`` and ``operand`` are the attributes of those two. Units are combined only if both have
    them and neither is packed. A statistic that returns the operand's labels takes the operand's
    units.
    """
    if spec.operand == "labels":
        return attrs | {key: operand[key] for key in ("units", "calendar") if key in operand}
    if not spec.units:
        return attrs
    units = [_EPOCH.sub("", str(each.get("units", ""))) for each in (old, operand)]
    packed = "scale_factor" in old or "scale_factor" in operand
    return attrs | {"units": spec.units.format(*units)} if all(units) and not packed else attrs


def _applied(old: xr.Variable, spec: OperatorSpec) -> tuple[OperatorSpec, str]:
    """Return an operator's description ``spec``, adjusted for the variable ``old``, and a prefix.

    The description says which names and units a result keeps. It keeps fewer if ``old`` holds
    booleans, flags, undecoded times or certain packed numbers. The prefix is the words to put
    before the variable's name in ``long_name``, such as "the codes of ".
    """
    attrs = old.attrs
    is_mask = str(attrs.get("standard_name")).endswith("_binary_mask")
    if old.dtype.kind == "b" and not (spec.picks and is_mask):
        # A comparison inherits the attributes of what was compared.
        power = None if spec.power is None or spec.picks else 0
        return spec.unrelated(power, spec.picks), "a condition on "
    if old.dtype.kind == "b" or spec.sparse or not spec.power:
        return spec, ""
    # Operators see stored numbers. A negative scale or a wrong sign changes their order.
    unsigned = str(attrs.get("_Unsigned")).lower()
    wrong_sign = (unsigned, old.dtype.kind) in (("true", "i"), ("false", "u"))
    has_epoch = _EPOCH.search(str(attrs.get("units")))
    shifted = _number(attrs, "add_offset", 0) != 0 or has_epoch
    if (
        wrong_sign
        or _number(attrs, "scale_factor", 1) < 0
        or (shifted and spec.offset == "adds up")
    ):
        return spec.unrelated(None), "the stored numbers of "
    if not spec.picks and "flag_meanings" in attrs:
        return replace(spec, named=False, offset="cancels"), "the codes of "
    if spec.offset != "kept" and has_epoch:
        return replace(spec, named=False), ""
    return spec, ""


def _number(attrs: Attrs, key: str, default: float) -> float:
    """Return the attribute ``key`` as a float, or ``default`` if it is absent or no number."""
    value = np.ravel(attrs.get(key, default))
    return float(value[0]) if value.size and value.dtype.kind in "iuf" else default


def _is_remote(marker: ArrayLike, dtype: np.dtype) -> bool:
    """Return whether the fill value ``marker`` lies where no mean of real data falls, like -9999.

    That is taken to hold for NaN, for a magnitude of 99 or more, and for 0 in unsigned data.
    """
    values = np.ravel(marker)
    if values.dtype.kind not in "iuf":
        return False
    small = np.abs(values.astype("f8")) < _SMALLEST_SENTINEL
    return not (small & ((values != 0) | (dtype.kind != "u"))).any()


def _with_packing(attrs: Attrs, spec: OperatorSpec, dtype: np.dtype) -> Attrs:
    """Return ``attrs`` with the ``scale_factor`` and ``add_offset`` that decode a result.

    The operator ``spec`` has run on packed numbers. Its result, of type ``dtype``, then decodes to
    the same statistic of the true values.
    """
    packing = {}
    if spec.power and "scale_factor" in attrs:
        packing["scale_factor"] = _number(attrs, "scale_factor", 1) ** spec.power
    if spec.offset == "kept" and "add_offset" in attrs:
        packing["add_offset"] = _number(attrs, "add_offset", 0)
    real = dtype.type if dtype.kind == "f" else np.float64
    return without(attrs, _PACKING) | {key: real(value) for key, value in packing.items()}


def _with_units(attrs: Attrs, spec: OperatorSpec) -> Attrs:
    """Return the attributes with the units of a result that is a sum, a spread or a count.

    The input's units lose their epoch and calendar, and are raised to the operator's power.
    """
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
