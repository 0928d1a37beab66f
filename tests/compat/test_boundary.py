"""Only compat/ may use what other libraries do not document."""

import ast
from pathlib import Path

import pytest

import dask_sidr

PACKAGE = Path(dask_sidr.__file__).parent
LIBRARIES = {"xarray", "dask", "distributed", "zarr", "numba"}
ALLOWED_MODULES = """
    dask.array dask.base dask.highlevelgraph dask.sizeof dask.task_spec dask.threaded dask.tokenize
    dask.typing dask.utils numba.extending xarray.backends xarray.groupers zarr.abc.store
    zarr.abc.buffer zarr.abc.codec zarr.codecs zarr.buffer.cpu zarr.errors zarr.storage
"""
ALLOWED_NAMES = {
    "dask.array.core.normalize_chunks",
    "dask.array.utils.meta_from_array",
    "dask.callbacks.Callback",
    "dask.core.flatten",
    "dask.optimization.cull",
}
PRIVATE_NAMES = """
    _args _cache _cache_members _data _finalizer _in_memory _instances _manager _members _meta _mode
    _nrt _offload_executor _register_atexit _store _workdir collections_to_expr core conventions
    default_pool io_deps output_indices run_spec unrunnable
"""


def private_uses(text):
    modules, private = LIBRARIES.union(ALLOWED_MODULES.split()), PRIVATE_NAMES.split()
    for node in ast.walk(ast.parse(text)):
        imports = []
        if isinstance(node, ast.Import):
            imports = [(alias.name, "") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports = [(node.module or "", alias.name) for alias in node.names]
        elif isinstance(node, ast.Attribute) and node.attr in private:
            yield from [] if ast.unparse(node.value) == "self" else [ast.unparse(node)]
        for module, name in imports:
            foreign = module.split(".")[0] in LIBRARIES and f"{module}.{name}" not in ALLOWED_NAMES
            if foreign and (module not in modules or name in private or name.startswith("_")):
                yield f"{module}.{name}"


def test_no_other_module_uses_a_private_name():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "compat"]
    found = [f"{path.name}: {use}" for path in paths for use in private_uses(path.read_text())]
    assert not found


@pytest.mark.parametrize(
    "text", ["from xarray.core import indexing", "import zarr.core.group", "variable._in_memory"]
)
def test_a_private_name_is_noticed(text):
    assert list(private_uses(text))
