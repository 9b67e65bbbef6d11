"""The tools of an MCP server. Each conversation has a session of its own, so none sees what another has done."""

import json
import os
import shutil
from collections import deque
from http import HTTPStatus
from typing import Any

from megatron_grpo.config.extras import import_extra
from megatron_grpo.config.redaction import REDACTED, hidden_values, redacted, scrubbed
from megatron_grpo.config.rollout import McpServerConfig
from megatron_grpo.environments.tools.mcp_connection import Connection, bearer_token
from megatron_grpo.errors import InputError, OutageError
from megatron_grpo.runtime.network_errors import NOT_SERVING

# Processes of a command that start ahead of need, so that conversations do not wait for them one after another.
_MOST_SPARES = 4
# Stands for the conversation's key where all conversations share one session.
_EVERYONE = ""
_REFUSED_KEY = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


class McpTools:
    """One server, as a worker holds it. A conversation gets its session when it first calls one of the tools."""

    def __init__(self, settings: McpServerConfig, gives_images: bool) -> None:
        """Unless it `gives_images`, a note stands in a result for each."""
        self._gives_images = gives_images
        self._mcp = import_extra("mcp", "mcp")
        self._settings = settings
        self.is_command = bool(settings.command)
        address = redacted(settings.url) or " ".join(redacted(settings.command, "command"))
        self._name = f"the MCP server {address}"
        if settings.command and not shutil.which(settings.command[0]):
            raise InputError(f"{self._name} cannot start: there is no program {settings.command[0]}")
        for variable in (*settings.variables, settings.key_variable):
            if variable and variable not in os.environ:
                raise InputError(f"{self._name} needs the environment variable {variable}, which is not set")

        self._connections: dict[str, Connection] = {}
        """By the key of the conversation that has each."""
        self._spares: deque[Connection] = deque()
        """No tool has been called in these."""
        offered = {tool.name: tool for tool in self._connect_first()}

        missing = [name for name in settings.tools if name not in offered]
        if missing:
            raise InputError(f"{self._name} has no tool {missing[0]}, only {', '.join(offered)}")
        if not offered:
            raise InputError(f"{self._name} has no tools")
        self.schemas = {name: _schema(offered[name]) for name in settings.tools or offered}
        """Each tool's, in OpenAI's form."""

    @property
    def holds_state(self) -> bool:
        return bool(self._connections) and not self._settings.shared

    def connect(self, key: str) -> Connection | None:
        """A conversation's session, once it is ready. None if the one that it had was lost, and its state with it."""
        owner = self._owner(key)
        connection = self._connections.get(owner)
        if connection is not None:
            if connection.usable:
                return connection
            self._connections.pop(owner).close()
            if not self._settings.shared:
                return None

        connection = self._unused_connection()
        self._await_tools(connection)
        self._connections[owner] = connection
        return connection

    def call(self, key: str, name: str, arguments: dict[str, Any]) -> str | list[dict[str, str]]:
        """Call a tool in a conversation's session. Returns its result as text or as parts, or raises its error."""
        connection = self.connect(key)
        if connection is None:
            raise ConnectionError(f"its session with {self._name} was lost")
        try:
            result = connection.call(name, arguments)
        except Exception as error:
            raise self._call_error(connection, error) from None
        finally:
            if not connection.usable:  # The next call gets a new session. What has struck this one may strike spares.
                del self._connections[self._owner(key)]
                while self._spares:
                    self._spares.pop().close()

        text = "\n".join(_text(part) for part in result.content)
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        if result.is_error:
            raise RuntimeError(text)
        if self._gives_images and any(_image_data(part) is not None for part in result.content):
            return _parts(result.content)
        return text

    def has_session(self, key: str) -> bool:
        return self._owner(key) in self._connections

    def release(self, key: str) -> None:
        """End the session of a conversation that is over."""
        if not self._settings.shared and key in self._connections:
            self._connections.pop(key).close()

    def _owner(self, key: str) -> str:
        return _EVERYONE if self._settings.shared else key

    def _connect_first(self) -> list[Any]:
        """Settle how to connect, and return the server's tools.

        The protocol's newest version has no sessions, so a server at a URL could not tell conversations apart. It is
        used only if the server refuses the older handshake.
        """
        self._mode = "legacy" if self._settings.url and not self._settings.shared else "auto"
        connection = self._new_connection()
        if self._mode == "legacy" and connection.tools.exception() is not None:
            self._mode = "auto"
            connection = self._new_connection()
        self._spares.append(connection)
        return self._await_tools(connection)

    def _await_tools(self, connection: Connection) -> list[Any]:
        """The model has no part in opening a session, so a failure is an outage, unless the server refuses us."""
        try:
            return connection.tools.result()
        except Exception as error:
            outage = connection.outage(self._name)
            if outage is not None:
                raise outage from None
            if connection.bad_reply is None:
                raise OutageError(self._name, self._cause(error)) from None
            status = connection.bad_reply.status_code
            raise InputError(f"cannot connect to {self._name}: {self._cause(error)} (status {status})") from None

    def _call_error(self, connection: Connection, error: Exception) -> Exception:
        status = None if connection.bad_reply is None else connection.bad_reply.status_code
        if status in _REFUSED_KEY:
            return InputError(f"{self._name} refuses the key that its key_variable names (status {status})")
        outage = connection.outage(self._name)
        if outage is not None and status in NOT_SERVING:
            return outage
        return RuntimeError(self._cause(error))

    def _new_connection(self) -> Connection:
        return Connection(self._mcp, self._settings, self._mode)

    def _unused_connection(self) -> Connection:
        """A spare session, or else a new one. It may still be starting."""
        while self._spares and not self._spares[0].usable:
            self._spares.popleft().close()
        connection = self._spares.popleft() if self._spares else self._new_connection()

        if self._settings.command and not self._settings.shared:
            while len(self._spares) < min(_MOST_SPARES, 1 + len(self._connections)):
                self._spares.append(self._new_connection())
        return connection

    def _cause(self, error: BaseException) -> str:
        """The innermost error's message, without secrets: it goes to the model or to the log."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        text = str(error) or type(error).__name__
        token = bearer_token(self._settings)
        if token:
            text = text.replace(token, REDACTED)
        return scrubbed(text, hidden_values(self._settings.model_dump()))


def _schema(tool: Any) -> dict[str, Any]:
    """An MCP tool in OpenAI's form. Chat templates expect a description and properties, which MCP makes optional."""
    parameters = {"type": "object", "properties": {}} | tool.input_schema
    described = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return {"type": "function", "function": described}


def _image_data(part: Any) -> str | None:
    """In Base64, if this part of a tool's result is an image, or an embedded resource that is one."""
    if part.type == "image":
        return str(part.data)
    if part.type == "resource" and (part.resource.mime_type or "").startswith("image/"):
        return getattr(part.resource, "blob", None)
    return None


def _parts(content: list[Any]) -> list[dict[str, str]]:
    """A result that has images. As in one without, texts that follow each other are joined by a line break."""
    parts: list[dict[str, str]] = []
    for part in content:
        data = _image_data(part)
        if data is not None:
            parts.append({"type": "image", "data": data})
        elif parts and parts[-1]["type"] == "text":
            parts[-1]["text"] += f"\n{_text(part)}"
        else:
            parts.append({"type": "text", "text": _text(part)})
    return parts


def _text(part: Any) -> str:
    """A part of a tool's result. If it is no text, the model is told what kind of part is left out."""
    holder = getattr(part, "resource", part)  # An embedded resource has its text one level down.
    text = getattr(holder, "text", None)
    if text is not None:
        return str(text)
    if part.type == "resource_link":
        return str(part.uri)
    return f"[{part.type} left out]"
