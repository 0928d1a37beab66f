"""Compares a query with a store of checkpoint format 1 or 2, by the store's own Zarr header.

The fingerprints of those formats cover things that are no longer worked out, such as the bytecode
of a user's function. So their variables and labels are read back and compared instead.
"""

import json
from collections.abc import Hashable, Mapping
from contextlib import suppress

import numpy as np
import xarray as xr
from zarr.buffer.cpu import Buffer
from zarr.storage import MemoryStore

from dask_sidr.io.trees import Tree, key_in, nodes_of, variables_of
from dask_sidr.io.write.output_path import OutputPath
from dask_sidr.io.write.provenance import Labels, Provenance, output_labels
from dask_sidr.io.write.record import Record
from dask_sidr.io.write.reopening import decoding_of
from dask_sidr.io.write.zarr_metadata import FORMATS

# Format 1 ended ``cell_methods`` with the operator's name, but for these.
_FORMAT1_METHODS = {
    "min": "minimum",
    "max": "maximum",
    "ptp": "range",
    "var": "variance",
    "std": "standard_deviation",
}


class StoredHeader:
    """The attributes and coordinates of an existing store, as far as they are still readable."""

    def __init__(self, location: OutputPath, record: Record, like: Tree) -> None:
        """Read from the store each variable that is held in memory in the new header ``like``."""
        self._location, self._record, self._sizes = location, record, location.sizes()
        # The store's version of each variable that ``like`` has the values of.
        self.loaded: dict[Hashable, xr.Variable] = {}
        for path, node in nodes_of(like).items():
            for name in (n for n, v in node.variables.items() if v.chunks is None):
                with suppress(Exception):  # What is lost or damaged is written again.
                    self.loaded[key_in(path, name)] = self._load(key_in(path, name), node, name)

    def _load(self, key: Hashable, like: xr.Dataset, name: Hashable) -> xr.Variable:
        """Read the store's variable at the path ``key``, decoded like ``name`` in ``like``.

        Raise if its metadata or all its chunks are missing.
        """
        own = [each for each in self._sizes if each.rpartition("/")[0] == key]
        files = {f"{name}/{each.rpartition('/')[2]}": self._location.get(each) for each in own}
        if len(files) < 3:
            raise FileNotFoundError(key)
        files[".zgroup"] = FORMATS[2].empty_group
        buffers = {k: Buffer.from_bytes(data) for k, data in files.items()}
        store, decoding = MemoryStore(dict(buffers), read_only=True), decoding_of(like)
        node = xr.open_zarr(store, chunks=None, consolidated=False, zarr_format=2, **decoding)
        return node.variables[name].load()

    def metadata(self, key: Hashable, kind: str) -> dict:
        """Return a variable's ``.zarray`` or ``.zattrs``, or nothing if the file is lost."""
        try:
            return json.loads(self._location.get(f"{key}/{kind}".lstrip("/")))
        except (FileNotFoundError, ValueError):
            return {}

    def labels(self) -> Labels:
        """Return the store's dimension coordinates as integers, under keys like ``output time``."""
        return {
            f"output {key}": numbers
            for key, variable in self.loaded.items()
            if variable.dims == (str(key).rpartition("/")[2],) and not self._record.sparse
            for numbers in output_labels(xr.Dataset(coords={variable.dims[0]: variable})).values()
        }

    def has_other_operator(self, query: Provenance) -> bool:
        """Return whether the dimensions or ``cell_methods`` of a variable show another query."""
        if self._record.sparse:
            return False
        variables = {str(key): variable for key, variable in variables_of(query.header).items()}
        for name in self._record.blocks:
            attrs, ours = self.metadata(name, ".zattrs"), variables[name]
            methods, operator = attrs.get("cell_methods", ""), query.lineage.operator_of(name)
            if self._record.format > 1:
                same = methods == ours.attrs.get("cell_methods", "")
            else:
                same = not operator or methods.endswith(_FORMAT1_METHODS.get(operator, operator))
            if attrs and not (same and attrs["_ARRAY_DIMENSIONS"] == list(ours.dims)):
                return True
        return False

    def differing(self, header: Tree) -> list[xr.Variable]:
        """Return the store's coordinates and small variables that differ from ``header``'s."""
        ours, loaded = variables_of(header), {} if self._record.sparse else self.loaded
        return [stored for key, stored in loaded.items() if not stored.equals(ours[key])]

    def has_other_labels(self, header: Tree) -> bool:
        """Return whether the values of a loaded variable or an attribute differ from a header's.

        Format 1 had other attributes, and mislabelled a tile on the seam of longitudes. So only
        its dates, integers and text are compared.
        """
        is_format1, variables = self._record.format == 1, variables_of(header)
        if self._record.sparse:
            return False
        if any(not (is_format1 and each.dtype.kind == "f") for each in self.differing(header)):
            return True
        holders = [(k, v.attrs) for each in (nodes_of(header), variables) for k, v in each.items()]
        return not is_format1 and any(self._contradicts(*holder) for holder in holders)

    def _contradicts(self, key: Hashable, attrs: Mapping) -> bool:
        """Return whether the store's group or variable ``key`` disagrees with ``attrs``.

        Only attributes that both have are compared, and ``history`` is left out.
        """
        stored = self.metadata(key, ".zattrs")
        ours = json.loads(json.dumps(attrs, default=lambda value: np.asarray(value).tolist()))
        shared = stored.keys() & ours.keys() - {"history"}
        return any(json.dumps(stored[name]) != json.dumps(ours[name]) for name in shared)
