"""An MCP server on standard input and output. Given a listening socket's descriptor, over HTTP and behind a key."""

import os
import sys
import time

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import AudioContent, ImageContent

server = MCPServer("test", log_level="CRITICAL")


@server.tool()
def double(x: int) -> int:
    """Doubles a number."""
    if not x:
        raise ToolError("not zero")
    return 2 * x


@server.tool()
async def act(what: str = "") -> str:
    if what == "hang":  # It blocks the server's loop, which then does not see its input end either.
        time.sleep(600)
    if what == "exit":
        os._exit(1)
    return os.environ.get(what, "unset") if what else str(os.getpid())


@server.tool(structured_output=False)
def show(png: str):
    """Returns this image, between a caption and a sound."""
    sound = AudioContent(type="audio", data="AAAA", mime_type="audio/wav")
    return ["One", "Two", ImageContent(type="image", data=png, mime_type="image/png"), sound]


NOTES = {}


@server.tool()
def note(word: str, context: Context) -> str:
    """Returns all that this session has noted."""
    request = context.request_context.request
    notes = NOTES.setdefault(request and request.headers.get("mcp-session-id"), [])
    notes.append(word)
    return " ".join(notes)


if len(sys.argv) == 1:
    server.run()
else:
    import uvicorn
    from starlette.responses import Response

    inner = server.streamable_http_app()

    async def guarded(scope, receive, send):
        refused = scope["type"] == "http" and (b"authorization", b"Bearer open-sesame") not in scope["headers"]
        await (Response(status_code=401) if refused else inner)(scope, receive, send)

    uvicorn.run(guarded, fd=int(sys.argv[1]), log_level="critical")
