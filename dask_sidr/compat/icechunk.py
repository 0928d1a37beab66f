"""Icechunk's undocumented names."""

import io
import os
from typing import Any, Protocol

import msgpack

from dask_sidr.errors import SidrRuntimeError

_SCHEMES = {"gcs_object_store_provider": "gs", "azure_object_store_provider": "az"}


class Session(Protocol):
    """The part of an Icechunk session that is used here. Icechunk need not be installed."""

    read_only: bool
    snapshot_id: str
    _session: Any


def repository_of(session: Session) -> str | None:
    """Return the folder or URL of a session's repository, or None if it is in memory.

    A session tells this only in its serialised form, which also holds its credentials.
    """
    serialised = io.BytesIO(session._session.as_bytes())
    fields = msgpack.Unpacker(serialised, use_list=False, strict_map_key=False)
    state = (fields.unpack() for _ in range(fields.read_array_header()))
    storage = next((part for part in state if isinstance(part, dict) and "type" in part), None)
    if storage is None:
        raise SidrRuntimeError(
            "this release of Icechunk does not tell dask_sidr where a session's repository is; "
            "upgrade dask_sidr, or install an older Icechunk"
        )
    backend = storage.get("backend", storage)
    if "path" in backend:
        return os.path.abspath(backend["path"])
    if not (bucket := backend.get("bucket") or backend.get("container")):
        return None
    scheme = _SCHEMES.get(backend.get("object_store_provider_type"), "s3")
    return f"{scheme}://{bucket}/{(backend.get('prefix') or '').strip('/')}".rstrip("/")
