"""Reads the table of stations of ``--at``, as a spreadsheet or a person may have saved it."""

import csv
import io
import re
from collections import Counter
from pathlib import Path

import numpy as np
import xarray as xr

from dask_sidr.errors import SidrValueError

_UNIT = r"(?:[\W_]|deg(?:rees?)?|dec(?:imal)?|dd|wgs ?84|{})*"
_LATITUDE = re.compile(r"(?:station[ _]?)?lat(?:itude)?" + _UNIT.format("n(?:orth)?"))
_LONGITUDE = re.compile(r"(?:station[ _]?)?(?:lon|long|lng|longitude)" + _UNIT.format("e(?:ast)?"))
# The headings of the column that labels the stations, best first.
_LABELS = ("station", "(station|site)[ _]?id", "id", "(station|site)[ _]?name", "name", "site")
_NO_LABEL = re.compile(r"$|z$|elev|alt|height")
_DEGREES = re.compile(r"([+-]?)((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*°?\s*([nsew]?)")

# A row of the table: the number of its line, and its fields.
Row = tuple[int, list[str]]


def read_stations(path: str) -> xr.Dataset:
    """Read a CSV file of stations into a Dataset with ``lat`` and ``lon`` along ``station``.

    The stations are labelled by their names. The header is the first row that names latitude and
    longitude. Rows above it, empty rows and comments are skipped.
    """
    try:
        header, rows = _table(path, Path(path).read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise SidrValueError(f"{path} is not UTF-8 text; save it as CSV in UTF-8.") from None
    if not rows:
        raise SidrValueError(f"{path} lists no station below its header.")
    lat, lon = (_column(path, header, pattern) for pattern in (_LATITUDE, _LONGITUDE))
    width = max(k for k, heading in enumerate(header) if heading) + 1
    for line, fields in rows:
        if len(fields) <= max(lat, lon) or any(fields[len(header) :]):
            raise SidrValueError(
                f"line {line} of {path} has {len(fields)} fields, and its header has {width}; "
                "fill it in, or put quotes around a value that holds the separator."
            )
    coords = {
        name: ("station", [_degrees(path, row, column, sides) for row in rows], {"units": units})
        for name, column, sides, units in [
            ("lat", lat, "ns", "degrees_north"),
            ("lon", lon, "ew", "degrees_east"),
        ]
    }
    named = [k for label in _LABELS for k in range(width) if re.fullmatch(label, header[k])]
    others = [k for k in range(width) if k not in (lat, lon) and not _NO_LABEL.match(header[k])]
    columns = [[(fields + [""] * width)[k] for _, fields in rows] for k in named or others[:1]]
    return xr.Dataset(coords={"station": _labels(path, columns, len(rows)), **coords})


def _table(path: str, text: str) -> tuple[list[str], list[Row]]:
    """Parse the CSV ``text`` of a list of stations into its lower-case header and its data rows.

    Each row comes with its line number. The separator is the first that yields a header with
    latitude and longitude. ``path`` is only for errors.
    """
    for separator in ",;\t| ":
        reader = csv.reader(
            io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True
        )
        try:
            rows = [(reader.line_num, [field.strip() for field in fields]) for fields in reader]
        except csv.Error as error:
            raise SidrValueError(f"line {reader.line_num} of {path} is no CSV: {error}.") from error
        for number, (_, fields) in enumerate(rows):
            header = [field.lower().lstrip("# ") for field in fields]
            if all(any(map(each.fullmatch, header)) for each in (_LATITUDE, _LONGITUDE)):
                return header, [row for row in rows[number + 1 :] if _is_data(row[1], fields)]
    raise SidrValueError(
        f"{path} has no header that names latitude and longitude; save it as CSV, with a row "
        "such as: name,lat,lon"
    )


def _is_data(fields: list[str], header: list[str]) -> bool:
    """Return whether a CSV row holds data: it is not empty, a comment, or the header once more."""
    comment = bool(fields) and re.match(r"#(?!\d)", fields[0])
    return any(fields) and not comment and fields != header


def _column(path: str, header: list[str], pattern: re.Pattern[str]) -> int:
    """Return the index of the CSV column whose heading matches, or raise if several do.

    ``path`` names the file in that error.
    """
    first, *more = (k for k, heading in enumerate(header) if pattern.fullmatch(heading))
    if more:
        raise SidrValueError(
            f"{path} has both {header[first]!r} and {header[more[0]]!r}; rename or remove one."
        )
    return first


def _degrees(path: str, row: Row, column: int, sides: str) -> float:
    """Parse one field of a CSV row, such as ``33.9S``, as a signed latitude or longitude.

    ``sides`` is "ns" or "ew", the letters of the positive and the negative hemisphere. ``path``
    names the file in errors.
    """
    line, fields = row
    text = fields[column].lower().replace(",", ".").replace("\N{MINUS SIGN}", "-")
    most = 90 if sides == "ns" else 360
    if match := _DEGREES.fullmatch(text):
        sign, number, side = match.groups()
        if side in sides and not (sign and side) and float(number) <= most:
            return -float(number) if sign == "-" or side == sides[1] else float(number)
    raise SidrValueError(
        f"line {line} of {path} has the {'latitude' if most == 90 else 'longitude'} "
        f"{fields[column]!r}; write decimal degrees from -{most} to {most}, such as -33.87."
    )


def _labels(path: str, columns: list[list[str]], count: int) -> np.ndarray:
    """Return the first of ``columns`` that gives each of ``count`` stations a label of its own.

    With no columns, number the stations from 0. If every column repeats a label, raise an error
    that names the file ``path``.
    """
    for column in columns:
        if len(set(column)) == count:
            return np.array(column, object)
    if columns:
        name, times = Counter(columns[0]).most_common(1)[0]
        raise SidrValueError(
            f"{path} has {times} stations called {name!r}; give each its own label, in a column "
            "named station."
        )
    return np.arange(count)
