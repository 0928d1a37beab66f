"""What a store keeps of the query that made it, so that a later job can be compared with it.

docs/checkpoints.md specifies the files.
"""

import io
import json
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np
import pandas as pd
import xarray as xr

from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.io.trees import Tree, key_in, map_nodes, nodes_of
from dask_sidr.io.write.bounds import drop_bounds
from dask_sidr.io.write.encoding import WriteOptions
from dask_sidr.io.write.output_path import OutputPath
from dask_sidr.io.write.record import FOLDER, Record
from dask_sidr.positions import ascending

_LINEAGE = f"{FOLDER}/lineage"

Labels = dict[str, np.ndarray]
"""Labels as integers, under keys such as ``output time`` and ``input time``."""


class Selection(NamedTuple):
    """What a query selects along one axis of a stored array.

    ``first`` is the first selected position, and ``digest`` is a hash of them all.
    """

    axis_length: int
    first: int
    digest: str


class Outline(NamedTuple):
    """The parts of a query's identity that stay the same when its input grows or is corrected."""

    # A digest of its operators, rules and expressions.
    steps: str
    selections: list[Selection]
    # A digest of the name of each input file.
    files: list[str]


class AxisDigests(NamedTuple):
    """Hashes of what a variable's slices along one axis depend on. A slice is ``blocks`` chunks."""

    blocks: int
    digests: list[str]


class Lineage(Protocol):
    """What the values of an output depend on: the query's steps, and the versions of its inputs.

    ``identity.lineage`` implements this.
    """

    @property
    def unknown(self) -> list[str]:
        """Return a phrase for each part of the query that cannot be compared with an earlier run.

        Examples are a user's function and an input without a version.
        """

    @property
    def outline(self) -> Outline:
        """Return hashes of the query's steps, its selections and the names of its input files.

        They tell whether a stored result is of this query, even if the input has since grown or
        been corrected.
        """

    def as_format2(self) -> "Lineage":
        """Return a copy that hashes the query and its inputs as the old checkpoint format 2 did."""

    def format2_fingerprint(self, coordinates: xr.Dataset) -> str:
        """Return the hash by which the old checkpoint format 2 identified this filter query.

        ``coordinates`` are those of the filter's input.
        """

    def operator_of(self, name: str) -> str | None:
        """Return the name of the operator, such as "mean", that made a variable, or else None."""

    def input_labels(self) -> list[tuple[str, pd.Index]]:
        """Return the name and the input's index of each grouped dimension that the output keeps."""

    def digest(self) -> str:
        """Return one hash of everything that the output's values depend on."""

    def digests(
        self, name: str, chunks: Sequence[Sequence[int]], like: Sequence[AxisDigests] = ()
    ) -> list[AxisDigests]:
        """Return, for each axis of a variable, a hash of what each slice along it depends on.

        A slice is some consecutive chunks, whose lengths are in ``chunks``. If earlier hashes are
        given in ``like``, the slices are as thick as theirs.
        """


@dataclass(frozen=True)
class Provenance:
    """What identifies a job's result: what its values depend on, its metadata and its encoding."""

    lineage: Lineage
    header: Tree
    options: WriteOptions
    # The paths of the bounds that the header has and the result does not.
    added: Collection[Hashable]

    @cached_property
    def _own(self) -> Tree:
        """Return the output's metadata and coordinates, without the CF bounds that writing adds."""
        own = map_nodes(xr.Dataset.copy, self.header)
        drop_bounds(own, self.added)
        return own

    @property
    def settings(self) -> str:
        """Return a hash of the user's encoding, or an empty string if the user gave none."""
        return self.options.stamped("")

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash of the query, its input, labels and encoding, but not of how it is run."""
        nodes = {path: _described(node) for path, node in sorted(nodes_of(self._own).items())}
        return fingerprint(self.lineage.digest(), nodes, self.settings)

    @cached_property
    def labels(self) -> Labels:
        """Return the output's labels, and those of the input that was grouped, all as integers.

        A dimension without a coordinate is labelled by its positions.
        """
        inputs = {(dim, id(index)): index for dim, index in self.lineage.input_labels()}
        found = {
            f"output {key_in(path, dim)}": as_integers(node.get_index(dim))
            for path, node in nodes_of(self._own).items()
            for dim in node.sizes
        }
        for (dim, _), index in inputs.items():
            key = f"input {dim}"
            found[key] = ascending(found.get(key, np.empty(0, np.int64)), as_integers(index))
        return found

    def save(self, location: OutputPath, record: Record) -> None:
        """Write the query's hashes and labels into a Zarr output, for a later update to compare.

        The files are named after the fingerprint in ``record``, the store's checkpoint, so they can
        be written before the checkpoint is.
        """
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
    """The hashes and labels that a Zarr output has kept of its query.

    In checkpoint format 2, ``labels`` is None.
    """

    outline: Outline
    settings: str
    digests: dict[str, list[AxisDigests]]
    labels: Labels | None

    @classmethod
    def load(cls, location: OutputPath, record: Record) -> Self | None:
        """Read the hashes and labels that a Zarr output saved of its query, or return None if lost.

        ``record`` is the store's checkpoint, whose fingerprint names the files. Old stores have
        none.
        """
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


def remove_lineage(location: OutputPath, record: Record) -> None:
    """Delete from a Zarr output the query hashes and labels saved with a superseded checkpoint.

    ``record`` is that checkpoint.
    """
    for suffix in "json", "npz":
        location.remove(f"{_LINEAGE}/{record.fingerprint}.{suffix}")


def as_integers(index: pd.Index) -> np.ndarray:
    """Return an integer for each label, which is the same in any unit of time or number type."""
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        return index.as_unit("us").asi8
    if isinstance(index, xr.CFTimeIndex):
        return index.asi8
    if index.dtype.kind in "biuf":
        return index.to_numpy(np.float64).view(np.int64)
    return pd.util.hash_array(index.astype(str).to_numpy(object)).view(np.int64)


def _described(node: xr.Dataset) -> list[object]:
    """Return a Dataset's attributes, shapes and in-memory values as plain data, for hashing."""
    described = {
        name: [variable.dims, variable.shape, variable.attrs, loaded_values(variable)]
        for name, variable in node.variables.items()
    }
    return [with_sorted_keys(node.attrs), with_sorted_keys(described)]


def loaded_values(variable: xr.Variable) -> list[object] | None:
    """Return ``[values, calendar]`` of an in-memory variable, or None if it is a Dask array.

    The calendar is None unless the values are cftime dates.
    """
    if variable.chunks is not None:
        return None
    values = variable.values
    return [values, getattr(next(iter(values.flat), None), "calendar", None)]


def with_sorted_keys(part: object) -> object:
    """Return nested dicts and lists with every dict's keys as sorted text, for a stable hash."""
    if isinstance(part, Mapping):
        return {str(key): with_sorted_keys(part[key]) for key in sorted(part, key=str)}
    return [with_sorted_keys(item) for item in part] if isinstance(part, list | tuple) else part
