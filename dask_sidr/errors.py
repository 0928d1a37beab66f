"""The errors that the package raises. Each is a SidrError and also the built-in class that fits."""


def with_notes(text: str, error: object) -> str:
    """Return ``text`` followed by the ``__notes__`` of ``error``, which ``str(error)`` omits."""
    return " ".join([text, *getattr(error, "__notes__", ())])


class SidrError(Exception):
    """Base class of every error that dask_sidr raises on purpose.

    Examples
    --------
    >>> import dask_sidr as sidr
    >>> try:
    ...     sidr.open("no-such-file.nc")
    ... except sidr.SidrError as error:
    ...     print(isinstance(error, FileNotFoundError))
    True
    """


class SidrValueError(SidrError, ValueError):
    """An argument or a file's content has a value that cannot be used."""


class SidrTypeError(SidrError, TypeError):
    """An argument or a variable is of the wrong kind."""


# With MemoryError anywhere but first, Dask cannot unpickle this error.
class SidrMemoryError(MemoryError, SidrError, ValueError):
    """The query cannot be done within the limit that its ``memory`` option sets."""

    needed_bytes: float = 0


class SidrOSError(SidrError, OSError):
    """A file cannot be read or written."""


class SidrFileNotFoundError(SidrOSError, FileNotFoundError):
    """A path or pattern matches nothing."""


class SidrFileExistsError(SidrOSError, FileExistsError):
    """Writing an output would replace a file or store that exists."""


class SidrImportError(SidrError, ImportError):
    """An optional dependency is missing."""


class SidrRuntimeError(SidrError, RuntimeError):
    """A computation failed while running, or cannot run in this environment."""


class SidrTimeoutError(SidrError, TimeoutError):
    """A job or a wait ran out of time."""
