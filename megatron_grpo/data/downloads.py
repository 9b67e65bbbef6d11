"""Fetch the images that rows name by URL, from the hosts that `data.image_hosts` allows and from no other."""

import asyncio
import contextlib
import fnmatch
import hashlib
import os
import re
import tempfile
import time
import urllib.parse
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from megatron_grpo.errors import InputError
from megatron_grpo.images.decoding import MAX_FILE_BYTES
from megatron_grpo.runtime.network_errors import outage_of_status, possible_outage

if TYPE_CHECKING:
    import aiohttp

DOWNLOADS = "downloads"
"""The folder in a run's logs."""
TIMEOUT_SECONDS = 30.0
_PAUSES_SECONDS = (1.0, 4.0)  # Before each further try
# After so many downloads in a row have failed with all their tries, a host is left alone for a while.
_MOST_FAILURES = 4
_REST_SECONDS = 60.0
_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 5
_CREDENTIALS = re.compile(r"(?<=://)[^/]*@")
_QUERY = re.compile(r"[?#].*", re.DOTALL)


class Downloads(NamedTuple):
    """Where a run keeps the images that it has fetched, so that all its ranks and jobs read the same bytes."""

    folder: Path
    hosts: Sequence[str] = ()

    def path(self, url: str) -> Path:
        return self.folder / hashlib.sha256(url.encode(errors="replace")).hexdigest()


class _PassingError(InputError):
    """A fetch has failed in a way that an outage would explain."""

    retry_after = 0.0
    """The seconds for which the server wants to be left alone."""


@dataclass
class _Failures:
    """The latest downloads from one host, as long as they have all failed."""

    count: int = 0
    cause: str = ""
    time: float = 0.0


_failures: dict[str, _Failures] = {}
"""By host and port, in this process."""


def shown_url(url: str) -> str:
    """The URL without a password or a query, which may hold a signature."""
    return _QUERY.sub("", _CREDENTIALS.sub("", url))


def download(url: str, hosts: Sequence[str], path: Path) -> None:
    """Fetch the file, unless it is there. Of several processes that do so at once, the first one's stays."""
    if path.exists():
        return
    data = _fetch_unless_down(url, hosts)

    path.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        whole = Path(folder, "image")
        whole.write_bytes(data)
        try:
            with contextlib.suppress(FileExistsError):
                os.link(whole, path)
        except OSError:  # Some file systems have no links.
            whole.replace(path)


def _fetch_unless_down(url: str, hosts: Sequence[str]) -> bytes:
    """Without this, each row would wait for a host that is down."""
    host = shown_url(url).partition("://")[2].partition("/")[0]
    failures = _failures.setdefault(host, _Failures())
    if failures.count >= _MOST_FAILURES and time.monotonic() < failures.time + _REST_SECONDS:
        raise InputError(f"{failures.count} downloads in a row from {host!r} have failed. The last: {failures.cause}")

    try:
        data = _fetch_with_retries(url, hosts)
    except _PassingError as error:
        failures.cause = str(error)
        failures.time = time.monotonic()
        failures.count += 1
        raise
    failures.count = 0
    return data


def _fetch_with_retries(url: str, hosts: Sequence[str]) -> bytes:
    for pause in _PAUSES_SECONDS:
        try:
            return fetch(url, hosts)
        except _PassingError as error:
            time.sleep(max(pause, min(error.retry_after, TIMEOUT_SECONDS)))
    return fetch(url, hosts)


def is_allowed(url: str, hosts: Sequence[str]) -> bool:
    """Whether `fetch` would ask for it."""
    try:
        _check_allowed(url, hosts)
    except ValueError:
        return False
    return True


def fetch(url: str, hosts: Sequence[str]) -> bytes:
    """The file at a URL, if it is on one of these hosts."""
    with ThreadPoolExecutor(1) as thread:  # The caller's may have a running loop.
        return thread.submit(asyncio.run, _fetch(url, hosts)).result()


async def _fetch(url: str, hosts: Sequence[str]) -> bytes:
    import aiohttp

    try:
        async with asyncio.timeout(TIMEOUT_SECONDS), aiohttp.ClientSession(trust_env=True) as session:
            for _ in range(_MAX_REDIRECTS + 1):
                _check_allowed(url, hosts)
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS:
                        return await _body(response)
                    url = urllib.parse.urljoin(url, response.headers.get("Location"))
    except InputError:  # It is a ValueError too.
        raise
    except TimeoutError:
        raise _PassingError(f"it has not arrived after {TIMEOUT_SECONDS:g} seconds") from None
    except (aiohttp.ClientError, ValueError) as error:  # Their texts may quote the whole URL.
        kind = _PassingError if possible_outage(error, "the server") else InputError
        raise kind(f"fetching it has failed with {type(error).__name__}") from None
    raise InputError(f"the server redirects more than {_MAX_REDIRECTS} times")


def _check_allowed(url: str, hosts: Sequence[str]) -> None:
    import aiohttp.client

    address = aiohttp.client.URL(url)  # The client's own reading of it.
    if address.scheme not in ("http", "https"):
        raise InputError("only http and https are fetched")
    if not any(fnmatch.fnmatchcase(address.host or "", host.lower()) for host in hosts):
        raise InputError(f"nothing is fetched from {address.host!r} unless data.image_hosts lists it")


async def _body(response: "aiohttp.ClientResponse") -> bytes:
    if response.status != 200:
        cause = f"the server answers with status {response.status}"
        outage = outage_of_status(response.status, response.headers, "the server")
        if outage is None:
            raise InputError(cause)
        error = _PassingError(cause)
        error.retry_after = outage.retry_after or 0.0
        raise error
    data = bytearray()
    async for piece in response.content.iter_any():
        data += piece
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"the image's file has more than the limit of {MAX_FILE_BYTES:,} bytes")
    return bytes(data)
