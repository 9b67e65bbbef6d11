"""Fetch the images that rows name by URL, from the hosts that `data.image_hosts` allows and from no other."""

import asyncio
import contextlib
import fnmatch
import hashlib
import os
import re
import tempfile
import urllib.parse
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from megatron_grpo.errors import InputError
from megatron_grpo.images.decoding import MAX_FILE_BYTES

if TYPE_CHECKING:
    import aiohttp

TIMEOUT_SECONDS = 30.0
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


def shown_url(url: str) -> str:
    """The URL without a password or a query, which may hold a signature."""
    return _QUERY.sub("", _CREDENTIALS.sub("", url))


def download(url: str, hosts: Sequence[str], path: Path) -> None:
    """Fetch the file, unless it is there. Of several processes that do so at once, the first one's stays."""
    if path.exists():
        return
    data = fetch(url, hosts)

    path.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        whole = Path(folder, "image")
        whole.write_bytes(data)
        try:
            with contextlib.suppress(FileExistsError):
                os.link(whole, path)
        except OSError:  # Some file systems have no links.
            whole.replace(path)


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
        raise InputError(f"it has not arrived after {TIMEOUT_SECONDS:g} seconds") from None
    except (aiohttp.ClientError, ValueError) as error:  # Their texts may quote the whole URL.
        raise InputError(f"fetching it has failed with {type(error).__name__}") from None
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
        raise InputError(f"the server answers with status {response.status}")
    data = bytearray()
    async for piece in response.content.iter_any():
        data += piece
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"the image's file has more than the limit of {MAX_FILE_BYTES:,} bytes")
    return bytes(data)
