"""Copies of the arrays that a lazy result depends on, so that later changes do not reach it."""

import weakref

import numpy as np

# Queries of equal values share one copy, for as long as any of them is alive.
_SHARED: weakref.WeakValueDictionary[str, np.ndarray] = weakref.WeakValueDictionary()


def snapshot(array: np.ndarray) -> np.ndarray:
    """Return the array itself if its values cannot change, and otherwise a read-only copy."""
    if _is_constant(array):
        return array
    # An axis along which the array is broadcast is copied once.
    distinct = [slice(None) if stride else slice(1) for stride in array.strides]
    copy = array[(*distinct, ...)].copy(order="K")
    copy.flags.writeable = False
    return copy if copy.shape == array.shape else np.broadcast_to(copy, array.shape)


def shared_snapshot(array: np.ndarray, token: str) -> np.ndarray:
    """Return an unchangeable version of an array, copying it only if it could be written to.

    ``token`` is a hash of the values. Calls with the same token share one copy while it is alive.
    """
    found = _SHARED.get(token)
    return _SHARED.setdefault(token, snapshot(array)) if found is None else found


def _is_constant(array: np.ndarray) -> bool:
    """Return whether neither the array nor anything that it is a view of can be written to."""
    owner: object = array
    while isinstance(owner, np.ndarray) and not owner.flags.writeable:
        if isinstance(owner, np.memmap):
            return owner.mode == "r"
        owner = owner.base
    return owner is None or isinstance(owner, bytes)
