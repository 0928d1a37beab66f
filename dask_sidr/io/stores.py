"""Describe a Zarr store object as a File, so that it has a version and no output overwrites it."""

import os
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
        """Return the Icechunk snapshot's id in place of a list of files and their versions.

        The id alone identifies the contents, so later commits do not matter.
        """
        return [[self.snapshot]]


@dataclass(frozen=True, repr=False)
class StoreFile(File):
    """A user's Zarr store object, which is read by its own methods. ``options["store"]`` holds it.

    ``place`` is the folder, archive, URL or repository behind it, if that is known. With
    ``can_change``, the store's objects may be rewritten there one by one.
    """

    place: File | None = None
    has_version: bool = False
    can_change: bool = False

    def check_archives(self) -> None:
        """Raise if the Zarr store is a local archive, such as a zip, that has been replaced."""
        if self.place and self.place.stamp:
            self.place.check_unchanged()


def file_behind(store: Store, node: str = "") -> File | None:
    """Return the folder, archive, URL or repository in which a Zarr store object keeps its data.

    ``node`` is the path of a group or array in the store, and is appended to a folder or URL.
    Return None if the place is unknown, as for a store in memory.
    """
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
    """Describe a Zarr store object as a File, so that it can be opened as a path is.

    A LocalStore or FsspecStore gives its folder or URL, which is then read directly. Any other
    store is wrapped, with its present version, and is read by its own methods. A writable Icechunk
    session is refused.
    """
    place = file_behind(store)
    if place and type(store) in (LocalStore, FsspecStore):
        return place
    if session := session_of(store):
        if not session.read_only:
            raise SidrValueError(
                "source is the store of a writable Icechunk session, whose values can still "
                "change; commit it, and pass repo.readonly_session(...).store"
            )
        name = f"icechunk://{session.snapshot_id}"
        return StoreFile(name, {"store": store}, selectors={}, place=place, has_version=True)
    version: object = None
    has_version = can_change = False
    if place and not isinstance(place, _Repository):
        listing = place.listing()
        version = [place.description(), listing]
        has_version = bool(listing) and all(is_version(tuple(stamp)) for _, *stamp in listing)
        can_change = place.remote or not os.path.isfile(place.path)
        place = place if can_change else place.stamped()
    elif isinstance(store, MemoryStore):
        held = memory_contents(store)
        version, has_version = [[key, held[key].to_bytes()] for key in sorted(held)], True
        # The copy shares the bytes, and is not touched by later writes to the user's store.
        store = MemoryStore(held, read_only=True) if _is_zarrs(store) else store
    return StoreFile(
        f"zarr://{type(store).__name__}",
        {"store": store},
        selectors={"version": fingerprint(version)},
        place=place,
        has_version=has_version and _is_zarrs(store),
        can_change=can_change,
    )


def _is_zarrs(store: Store) -> bool:
    """Return whether a store, and any that it wraps, are of zarr-python's own classes.

    What any other class does to the bytes is as unknown as a user's function.
    """
    is_own = type(store).__module__.startswith("zarr.")
    return is_own and (not isinstance(store, WrapperStore) or _is_zarrs(wrapped_store(store)))


def lasting_name(file: File) -> str:
    """Return a name without secrets that stays the same when a file's contents are updated.

    For a store object, that is the name of the folder, archive, URL or repository behind it.
    """
    return (file.place if isinstance(file, StoreFile) and file.place else file).name


def session_of(store: Store) -> Session | None:
    """Return the Icechunk session that a Zarr store belongs to, or None for any other store."""
    session = getattr(store, "session", None)
    return session if hasattr(session, "snapshot_id") else None
