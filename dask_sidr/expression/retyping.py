"""Evaluates a tree whose Dask chunks turn out to have another dtype than they declare.

The steps run in the chunks' own dtype, as Dask's tasks would. The operator was compiled for the
declared dtype, so the tree's values must fit that without loss.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from dask.utils import key_split

from dask_sidr.checks import cast_without_loss
from dask_sidr.errors import SidrTypeError
from dask_sidr.expression.nodes import Cellwise, Concat, Node, View
from dask_sidr.expression.points import Points
from dask_sidr.expression.steps import Slot, Step, cast


def retyped(node: Node, as_fetched: Callable[[View], View]) -> Node:
    """Return an expression with its dtypes inferred again from those that its inputs really have.

    Dask chunks may not have the dtype that they declare. ``as_fetched`` gives each leaf of the
    expression with its actual dtype.
    """
    if isinstance(node, View):
        return as_fetched(node)
    if isinstance(node, Points):
        return node
    node = node.with_parts(lambda part: retyped(part, as_fetched))
    dtypes = [part.dtype for part in node.parts]
    if isinstance(node, Concat):
        common = np.result_type(*dtypes)
        widen = Step(cast, (Slot(0),), {"dtype": common}, common)
        return node.with_parts(lambda part: Cellwise((part,), (widen,), part.shape))
    if not isinstance(node, Cellwise):
        return node
    steps = []
    for step in node.steps:
        steps.append(Step.of(step.function, step.arguments, step.options, dtypes))
        dtypes.append(steps[-1].dtype)
    return replace(node, steps=tuple(steps))


def as_declared(values: np.ndarray, declared: Node, actual: Node) -> np.ndarray:
    """Cast ``values`` to the dtype that their expression was declared to have.

    ``actual`` is the expression that gave them, and differs from ``declared`` only in its dtypes.
    If the cast would change a value, raise an error that names the Dask operation whose declared
    dtype was wrong.
    """
    if values.dtype == declared.dtype:
        return values
    if (fitted := cast_without_loss(values, declared.dtype)) is not None:
        return fitted
    pairs = zip(declared.views(), actual.views(), strict=True)
    said, found = next((said, found) for said, found in pairs if said.dtype != found.dtype)
    step = getattr(said.source, "obstacle", None) or key_split(said.source.token)
    # Dask numbers the outputs of ``apply_ufunc`` after the name of its function.
    step = step.removesuffix("_0")
    raise SidrTypeError(
        f"the Dask array from the step {step!r} declares the dtype {said.dtype}, but its chunks "
        f"hold {found.dtype} values or masked cells, which {declared.dtype} cannot hold; declare "
        f"the true dtype in that step, or call astype({values.dtype.name!r}) on the query's input"
    )
