"""numba's undocumented names, and a disk cache that may be missing, full, damaged or stale."""

import hashlib
import pickle
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.cgutils import Structure as ArrayStruct
from numba.core.cgutils import alloca_once_value as stack_variable
from numba.core.cgutils import for_range
from numba.core.compiler import CompileResult
from numba.core.cpu import CPUContext as Context
from numba.core.serialize import dumps
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature

__all__ = ["ArrayStruct", "Context", "Signature", "TypingContext", "for_range", "stack_variable"]

# No loop allocates, so none needs to count references, which costs an atomic step per call.
NO_REFERENCE_COUNTS: dict[str, Any] = {"_nrt": False}


class _CheckedFile(IndexDataCacheFile):
    """A cache file with a checksum, since damaged machine code may crash or give wrong numbers."""

    def save(self, key: object, data: object) -> None:
        """Store compiled code with a checksum of it and of its source text."""
        pickled = dumps(data)
        super().save(key, (zlib.crc32(self._source_stamp + pickled), pickled))

    def load(self, key: object) -> object:
        """Return the compiled code under ``key``, or None if it is missing, damaged or stale."""
        checksum, pickled = super().load(key) or (None, b"")
        intact = checksum == zlib.crc32(self._source_stamp + pickled)
        return pickle.loads(pickled) if intact else None


class _OptionalCache(FunctionCache):
    """A disk cache of compiled code. If it fails, the function is compiled in memory."""

    def __init__(self, function: Callable, stamp: bytes) -> None:
        """Set up the disk cache of a function's machine code.

        ``stamp`` is a digest of the source files, and entries that were made with another are
        ignored.
        """
        super().__init__(function)
        self._cache_file = _CheckedFile(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, sig: Signature, target_context: Context) -> CompileResult | None:
        """Return the cached machine code for a signature, or None if it cannot be loaded."""
        try:
            # The usual way first imports all of the compiler, which takes half a second. Only
            # its runtime for reference counts would be needed, and `jit` turns those off.
            return self._load_overload(sig, target_context)
        except Exception:
            with suppress(OSError):
                self.flush()  # An index that cannot be read cannot be added to.
            return None

    def save_overload(self, sig: Signature, data: CompileResult) -> None:
        """Write the machine code for a signature to disk, and ignore any failure."""
        with suppress(Exception):
            super().save_overload(sig, data)


def compiles_for(context: Context, feature: str) -> bool:
    """Return whether numba is compiling for a processor feature, such as "avx2"."""
    return f"+{feature}" in context.codegen().magic_tuple()[2].split(",")


def source_digest(paths: Iterable[str | Path]) -> bytes:
    """Return the SHA-256 digest of the contents of some files."""
    return hashlib.sha256(b"\0".join(Path(path).read_bytes() for path in paths)).digest()


def jit(function: Callable, sources: bytes = b"", **options: Any) -> Callable:
    """Return ``function`` compiled at its first call, to run without the GIL.

    It must not allocate. The machine code is cached on disk until the function's own file changes,
    or ``sources`` does, which is the ``source_digest`` of other files whose code it calls.
    """
    dispatcher: Any = numba.njit(function, nogil=True, **options, **NO_REFERENCE_COUNTS)
    with suppress(RuntimeError, OSError):  # There is no source, or no folder to write to.
        own = source_digest([__file__, function.__code__.co_filename])
        dispatcher._cache = _OptionalCache(function, sources + own)
    return dispatcher
