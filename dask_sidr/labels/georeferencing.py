"""Attributes that describe the grid in space and time: corrected for a new grid, or dropped."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr

from dask_sidr.labels.directions import Dims
from dask_sidr.labels.quantities import Attrs, without
from dask_sidr.rules.rule import Spacing

_OF_TIME = re.compile(
    r"frequency|(time|temporal)_(coverage_\w+|resolution|increment)|(start|stop|end)_(time|date)"
    r"|GRIB_stepType",
    re.IGNORECASE,
)
_OF_AREA = re.compile(
    r"geospatial_(l(at|on)_(min|max|resolution)|bounds)|(nominal_|spatial_|grid_)?resolution"
    r"|(north|south|east|west)ernmost_\w+|(spatial|proj):(shape|bbox)"
    r"|GRIB_(N[xyij]?|D[xy]\w*|pl|numberOfPoints|[ij]Direction\w+|\w+GridPoint\w*|gridType"
    r"|gridDefinitionDescription)",
    re.IGNORECASE,
)
_OF_HEIGHT = re.compile(r"geospatial_vertical_(min|max|resolution)")
_WCS = re.compile(
    r"(C(TYPE|RVAL|RPIX|DELT|ROTA|UNIT)|NAXIS|LTV)\d+[A-Z]?|(CD|PC|PV|PS|LTM)\d+_\d+[A-Z]?"
    r"|PC\d{6}|[AB]P?_(ORDER|DMAX|\d+_\d+)|WCSAXES[A-Z]?|NAXIS"
)
_LINEAR_WCS = re.compile(
    r"(C(TYPE|RVAL|RPIX|DELT|ROTA|UNIT)|NAXIS)\d|(CD|PC|PV|PS)\d_\d+|WCSAXES|NAXIS"
)
# Where each attribute keeps a, b, c, d, e, f of: x = a col + b row + c, y = d col + e row + f.
_AFFINE_ORDER = {
    "GeoTransform": [1, 2, 0, 4, 5, 3],
    **{key: [0, 1, 2, 3, 4, 5] for key in ("transform", "spatial:transform", "proj:transform")},
}


@dataclass(frozen=True, eq=False)
class Regridding:
    """How a result's grid differs from the input's, which has the coordinates ``coords``."""

    # The dimensions of time; all in the order of image formats (columns, rows, the rest); and the
    # two horizontal ones, or none if names and attributes do not tell.
    times: Dims
    image: Dims
    area: Dims
    changed: Mapping[Hashable, Spacing | None]
    coords: Mapping[Hashable, xr.Variable]

    @property
    def plane(self) -> list[Hashable]:
        """The dimensions of columns and rows."""
        return [dim for dim in self.image[:2] if dim not in self.times]

    @property
    def changes_area(self) -> bool:
        return any(dim in self.changed for dim in self.plane)

    @property
    def changes_space(self) -> bool:
        return bool(self.changed.keys() - self.times)

    def corrected(self, attrs: Mapping[Any, Any]) -> Attrs:
        """The attributes of a statistic, a grid mapping or a Dataset, for the new grid."""
        attrs = self._with_wcs(dict(attrs))
        if self.changed.keys() & self.times:
            attrs = without(attrs, _OF_TIME)
        if self.changed.keys() - self.times - set(self.plane):
            attrs = without(attrs, _OF_HEIGHT)
        if not self.changes_area:
            return attrs
        attrs = without(attrs, _OF_AREA)
        for key in attrs.keys() & {*_AFFINE_ORDER, "res"}:
            if (numbers := _numbers(attrs[key])) is None:
                continue
            new = self._resolution(numbers) if key == "res" else self._affine(key, numbers)
            if new is None:
                del attrs[key]
            else:
                text = isinstance(attrs[key], str)
                attrs[key] = " ".join(map(str, new.tolist())) if text else tuple(new.tolist())
        return attrs

    def _spacings(self) -> np.ndarray | None:
        """The starts, then the steps, of columns and rows."""
        pairs = [self.changed.get(dim, (0, 1)) for dim in self.plane]
        return np.array(pairs, "f8").T if len(pairs) == 2 and None not in pairs else None

    def _resolution(self, numbers: np.ndarray) -> np.ndarray | None:
        spacings = self._spacings()
        return None if spacings is None or len(numbers) != 2 else numbers * spacings[1]

    def _affine(self, key: str, numbers: np.ndarray) -> np.ndarray | None:
        spacings, order = self._spacings(), _AFFINE_ORDER[key]
        if spacings is None or len(numbers) not in (6, 9):
            return None
        matrix = numbers[order].reshape(2, 3)
        if not self._fits_labels(matrix):
            return None
        matrix[:, 2] += matrix[:, :2] @ spacings[0]
        matrix[:, :2] *= spacings[1]
        numbers[order] = matrix.ravel()
        return numbers

    def _fits_labels(self, matrix: np.ndarray) -> bool:
        """Whether the transform fits the labels. It may not, since slicing does not update it."""
        for number, dim in enumerate(self.plane):
            labels = self.coords.get(dim)
            if labels is None or labels.dtype.kind not in "iuf" or matrix[number, 1 - number]:
                continue
            step, start = matrix[number, number], matrix[number, 2]
            centres = start + step * (np.arange(labels.size) + 0.5)
            if not np.allclose(labels.values, centres, rtol=0, atol=abs(step) / 4):
                return False
        return True

    def _with_wcs(self, attrs: Attrs) -> Attrs:
        """Rescale FITS cards. With a distortion or a second system, all of them are dropped."""
        cards = [key for key in attrs if _WCS.fullmatch(str(key))]
        axes = dict(enumerate(self.image, 1))
        changed = {n: self.changed[dim] for n, dim in axes.items() if dim in self.changed}
        if not cards or not changed:
            return attrs
        lost = [n for n, spacing in changed.items() if spacing is None]
        scaled = [attrs[key] for key in cards if re.match(r"CRPIX|CD|PC", key)]
        linear = all(map(_LINEAR_WCS.fullmatch, cards)) and all(isinstance(v, Real) for v in scaled)
        if not linear or min(lost, default=3) < 3:
            return without(attrs, _WCS)
        for number, spacing in changed.items():
            attrs.pop(f"NAXIS{number}", None)
            if spacing is not None and f"CRPIX{number}" in attrs:
                attrs |= _rescaled_cards(attrs, number, *spacing)
        if lost:
            # Later axes would have to be numbered anew.
            late = f"[{min(lost)}-9]"
            of_late = re.compile(rf"[A-Z]+({late}(_\d+)?)|(CD|PC)\d_{late}|WCSAXES|NAXIS")
            attrs = {k: v for k, v in attrs.items() if k not in cards or not of_late.fullmatch(k)}
        return attrs


def _rescaled_cards(attrs: Attrs, axis: int, start: float, step: float) -> Attrs:
    # FITS puts the centre of the first pixel at 1.
    cards = {f"CRPIX{axis}": (attrs[f"CRPIX{axis}"] - 0.5 - start) / step + 0.5}
    column = {k: v for k, v in attrs.items() if re.fullmatch(rf"(CD|PC)\d_{axis}", str(k))}
    if any(re.fullmatch(r"PC\d_\d", str(key)) for key in attrs):
        column.setdefault(f"PC{axis}_{axis}", 1.0)
    elif f"CDELT{axis}" in attrs or not column:
        column[f"CDELT{axis}"] = attrs.get(f"CDELT{axis}", 1.0)
    return cards | {key: value * step for key, value in column.items()}


def _numbers(value: Any) -> np.ndarray | None:
    try:
        words = value.replace(",", " ").split() if isinstance(value, str) else np.ravel(value)
        return np.array(words, "f8")
    except (TypeError, ValueError):
        return None
