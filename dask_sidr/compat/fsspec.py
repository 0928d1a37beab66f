"""The undocumented names of fsspec's file systems."""

from typing import Any

from dask_sidr.compat import need_attribute


async def ask_s3(system: Any, path: str, with_data: bool, byte_range: str | None) -> dict:
    """S3's own answer, with the object's version. s3fs adds the user's settings and the region."""
    bucket, key, version = system.split_path(path)
    extra = {name: v for name, v in {"Range": byte_range, "VersionId": version}.items() if v}
    method = "get_object" if with_data else "head_object"
    call = need_attribute(system, "_call_s3")
    return await call(method, Bucket=bucket, Key=key, **extra, **system.req_kw)
