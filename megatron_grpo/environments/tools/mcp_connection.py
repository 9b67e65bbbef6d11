"""One session with an MCP server. For a command, that is one process of the server."""

import asyncio
import contextlib
import math
import os
import threading
from collections.abc import AsyncIterator
from concurrent.futures import Future
from typing import Any

from megatron_grpo.config.rollout import McpServerConfig
from megatron_grpo.errors import OutageError
from megatron_grpo.runtime.network_errors import outage_of_status

# The SDK starts a server in a session of its own, which the end of the worker's process group would not reach. So a
# subshell kills that session's group when the pipe $0 closes. SLURM sends the ignored signals to a whole job.
_TETHER = """trap '' TERM USR1; (read -r _ <"$0"; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" """
_RESULT_BYTES = 256 * 2**20  # The SDK's own limit of 1 MiB is less than many a screenshot takes.


class Connection:
    """A thread opens the session in the background, and keeps it open between calls."""

    def __init__(self, mcp: Any, settings: McpServerConfig, mode: str) -> None:
        """`mcp` is the SDK, and `mode` its name for how the protocol's version is agreed on."""
        self._mcp = mcp
        self._settings = settings
        self._mode = mode
        self._owner = os.getpid()
        self.tools: Future[list[Any]] = Future()
        """The server's tools, once it has answered."""
        self._closing: Future[None] = Future()
        self._ended = False
        self.bad_reply: Any = None
        """The latest HTTP reply to a message that had a bad status, since the start or the last call."""

        # Only the writing end is kept. The server's subshell opens the pipe again, by its path.
        reader, writer = os.pipe()
        os.close(reader)
        self._tether = os.fdopen(writer, "wb", buffering=0)
        self._tether_path = f"/proc/{self._owner}/fd/{writer}"

        self._launched = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()
        # A standby that was forked in mid-launch would hold the pipe on which the launch waits.
        self._launched.wait()

    @property
    def usable(self) -> bool:
        """Whether the session is open or opening. A fork that has taken over from a killed worker lacks its thread."""
        return self._owner == os.getpid() and not self._ended and not self._closing.done()

    def call(self, name: str, arguments: dict[str, Any]) -> Any:
        """The SDK's `CallToolResult`. If the call is interrupted or the server is gone, the connection closes."""
        self.bad_reply = None
        try:
            return asyncio.run_coroutine_threadsafe(self._client.call_tool(name, arguments), self._loop).result()
        except BaseException as error:
            is_lost = isinstance(error, (self._mcp.ConnectionClosedError, self._mcp.SessionNotFoundError))
            is_interrupted = not isinstance(error, Exception)
            if is_lost or is_interrupted or self.outage("") is not None:
                self.close()
                self._tether.close()  # A server that hangs would not see its input end.
            raise

    def outage(self, service: str) -> OutageError | None:
        """The outage that `bad_reply` may show. The SDK's errors do not tell the status."""
        if self.bad_reply is None:
            return None
        return outage_of_status(self.bad_reply.status_code, self.bad_reply.headers, service)

    def close(self) -> None:
        """End the session in the background. A command gets a moment in which to clean up."""
        if self.usable:
            self._closing.set_result(None)
        elif self._owner != os.getpid():
            self._tether.close()

    def _run(self) -> None:
        try:
            asyncio.run(self._hold())
        except Exception as error:
            if not self.tools.done():
                self.tools.set_exception(error)
        finally:
            self._ended = True
            self._launched.set()
            self._tether.close()

    async def _hold(self) -> None:
        """Open the session, list its tools, and keep it until `close`."""
        import anyio

        seconds = self._settings.start_timeout
        with anyio.move_on_after(seconds) as starting:
            async with self._mcp.Client(self._transport(), mode=self._mode) as client:
                self._client = client
                self._loop = asyncio.get_running_loop()
                tools = await _list_tools(client)
                starting.deadline = math.inf  # Only the start has a time limit.
                self.tools.set_result(tools)
                await asyncio.shield(asyncio.wrap_future(self._closing))
        if starting.cancelled_caught:
            raise TimeoutError(f"it did not answer within {seconds:g} s (start_timeout)")

    @contextlib.asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        """The SDK's streams to the server: a new process's standard input and output, or HTTP."""
        import httpx2
        from mcp.client.stdio import stdio_client
        from mcp.client.streamable_http import streamable_http_client

        settings = self._settings
        async with contextlib.AsyncExitStack() as stack:
            if settings.url is None:
                variables = {"DO_NOT_TRACK": "1"} | {name: os.environ[name] for name in settings.variables}
                arguments = ["-c", _TETHER, self._tether_path, *settings.command]
                server = self._mcp.StdioServerParameters(command="/bin/sh", args=arguments, env=variables)
                streams = await stack.enter_async_context(stdio_client(server))
            else:
                key = bearer_token(settings)
                headers = {"Authorization": f"Bearer {key}"} if key else {}
                client = httpx2.AsyncClient(headers=headers, timeout=None, event_hooks={"response": [self._note_reply]})
                await stack.enter_async_context(client)
                transport = streamable_http_client(
                    settings.url, http_client=client, max_sse_event_size=_RESULT_BYTES, keep_open_on_network_error=True
                )
                streams = await stack.enter_async_context(transport)
            self._launched.set()
            yield streams

    async def _note_reply(self, reply: Any) -> None:
        if reply.request.method == "POST" and reply.is_error:
            self.bad_reply = reply


async def _list_tools(client: Any) -> list[Any]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def bearer_token(settings: McpServerConfig) -> str:
    """The server's key, or an empty string if it needs none."""
    if not settings.key_variable:
        return ""
    return os.environ[settings.key_variable].strip()
