"""What a store keeps of the query that made it, so that a later job can be compared with it.

docs/checkpoints.md specifies the files.
"""

import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.io.trees import Tree, key_in, nodes_of
from dask_sidr.io.write.encoding import WriteOptions
from dask_sidr.io.write.output_path import OutputPath
from dask_sidr.io.write.record import FOLDER, Record

_LINEAGE = f"{FOLDER}/lineage"

Labels = dict[str, np.ndarray]
"""Labels as integers, under keys such as ``output time`` and ``input time``."""


class Selection(NamedTuple):
    """What a query selects along one axis of a stored array."""

    axis_length: int
    first: int
    digest: str


class Outline(NamedTuple):
    """What stays the same about a query when its input grows or is corrected."""

    # A digest of its operators, rules and expressions.
    steps: str
    selections: list[Selection]
    # A digest of the name of each input file.
    files: list[str]


class AxisDigests(NamedTuple):
    """The digests of a variable's slices along one axis. Each slice is ``blocks`` blocks thick."""

    blocks: int
    digests: list[str]


class Lineage(Protocol):
    """What the values of an output depend on. ``identity.lineage`` documents each member."""

    @property
    def unknown(self) -> list[str]: ...
    @property
    def outline(self) -> Outline: ...
    @property
    def has_dask_arrays(self) -> bool: ...
    def as_format2(self) -> "Lineage": ...
    def format2_fingerprint(self, coordinates: xr.Dataset) -> str: ...
    def operator_of(self, name: str) -> str | None: ...
    def input_labels(self) -> Iterator[tuple[str, pd.Index]]: ...
    def digest(self) -> str: ...
    def digests(
        self, name: str, chunks: Sequence[Sequence[int]], like: Sequence[AxisDigests] = ()
    ) -> list[AxisDigests]: ...


@dataclass(frozen=True)
class Provenance:
    """The query of a job: its values' lineage, its header, and its encoding."""

    lineage: Lineage
    header: Tree
    options: WriteOptions

    @property
    def settings(self) -> str:
        """A digest of the encoding, which is empty if the user gave none."""
        return self.options.stamped("")

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that is known of the query. It holds nothing of the plan."""
        nodes = {path: _described(node) for path, node in sorted(nodes_of(self.header).items())}
        return fingerprint(self.lineage.digest(), nodes, self.settings)

    @cached_property
    def labels(self) -> Labels:
        """The labels of the output, and those of the input that its groups were made from."""
        inputs = {(dim, id(index)): index for dim, index in self.lineage.input_labels()}
        found = output_labels(self.header)
        for (dim, _), index in inputs.items():
            key = f"input {dim}"
            found[key] = np.union1d(found.get(key, np.empty(0, np.int64)), _numbers(index))
        return found

    def save(self, location: OutputPath, record: Record) -> None:
        """Write the files under the record's fingerprint, so they can precede the record."""
        blocks = record.blocks.items()
        digests = {name: self.lineage.digests(name, chunks) for name, chunks in blocks}
        saved = {**self.lineage.outline._asdict(), "settings": self.settings, "digests": digests}
        # Labels are mostly evenly spaced, so their differences compress to almost nothing.
        steps = {key: np.diff(numbers, prepend=0) for key, numbers in self.labels.items()}
        np.savez_compressed(buffer := io.BytesIO(), allow_pickle=False, **steps)
        location.put(f"{_LINEAGE}/{record.fingerprint}.npz", buffer.getvalue())
        location.put(f"{_LINEAGE}/{record.fingerprint}.json", json.dumps(saved).encode())


@dataclass(frozen=True)
class SavedLineage:
    """The lineage that a store has kept. Format 1 kept none, and format 2 no labels."""

    outline: Outline
    settings: str
    digests: dict[str, list[AxisDigests]]
    labels: Labels | None

    @classmethod
    def load(cls, location: OutputPath, record: Record) -> Self | None:
        """Return the lineage of the store that has this record, or None if it has none."""
        stem, labels = f"{_LINEAGE}/{record.fingerprint}", None
        try:
            saved = json.loads(location.get(f"{stem}.json"))
            if record.format > 2:
                steps = np.load(io.BytesIO(location.get(f"{stem}.npz")))
                labels = {key: np.cumsum(steps[key]) for key in steps}
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        selections = [Selection(*each) for each in saved["selections"]]
        digests = {n: [AxisDigests(*each) for each in axes] for n, axes in saved["digests"].items()}
        outline = Outline(saved["steps"], selections, saved["files"])
        return cls(outline, saved["settings"], digests, labels)


def forget(location: OutputPath, record: Record) -> None:
    """Remove the lineage of a record that the store no longer has."""
    for suffix in "json", "npz":
        location.remove(f"{_LINEAGE}/{record.fingerprint}.{suffix}")


def output_labels(header: Tree) -> Labels:
    """Return the labels along each dimension. One without a coordinate has its positions."""
    return {
        f"output {key_in(path, dim)}": _numbers(node.get_index(dim))
        for path, node in nodes_of(header).items()
        for dim in node.sizes
    }


def _numbers(index: pd.Index) -> np.ndarray:
    """Return an integer for each label, which is the same in any unit of time or number type."""
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        return index.as_unit("us").asi8
    if isinstance(index, xr.CFTimeIndex):
        return index.asi8
    if index.dtype.kind in "biuf":
        return index.to_numpy(np.float64).view(np.int64)
    return pd.util.hash_array(index.astype(str).to_numpy(object)).view(np.int64)


def _described(node: xr.Dataset) -> list[object]:
    """Return a node's attributes and variables as plain data, with the values that are loaded."""
    variables: Iterable[tuple[str, xr.Variable]] = ((str(n), v) for n, v in node.variables.items())
    described = {
        name: [v.dims, v.shape, v.attrs, None if v.chunks is not None else _with_calendar(v.values)]
        for name, v in variables
    }
    return [_in_order(node.attrs), _in_order(described)]


def _with_calendar(values: np.ndarray) -> list[object]:
    return [values, getattr(next(iter(values.flat), None), "calendar", None)]


def _in_order(part: object) -> object:
    if isinstance(part, Mapping):
        return {str(key): _in_order(part[key]) for key in sorted(part, key=str)}
    return [_in_order(item) for item in part] if isinstance(part, list | tuple) else part
