"""The forms in which ``agg`` takes a statistic."""

from collections.abc import Mapping

from dask_sidr import checks
from dask_sidr.errors import SidrTypeError
from dask_sidr.operators.arguments import Operator
from dask_sidr.operators.statistic import Statistic
from dask_sidr.operators.table import statistic_of


def agg_statistic(label: str, spec: object) -> Statistic:
    """Return the statistic that the keyword ``label=spec`` of ``agg`` asks for.

    ``spec`` is an operator's name, a tuple of a name and arguments, an `Operator` or a function.
    """
    if isinstance(spec, Operator):
        return statistic_of("reduce", spec)
    if callable(spec):
        return statistic_of("apply", spec)
    parts = [spec] if isinstance(spec, str) else spec
    if not isinstance(parts, tuple | list) or not parts:
        raise SidrTypeError(
            f"agg cannot use {label}={checks.shown(spec)}; pass an operator's name such as 'mean', "
            "or a tuple such as ('quantile', 0.95) or ('std', {'ddof': 1})"
        )
    name, *args = parts
    options = args.pop() if args and isinstance(args[-1], Mapping) else {}
    return statistic_of(name, *args, **options)
