"""Corrects or drops the attributes that describe a grid in space and time, when the grid changes.

Those are affine transforms, the world coordinate system (WCS) of FITS, and extents and resolutions.
"""

import re
from collections.abc import Hashable, Mapping
from numbers import Real
from typing import NamedTuple

import numpy as np
import xarray as xr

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


class GridChange(NamedTuple):
    """What the dimensions of the input's grid stand for, and how a result's grid differs."""

    # The dimensions of time.
    times: tuple[Hashable, ...]
    # All dimensions in the order of image formats: columns, rows, then the rest.
    image: tuple[Hashable, ...]
    # The two horizontal dimensions, or none if names and attributes do not tell.
    area: tuple[Hashable, ...]
    # The input's coordinates.
    coords: Mapping[Hashable, xr.Variable]
    # The dimensions that get new cells, each with its new spacing, or None if that is uneven.
    changed: Mapping[Hashable, Spacing | None]

    @property
    def plane(self) -> list[Hashable]:
        """Return the dimensions that are the grid's columns and rows (x, y), leaving out time."""
        return [dim for dim in self.image[:2] if dim not in self.times]

    @property
    def changes_area(self) -> bool:
        """Return whether a result has other cells than its input along x or y (columns, rows)."""
        return any(dim in self.changed for dim in self.plane)

    def corrected(self, old: Attrs) -> Attrs:
        """Return a copy of attributes, with those that describe the grid corrected for a result.

        Affine transforms and FITS WCS cards are rescaled if they can be, and else dropped. Extents
        and resolutions that no longer hold are dropped. The attributes may be those of a statistic,
        of a grid mapping or of a Dataset.
        """
        attrs = self._with_wcs(dict(old))
        if self.changed.keys() & self.times:
            attrs = without(attrs, _OF_TIME)
        if self.changed.keys() - self.times - set(self.plane):
            attrs = without(attrs, _OF_HEIGHT)
        if not self.changes_area:
            return attrs
        for key in attrs.keys() & {*_AFFINE_ORDER, "res"}:
            if (numbers := _numbers(attrs[key])) is None:
                continue
            if (new := self._rescaled(key, numbers)) is None:
                del attrs[key]
            else:
                text = isinstance(attrs[key], str)
                attrs[key] = " ".join(map(str, new.tolist())) if text else tuple(new.tolist())
        return without(attrs, _OF_AREA)

    def _rescaled(self, key: str, numbers: np.ndarray) -> np.ndarray | None:
        """Return a resolution or an affine transform, rescaled from the input's grid to a result's.

        ``key`` is the attribute's name, and ``numbers`` its old value. Return None if the new grid
        is uneven, or if the old numbers do not describe the input.
        """
        spacings = [self.changed.get(dim, (0, 1)) for dim in self.plane]
        lengths = (2,) if key == "res" else (6, 9)
        if len(spacings) != 2 or None in spacings or len(numbers) not in lengths:
            return None
        starts, steps = np.array(spacings, "f8").T
        if key == "res":
            return numbers * steps
        matrix = numbers[_AFFINE_ORDER[key]].reshape(2, 3)
        if not self._fits_labels(matrix):
            return None
        matrix[:, 2] += matrix[:, :2] @ starts
        matrix[:, :2] *= steps
        numbers[_AFFINE_ORDER[key]] = matrix.ravel()
        return numbers

    def _fits_labels(self, matrix: np.ndarray) -> bool:
        """Return whether a 2 x 3 affine transform gives the input's x and y coordinates.

        It may not, since slicing an array does not update its attributes.
        """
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
        """Return the attributes with their FITS WCS cards rescaled to the new grid.

        With a distortion, a second coordinate system or uneven columns or rows, all cards are
        dropped. If only a later axis is uneven, the cards of that axis and of those after it are.
        """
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
    """Return the FITS WCS cards that change when the pixels of one axis do.

    The new pixels begin at ``start`` and are ``step`` wide, both measured in old pixels.
    """
    # FITS puts the centre of the first pixel at 1.
    cards = {f"CRPIX{axis}": (attrs[f"CRPIX{axis}"] - 0.5 - start) / step + 0.5}
    column = {k: v for k, v in attrs.items() if re.fullmatch(rf"(CD|PC)\d_{axis}", str(k))}
    if any(re.fullmatch(r"PC\d_\d", str(key)) for key in attrs):
        column.setdefault(f"PC{axis}_{axis}", 1.0)
    elif f"CDELT{axis}" in attrs or not column:
        column[f"CDELT{axis}"] = attrs.get(f"CDELT{axis}", 1.0)
    return cards | {key: value * step for key, value in column.items()}


def _numbers(value: object) -> np.ndarray | None:
    """Return an attribute's text or sequence as an array of floats, or None if it is not one."""
    try:
        words = value.replace(",", " ").split() if isinstance(value, str) else value
        return np.array(words, "f8").ravel()
    except (TypeError, ValueError):
        return None
