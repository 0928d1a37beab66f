"""Evaluates a tree whose Dask chunks turn out to have another dtype than they declare.

The steps run in the chunks' own dtype, as Dask's tasks would. The operator was compiled for the
declared dtype, so the tree's values must fit that without loss.
"""

import contextlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from dask.utils import key_split

from dask_sidr.errors import SidrTypeError
from dask_sidr.expression.nodes import Cellwise, Concat, Flat, Node, View
from dask_sidr.expression.steps import Slot, Step, cast


def retyped(node: Node, as_fetched: Callable[[View], View]) -> Node:
    """Return the tree with these leaves, and with the dtypes that its steps then give."""
    if isinstance(node, View):
        return as_fetched(node)
    if isinstance(node, Flat):
        return replace(node, parts=(retyped(node.parts[0], as_fetched),))
    if isinstance(node, Concat):
        parts = [retyped(part, as_fetched) for part in node.parts]
        dtype = np.result_type(*(part.dtype for part in parts))
        widen = Step(cast, (Slot(0),), {"dtype": dtype}, dtype)
        return replace(node, parts=tuple(Cellwise((p,), (widen,), p.shape) for p in parts))
    assert isinstance(node, Cellwise)
    operands = tuple(retyped(operand, as_fetched) for operand in node.operands)
    steps: list[Step] = []
    for step in node.steps:
        dtypes = [*(each.dtype for each in operands), *(each.dtype for each in steps)]
        steps.append(Step.of(step.function, step.arguments, step.options, dtypes))
    return Cellwise(operands, tuple(steps), node.shape)


def as_declared(values: np.ndarray, declared: Node, actual: Node) -> np.ndarray:
    """Return the values of ``actual`` in the dtype of ``declared``, unless that changes one."""
    if values.dtype == declared.dtype:
        return values
    with contextlib.suppress(TypeError, ValueError):
        fitted = values.astype(declared.dtype)
        if ((fitted == values) | ((fitted != fitted) & (values != values))).all():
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
