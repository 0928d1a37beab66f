"""Reads what an existing store says of the query that wrote it, in any checkpoint format.

The fingerprints of formats 1 and 2 cover things that are no longer worked out, such as the bytecode
of a user's function. So such a store is judged by its saved lineage, if it has one, and by the
variables and labels in its own Zarr header. A file of that header that is lost or damaged counts as
no difference, since it is written again.
"""

import json
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr
from zarr.buffer.cpu import Buffer
from zarr.storage import MemoryStore

from dask_sidr.io.trees import key_in, nodes_of, variables_of
from dask_sidr.io.write.output_path import OutputPath
from dask_sidr.io.write.provenance import Labels, Lineage, Provenance, SavedLineage, as_integers
from dask_sidr.io.write.record import FORMAT, Record
from dask_sidr.io.write.reopening import decoding_of
from dask_sidr.io.write.sink import BlockGrid, Grids
from dask_sidr.io.write.zarr_metadata import FORMATS

# Format 1 ended ``cell_methods`` with the operator's name, but for these.
_FORMAT1_METHODS = {
    "min": "minimum",
    "max": "maximum",
    "ptp": "range",
    "var": "variance",
    "std": "standard_deviation",
}


@dataclass
class ExistingStore:
    """Compares an existing Zarr output with the query of a new job that wants to write there.

    ``record`` is the checkpoint of the store at ``location``, and ``grids`` has the chunks of the
    query's variables. A filter's metadata is never compared, because the store's describes the
    cells that passed, and the query's has the labels of the input.
    """

    location: OutputPath
    record: Record
    query: Provenance
    grids: Grids

    @cached_property
    def saved(self) -> SavedLineage | None:
        """Return the hashes and labels that the store saved of its query, or None if absent."""
        return SavedLineage.load(self.location, self.record)

    @cached_property
    def lineage(self) -> Lineage:
        """Return the object that hashes what the new query's values depend on.

        It hashes as the existing store's checkpoint format did, so that the two can be compared.
        """
        return self.query.lineage.as_format2() if self.record.format == 2 else self.query.lineage

    @cached_property
    def is_unverifiable(self) -> bool:
        """Return whether the store's checkpoint is too old to confirm which query wrote the store.

        Such a store, of an earlier checkpoint format, either saved no hashes of its query and
        input, or hashed parts of the query in a way that cannot be repeated.
        """
        if self.record.format >= FORMAT or self._has_same_hashes:
            return False
        return self.saved is None or bool(self.lineage.unknown)

    def may_hold_result(self) -> bool:
        """Return whether the Zarr store matches the new query and its input, as far as is known.

        False means that the store is known to hold something else, or the result of an older input.
        """
        if self.record.format >= FORMAT:
            return self.record.fingerprint == self.query.fingerprint
        return (
            (self._has_same_hashes or (self.is_unverifiable and self._has_same_shapes()))
            and all(self.dtype_for(str(key), grid) for key, grid in self.grids.items())
            and not self._has_other_labels()
        )

    def has_outdated_labels(self) -> bool:
        """Return whether a store of checkpoint format 1 has a coordinate that needs rewriting.

        The release that wrote that format mislabelled a group of cells that crossed the place where
        longitudes wrap around.
        """
        return self.record.format == 1 and bool(self._differing())

    def has_other_operator(self) -> bool:
        """Return whether the store's metadata shows another operation than the new query's.

        Each variable's dimensions and ``cell_methods`` attribute are compared.
        """
        variables = {str(key): v for key, v in variables_of(self.query.header).items()}
        for name in () if self.record.sparse else self.record.blocks:
            attrs, ours = self._document(name, ".zattrs"), variables[name]
            methods, operator = attrs.get("cell_methods", ""), self.lineage.operator_of(name)
            if self.record.format > 1:
                same = methods == ours.attrs.get("cell_methods", "")
            else:
                same = not operator or methods.endswith(_FORMAT1_METHODS.get(operator, operator))
            if attrs and not (same and attrs["_ARRAY_DIMENSIONS"] == list(ours.dims)):
                return True
        return False

    def labels(self) -> Labels:
        """Return the store's coordinate labels as integers, under keys such as ``output time``.

        They are the labels of input and output that its checkpoint saved, or else its own dimension
        coordinates.
        """
        return (self.saved and self.saved.labels) or {
            f"output {key}": as_integers(variable.to_index())
            for key, variable in self._loaded.items()
            if variable.dims == (str(key).rpartition("/")[2],)
        }

    def dtype_for(self, name: str, grid: BlockGrid) -> np.dtype | None:
        """Return the dtype in which to write more chunks of a variable to the existing store.

        Return None if the stored dtype is incompatible with ``grid.dtype``, which the query gives.
        Checkpoint format 1 gave floats for some results that are now integers. Those stay floats.
        """
        is_current = self.record.format >= FORMAT and self.record.checksums
        if is_current or self.record.sparse or grid.packing or grid.dtype.kind in "bMm":
            return grid.dtype
        stored = np.dtype(self._document(name, ".zarray").get("dtype", grid.dtype))
        fits = stored == grid.dtype or (stored.kind == "f" and grid.dtype.kind in "iu")
        return stored if fits else None

    @cached_property
    def _has_same_hashes(self) -> bool:
        """Return whether the hashes in an old-format checkpoint match the new query and input."""
        if self.saved is None or self.saved.settings != self.query.settings:
            return False
        if self.record.sparse:
            ours = self.lineage.format2_fingerprint(nodes_of(self.query.header)[""])
            return self.query.options.stamped(ours) == self.record.fingerprint
        return self._has_same_shapes() and all(
            self.lineage.digests(name, chunks, saved) == saved
            for name, chunks in self.record.blocks.items()
            for saved in [self.saved.digests.get(name, [])]
        )

    def _has_same_shapes(self) -> bool:
        """Return whether the store and the query have the same variables, of the same shapes."""
        stored = {name: list(map(sum, chunks)) for name, chunks in self.record.blocks.items()}
        return stored == {str(key): list(map(sum, grid.chunks)) for key, grid in self.grids.items()}

    def _has_other_labels(self) -> bool:
        """Return whether the store and the new query differ in anything but their chunked values.

        Coordinates, in-memory variables and attributes are compared. Checkpoint format 1 had other
        attributes, and mislabelled a group where longitudes wrap around. So of such a store only
        dates, integers and text are compared.
        """
        if self.record.format == 1 or self.record.sparse:
            return any(variable.dtype.kind != "f" for variable in self._differing())
        nodes, variables = nodes_of(self.query.header), variables_of(self.query.header)
        holders = [(key, v.attrs) for each in (nodes, variables) for key, v in each.items()]
        return bool(self._differing()) or any(self._contradicts(*holder) for holder in holders)

    def _differing(self) -> list[xr.Variable]:
        """Return the store's coordinates and small variables that differ from the new query's."""
        ours = variables_of(self.query.header)
        return [stored for key, stored in self._loaded.items() if not stored.equals(ours[key])]

    def _contradicts(self, key: Hashable, attrs: Mapping) -> bool:
        """Return whether the store's group or variable ``key`` disagrees with ``attrs``.

        Only attributes that both have are compared, and ``history`` is left out.
        """
        stored = self._document(key, ".zattrs")
        ours = json.loads(json.dumps(attrs, default=lambda value: np.asarray(value).tolist()))
        shared = stored.keys() & ours.keys() - {"history"}
        return any(json.dumps(stored[name]) != json.dumps(ours[name]) for name in shared)

    @cached_property
    def _loaded(self) -> dict[Hashable, xr.Variable]:
        """Read from the store each variable that the new query holds in memory, such as an index.

        The result is keyed by path. A variable that is absent or unreadable is left out.
        """
        keys, loaded = self.location.sizes().keys(), {}
        for path, node in () if self.record.sparse else nodes_of(self.query.header).items():
            for name in (n for n, v in node.variables.items() if v.chunks is None):
                own = [key for key in keys if key.rpartition("/")[0] == key_in(path, name)]
                if len(own) > 2:  # Its two documents, and at least one chunk.
                    with suppress(Exception):
                        loaded[key_in(path, name)] = self._load(own, node, name)
        return loaded

    def _load(self, keys: list[str], like: xr.Dataset, name: Hashable) -> xr.Variable:
        """Read the variable ``name`` from the Zarr store, given the ``keys`` of all its files.

        It is decoded so as to match the variable of that name in ``like``.
        """
        files = {f"{name}/{key.rpartition('/')[2]}": self.location.get(key) for key in keys}
        files[".zgroup"] = FORMATS[2].empty_group
        store = MemoryStore({key: Buffer.from_bytes(data) for key, data in files.items()})
        options = {"chunks": None, "consolidated": False, "zarr_format": 2, **decoding_of(like)}
        return xr.open_zarr(store, **options).variables[name].load()

    def _document(self, key: Hashable, kind: str) -> dict:
        """Return the parsed metadata file of the store's group or variable at the path ``key``.

        ``kind`` is ``.zarray`` or ``.zattrs``. A missing or damaged file gives an empty dict.
        """
        try:
            return json.loads(self.location.get(f"{key}/{kind}".lstrip("/")))
        except (FileNotFoundError, ValueError):
            return {}
