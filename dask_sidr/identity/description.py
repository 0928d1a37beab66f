"""The identity of a result in checkpoint format 2, as docs/checkpoints.md specifies it.

Users' unfinished stores hold its hash, so nothing here may change what it gives for a query that
could be written before. No name of a class or module of this package goes into it.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.tokenize import tokenize

from dask_sidr.expression.nodes import Node
from dask_sidr.expression.sources import DaskChunks
from dask_sidr.expression.tracing import trace
from dask_sidr.identity.contents import Contents, layers_behind
from dask_sidr.identity.functions import describe_function
from dask_sidr.identity.marks import mark_of
from dask_sidr.io.files import File
from dask_sidr.io.fingerprint import fingerprint
from dask_sidr.io.read.source import Source
from dask_sidr.io.trees import nodes_of


@dataclass(frozen=True)
class DaskName:
    """In a query's description: an array of the same graph that is neither a result nor traced."""

    name: str


def origin_of(array: da.Array, tree: Node | None = None) -> Any:
    """The description of the query that made an array, or else of its tree.

    Sources, names and functions stay as they are in it until an output asks for its hash.
    """
    return _origin(array.dask, DaskChunks.of(array.name, array.dtype, array.chunks, None), tree)


def tree_origin(tree: Node, graph: Any) -> Any:
    return tree.description(lambda s: _origin(graph, s) if isinstance(s, DaskChunks) else s)


def _origin(graph: Any, array: DaskChunks, tree: Node | None = None) -> Any:
    if query := mark_of(getattr(graph, "layers", {}).get(array.token), "query"):
        return query
    chunks = tuple(tuple(np.diff(edges).tolist()) for edges in array.edges)
    tree = tree or trace(graph, array.token, array.dtype, chunks)
    return DaskName(array.token) if tree.token == array.token else tree_origin(tree, graph)


def options_token(options: dict[str, Any]) -> dict[str, Any]:
    """An operator's options for a Dask name, which must change when a function is edited."""
    return {
        key: [tokenize(value), fingerprint(plain(value, None, bool))] if _is_code(value) else value
        for key, value in options.items()
    }


def _is_code(value: Any) -> bool:
    return callable(value) or hasattr(value, "finish")


def identify(
    arrays: Mapping[Hashable, da.Array], header: Any, is_output: Callable[[str], bool]
) -> str:
    """The hash of an output's lazy variables, and of its labels and attributes."""
    values = {
        str(name): plain(origin_of(array), array.dask, is_output) for name, array in arrays.items()
    }
    nodes = {path: _header(node) for path, node in nodes_of(header).items()}
    return fingerprint(_ordered({"values": values, "header": nodes}))


def plain(part: Any, graph: Any, is_output: Callable[[str], bool]) -> Any:
    if isinstance(part, dict):
        return {key: plain(value, graph, is_output) for key, value in part.items()}
    if isinstance(part, list | tuple):
        return [plain(item, graph, is_output) for item in part]
    if isinstance(part, Source):
        return part.description()
    if isinstance(part, DaskName):
        return _graph(part.name, graph, is_output)
    if hasattr(part, "finish"):
        return [describe_function(step) for step in (part.partial, part.combine, part.finish)]
    return describe_function(part) if callable(part) else part


def _graph(name: str, graph: Any, is_output: Callable[[str], bool]) -> dict:
    """Dask's names cover neither the contents of files nor the code of imported functions."""
    contents = Contents(layers_behind(graph, name))
    mentioned = [File(path) for path in contents.mentioned if not is_output(path)]
    files = {fingerprint(f.description(), f.listing()) for f in (*contents.files, *mentioned)}
    files |= {fingerprint(source.description()) for source in contents.sources}
    code = {fingerprint(describe_function(each, containers=False)) for each in contents.code}
    return {"dask": name, "files": sorted(files), "code": sorted(code)}


def _header(node: xr.Dataset) -> dict:
    variables = {
        str(name): {
            "dims": variable.dims,
            "attrs": variable.attrs,
            "shape": variable.shape,
            "values": None if variable.chunks is not None else _values(variable.values),
        }
        for name, variable in node.variables.items()
    }
    return {"attrs": node.attrs, "variables": variables}


def _values(values: np.ndarray) -> list:
    return [values, getattr(next(iter(values.flat), None), "calendar", None)]


def _ordered(part: Any) -> Any:
    if isinstance(part, Mapping):
        return {str(key): _ordered(part[key]) for key in sorted(part, key=str)}
    return [_ordered(item) for item in part] if isinstance(part, list | tuple) else part
