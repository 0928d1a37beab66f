"""Hidden folders beside an output, in which its replacement is written until it is whole."""

import os
import re
import time
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath

from dask_sidr.io.write.output_path import LocalOutputPath, OutputPath

_TURN_SECONDS = 30


class FolderLock:
    """Tells other jobs that a folder is in use. The system lets go of it when the process dies.

    Object stores and some file systems have no locks, and there it is always granted.
    """

    def __init__(self, folder: OutputPath) -> None:
        self.granted, self._close = True, None
        if not isinstance(folder, LocalOutputPath):
            return
        with suppress(ImportError, OSError):
            import fcntl  # Windows lacks it.

            descriptor = os.open(folder.url, os.O_RDONLY)
            self._close = weakref.finalize(self, os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.granted = False

    def release(self) -> None:
        if self._close:
            self._close()


@contextmanager
def turn_at(output: OutputPath) -> Iterator[None]:
    """Keep other jobs from opening or finishing an output in the same folder meanwhile."""
    folder, deadline = output.beside(""), time.monotonic() + _TURN_SECONDS
    if isinstance(folder, LocalOutputPath):
        os.makedirs(folder.url, exist_ok=True)
    while not (lock := FolderLock(folder)).granted and time.monotonic() < deadline:
        time.sleep(0.01)
    try:
        yield
    finally:
        lock.release()


def new_draft(output: OutputPath) -> tuple[OutputPath, FolderLock]:
    """An empty draft, which is this job's for as long as it keeps the lock."""
    draft = output.beside(f"{_prefix(output)}{uuid.uuid4().hex}.partial")
    if isinstance(draft, LocalOutputPath):
        os.mkdir(draft.url)
    return draft, FolderLock(draft)


def abandoned_drafts(output: OutputPath) -> Iterator[tuple[OutputPath, FolderLock]]:
    """The drafts of jobs that have ended, each with its lock."""
    pattern = re.compile(rf"{re.escape(_prefix(output))}[0-9a-f]{{32}}\.partial(\.old)?")
    with suppress(PermissionError):
        for name in sorted(filter(pattern.fullmatch, output.beside("").children())):
            if (lock := FolderLock(draft := output.beside(name))).granted:
                yield draft, lock


def remove_abandoned_drafts(output: OutputPath) -> None:
    for draft, _ in abandoned_drafts(output):
        with suppress(OSError):
            draft.remove("")


def _prefix(output: OutputPath) -> str:
    # A name may have 255 bytes, and the draft adds 46 to this.
    return f".{PurePosixPath(output.name).name.encode()[:200].decode(errors='ignore')}."
