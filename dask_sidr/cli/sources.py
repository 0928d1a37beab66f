"""Opens the input, and finds the variables that the user names in it.

The input is held as *nodes*: a Dataset for each group of the file, by its path.
"""

import posixpath
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

import h5py
import xarray as xr

from dask_sidr import checks
from dask_sidr.api.open import open_found
from dask_sidr.errors import SidrValueError
from dask_sidr.io.files import File
from dask_sidr.io.formats.scanning import find_files
from dask_sidr.io.formats.zarr_store import group_paths
from dask_sidr.io.read.header import OpenRequest
from dask_sidr.io.trees import key_in
from dask_sidr.io.write.record import FOLDER

Nodes = Mapping[str, xr.Dataset]
# A variable: the path of its node, and its name there.
VariablePath = tuple[str, Hashable]
_LINKS = ("bounds", "climatology", "grid_mapping")


def open_nodes(
    sources: Sequence[str], request: OpenRequest, needed: Collection[str]
) -> dict[str, xr.Dataset]:
    """Open the requested group of the input files or, if it has no variables, all below it too.

    Return the Datasets by their path below that HDF5 or Zarr group, whose own path is empty. If
    ``needed`` names any variables, a fault in another variable does not stop the command.
    """
    files = [file for source in sources for file in find_files(source, {})]
    nodes = {"": open_found(files, request, needed)}
    if not nodes[""].data_vars:
        for path in _groups_below(files[0], request.group):
            below = replace(request, group=posixpath.join(request.group, path))
            nodes[path] = open_found(files, below, needed)
    return nodes


def _groups_below(file: File, top: str) -> list[str]:
    """Return the paths of all groups under the group ``top`` of a Zarr store or an HDF5 file."""
    system, path = file.locate()
    if file.name.rstrip("/").endswith(".zarr") or not system.isfile(path):
        return sorted(name for name in group_paths(file, top) if name != FOLDER)
    with file.blamed("the groups"), file.stamped().open() as handle:
        try:
            root = h5py.File(handle.stream, "r")
        except OSError:  # No other format has groups.
            return []
        with root:
            names: list[str] = []
            root[top or "/"].visit(names.append)
            return [name for name in names if isinstance(root[top or "/"][name], h5py.Group)]


def chosen_variables(nodes: Nodes, typed: Sequence[str]) -> list[VariablePath]:
    """Return the group path and name of each variable that the ``--var`` values ``typed`` name.

    ``nodes`` has the input's Datasets by group path. With no values, return all their data
    variables but bounds and grid mappings.
    """
    if not typed:
        wanted = [
            (path, name)
            for path, node in nodes.items()
            for companions in [_companions(node, list(node.variables))]
            for name in node.data_vars
            if name not in companions
        ]
        if not wanted:
            raise SidrValueError("the input has no variables; check SOURCE and --group.")
        return wanted
    names = {name for node in nodes.values() for name in node.variables}
    parts = [part for text in typed for part in ([text] if text in names else text.split(","))]
    return list(dict.fromkeys(at for part in parts for at in _named(nodes, part.strip(), "--var")))


def one_variable(nodes: Nodes, typed: str, option: str) -> VariablePath:
    """Return the group path and name of the one variable whose name or path is ``typed``.

    ``nodes`` has the input's Datasets by group path. If none or several match, raise an error that
    names the command-line ``option``.
    """
    return only(_named(nodes, typed, option), option, "its path")


def _named(nodes: Nodes, typed: str, option: str) -> list[VariablePath]:
    """Return the group path and name of every variable whose name or full path is ``typed``.

    ``nodes`` has the input's Datasets by group path. If there is no match, raise an error that
    names the command-line ``option``.
    """
    wanted = [
        (path, name)
        for path, node in nodes.items()
        for name in (node.data_vars if option == "--var" else node.variables)
        if typed == name or typed.lstrip("/") == key_in(path, name)
    ]
    if not wanted:
        known = [key_in(path, name) for path, node in nodes.items() for name in node.data_vars]
        raise SidrValueError(
            f"{option} names the unknown variable {typed!r}{checks.suggestion(typed, known)}; "
            f"the input has {checks.listed(known)}."
        )
    return wanted


def only(wanted: list[VariablePath], taker: str, option: str) -> VariablePath:
    """Return the single item of ``wanted``, a variable's group path and name, or raise if more.

    The error says that ``taker``, an operator or option, takes one, to be named by ``option``.
    """
    if len(wanted) > 1:
        keys = [key_in(*at) for at in wanted]
        raise SidrValueError(
            f"{taker} takes one variable; pass {option}, one of {checks.listed(keys)}."
        )
    return wanted[0]


def _companions(dataset: xr.Dataset, names: list[Hashable]) -> list[Hashable]:
    """Return the data variables that these variables name as their bounds or grid mappings."""
    links = " ".join(str(dataset[name].attrs.get(key, "")) for name in names for key in _LINKS)
    linked = set(links.replace(":", " ").split())
    return [name for name in dataset.data_vars if name in linked]


def with_companions(dataset: xr.Dataset, names: list[Hashable]) -> xr.Dataset:
    """Return the named variables of a dataset, together with their bounds and grid mappings."""
    companions = _companions(dataset, list(dataset[names].variables))
    return dataset[list(dict.fromkeys(names + companions))]
