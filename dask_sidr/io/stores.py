"""Names a Zarr store object as a File, so that it has an identity and outputs keep off it."""

import os
import uuid
from typing import Any

from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, MemoryStore, WrapperStore, ZipStore

from dask_sidr.compat.zarr import memory_contents, wrapped_store
from dask_sidr.errors import SidrValueError
from dask_sidr.io.files import File
from dask_sidr.io.fingerprint import fingerprint

ICECHUNK = "icechunk://"


def file_behind(store: Any, node: str = "") -> File | None:
    """The folder, archive or URL that holds a node of a store, if that is known."""
    if isinstance(store, WrapperStore):
        return file_behind(wrapped_store(store), node)
    if isinstance(store, LocalStore | ZipStore):
        return File(
            os.path.abspath(store.root / node if isinstance(store, LocalStore) else store.path)
        )
    if not isinstance(store, FsspecStore):
        return None
    system = getattr(store.fs, "sync_fs", store.fs)
    url = system.unstrip_protocol(f"{store.path}/{node}".rstrip("/"))
    options = {k: v for k, v in system.storage_options.items() if k != "asynchronous"}
    return File(os.path.abspath(url[7:])) if url.startswith("file://") else File(url, options)


def file_of(store: Store) -> File:
    """Zarr's own stores of folders and URLs are read as those. Any other is read through itself."""
    behind = file_behind(store)
    if behind and type(store) in (LocalStore, FsspecStore):
        return behind
    if hasattr(session := getattr(store, "session", None), "snapshot_id"):
        return _of_session(store, session)
    if behind:
        version: Any = [behind.description(), behind.listing()]
    else:
        # Where nothing can show that two stores are the same, they are taken to differ.
        version = memory_contents(store) if isinstance(store, MemoryStore) else uuid.uuid4().hex
    options = {"store": store, "fo": behind and behind.path}
    return File(
        f"zarr://{type(store).__name__}", options, selectors={"version": fingerprint(version)}
    )


def _of_session(store: Store, session: Any) -> File:
    if not session.read_only:
        raise SidrValueError(
            "source is the store of a writable Icechunk session, whose values can still change; "
            "commit it, and pass repo.readonly_session(...).store"
        )
    return File(f"{ICECHUNK}{session.snapshot_id}", {"store": store}, selectors={})
