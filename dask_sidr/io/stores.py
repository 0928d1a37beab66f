"""Describe a Zarr store object as a File, so that it has a version and no output overwrites it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from fsspec import AbstractFileSystem
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, MemoryStore, WrapperStore, ZipStore

from dask_sidr.compat.icechunk import Session, repository_of
from dask_sidr.compat.zarr import memory_contents, wrapped_store
from dask_sidr.errors import SidrValueError
from dask_sidr.io.files import File, is_version
from dask_sidr.io.fingerprint import fingerprint


@dataclass(frozen=True, repr=False)
class _Repository(File):
    """An Icechunk repository, as one of its sessions sees it."""

    snapshot: str = ""

    def listing(self) -> list:
        """Return the snapshot's id as the only entry. Later commits do not matter."""
        return [[self.snapshot]]


@dataclass(frozen=True)
class Backing:
    """What is known of the data behind a store object. The store's File holds it as an option.

    ``place`` is the folder, archive, URL or repository, if there is one. With ``can_change``, the
    store's objects may be rewritten there while they are read.
    """

    place: File | None
    has_version: bool
    can_change: bool = False


def file_behind(store: Store, node: str = "") -> File | None:
    """Return the folder, archive, URL or repository that holds a node of a store, if known."""
    if isinstance(store, WrapperStore):
        return file_behind(wrapped_store(store), node)
    if session := session_of(store):
        path = repository_of(session)
        return _Repository(path, snapshot=session.snapshot_id) if path else None
    if isinstance(store, LocalStore | ZipStore):
        return File(
            os.path.abspath(store.root / node if isinstance(store, LocalStore) else store.path)
        )
    if not isinstance(store, FsspecStore):
        return None
    return file_on(getattr(store.fs, "sync_fs", store.fs), f"{store.path}/{node}".rstrip("/"))


def file_on(system: AbstractFileSystem, path: str) -> File:
    """Return the File at a path of one of fsspec's file systems, with that system's options."""
    url = system.unstrip_protocol(path)
    options = {k: v for k, v in system.storage_options.items() if k != "asynchronous"}
    return File(os.path.abspath(url[7:])) if url.startswith("file://") else File(url, options)


def file_of(store: Store) -> File:
    """Return the File that stands for a store object.

    Zarr's own stores of folders and URLs are read as those. Any other is read through itself.
    """
    behind = file_behind(store)
    if behind and type(store) in (LocalStore, FsspecStore):
        return behind
    if session := session_of(store):
        if not session.read_only:
            raise SidrValueError(
                "source is the store of a writable Icechunk session, whose values can still "
                "change; commit it, and pass repo.readonly_session(...).store"
            )
        options = {"store": store, "backing": Backing(behind, has_version=True)}
        return File(f"icechunk://{session.snapshot_id}", options, selectors={})
    version: object = None
    backing, layers = Backing(behind, has_version=False), list(_layers(store))
    # What any other class does to the bytes is as unknown as a user's function.
    is_zarrs = all(type(layer).__module__.startswith("zarr.") for layer in layers)
    if behind and not session_of(layers[-1]):
        listing = behind.listing()
        version = [behind.description(), listing]
        stamps = [tuple(stamp) for _, *stamp in listing]
        versioned = is_zarrs and bool(stamps) and all(map(is_version, stamps))
        is_archive = not behind.remote and os.path.isfile(behind.path)
        backing = Backing(behind.stamped() if is_archive else behind, versioned, can_change=True)
    elif isinstance(store, MemoryStore):
        held = memory_contents(store)
        version = [[key, held[key].to_bytes()] for key in sorted(held)]
        backing = Backing(None, has_version=is_zarrs)
        # The copy shares the bytes, and is not touched by later writes to the user's store.
        store = MemoryStore(held, read_only=True) if backing.has_version else store
    options = {"store": store, "backing": backing}
    return File(
        f"zarr://{type(store).__name__}", options, selectors={"version": fingerprint(version)}
    )


def _layers(store: Store) -> Iterator[Store]:
    """Yield a store and the stores that it wraps."""
    yield store
    if isinstance(store, WrapperStore):
        yield from _layers(wrapped_store(store))


def lasting_name(file: File) -> str:
    """Return a name without secrets that stays the same when a file's contents are updated.

    For a store object, that is the name of the folder, archive, URL or repository behind it.
    """
    backing = file.options.get("backing")
    return ((backing and backing.place) or file).name


def session_of(store: Store) -> Session | None:
    """Return the Icechunk session that a store belongs to, if it is such a store."""
    session = getattr(store, "session", None)
    return session if hasattr(session, "snapshot_id") else None
