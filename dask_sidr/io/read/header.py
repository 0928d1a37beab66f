"""The variables and attributes of one file, in one form for all formats, before CF decoding."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import xarray as xr

from dask_sidr.errors import SidrValueError
from dask_sidr.io.files import File
from dask_sidr.io.read.decoding import DecodeTimes, coding_key, coding_of
from dask_sidr.io.read.layout import Layout, whole_box


@dataclass(frozen=True)
class OpenRequest:
    """The arguments of ``sidr.open`` that say how to read the files and how to join them."""

    group: str = ""
    drop_variables: frozenset[str] = frozenset()
    decode_times: DecodeTimes = True
    decode_coords: bool | Literal["coordinates", "all"] = True
    filter_by_keys: Mapping[str, object] = field(default_factory=dict)
    concat_dim: str | None = None
    overlap: str | None = None
    indexes_only: bool = False


@dataclass
class Entry:
    """One variable of a file.

    If it is read when the file is opened, as a coordinate is, ``values`` has the stored values, and
    ``decoded`` later has the decoded ones.
    """

    dims: tuple[str, ...]
    attrs: dict[str, Any]
    encoding: dict[str, Any]
    layout: Layout
    values: np.ndarray | None = None
    decoded: np.ndarray | None = None

    @classmethod
    def like(cls, variable: xr.Variable, layout: Layout) -> Self:
        """Describe a file's variable, with the dims, attrs and encoding of an xarray Variable.

        ``layout`` says where its values are stored.
        """
        encoding = {**variable.encoding, "source": layout.file.name}
        return cls(tuple(map(str, variable.dims)), dict(variable.attrs), encoding, layout)

    @property
    def scalar(self) -> bool:
        """Return whether the variable has no dimensions, or only one that holds characters."""
        return len(self.dims) <= (self.layout.dtype == "S1")

    @cached_property
    def coding(self) -> tuple:
        """Return a key of the dtype and CF attributes, equal for variables that decode alike.

        It is cached, so use it only once the attributes are final.
        """
        return coding_key(self.layout.dtype, self.attrs)

    @property
    def dated(self) -> bool:
        """Return whether the units are those of dates, such as "days since 2000-01-01"."""
        return "since" in str(self.attrs.get("units"))

    def load(self) -> np.ndarray:
        """Return the variable's undecoded values, reading them unless they were read on opening."""
        if self.values is not None:
            return self.values
        return self.layout.read(whole_box(self.layout.shape))


@dataclass
class Header:
    """A file's variables and attributes, and its record dimensions."""

    file: File
    entries: dict[str, Entry]
    attrs: dict[str, Any]
    unlimited: frozenset[str] = frozenset()

    @property
    def sizes(self) -> dict[str, int]:
        """Return the length of each dimension."""
        entries = self.entries.values()
        return {d: n for e in entries for d, n in zip(e.dims, e.layout.shape, strict=True)}

    @property
    def indexes(self) -> list[str]:
        """Return the dimensions that have a coordinate variable."""
        return [name for name, entry in self.entries.items() if _is_index(name, entry)]

    @property
    def coordinates(self) -> set[str]:
        """Return the names of the variables that are indexes or are listed as coordinates."""
        holders = [self.attrs, *(entry.attrs for entry in self.entries.values())]
        named = {name for attrs in holders for name in str(attrs.get("coordinates", "")).split()}
        return named.intersection(self.entries).union(self.indexes)

    @property
    def quantities(self) -> frozenset[str]:
        """Return the names of the variables that are neither scalars, coordinates nor bounds."""
        bounds = {str(entry.attrs.get("bounds")) for entry in self.entries.values()}
        arrays = frozenset(name for name, entry in self.entries.items() if entry.dims)
        return arrays - self.coordinates - bounds

    def is_column(self, name: str) -> bool:
        """Return whether a variable is 1-D, along a dimension that another, non-text variable has.

        A 2-D array of characters counts as 1-D strings.
        """
        entry = self.entries[name]
        rows = entry.dims[: -1 if entry.layout.dtype == "S1" and len(entry.dims) == 2 else None]
        others = (other for key, other in self.entries.items() if key != name)
        return len(rows) == 1 and any(rows[0] in e.dims and e.layout.dtype != "S1" for e in others)

    def is_scalar(self, name: str) -> bool:
        """Return whether a variable is one value or one text.

        Characters along a dimension count as one text, unless numbers lie along that dimension too.
        """
        return self.entries[name].scalar and not self.is_column(name)


Scan = tuple[Header, Callable[[str], np.ndarray]]
"""A header, and a way to get a variable's stored values while the file is still open."""


def undecodable(entry: Entry, name: str, error: Exception) -> SidrValueError:
    """Return the error for a variable that cannot be decoded by its attributes, with advice."""
    return SidrValueError(
        f"cannot decode {name!r} in {entry.layout.file!r} by its attributes "
        f"{coding_of(entry.attrs)} ({error.__cause__ or error}); "
        "pass decode_times=False" + ("" if name in entry.dims else f" or drop_variables={name!r}")
    )


@contextmanager
def decoding_errors(entry: Entry, name: str) -> Iterator[None]:
    """Turn a failure to decode the variable ``name`` into an error that names it and its file."""
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:
        raise undecodable(entry, name, error) from error


def _is_index(name: str, entry: Entry) -> bool:
    """Return whether a variable is the coordinate of the dimension that has its name."""
    spelt_out = len(entry.dims) == 2 and entry.layout.dtype == "S1"
    return entry.dims[: -1 if spelt_out else None] == (name,)
