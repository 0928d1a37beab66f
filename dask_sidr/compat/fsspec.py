"""The undocumented names of fsspec's file systems."""

from fsspec.asyn import AsyncFileSystem


async def ask_s3(
    system: AsyncFileSystem, path: str, with_data: bool, byte_range: str | None
) -> dict:
    """Make a GET or, without data, a HEAD request through s3fs, and return botocore's answer.

    Unlike s3fs's own reads, that answer has the object's version. s3fs adds the user's settings.
    """
    bucket, key, version = system.split_path(path)
    extra = {name: v for name, v in {"Range": byte_range, "VersionId": version}.items() if v}
    method = "get_object" if with_data else "head_object"
    return await system._call_s3(method, Bucket=bucket, Key=key, **extra, **system.req_kw)
