"""Which failures of a request are worth another try, and how long to go on trying."""

import email.utils
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Any, TypeVar

import tenacity

from dask_sidr import checks
from dask_sidr.settings import setting

T = TypeVar("T")
# The statuses that the guides of S3, Google Cloud Storage and Azure call transient.
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
# Broken connections in aiohttp and botocore, by name, since neither may be installed or loaded.
_TRANSIENT_CLASSES = {
    *("ClientConnectionError", "ClientPayloadError", "ConnectionError", "TimeoutError"),
    *("HTTPClientError", "IncompleteReadError"),
}
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.05, 20
# A library that retries by itself makes each try long, so time is limited too.
_PATIENCE_SECONDS, _LEAST_TRIES = 30, 3
# A server that asks for a longer wait than this is not asked again.
_LONGEST_ASKED_SECONDS = 600


class Refused(OSError):
    """An HTTP answer with an error status."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        """Make the error for a failed HTTP request, whose status and headers say when to retry."""
        super().__init__("the request was refused")
        self.status, self.headers = status, dict(headers)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, its cause, the cause of that, and so on."""
    while error is not None:
        yield error
        error = error.__cause__


def _boto_metadata(error: BaseException) -> dict:
    """Return the HTTP status and headers that a botocore error holds, or {} for another error."""
    response = getattr(error, "response", None)
    return response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}


def status_of(error: BaseException) -> int | None:
    """Return the HTTP error status behind an error of any of fsspec's libraries, or None."""
    for each in _chain(error):
        own = (getattr(each, name, None) for name in ("status", "status_code"))
        google = getattr(each, "code", None) if type(each).__name__ == "HttpError" else None
        for status in _boto_metadata(each).get("HTTPStatusCode"), google, *own:
            if isinstance(status, int) and 400 <= status < 600:
                return status
    return None


def cause_of(error: BaseException) -> str:
    """Describe a failed request in words, with its HTTP status. The text may hold secrets."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    if (status := status_of(error)) is None:
        return text
    phrase = {each.value: each.phrase for each in HTTPStatus}.get(status, "")
    if seconds := asked_wait_seconds(error):
        phrase += f", with a request to wait {seconds:.0f} seconds"
    return f"status {status} {phrase}".strip() + ("" if isinstance(error, Refused) else f": {text}")


def is_transient(error: BaseException) -> bool:
    """Return whether a failed request is worth retrying, as after a timeout or a 503."""
    if any(isinstance(each, ssl.SSLCertVerificationError) for each in _chain(error)):
        return False
    if (status := status_of(error)) is not None:
        # S3 reports an idle upload as a bad request.
        return status in _TRANSIENT_STATUSES or "RequestTimeout" in str(error.__cause__)
    names = {kind.__name__ for each in _chain(error) for kind in type(each).__mro__}
    return not names.isdisjoint(_TRANSIENT_CLASSES) and "ClientConnectorDNSError" not in names


_back_off = tenacity.wait_random_exponential(_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS)


def asked_wait_seconds(error: BaseException | None) -> float:
    """Return the seconds that a failed request's Retry-After header asks to wait, or else 0."""
    for each in _chain(error):
        given = _boto_metadata(each).get("HTTPHeaders") or getattr(each, "headers", None) or {}
        headers = {name.lower(): value for name, value in given.items()}
        if (asked := headers.get("retry-after", "").strip()).isdecimal():
            return int(asked)
        if until := seconds_of_date(asked):
            # The server's clock may differ from this machine's.
            return max(until - (seconds_of_date(headers.get("date", "")) or time.time()), 0)
    return 0


def seconds_of_date(text: str) -> float | None:
    """Return an HTTP date as seconds since 1970, or None if the text is no date."""
    parsed = email.utils.parsedate_tz(text)
    return email.utils.mktime_tz(parsed) if parsed else None


def _asked(state: tenacity.RetryCallState) -> float:
    """Return the seconds that the server asked to wait after the last try, or 0."""
    return asked_wait_seconds(state.outcome.exception() if state.outcome else None)


def _wait(state: tenacity.RetryCallState) -> float:
    """Return the seconds until the next try: a random, growing wait, or what the server asked."""
    return max(_back_off(state), _asked(state))


def _stop(state: tenacity.RetryCallState) -> bool:
    """Return whether to stop retrying a request.

    That is after ``sidr.retries`` retries, after tries that took too long in all, or if the server
    asks for too long a wait.
    """
    if state.attempt_number > checks.whole("sidr.retries", setting("retries"), least=0):
        return True
    if asked_seconds := _asked(state):
        return asked_seconds > _LONGEST_ASKED_SECONDS
    trying_seconds = (state.seconds_since_start or 0) - state.idle_for
    return trying_seconds > _PATIENCE_SECONDS and state.attempt_number >= _LEAST_TRIES


RETRY: dict[str, Any] = {
    "retry": tenacity.retry_if_exception(is_transient),
    "wait": _wait,
    "stop": _stop,
    "reraise": True,
}


def retried(request: Callable[..., T], *args: object, **options: object) -> T:
    """Call ``request`` and return its result, with new tries after transient failures."""
    return tenacity.Retrying(**RETRY)(request, *args, **options)
