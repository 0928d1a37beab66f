"""What every format tells about one file, before any CF decoding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import xarray as xr

from dask_sidr.errors import SidrValueError
from dask_sidr.io.files import File
from dask_sidr.io.read.decoding import coding_key, coding_of
from dask_sidr.io.read.layout import Layout, whole_box


@dataclass(frozen=True)
class OpenRequest:
    """The arguments of ``sidr.open`` that say how to read the files and how to join them."""

    group: str = ""
    drop_variables: frozenset[str] = frozenset()
    decode_times: Any = True
    decode_coords: Any = True
    filter_by_keys: Mapping[str, Any] = field(default_factory=dict)
    concat_dim: str | None = None
    overlap: str | None = None
    indexes_only: bool = False


@dataclass
class Entry:
    """A variable. One read on opening has stored ``values``, and later ``decoded`` ones."""

    dims: tuple[str, ...]
    attrs: dict[str, Any]
    encoding: dict[str, Any]
    layout: Layout
    values: np.ndarray | None = None
    decoded: np.ndarray | None = None

    @classmethod
    def like(cls, variable: xr.Variable, layout: Layout) -> Self:
        """The entry for a variable of one of xarray's stores."""
        encoding = {**variable.encoding, "source": layout.file.name}
        return cls(tuple(map(str, variable.dims)), dict(variable.attrs), encoding, layout)

    @property
    def scalar(self) -> bool:
        """Whether it has the form of one value, or of one text that is spelt out."""
        return len(self.dims) <= (self.layout.dtype == "S1")

    @cached_property
    def coding(self) -> tuple:
        """Equal for variables that decode alike. It is asked for once the attributes are final."""
        return coding_key(self.layout.dtype, self.attrs)

    @property
    def dated(self) -> bool:
        return "since" in str(self.attrs.get("units"))

    def load(self) -> np.ndarray:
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
        entries = self.entries.values()
        return {d: n for e in entries for d, n in zip(e.dims, e.layout.shape, strict=True)}

    @property
    def indexes(self) -> list[str]:
        """The dimensions that have a coordinate."""
        return [name for name, entry in self.entries.items() if _is_index(name, entry)]

    @property
    def coordinates(self) -> set[str]:
        holders = [self.attrs, *(entry.attrs for entry in self.entries.values())]
        named = {name for attrs in holders for name in str(attrs.get("coordinates", "")).split()}
        return named.intersection(self.entries).union(self.indexes)

    @property
    def quantities(self) -> frozenset[str]:
        """The variables that are neither scalars, coordinates nor bounds."""
        bounds = {str(entry.attrs.get("bounds")) for entry in self.entries.values()}
        arrays = frozenset(name for name, entry in self.entries.items() if entry.dims)
        return arrays - self.coordinates - bounds

    def is_column(self, name: str) -> bool:
        """Whether a variable has one value, or one text, for each row of another variable."""
        entry = self.entries[name]
        rows = entry.dims[: -1 if entry.layout.dtype == "S1" and len(entry.dims) == 2 else None]
        others = (other for key, other in self.entries.items() if key != name)
        return len(rows) == 1 and any(rows[0] in e.dims and e.layout.dtype != "S1" for e in others)

    def is_scalar(self, name: str) -> bool:
        """Characters along a dimension are one text, unless numbers lie along it too."""
        return self.entries[name].scalar and not self.is_column(name)

    @property
    def bounds(self) -> dict[str, str]:
        """The bounds variable of each dimension that has one."""
        named = {dim: str(self.entries[dim].attrs.get("bounds")) for dim in self.indexes}
        return {dim: name for dim, name in named.items() if name in self.entries}


Scan = tuple[Header, Callable[[str], np.ndarray]]
"""A header, and a way to get a variable's stored values while the file is still open."""


def undecodable(entry: Entry, name: str, error: Exception) -> SidrValueError:
    return SidrValueError(
        f"cannot decode {name!r} in {entry.layout.file!r} by its attributes "
        f"{coding_of(entry.attrs)} ({error.__cause__ or error}); "
        "pass decode_times=False" + ("" if name in entry.dims else f" or drop_variables={name!r}")
    )


def _is_index(name: str, entry: Entry) -> bool:
    spelt_out = len(entry.dims) == 2 and entry.layout.dtype == "S1"
    return entry.dims[: -1 if spelt_out else None] == (name,)
