"""Drafts: hidden folders beside an output, in which its replacement is written until complete."""

import os
import re
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import PurePosixPath

from dask_sidr.io.write.output_path import LocalOutputPath, OutputPath

_TURN_SECONDS = 30


class FolderLock(ExitStack):
    """Tells other jobs that a folder is in use, until it is closed, dropped or its process dies.

    Object stores and some file systems have no locks, and there it is always granted.
    """

    granted = True

    def __init__(self, folder: OutputPath | None = None) -> None:
        """Try to lock ``folder`` without waiting. ``granted`` is false if another job holds it."""
        super().__init__()
        if isinstance(folder, LocalOutputPath):
            try:
                import fcntl  # Windows lacks it.

                descriptor = os.open(folder.url, os.O_RDONLY)
                self.callback(weakref.finalize(self, os.close, descriptor))
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (ImportError, OSError) as error:
                self.granted = not isinstance(error, BlockingIOError)

    def __reduce__(self) -> tuple:
        """Pickle as a lock on nothing, since a lock cannot move to another process."""
        return FolderLock, ()


@contextmanager
def exclusive_access(output: OutputPath) -> Iterator[None]:
    """Lock the parent folder of ``output``, so that no other job starts or commits an output there.

    The lock lasts for the ``with`` block. If another job keeps it for 30 seconds, this one goes
    ahead without it.
    """
    folder, deadline = output.beside(""), time.monotonic() + _TURN_SECONDS
    if isinstance(folder, LocalOutputPath):
        os.makedirs(folder.url, exist_ok=True)
    while not (lock := FolderLock(folder)).granted and time.monotonic() < deadline:
        time.sleep(0.01)
    with lock:
        yield


def new_draft(output: OutputPath) -> tuple[OutputPath, FolderLock]:
    """Make a hidden folder beside ``output``, in which to write the output until it is complete.

    Return the empty folder and a lock on it. Other jobs leave the folder alone for as long as the
    lock is kept.
    """
    draft = output.beside(f"{_prefix(output)}{uuid.uuid4().hex}.partial")
    if isinstance(draft, LocalOutputPath):
        os.mkdir(draft.url)
    return draft, FolderLock(draft)


def abandoned_drafts(output: OutputPath) -> Iterator[tuple[OutputPath, FolderLock]]:
    """Yield each hidden folder in which an ended job left an unfinished version of ``output``.

    Each comes with a lock on it. Folders that a running job has locked are skipped.
    """
    pattern = re.compile(rf"{re.escape(_prefix(output))}[0-9a-f]{{32}}\.partial(\.old)?")
    with suppress(PermissionError):
        for name in sorted(filter(pattern.fullmatch, output.beside("").children())):
            if (lock := FolderLock(draft := output.beside(name))).granted:
                yield draft, lock


def remove_abandoned_drafts(output: OutputPath) -> None:
    """Delete the hidden folders that ended jobs left beside ``output``, ignoring any failure."""
    for draft, _ in abandoned_drafts(output):
        with suppress(OSError):
            draft.remove("")


def _prefix(output: OutputPath) -> str:
    """Return how the names of the hidden draft folders of ``output`` begin."""
    # A name may have 255 bytes, and the draft adds 46 to this.
    return f".{PurePosixPath(output.name).name.encode()[:200].decode(errors='ignore')}."
