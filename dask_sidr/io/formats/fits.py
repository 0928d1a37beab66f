"""FITS images, read and scaled by astropy."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from dask_sidr.buffers import Buffers
from dask_sidr.errors import SidrImportError, SidrValueError
from dask_sidr.io.files import File, Handle
from dask_sidr.io.read.header import Entry, Header, OpenRequest, Scan
from dask_sidr.io.read.layout import Fill, Layout, c_strides, checked, chunk_box, chunk_walk

if TYPE_CHECKING:
    from astropy.io.fits import HDUList, ImageHDU

_BAND_CELLS = 1 << 18
_SCALING = {"BITPIX", "BSCALE", "BZERO", "BLANK"}
_NOT_ATTRIBUTES = {"", "COMMENT", "HISTORY", "SIMPLE", "EXTEND", *_SCALING}


@contextmanager
def scan(file: File, request: OpenRequest) -> Iterator[Scan]:
    """Open a FITS file, and yield its header and a function that loads a variable by name.

    The header has one variable for each image in the file. A file without images is refused.
    """
    entries: dict[str, Entry] = {}
    with file.open() as handle, _open_units(handle) as units, warnings.catch_warnings():
        warnings.filterwarnings("error", "File may have been truncated|Error validating header")
        for number, unit in enumerate(units):
            if unit.is_image and unit.shape:
                name = unit.name.lower() if number else "image"
                name = name if name and name not in entries else f"image_{number}"
                entries[name] = _entry(file, name, number, unit, entries)
    if not entries:
        raise SidrValueError(f"{file!r} holds no image; read FITS tables with astropy.table")
    yield Header(file, entries, {}), lambda name: entries[name].load()


def _open_units(handle: Handle) -> "HDUList":
    """Open the list of a FITS file's header and data units (HDUs) with astropy."""
    try:
        from astropy.io import fits
    except ImportError as error:
        raise SidrImportError(
            f"{handle.file!r} is FITS, which needs astropy; run: pip install 'dask-sidr[fits]'"
        ) from error
    return fits.open(handle.stream, memmap=False)


def _entry(
    file: File, name: str, number: int, unit: "ImageHDU", earlier: dict[str, Entry]
) -> Entry:
    """Describe one FITS image as a variable: its dimensions, attributes and way of being read.

    ``unit`` is the image's HDU, and ``number`` its position in the file. The variable shares the
    dimension names of the first of the ``earlier`` images if it has the same shape.
    """
    shape = tuple(unit.shape)
    dims = tuple("xyz"[n] if n < 3 else f"axis{n + 1}" for n in reversed(range(len(shape))))
    if earlier and next(iter(earlier.values())).layout.shape != shape:
        dims = tuple(f"{name}_{dim}" for dim in dims)
    attrs = {
        key: int(value) if isinstance(value, bool) else value
        for key, value in unit.header.items()
        if key not in _NOT_ATTRIBUTES
        and not key.startswith("NAXIS")
        and isinstance(value, str | int | float)
    }
    dtype = unit.section[(slice(0, 1),) * len(shape)].dtype.newbyteorder("=")
    fitting = (_BAND_CELLS // max(cells, 1) for cells in c_strides(shape, 1))
    band = tuple(max(min(n, fit), 1) for n, fit in zip(shape, fitting, strict=True))
    return Entry(
        dims, attrs, {"source": file.name}, FitsLayout(file, name, shape, dtype, band, number)
    )


@dataclass(frozen=True)
class FitsLayout(Layout):
    """The image in HDU ``number``. A chunk is a band of rows, which astropy reads in one call."""

    chunk_shape: tuple[int, ...] = field()
    number: int

    @contextmanager
    def open(self, buffers: Buffers) -> Iterator[Fill]:
        """Open the file, and yield a function that reads a slice of the image into an array.

        That function takes a slice for each axis, and the array to fill. ``buffers`` lends it
        reusable memory for decoding.
        """
        with self.file.open() as handle, _open_units(handle) as units:

            def decode(index: tuple[int, ...], out: np.ndarray) -> None:
                """Read the FITS image's chunk (a band of rows) at grid ``index`` into ``out``."""
                band = units[self.number].section[chunk_box(index, out.shape)]
                out[tuple(map(slice, band.shape))] = band

            walk = chunk_walk(self.chunk_shape, self.dtype, decode, buffers)
            yield checked(walk, lambda _box: handle.check_unchanged())
