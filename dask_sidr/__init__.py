"""Exact structural queries over huge arrays, on Dask."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from dask_sidr import accessor as _accessor  # noqa: F401  (registers ``.sidr``)
from dask_sidr.errors import SidrError

if TYPE_CHECKING:
    from dask_sidr.api.explain import explain as explain
    from dask_sidr.api.open import open as open
    from dask_sidr.api.operations import Query as Query
    from dask_sidr.api.outputs import is_complete as is_complete
    from dask_sidr.api.query import query as query
    from dask_sidr.api.rules import Cycle as Cycle
    from dask_sidr.api.rules import Repeat as Repeat
    from dask_sidr.api.rules import Rolling as Rolling
    from dask_sidr.api.rules import Tiles as Tiles
    from dask_sidr.api.statistics import Operator as Operator
    from dask_sidr.api.submit import jobs as jobs
    from dask_sidr.api.submit import submit as submit
    from dask_sidr.cluster.job import Job as Job
    from dask_sidr.cluster.plugin import SidrPlugin as SidrPlugin
    from dask_sidr.compiler.hits import Hits as Hits
    from dask_sidr.compiler.plan import Plan as Plan

# Each name is imported on first use, since numba, zarr and distributed take seconds to load.
_HOMES = {
    "Cycle": "api.rules",
    "Hits": "compiler.hits",
    "Job": "cluster.job",
    "Operator": "api.statistics",
    "Plan": "compiler.plan",
    "Query": "api.operations",
    "Repeat": "api.rules",
    "Rolling": "api.rules",
    "SidrPlugin": "cluster.plugin",
    "Tiles": "api.rules",
    "explain": "api.explain",
    "is_complete": "api.outputs",
    "jobs": "api.submit",
    "open": "api.open",
    "query": "api.query",
    "submit": "api.submit",
}

__all__ = ["SidrError"]
__all__ += _HOMES


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
