"""numba's compiler, with a disk cache that may be missing, full or damaged."""

import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.serialize import dumps


class _CheckedFile(IndexDataCacheFile):
    """Damaged machine code can unpickle, and then crash the process or give wrong numbers."""

    def save(self, key: Any, data: Any) -> None:
        pickled = dumps(data)
        super().save(key, (zlib.crc32(pickled), pickled))

    def load(self, key: Any) -> Any:
        checksum, pickled = super().load(key) or (None, b"")
        return pickle.loads(pickled) if checksum == zlib.crc32(pickled) else None


class _OptionalCache(FunctionCache):
    """Any failure only means that the function is compiled in memory."""

    def __init__(self, function: Callable) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFile(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:
            with suppress(OSError):
                self.flush()  # An index that cannot be read cannot be added to.
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


def jit(function: Callable, **options: Any) -> Callable:
    """``function`` compiled at its first call, to run without the GIL."""
    dispatcher: Any = numba.njit(function, nogil=True, **options)
    with suppress(RuntimeError, OSError):  # numba found no folder that it may write to
        dispatcher._cache = _OptionalCache(function)
    return dispatcher
