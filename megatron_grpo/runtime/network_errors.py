"""Read from a client library's exception whether its server may be down.

No library is imported. urllib, requests, httpx, aiohttp and OpenAI's client all chain the socket's own error, and keep
a reply's status and headers in one of a few attributes.
"""

import email.utils
import errno
import math
import socket
import ssl
from collections.abc import Iterator
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

from megatron_grpo.errors import OutageError

_UNREACHABLE = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN)
# The libraries' classes for what may come without an error of the socket, by name.
_NO_CONNECTION = {"ConnectError", "ConnectTimeout", "ConnectTimeoutError", "ClientConnectorError"}
_TIMEOUTS = {"TimeoutError", "TimeoutException", "Timeout"}
_BROKEN_OFF = {"ConnectionError", "NetworkError", "RemoteProtocolError", "ClientConnectionError", "IncompleteRead"}
NOT_SERVING = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE)
"""The statuses that say nothing about the request."""
_PROBLEM_CHARACTERS = 300


def possible_outage(error: BaseException, service: str) -> OutageError | None:
    """The outage that an error may show. A single request can also cause a reset, a timeout or a status of 500."""
    certain = certain_outage(error, service)
    if certain is not None or _is_lasting(error):
        return certain

    for link in _chain(error):
        status = _status(link)
        if status is not None:
            return outage_of_status(status, _headers(link), service)
    if is_timeout(error):
        return OutageError(service, "it does not answer in time")
    if any(_is_one_of(link, _BROKEN_OFF) for link in _chain(error)):
        return OutageError(service, "it has broken off the connection")
    return None


def certain_outage(error: BaseException, service: str) -> OutageError | None:
    """The outage that an error shows whatever was asked: there is no connection, or the server says that it is out."""
    if _is_lasting(error):
        return None
    for link in _chain(error):
        if isinstance(link, OutageError):
            return link
        status = _status(link)
        if status in NOT_SERVING:
            return outage_of_status(status, _headers(link), service)
        if status is not None:
            return None

    for link in reversed(list(_chain(error))):
        is_unreachable = isinstance(link, OSError) and link.errno in _UNREACHABLE
        if is_unreachable or isinstance(link, socket.gaierror) or _is_one_of(link, _NO_CONNECTION):
            reason = str(link) or type(link).__name__
            return OutageError(service, f"there is no connection to it: {reason:.{_PROBLEM_CHARACTERS}}")
    return None


def outage_of_status(status: int, headers: Any, service: str) -> OutageError | None:
    """The outage that an HTTP reply may show."""
    is_rate_limit = status == HTTPStatus.TOO_MANY_REQUESTS
    if status < HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.REQUEST_TIMEOUT and not is_rate_limit:
        return None

    retry_after = None
    if is_rate_limit or status == HTTPStatus.SERVICE_UNAVAILABLE:
        retry_after = seconds_to_wait(headers.get("Retry-After") if headers else None)
    if is_rate_limit and retry_after is None:
        retry_after = 0.0
    return OutageError(service, f"it answers with the status {status}", retry_after)


def seconds_to_wait(retry_after: str | None) -> float | None:
    """The value of a `Retry-After` header, which is in seconds or a date. None if it is neither."""
    if not retry_after:
        return None
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            date = email.utils.parsedate_to_datetime(retry_after)
        except (ValueError, OverflowError):
            return None
        if date.tzinfo is None:  # HTTP's dates are all in GMT, though one of their forms does not say so.
            date = date.replace(tzinfo=UTC)
        seconds = (date - datetime.now(UTC)).total_seconds()
    return max(0.0, seconds) if math.isfinite(seconds) else None


def is_timeout(error: BaseException) -> bool:
    return any(_is_one_of(link, _TIMEOUTS) for link in _chain(error))


def _is_lasting(error: BaseException) -> bool:
    """Whether it looks like an outage, but no wait would cure it."""
    for link in _chain(error):
        if isinstance(link, ssl.SSLCertVerificationError):
            return True
        # This is how OpenAI refuses one request that has more tokens than a whole minute's limit.
        if _status(link) == HTTPStatus.TOO_MANY_REQUESTS and "Request too large" in str(link):
            return True
    return False


def _chain(error: BaseException) -> Iterator[BaseException]:
    """An error and its causes, from the outermost. `raise ... from None` ends the chain."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and not any(link is earlier for earlier in seen):
        seen.append(link)
        yield link
        if isinstance(link, BaseExceptionGroup):
            link = link.exceptions[0]
        elif link.__suppress_context__:
            link = link.__cause__
        else:
            link = link.__context__


def _is_one_of(error: BaseException, names: set[str]) -> bool:
    return any(kind.__name__ in names for kind in type(error).__mro__)


def _status(error: BaseException) -> int | None:
    """The HTTP status of the reply for which this was raised, if there was one."""
    if _headers(error) is None:
        return None
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) else None


def _headers(error: BaseException) -> Any:
    response = getattr(error, "response", None)
    return getattr(error if response is None else response, "headers", None)
