"""The tools of an MCP server, as plain functions."""

import asyncio
import contextlib
import json
import math
import os
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from megatron_grpo.config.extras import import_extra
from megatron_grpo.config.redaction import REDACTED, hidden_values, redacted, scrubbed
from megatron_grpo.config.rollout import McpServerConfig
from megatron_grpo.errors import InputError

# The SDK starts a server in a session of its own, which the end of the worker's process group would not reach. So a
# subshell kills that session's group when the pipe $0 closes. SLURM sends the ignored signals to a whole job.
_TETHER = """trap '' TERM USR1; (read -r _ <"$0"; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" """


class McpTools:
    """One server. After a call that gets no answer, the next call connects again, and so restarts a command."""

    def __init__(self, settings: McpServerConfig) -> None:
        self._mcp, self._settings = import_extra("mcp", "mcp"), settings
        self._name = f"the MCP server {redacted(settings.url) or ' '.join(redacted(settings.command, 'command'))}"
        if settings.command and not shutil.which(settings.command[0]):
            raise InputError(f"{self._name} cannot start: there is no program {settings.command[0]}")
        for variable in filter(None, (*settings.variables, settings.key_variable)):
            if variable not in os.environ:
                raise InputError(f"{self._name} needs the environment variable {variable}, which is not set")
        self._connection = _Connection(self._mcp, settings)
        try:
            offered = {tool.name: tool for tool in self._connection.tools.result()}
        except Exception as error:
            raise InputError(f"cannot connect to {self._name}: {self._cause(error)}") from None
        if missing := [name for name in settings.tools if name not in offered]:
            raise InputError(f"{self._name} has no tool {missing[0]}, only {', '.join(offered)}")
        if not offered:
            raise InputError(f"{self._name} has no tools")
        self.functions = [self._function(offered[name]) for name in dict.fromkeys(settings.tools or offered)]
        """A function for each tool, with the tool's name, and its OpenAI-style schema as the attribute `schema`."""

    def _function(self, tool: Any) -> Callable[..., str]:
        def function(**arguments: Any) -> str:
            return self._call(tool.name, arguments)

        # Chat templates expect a description and properties, which MCP lets a tool leave out.
        parameters = {"type": "object", "properties": {}} | tool.input_schema
        described = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
        function.__name__ = tool.name
        vars(function)["schema"] = {"type": "function", "function": described}
        return function

    def _call(self, name: str, arguments: dict[str, Any]) -> str:
        if not self._connection.usable:
            self._connection.close()
            self._connection = _Connection(self._mcp, self._settings)
        try:
            self._connection.tools.result()  # A timeout here lets a slow start go on, for a later call.
            result = self._connection.call(name, arguments)
        except Exception as error:
            raise RuntimeError(self._cause(error)) from None
        text = "\n".join(map(_text, result.content))
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise RuntimeError(text)
        return text

    def _cause(self, error: BaseException) -> str:
        """The innermost error's message, without secrets: it goes to the model or to the log."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        text, key = str(error) or type(error).__name__, _key(self._settings)
        return scrubbed(text.replace(key, REDACTED) if key else text, hidden_values(self._settings.model_dump()))


class _Connection:
    """A session that a thread keeps open between calls."""

    def __init__(self, mcp: Any, settings: McpServerConfig) -> None:
        self._mcp, self._settings, self._owner = mcp, settings, os.getpid()
        self.tools: Future[list[Any]] = Future()
        """The server's tools, once it has answered."""
        self._ended: Future[None] = Future()
        reader, writer = os.pipe()
        os.close(reader)
        self._tether, self._tether_path = os.fdopen(writer, "wb"), f"/proc/{self._owner}/fd/{writer}"
        self._closing: Future[None] = Future()
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def usable(self) -> bool:
        """False too in a fork that has taken over from a killed worker, as it lacks the thread."""
        return self._owner == os.getpid() and not (self._ended.done() or self._closing.done())

    def call(self, name: str, arguments: dict[str, Any]) -> Any:
        """The SDK's `CallToolResult`. If the call is interrupted or the server is gone, the connection closes."""
        try:
            return asyncio.run_coroutine_threadsafe(self._client.call_tool(name, arguments), self._loop).result()
        except BaseException as error:
            lost = self._mcp.ConnectionClosedError, self._mcp.SessionNotFoundError
            if isinstance(error, lost) or not isinstance(error, Exception):
                self.close()
            raise

    def close(self) -> None:
        self._tether.close()
        if self.usable:
            self._closing.set_result(None)

    def _run(self) -> None:
        try:
            asyncio.run(self._hold())
        except Exception as error:
            if not self.tools.done():
                self.tools.set_exception(error)
        finally:
            self._ended.set_result(None)

    async def _hold(self) -> None:
        import anyio

        seconds = self._settings.start_timeout
        with anyio.move_on_after(seconds) as starting:
            async with contextlib.AsyncExitStack() as stack:
                self._client = await stack.enter_async_context(self._mcp.Client(await self._transport(stack)))
                self._loop, pages = asyncio.get_running_loop(), [await self._client.list_tools()]
                while cursor := pages[-1].next_cursor:
                    pages.append(await self._client.list_tools(cursor=cursor))
                starting.deadline = math.inf
                self.tools.set_result([tool for page in pages for tool in page.tools])
                await asyncio.shield(asyncio.wrap_future(self._closing))
        if starting.cancelled_caught:
            raise TimeoutError(f"it did not answer within {seconds:g} s (start_timeout)")

    async def _transport(self, stack: contextlib.AsyncExitStack) -> Any:
        settings = self._settings
        if settings.url is None:
            variables = {"DO_NOT_TRACK": "1"} | {name: os.environ[name] for name in settings.variables}
            arguments = ["-c", _TETHER, self._tether_path, *settings.command]
            return self._mcp.StdioServerParameters(command="/bin/sh", args=arguments, env=variables)
        import httpx2
        from mcp.client.streamable_http import streamable_http_client

        headers = {"Authorization": f"Bearer {key}"} if (key := _key(settings)) else {}
        client = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=None))
        return streamable_http_client(settings.url, http_client=client, keep_open_on_network_error=True)


def _key(settings: McpServerConfig) -> str:
    return os.environ[settings.key_variable].strip() if settings.key_variable else ""


def _text(part: Any) -> str:
    """A part of a tool's result. The model reads only text, so it is told what kind of part is left out."""
    text = getattr(getattr(part, "resource", part), "text", None)
    if text is not None:
        return str(text)
    return str(part.uri) if part.type == "resource_link" else f"[{part.type} left out]"
