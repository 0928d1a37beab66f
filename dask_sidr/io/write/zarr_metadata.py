"""The JSON documents of a Zarr output, in which the two formats of Zarr differ."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

Files = Mapping[str, bytes]
"""The contents of some of a store's files, by key."""


def is_metadata(key: str) -> bool:
    """Return whether a store's key is that of Zarr's JSON metadata, in either format."""
    return key.rpartition("/")[2].startswith((".z", "zarr.json"))


@dataclass(frozen=True)
class ZarrFormat:
    """The names that a format of Zarr gives to its documents, and an empty group's document.

    The *summary* is the consolidated metadata: a copy of all the other documents.
    """

    number: int
    array: str
    group: str
    summary: str
    empty_group: bytes

    def chunk_key(self, variable: object, position: Iterable[int]) -> str:
        """Return the key of a variable's chunk or shard, as the format names it by default."""
        if self.number == 3:
            return "/".join([f"{variable}/c", *map(str, position)])
        return f"{variable}/{'.'.join(map(str, position)) or '0'}"

    def array_in(self, files: Files, variable: object) -> dict:
        """Return a variable's parsed ``.zarray`` or ``zarr.json``, from a store's files by key."""
        return json.loads(files[f"{variable}/{self.array}"])

    def summarised(self, files: Files, changed: Mapping[str, dict]) -> dict[str, bytes]:
        """Return a copy of a store's files with the ``changed`` JSON documents put in by key.

        The consolidated metadata is made anew, to agree with them.
        """
        keys = sorted(filter(is_metadata, files.keys() - {self.summary}))
        documents = {key: json.loads(files[key]) for key in keys} | dict(changed)
        summary = {"metadata": documents, "zarr_consolidated_format": 1}
        if self.number == 3:
            nodes = {key.rpartition("/")[0]: document for key, document in documents.items()}
            inline = {"kind": "inline", "must_understand": False, "metadata": nodes}
            summary = json.loads(files[self.summary]) | {"consolidated_metadata": inline}
        written = {**changed, self.summary: summary}
        return {**files, **{key: json.dumps(value).encode() for key, value in written.items()}}

    def with_fill_values(self, files: Files, names: Iterable[str]) -> dict[str, bytes]:
        """Return a copy of a store's files in which the named variables have fill values.

        Zarr reads an absent chunk as the array's fill value, or as zeros if it has none, and xarray
        masks the fill value. So with these files, readers of an unfinished store see its absent
        chunks as missing.
        """
        changed = {}
        for name in names:
            array = changed[f"{name}/{self.array}"] = self.array_in(files, name)
            if self.number == 3:
                _fill_format3(array)
            elif array["fill_value"] is None:
                attrs = changed[f"{name}/.zattrs"] = json.loads(files[f"{name}/.zattrs"])
                array["dtype"] = array["dtype"].replace("|b1", "|i1")
                array["fill_value"] = _missing(np.dtype(array["dtype"]), attrs)
        return self.summarised(files, changed)


FORMATS = {
    2: ZarrFormat(2, ".zarray", ".zgroup", ".zmetadata", b'{"zarr_format": 2}'),
    3: ZarrFormat(
        3, "zarr.json", "zarr.json", "zarr.json", b'{"zarr_format": 3, "node_type": "group"}'
    ),
}


def _fill_format3(array: dict) -> None:
    """Give an array's ``zarr.json`` a fill value that xarray masks, in place.

    For integers, xarray looks for it in the attribute ``_FillValue``.
    """
    array["data_type"] = array["data_type"].replace("bool", "int8")
    dtype, attrs = np.dtype(array["data_type"]), array["attributes"]
    if dtype.kind in "iu":
        array["fill_value"] = attrs.setdefault("_FillValue", _missing(dtype, attrs))
    else:
        array["fill_value"] = _missing(dtype, {})


def _missing(dtype: np.dtype, attrs: dict) -> int | str | list[str]:
    """Return the fill value that marks unwritten chunks of this dtype, in Zarr's JSON form.

    It is the ``missing_value`` in ``attrs``, or else NaN or an extreme integer. If ``attrs`` tell
    xarray to read the array as booleans, that attribute is deleted.
    """
    if attrs.get("dtype") == "bool":  # xarray would turn what is missing into True.
        del attrs["dtype"]
    if "missing_value" in attrs:
        return attrs["missing_value"]
    if dtype.kind in "iu":
        return np.iinfo(dtype).min or np.iinfo(dtype).max
    return ["NaN", "NaN"] if dtype.kind == "c" else "NaN"
