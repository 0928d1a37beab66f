"""Decides which of a user's options go to a server that references name.

Whoever wrote the references chose those servers, so a server gets credentials only if the user
clearly meant them for it.
"""

import re
from collections.abc import Callable, Mapping
from urllib.parse import urlsplit

from dask_sidr.io.files import File, is_url

Options = Mapping[str, object]

# The options that grant no access, for web servers and for any other.
_HARMLESS_ON_WEB = {
    "client_kwargs",
    "encoded",
    "proxy",
    "proxy_auth",
    "ssl",
    "timeout",
    "trust_env",
}
_HARMLESS = {"anon", "client_kwargs", "endpoint_url", "region_name"}
# With these, the options choose the server, and a URL only names a bucket there.
_SERVICES = {
    "s3": "s3",
    "s3a": "s3",
    "gs": "gs",
    "gcs": "gs",
    "az": "az",
    "abfs": "az",
    "abfss": "az",
}
_WITHOUT_SERVER = ("", "file", "local", "zip", "tar")
_CHAINED = re.compile(r"::(?=[\w+]+://)")
_PORTS = {"http": ":80", "https": ":443"}


def server_of(url: str) -> str:
    """Return a name for the server of a URL, by which to decide who may get credentials.

    It is the scheme, host and port, or for a cloud bucket only the service, such as "s3". An fsspec
    chain gives the names of its links, joined by spaces, and a local path gives "".
    """
    servers = []
    for link in map(urlsplit, filter(is_url, _CHAINED.split(url))):
        if link.scheme in _SERVICES and "@" not in link.netloc:
            servers.append(_SERVICES[link.scheme])
        elif link.scheme not in _WITHOUT_SERVER:
            host = link.netloc.rpartition("@")[2].lower()
            servers.append(f"{link.scheme}://{host.removesuffix(_PORTS.get(link.scheme, ''))}")
    return " ".join(servers)


def options_for(url: str, references: File, servers: Callable[[], set[str]]) -> Options:
    """Return those of the user's storage options that may be sent to the server of ``url``.

    ``url`` comes from the kerchunk file ``references``, which holds the options. ``servers``
    returns the servers of all the URLs in that file. A server gets credentials only if they are
    meant for it.

    Options are meant for the server of the reference file. If they are ``remote_options``, or the
    file is local, they are meant for the data files' server, provided that there is only one.
    ``remote_options`` may also hold options for each of several servers, under their URLs.
    """
    server, own = server_of(url), server_of(references.path)
    given = references.options.get("remote_options")
    options = references.options if given is None else given
    if any(map(is_url, options)):
        return next((each for at, each in options.items() if server_of(at) == server), {})
    harmless = _only(options, _HARMLESS_ON_WEB if server.startswith("http") else _HARMLESS)
    if harmless == options or server == own:
        return options
    if given is None and own:
        return harmless
    return options if servers() - {""} == {server} else harmless


def _only(options: Options, names: set[str]) -> Options:
    """Return the options that have one of these names, filtering nested options likewise."""
    kept = ((name, value) for name, value in options.items() if name in names)
    return {name: _only(v, names) if isinstance(v, Mapping) else v for name, v in kept}
