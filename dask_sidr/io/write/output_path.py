"""Where an output goes: a local path or an fsspec URL, and safe writes beneath it."""

from __future__ import annotations

import glob
import itertools
import os
import posixpath
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

import fsspec
import numpy as np
from fsspec.registry import known_implementations

from dask_sidr.errors import SidrError, SidrImportError, SidrOSError, SidrTypeError, SidrValueError
from dask_sidr.io import uncached
from dask_sidr.io.remote.faults import cause_of, retried
from dask_sidr.io.remote.listing import entries_under, files_under
from dask_sidr.io.remote.requests import concurrently, connect, is_concurrent, is_http
from dask_sidr.io.remote.secrets import parts_of, redacted, without_credentials

SCRATCH = ".sidr/scratch"
"""Holds local files until they are whole, so that a killed writer leaves none among the chunks."""

# Another job of the same query may write a key again while it is being removed.
_REMOVAL_ROUNDS = 3
# A smaller file costs little in the page cache, from which it is quicker to read back.
_UNCACHED_FROM_BYTES = 1 << 20


def locate(to: object, storage_options: Mapping[str, object] | None = None) -> OutputPath:
    """Return the local or remote output location for a user's path or URL, without touching it."""
    if not isinstance(to, str | os.PathLike):
        raise SidrTypeError(f"an output is a path or URL, not {type(to).__name__}; pass a string.")
    text = os.fspath(to).removeprefix("file://").removeprefix("local://")
    if "://" in text:
        return OutputPath(text.rstrip("/"), dict(storage_options or {}))
    # Workers may have another working directory.
    return LocalOutputPath(os.path.abspath(os.path.expanduser(text)))


@dataclass(frozen=True)
class OutputPath:
    """The URL of an output on object storage, with operations on the files beneath it.

    A *key* is a file's path relative to the URL. On object storage, writing one is atomic and
    durable by itself.
    """

    url: str = field(repr=False)
    options: dict[str, object] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        """Return the URL without credentials, as messages show it."""
        return without_credentials(self.url)

    @property
    def suffix(self) -> str:
        """Return the extension of the output's name in lower case, such as ``.zarr``."""
        return PurePosixPath(self.name).suffix.lower()

    def spellings(self) -> set[PurePosixPath]:
        """Return the normalised paths of this location, for comparing it with another location.

        Two URLs of one place, such as with ``s3://`` and ``s3a://``, have a path in common.
        """
        protocol, _, path = self.name.rpartition("::")[2].rpartition("://")
        if protocol in ("", "file", "local"):
            return locate(path).spellings()
        # Some protocols are other names of one service, as s3a is of s3.
        service = fsspec.registry.get(protocol) or known_implementations.get(protocol, {})
        service = service.get("class", protocol) if isinstance(service, dict) else service.__name__
        return {PurePosixPath(service.rpartition(".")[2], posixpath.normpath(path).lstrip("/"))}

    def overlaps(self, other: OutputPath) -> bool:
        """Return whether one of the two locations is the other, or lies within it."""
        pairs = itertools.product(self.spellings(), other.spellings())
        return any(a.is_relative_to(b) or b.is_relative_to(a) for a, b in pairs)

    def beside(self, name: str) -> OutputPath:
        """Return the sibling location called ``name``, or the parent folder if ``name`` is ''."""
        query = parts_of(self.url)[-1].query
        folder = self.url.removesuffix(query).rpartition("/")[0]
        url = f"{folder}/{name}"
        return replace(self, url=(url if url.endswith("://") else url.rstrip("/")) + query)

    def is_vacant(self) -> bool:
        """Return whether there is no file at this location, and nothing beneath it."""
        return not self.is_file() and not self.children()

    def sizes(self) -> dict[str, int]:
        """Return the size in bytes of every file beneath this location, by its relative path."""
        fs, root = self._resolve()
        return {path[len(root) + 1 :]: info["size"] for path, info in files_under(fs, root).items()}

    def take_over(self, other: OutputPath) -> None:
        """Delete whatever is at this location, and move the store at ``other`` here."""
        fs, root = self._resolve()
        source = other._resolve()[1]
        # The checkpoint goes first and arrives first. So what an interruption leaves is never
        # taken for a whole output, and once the checkpoint is here it can be resumed.
        self.remove(".sidr")
        self.remove("")
        keys = set(other.sizes())
        checkpoint = {key for key in keys if key.startswith(".sidr/")}
        for batch in filter(None, (checkpoint, keys - checkpoint)):
            concurrently(
                lambda key: retried(fs.cp_file, f"{source}/{key}", f"{root}/{key}"), sorted(batch)
            )
        other.remove("")

    def is_file(self) -> bool:
        """Return whether this location is a single file, and not a folder or nothing."""
        fs, root = self._resolve()
        fs.invalidate_cache()
        try:  # fsspec's isfile would return False for any failure.
            return retried(fs.info, root)["type"] == "file"
        except FileNotFoundError:
            return False

    def get(self, key: str) -> bytes:
        """Return the contents of the file at the relative path ``key``."""
        fs, root = self._resolve()
        folder, mark, query = root.partition("?") if is_http(fs) else (root, "", "")
        return retried(fs.cat_file, f"{folder}/{key}{mark}{query}")

    def put(
        self, key: str, data: bytes | memoryview, wanted: Callable[[], bool] = lambda: True
    ) -> None:
        """Write ``data`` atomically at the relative path ``key``, unless ``wanted()`` is false.

        ``wanted`` is called as late as possible, since a writer can be held up for long.
        """
        fs, root = self._resolve()
        retried(lambda: wanted() and fs.pipe_file(f"{root}/{key}", bytes(data)))

    def mark(self, key: str) -> None:
        """Create an empty file at the relative path ``key``. It need not survive a crash."""
        self.put(key, b"")

    def children(self, key: str = "") -> set[str]:
        """Return the names directly inside the folder ``key``, or none if it does not exist."""
        fs, root = self._resolve()
        folder = f"{root}/{key}".rstrip("/")
        fs.invalidate_cache()
        try:
            paths = {path.rstrip("/") for path in retried(fs.ls, folder, detail=False)}
        except (FileNotFoundError, NotADirectoryError):
            return set()
        return {path.rpartition("/")[2] for path in paths - {folder}}

    def remove(self, key: str) -> None:
        """Remove a key and all beneath it, and raise unless a listing shows that they are gone.

        S3 reports success for a batch of removals even if it denied each of them.
        """
        fs, root = self._resolve()
        target = f"{root}/{key}".rstrip("/")
        for rounds_left in range(_REMOVAL_ROUNDS, -1, -1):
            found = entries_under(fs, target)
            files = [path for path, info in found.items() if info["type"] != "directory"]
            if files and not rounds_left:
                raise PermissionError(
                    f"the storage did not remove {files[0][len(root) + 1 :] or self.name!r}, so "
                    "these credentials may lack the permission to delete"
                )
            _remove_files(fs, files)
            for folder in sorted(found.keys() - set(files), reverse=True):
                with suppress(OSError):  # A folder holds no values. On S3 it is an empty object.
                    (fs.rm_file if is_concurrent(fs) else fs.rmdir)(folder)
            if not files:
                return

    @contextmanager
    def errors(self, verb: str, way_out: str) -> Iterator[None]:
        """Turn any failure of the storage into a SidrOSError that names this output.

        The message says "cannot ``verb`` output", gives the cause without credentials, and ends
        with the advice ``way_out``.
        """
        try:
            yield
        except SidrError:
            raise
        except Exception as error:
            cause = redacted(cause_of(error), self.url, self.options)
            failure = SidrOSError(f"cannot {verb} output {self.name!r}: {cause}; {way_out}.")
            raise failure from (None if "://" in self.url else error)

    def _resolve(self) -> tuple[fsspec.AbstractFileSystem, str]:
        """Return the fsspec file system for the URL, and the path within it."""
        protocol = self.url.partition("://")[0]
        if protocol not in fsspec.available_protocols():
            raise SidrValueError(
                f"output {self.name!r} has the unknown protocol {protocol!r}; "
                "use a local path or a URL such as s3://bucket/out.zarr."
            )
        try:
            return connect(self.url, self.options)
        except ImportError as error:
            raise SidrImportError(f"output {self.name!r} needs a package: {error}.") from None


class LocalOutputPath(OutputPath):
    """An output on a local file system, where a safe write needs a sync and a rename."""

    @property
    def name(self) -> str:
        """Return the absolute path, as messages show it."""
        return self.url

    def spellings(self) -> set[PurePosixPath]:
        """Return the path as it was given, and with its symbolic links resolved."""
        return {PurePosixPath(path) for path in (self.url, os.path.realpath(self.url))}

    def beside(self, name: str) -> OutputPath:
        """Return the sibling path called ``name``, or the parent folder if ``name`` is empty."""
        # Beside a link's target, so that a rename stays within one file system.
        return LocalOutputPath(str(Path(os.path.realpath(self.url)).parent / name))

    def sizes(self) -> dict[str, int]:
        """Return the size in bytes of every file beneath this folder, by its relative path."""
        found = {}
        for folder, _, names in os.walk(self.url, onerror=_raise_unless_absent):
            prefix = "".join(f"{part}/" for part in Path(folder).relative_to(self.url).parts)
            for name in names:
                with suppress(FileNotFoundError):  # Another job of the query is tidying up.
                    found[prefix + name] = os.stat(os.path.join(folder, name)).st_size
        return found

    def take_over(self, other: OutputPath) -> None:
        """Replace whatever is at this path with the store at ``other``, by renaming it.

        The old contents are deleted afterwards, or put back if the rename fails.
        """
        target, old = Path(os.path.realpath(self.url)), Path(f"{other.url}.old")
        with suppress(FileNotFoundError):
            target.rename(old)
        try:
            Path(other.url).rename(target)
        except OSError:
            with suppress(FileNotFoundError):
                old.rename(target)
            raise
        LocalOutputPath(str(old)).remove("")

    def is_file(self) -> bool:
        """Return whether this path is a file, and not a folder or nothing."""
        return os.path.isfile(self.url)

    def get(self, key: str) -> bytes:
        """Return the contents of the file at the relative path ``key``."""
        return Path(self.url, key).read_bytes()

    def put(
        self, key: str, data: bytes | memoryview, wanted: Callable[[], bool] = lambda: True
    ) -> None:
        """Write ``data`` atomically at the relative path ``key``, by renaming a scratch file.

        ``wanted`` is called just before the rename, which is skipped if it returns False.
        """
        draft, target = Path(self.url, SCRATCH, uuid.uuid4().hex), Path(self.url, key)
        target.parent.mkdir(parents=True, exist_ok=True)
        for last_try in (False, True):
            try:
                draft.parent.mkdir(parents=True, exist_ok=True)
                if len(data) < _UNCACHED_FROM_BYTES:
                    draft.write_bytes(data)
                else:
                    uncached.write(str(draft), [np.frombuffer(data, np.uint8)])
                # If the store is replaced after this check, the scratch file is deleted with it.
                return publish(draft, target) if wanted() else None
            except FileNotFoundError:
                # Another job of the same query has finished, and removed the scratch folder.
                if last_try:
                    raise
            finally:
                draft.unlink(missing_ok=True)

    def mark(self, key: str) -> None:
        """Create an empty file at the relative path ``key``, without syncing it to disk."""
        target = Path(self.url, key)
        with suppress(FileNotFoundError):  # Another job has finished, and needs no marks.
            target.parent.mkdir(parents=True, exist_ok=True)
            target.touch()

    def children(self, key: str = "") -> set[str]:
        """Return the names directly inside the folder ``key``, or none if it does not exist."""
        try:
            return set(os.listdir(Path(self.url, key)))
        except (FileNotFoundError, NotADirectoryError):
            return set()

    def remove(self, key: str) -> None:
        """Delete the file or folder at the relative path ``key``, if it exists."""
        target = Path(self.url, key)
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        else:
            target.unlink(missing_ok=True)


def _remove_files(fs: fsspec.AbstractFileSystem, paths: list[str]) -> None:
    """Remove exactly these files. fsspec's ``rm`` works in batches, but expands wildcards."""

    def remove_one(path: str) -> None:
        """Delete one file by its literal name, if it exists."""
        with suppress(FileNotFoundError):
            retried(fs.rm_file, path)

    wild = {path for path in paths if glob.has_magic(path)}
    if plain := [path for path in paths if path not in wild]:
        with suppress(FileNotFoundError):
            retried(fs.rm, plain)
    list((concurrently if is_concurrent(fs) else map)(remove_one, sorted(wild)))


def _raise_unless_absent(error: OSError) -> None:
    """Raise an error that ``os.walk`` met, unless it only says that a folder is not there."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def publish(draft: Path, target: Path) -> None:
    """Rename ``draft`` to ``target``, so that a power cut leaves the old file or all the new."""
    _sync(draft, os.O_RDWR)
    draft.replace(target)
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder.
        _sync(target.parent, os.O_RDONLY)


def _sync(path: Path, flags: int) -> None:
    """Flush a file or folder to disk, opening it with these ``os.open`` flags."""
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
