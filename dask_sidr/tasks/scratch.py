"""The folder in which one all-to-all keeps its intermediate files, from its making to its removal.

The first task of the all-to-all makes the folder, and all its other tasks depend on that one. The
folder goes when Dask lets go of that task's result, which it does whether the computation
finishes, fails or is cancelled.
"""

from __future__ import annotations

import asyncio
import os
import shutil
import socket
import uuid
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import fsspec
import numpy as np
import psutil
from dask.callbacks import Callback
from dask.typing import Key
from dask.utils import format_bytes
from distributed import Scheduler, SchedulerPlugin, get_worker

from dask_sidr.compat.deployment import register_from_worker, run_on_a_worker
from dask_sidr.compat.distributed import machine_size
from dask_sidr.errors import SidrOSError
from dask_sidr.io import uncached
from dask_sidr.io.remote.secrets import redacted, without_credentials

_PREFIX = "dask-sidr-scratch"
# The file by which a task knows that it sees the folder that the first task made.
_MARK = "in-use"


def _this_process() -> str:
    """Return this process's host name and id, in a form that can be part of a folder's name."""
    return f"{socket.gethostname().replace('-', '_')}-{os.getpid()}"


@dataclass(frozen=True)
class ScratchFolder:
    """A folder of its own inside ``root``, for ``n_bytes`` of files.

    Its name says which process planned it, so that it can be removed if that process is killed.
    """

    root: str = field(repr=False)
    n_bytes: int
    owner: str = field(default_factory=_this_process)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def _locate(self) -> tuple[fsspec.AbstractFileSystem, str]:
        """Return the file system, and the path of the folder in it."""
        system, root = fsspec.url_to_fs(self.root)
        return system, f"{root.rstrip('/')}/{_PREFIX}-{self.owner}-{self.id}"

    @contextmanager
    def _errors(self) -> Iterator[None]:
        """Turn any error inside the block into one that says to change ``sidr.scratch``."""
        try:
            yield
        except Exception as error:
            cause = redacted(str(error), self.root, {})
            raise SidrOSError(
                f"cannot keep {format_bytes(self.n_bytes)} of intermediate data in "
                f"{without_credentials(self.root)!r}: {cause}; set the Dask setting sidr.scratch "
                "to a folder or URL that has room and that all workers share, or to false."
            ) from None

    def make(self) -> None:
        """Make the scratch folder unless it exists. Raise if a local disk has too little room.

        On a local disk, folders that dead processes left beside it are removed first.
        """
        with self._errors():
            system, path = self._locate()
            if system.exists(f"{path}/{_MARK}"):
                return
            if "file" in system.protocol:
                os.makedirs(root := os.path.dirname(path), exist_ok=True)
                _remove_abandoned(root)
                if (free := shutil.disk_usage(root).free) < self.n_bytes:
                    raise OSError(f"only {format_bytes(free)} is free")
                os.makedirs(path, mode=0o700, exist_ok=True)
            system.pipe_file(f"{path}/{_MARK}", b"")

    def has(self, name: str) -> bool:
        """Return whether the scratch folder has a fully written file of this name.

        Raise if this worker cannot see the folder.
        """
        with self._errors():
            system, path = self._locate()
            system.invalidate_cache(path)
            if not system.exists(f"{path}/{_MARK}"):
                raise OSError("this worker cannot see the folder that another made there")
            return system.exists(f"{path}/{name}")

    def write(self, name: str, parts: Iterable[np.ndarray]) -> None:
        """Write contiguous arrays end to end, into a file that has its name only once whole."""
        with self._errors():
            system, path = self._locate()
            # An object appears whole by itself. A local file needs a rename.
            suffix = f".{uuid.uuid4().hex}" if "file" in system.protocol else ""
            vectors = (part.reshape(-1).view(np.uint8) for part in parts)
            if self._bypasses_cache(system):
                uncached.write(f"{path}/{name}{suffix}", vectors)
            else:
                with system.open(f"{path}/{name}{suffix}", "wb") as file:
                    for vector in vectors:
                        file.write(vector.data)
            if suffix:
                os.replace(f"{path}/{name}{suffix}", f"{path}/{name}")
            elif not system.exists(f"{path}/{_MARK}"):  # The computation ended meanwhile.
                system.rm_file(f"{path}/{name}")

    def read_into(self, out: np.ndarray, name: str, offset: int) -> None:
        """Fill a contiguous array with the bytes of a file from ``offset`` on."""
        with self._errors():
            system, path = self._locate()
            vector = out.reshape(-1).view(np.uint8)
            if self._bypasses_cache(system):
                n_read = uncached.read_into(vector, f"{path}/{name}", offset)
            else:
                with system.open(f"{path}/{name}", "rb", cache_type="none") as file:
                    file.seek(offset)
                    n_read = file.readinto(vector.data)
            if n_read != out.nbytes:
                raise OSError(f"the file {name} is cut short")

    def _bypasses_cache(self, system: fsspec.AbstractFileSystem) -> bool:
        """Return whether the files are local, and too large to stay in the page cache."""
        return "file" in system.protocol and self.n_bytes > machine_size()[1] / 2

    def remove(self) -> bool:
        """Remove the folder with its files, and return whether this process could see it."""
        system, path = self._locate()
        system.invalidate_cache()
        with suppress(FileNotFoundError):
            # Without the mark, no task starts to write another file.
            system.rm_file(f"{path}/{_MARK}")
            if "file" in system.protocol:
                os.rename(path, f"{path}-gone")
                shutil.rmtree(f"{path}-gone", ignore_errors=True)
            else:
                system.rm(system.find(path))
            return True
        return False


def _remove_abandoned(root: str) -> None:
    """Remove the folders in ``root`` that were planned by dead processes of this host."""
    ours = f"{_PREFIX}-{_this_process().rpartition('-')[0]}-"
    for name in os.listdir(root):
        process = name.removeprefix(ours).partition("-")[0]
        if name.startswith(ours) and process.isdigit() and not psutil.pid_exists(int(process)):
            shutil.rmtree(os.path.join(root, name), ignore_errors=True)


class Lease:
    """A handle on a scratch folder: the result of the task that made it, which others depend on.

    Without a cluster, the copy in the process that planned the folder removes it when it is freed.
    """

    def __init__(self, scratch: ScratchFolder, is_guarded: bool) -> None:
        """Hold a scratch folder, and arrange to remove it when this object is freed.

        That is done only in the process that planned the folder, and not if it ``is_guarded`` by a
        scheduler plugin.
        """
        self.scratch, self._is_guarded = scratch, is_guarded
        if not is_guarded and scratch.owner == _this_process():
            weakref.finalize(self, scratch.remove)

    def __reduce__(self) -> tuple[type[Lease], tuple[ScratchFolder, bool]]:
        """Pickle this handle on a scratch folder so that unpickling sets up its removal again."""
        return Lease, (self.scratch, self._is_guarded)


def _end_leases(_graph: object, state: Mapping[str, Mapping[Key, object]], _failed: bool) -> None:
    """Remove the scratch folders of a computation that has ended on one of Dask's local schedulers.

    After a failure the objects that hold them are not freed for as long as the traceback lives, as
    in a notebook.
    """
    for result in list(state.get("cache", {}).values()):
        if isinstance(result, Lease):
            result.scratch.remove()


def watch_local_schedulers() -> None:
    """Have Dask's local schedulers remove scratch folders when a computation ends."""
    Callback(finish=_end_leases).register()


def open_scratch(scratch: ScratchFolder, key: Key) -> Lease:
    """Make a scratch folder, and arrange its removal for when Dask releases the task ``key``."""
    scratch.make()
    try:
        worker = get_worker()
    except ValueError:
        return Lease(scratch, is_guarded=False)
    register_from_worker(worker, _Guard(scratch, key))
    return Lease(scratch, is_guarded=True)


class _Guard(SchedulerPlugin):
    """A scheduler plugin that removes a scratch folder once no task needs it, or on closing."""

    def __init__(self, scratch: ScratchFolder, key: Key) -> None:
        """Make a scheduler plugin that removes ``scratch`` once the task ``key`` is released."""
        self.name, self._scratch, self._key = f"sidr-scratch-{scratch.id}", scratch, key

    def start(self, scheduler: Scheduler) -> None:  # type: ignore[override]
        """Keep the scheduler, and check at once whether the scratch folder is still needed.

        The computation may have been cancelled already.
        """
        self._scheduler = scheduler
        scheduler.loop.add_callback(self._remove_if_unused)

    def transition(self, key: Key, start: str, finish: str, *_: object, **__: object) -> None:
        """If the task that made the scratch folder changes state, see soon if the folder can go."""
        if key == self._key:
            self._scheduler.loop.add_callback(self._remove_if_unused)

    async def _remove_if_unused(self) -> None:
        """Remove the scratch folder and this plugin if the task that made the folder is done with.

        That is so if it is forgotten, released or failed, and not while it is held or being run
        again.
        """
        task, plugins = self._scheduler.tasks.get(self._key), self._scheduler.plugins
        if plugins.get(self.name) is self and (task is None or task.state in ("released", "erred")):
            self._scheduler.remove_plugin(self.name)
            await self.before_close()

    async def before_close(self) -> None:
        """Remove the scratch folder. If the scheduler's host cannot see it, ask a worker to."""
        if not await asyncio.to_thread(self._scratch.remove):
            await run_on_a_worker(self._scheduler, self._scratch.remove)
