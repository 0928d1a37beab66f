"""Finds the credentials in URLs and storage options, and removes them from text that is shown."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple
from urllib.parse import quote, unquote

# A URL ends where the next one of an fsspec chain begins, as in zip://a.nc::https://host/a.zip.
_URL = re.compile(r"(?P<scheme>[\w+]*)://(?P<rest>.*?)(?=::[\w+]+://|\Z)", re.DOTALL)
# The URLs of these protocols begin with a path, and so have no user or password.
_HOSTLESS = {"file", "local", "memory", "zip", "tar", "libarchive", "dir", "reference"}
# An "@" after what is plainly a server's name belongs to the path.
_SERVER = re.compile(r"(?P<login>[^/?#]*@)?(\[.*\]|localhost|[\w-]+(\.[\w-]+)+)(:\d+)?(?=[/?#]|\Z)")
# People paste passwords unescaped, so a password may hold any character. It ends at the last "@"
# before the query string, or else at the first "@".
_LOGIN = re.compile(r"(?P<login>[^/:?#\[]*:(?:[^?]*|[^@]*)@(?:[^/?#]*@)?|[^/?#]*@)")
# A "?" in a pattern such as s3://bucket/tas_200?.nc is a wildcard, and starts no query string.
_WILDCARDS = re.compile(r"[^=]*(\.\w{1,7}|[?*])/?")
_SECRET_OPTION = re.compile(
    "key|secret|token|pass|auth|credential|connection|cookie|headers|params", re.IGNORECASE
)
# A shorter piece of a secret would also match ordinary words and numbers of a message.
_SHORTEST_PIECE = 4


class UrlParts(NamedTuple):
    """A URL without its scheme. ``login`` ends in "@" and ``query`` starts with "?" or "#"."""

    login: str
    place: str
    query: str


def _parts(url: re.Match[str]) -> UrlParts:
    """Split one matched URL into its login, its public address and its query string."""
    scheme, rest = url["scheme"].lower(), url["rest"]
    found = None if scheme in _HOSTLESS else _SERVER.match(rest) or _LOGIN.match(rest)
    login = (found and found["login"]) or ""
    rest, is_web = rest[len(login) :], scheme.endswith(("http", "https"))
    place = re.split("[?#]" if is_web else "[?]", rest)[0]
    if not is_web and _WILDCARDS.fullmatch(rest[len(place) :]):
        place = rest
    return UrlParts(login, place, rest[len(place) :])


def parts_of(path: str) -> list[UrlParts]:
    """Split each URL in a path or fsspec chain into its login, address and query string."""
    return [_parts(url) for url in _URL.finditer(path)]


def without_credentials(word: str) -> str:
    """Remove the user, password and query string from each URL in a path or a command's word."""
    return _URL.sub(lambda url: f"{url['scheme']}://{_parts(url).place}", word)


def redacted(message: str, path: str, options: Mapping[str, object]) -> str:
    """Remove every secret from a library's message about ``path``, and put it on one line."""
    secrets = set(_option_secrets(options))
    for url in parts_of(path):
        message = message.replace(url.login, "").replace(url.query, "")
        # Libraries also quote single pieces, such as what they took for a port.
        values = (field.split("=", 1)[-1] for field in url.query[1:].split("&"))
        pieces = *re.split("[/:@?#]", url.login.partition(":")[2] or url.login), *values
        secrets.update(piece for piece in pieces if len(piece) >= _SHORTEST_PIECE)
    words = (re.sub(r"\?.*=.*", "", without_credentials(word)) for word in message.split(" "))
    message = " ".join(words)
    spellings = {spell(secret) for secret in secrets for spell in (str, quote, unquote)}
    for secret in sorted(spellings, key=len, reverse=True):
        message = message.replace(secret, "***")
    return " ".join(message.split())


def _option_secrets(options: Mapping[str, object], all_secret: bool = False) -> Iterator[str]:
    """Yield the secret strings in storage options: those under a name such as "token" or "headers".

    Nested options are searched too. With ``all_secret``, every string counts as secret.
    """
    for name, value in options.items():
        is_secret = all_secret or bool(_SECRET_OPTION.search(str(name)))
        if isinstance(value, Mapping):
            yield from _option_secrets(value, is_secret)
        elif isinstance(value, str) and value and is_secret:
            yield value
