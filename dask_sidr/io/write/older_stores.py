"""Compares a query with a store of checkpoint format 1 or 2, by the store's own Zarr header.

The fingerprints of those formats cover things that are no longer worked out, such as the bytecode
of a user's function. So their variables and labels are read back and compared instead.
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


@dataclass
class StoredHeader:
    """The attributes and coordinates of an existing store, beside those of a new ``query``.

    What is lost or damaged counts as no difference, since it is written again. A filter's store is
    not compared, because its header lists hits and the query's has the labels of the input.
    """

    location: OutputPath
    record: Record
    query: Provenance

    @cached_property
    def _loaded(self) -> dict[Hashable, xr.Variable]:
        """Return the store's version of each variable whose values are in the query's header."""
        keys, loaded = self.location.sizes().keys(), {}
        for path, node in () if self.record.sparse else nodes_of(self.query.header).items():
            for name in (n for n, v in node.variables.items() if v.chunks is None):
                own = [key for key in keys if key.rpartition("/")[0] == key_in(path, name)]
                if len(own) > 2:  # Its two documents, and at least one chunk.
                    with suppress(Exception):
                        loaded[key_in(path, name)] = self._load(own, node, name)
        return loaded

    def _load(self, keys: list[str], like: xr.Dataset, name: Hashable) -> xr.Variable:
        """Read the variable whose files have these keys, decoded like ``name`` in ``like``."""
        files = {f"{name}/{key.rpartition('/')[2]}": self.location.get(key) for key in keys}
        files[".zgroup"] = FORMATS[2].empty_group
        buffers = {k: Buffer.from_bytes(data) for k, data in files.items()}
        store, decoding = MemoryStore(dict(buffers), read_only=True), decoding_of(like)
        node = xr.open_zarr(store, chunks=None, consolidated=False, zarr_format=2, **decoding)
        return node.variables[name].load()

    def metadata(self, key: Hashable, kind: str) -> dict:
        """Return a variable's ``.zarray`` or ``.zattrs``, or nothing if the file is lost."""
        try:
            return json.loads(self.location.get(f"{key}/{kind}".lstrip("/")))
        except (FileNotFoundError, ValueError):
            return {}

    def labels(self) -> Labels:
        """Return the store's dimension coordinates as integers, under keys like ``output time``."""
        return {
            f"output {key}": numbers
            for key, variable in self._loaded.items()
            if variable.dims == (str(key).rpartition("/")[2],)
            for numbers in output_labels(xr.Dataset(coords={variable.dims[0]: variable})).values()
        }

    def has_other_operator(self) -> bool:
        """Return whether the dimensions or ``cell_methods`` of a variable show another query."""
        variables = {str(key): v for key, v in variables_of(self.query.header).items()}
        for name in () if self.record.sparse else self.record.blocks:
            attrs, ours = self.metadata(name, ".zattrs"), variables[name]
            methods, operator = attrs.get("cell_methods", ""), self.query.lineage.operator_of(name)
            if self.record.format > 1:
                same = methods == ours.attrs.get("cell_methods", "")
            else:
                same = not operator or methods.endswith(_FORMAT1_METHODS.get(operator, operator))
            if attrs and not (same and attrs["_ARRAY_DIMENSIONS"] == list(ours.dims)):
                return True
        return False

    def differing(self) -> list[xr.Variable]:
        """Return the store's coordinates and small variables that differ from the query's."""
        ours = variables_of(self.query.header)
        return [stored for key, stored in self._loaded.items() if not stored.equals(ours[key])]

    def has_other_labels(self) -> bool:
        """Return whether a coordinate, a small variable or an attribute differs from the query's.

        Format 1 had other attributes, and mislabelled a tile on the seam of longitudes. So only
        its dates, integers and text are compared.
        """
        if self.record.format == 1 or self.record.sparse:
            return any(variable.dtype.kind != "f" for variable in self.differing())
        nodes, variables = nodes_of(self.query.header), variables_of(self.query.header)
        holders = [(key, v.attrs) for each in (nodes, variables) for key, v in each.items()]
        return bool(self.differing()) or any(self._contradicts(*holder) for holder in holders)

    def _contradicts(self, key: Hashable, attrs: Mapping) -> bool:
        """Return whether the store's group or variable ``key`` disagrees with ``attrs``.

        Only attributes that both have are compared, and ``history`` is left out.
        """
        stored = self.metadata(key, ".zattrs")
        ours = json.loads(json.dumps(attrs, default=lambda value: np.asarray(value).tolist()))
        shared = stored.keys() & ours.keys() - {"history"}
        return any(json.dumps(stored[name]) != json.dumps(ours[name]) for name in shared)
