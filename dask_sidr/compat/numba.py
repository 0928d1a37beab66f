"""numba's undocumented names, and a disk cache that may be missing, full, damaged or stale."""

import hashlib
import pickle
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba

from dask_sidr.compat import needed_function, optional, optional_attributes

for_range = needed_function("numba.core.cgutils:for_range")
stack_variable = needed_function("numba.core.cgutils:alloca_once_value")
# No loop allocates, so none needs to count references, which costs an atomic step per call.
NO_REFERENCE_COUNTS = {"_nrt": False} if optional("numba.core.options:DefaultOptions._nrt") else {}

_Cache: Any = optional("numba.core.caching:FunctionCache") or object
_CacheFile: Any = optional("numba.core.caching:IndexDataCacheFile") or object
_dumps = optional("numba.core.serialize:dumps")


class _CheckedFile(_CacheFile):
    """Damaged or stale machine code can unpickle, and then crash or give wrong numbers."""

    def save(self, key: Any, data: Any) -> None:
        pickled = _dumps(data)
        super().save(key, (zlib.crc32(self._source_stamp + pickled), pickled))

    def load(self, key: Any) -> Any:
        checksum, pickled = super().load(key) or (None, b"")
        intact = checksum == zlib.crc32(self._source_stamp + pickled)
        return pickle.loads(pickled) if intact else None


class _OptionalCache(_Cache):
    """Any failure only means that the function is compiled in memory."""

    def __init__(self, function: Callable, stamp: bytes) -> None:
        super().__init__(function)
        self._cache_file = _CheckedFile(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            # The usual way first imports all of the compiler, which takes half a second. Only
            # its runtime for reference counts would be needed, and `jit` turns those off.
            direct = NO_REFERENCE_COUNTS and getattr(self, "_load_overload", None)
            return (direct or super().load_overload)(sig, target_context)
        except Exception:
            with suppress(OSError):
                self.flush()  # An index that cannot be read cannot be added to.
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


@optional_attributes
def compiles_for(context: Any, feature: str) -> bool:
    """Whether the code being made may use a feature of the processor. Caches are keyed on it."""
    return f"+{feature}" in context.codegen().magic_tuple()[2].split(",")


def source_digest(paths: Iterable[str | Path]) -> bytes:
    return hashlib.sha256(b"\0".join(Path(path).read_bytes() for path in paths)).digest()


def jit(function: Callable, sources: bytes = b"", **options: Any) -> Callable:
    """``function`` compiled at its first call, to run without the GIL. It must not allocate.

    Its cached code is good for the text of its own file, and for the ``sources`` digest of others.
    """
    options |= NO_REFERENCE_COUNTS
    dispatcher = numba.njit(function, nogil=True, **options)
    if _dumps and object not in (_Cache, _CacheFile):
        with suppress(RuntimeError, OSError):  # There is no source, or no folder to write to.
            own = source_digest([__file__, function.__code__.co_filename])
            _cache_on_disk(dispatcher, sources + own)
    return dispatcher


@optional_attributes
def _cache_on_disk(dispatcher: Any, stamp: bytes) -> None:
    if dispatcher._cache is not None:  # Reading it first reveals a change of name.
        dispatcher._cache = _OptionalCache(dispatcher.py_func, stamp)
