"""Exact structural queries over huge arrays, on Dask."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from dask_sidr.compat.imports import AfterImport as _AfterImport
from dask_sidr.errors import SidrError
from dask_sidr.errors import SidrImportError as _SidrImportError

if TYPE_CHECKING:
    from dask_sidr.acceleration.session import accelerate as accelerate
    from dask_sidr.api.explain import explain as explain
    from dask_sidr.api.open import open as open
    from dask_sidr.api.operations import Query as Query
    from dask_sidr.api.outputs import is_complete as is_complete
    from dask_sidr.api.query import query as query
    from dask_sidr.api.rechunk import rechunk as rechunk
    from dask_sidr.api.statistics import Operator as Operator
    from dask_sidr.api.submit import jobs as jobs
    from dask_sidr.api.submit import submit as submit
    from dask_sidr.cluster.client.job import Job as Job
    from dask_sidr.cluster.scheduler.plugin import SidrPlugin as SidrPlugin
    from dask_sidr.explanation.plan import Plan as Plan
    from dask_sidr.labels.hits import Hits as Hits
    from dask_sidr.rules.definitions import Cycle as Cycle
    from dask_sidr.rules.definitions import Repeat as Repeat
    from dask_sidr.rules.definitions import Rolling as Rolling
    from dask_sidr.rules.definitions import Tiles as Tiles
    from dask_sidr.rules.weights import Weights as Weights

# Each name is imported on first use, since numba, zarr and distributed take seconds to load.
_EXPORTS = {
    "acceleration.session": ["accelerate"],
    "api.explain": ["explain"],
    "api.open": ["open"],
    "api.operations": ["Query"],
    "api.outputs": ["is_complete"],
    "api.query": ["query"],
    "api.rechunk": ["rechunk"],
    "api.statistics": ["Operator"],
    "api.submit": ["jobs", "submit"],
    "cluster.client.job": ["Job"],
    "cluster.scheduler.plugin": ["SidrPlugin"],
    "explanation.plan": ["Plan"],
    "labels.hits": ["Hits"],
    "rules.definitions": ["Cycle", "Repeat", "Rolling", "Tiles"],
    "rules.weights": ["Weights"],
}
_HOMES = {name: home for home, names in _EXPORTS.items() for name in names}

__all__ = ["SidrError"]
__all__ += sorted(_HOMES)

# These register the ``sidr.*`` settings and the ``.sidr`` accessor. They wait, since the command
# line's help needs neither library, and a scheduler does not need xarray.
_AfterImport("dask", lambda: _import_module(f"{__name__}.settings"))
_AfterImport("xarray", lambda: _import_module(f"{__name__}.accessor"))


def __getattr__(name: str) -> object:
    """Import a public name, or look up ``__version__``, when it is first used."""
    if name == "__version__":
        return _import_module("importlib.metadata").version("dask-sidr")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        home = _import_module(f"{__name__}.{_HOMES[name]}")
    except ImportError as error:
        raise _SidrImportError(
            f"dask-sidr does not work with the libraries that are installed: {error}; upgrade "
            "dask-sidr, or install an earlier version of that library."
        ) from error
    globals()[name] = getattr(home, name)
    return globals()[name]


def __dir__() -> list[str]:
    """List the package's names, including those that have not been imported yet."""
    return sorted({*globals(), *__all__, "__version__"})
