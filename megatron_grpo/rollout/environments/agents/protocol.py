"""OpenAI's chat completions: requests as chat templates take them, and replies as clients read them."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import msgspec

from megatron_grpo.data.messages import Message, read_messages
from megatron_grpo.errors import InputError

_MESSAGE_KEYS = ("role", "content", "name", "tool_call_id", "reasoning_content")


class Refusal(Exception):
    """A call that gets an error. OpenAI's clients do not repeat one of these statuses."""

    def __init__(self, message: str, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}


class _Function(msgspec.Struct):
    name: str


class _Tool(msgspec.Struct):
    type: Literal["function"]
    function: _Function


class _Arguments(_Function):
    arguments: str | dict[str, Any] = ""


class _ToolCall(msgspec.Struct):
    id: str
    function: _Arguments


class ChatRequest(msgspec.Struct):
    """Other fields, such as those of sampling, are passed over."""

    messages: list[Message]
    model: str = "policy"
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None


class ChatReply(NamedTuple):
    content: str
    calls: list[dict[str, Any]]
    """As templates take them."""
    truncated: bool
    prompt_tokens: int
    completion_tokens: int


def read_request(body: bytes) -> ChatRequest:
    try:
        request = msgspec.json.decode(body, type=ChatRequest)
        msgspec.convert(request.tools or [], list[_Tool])
        names: dict[str, str] = {}
        if (messages := read_messages([_for_template(each, names) for each in request.messages])) is None:
            raise Refusal("messages must be a list of at least one message, each with a role and content")
    except (msgspec.DecodeError, InputError, ValueError, RecursionError) as error:
        raise Refusal(f"the request cannot be read: {error}") from None
    request.messages = messages
    return request


def _for_template(given: Message, names: dict[str, str]) -> Message:
    """Templates take a call's arguments as an object, and its tool's name with its result. `names` collects those."""
    message = {"content": ""} | {key: given[key] for key in _MESSAGE_KEYS if given.get(key) is not None}
    if message.get("role") == "developer":  # Most templates would leave it out.
        message["role"] = "system"
    if name := names.get(str(message.get("tool_call_id"))):
        message["name"] = name
    calls = []
    for call in msgspec.convert(given.get("tool_calls") or [], list[_ToolCall]):
        names[call.id], arguments = call.function.name, call.function.arguments or {}
        arguments = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
        calls.append({"id": call.id, "type": "function", "function": {"name": names[call.id], "arguments": arguments}})
    return {**message, "tool_calls": calls} if calls else message


def response(request: ChatRequest, reply: ChatReply) -> dict[str, Any]:
    message: Message = {"role": "assistant", "content": reply.content or (None if reply.calls else "")}
    for call in reply.calls:
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        message.setdefault("tool_calls", []).append(call | {"function": function})
    reason = "length" if reply.truncated else "tool_calls" if reply.calls else "stop"
    usage = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.completion_tokens}
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": 0, "message": message, "finish_reason": reason, "logprobs": None}],
        "usage": usage | {"total_tokens": sum(usage.values())},
    }


def events(request: ChatRequest, reply: ChatReply) -> Iterator[str]:
    """The reply as server-sent events."""
    whole: dict[str, Any] = response(request, reply) | {"object": "chat.completion.chunk"}
    (choice,), usage = whole.pop("choices"), whole.pop("usage")
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        call["index"] = index
    deltas: list[Any] = [(choice["message"], None), ({}, choice["finish_reason"])]
    chunks: list[Any] = [{"choices": [{"index": 0, "delta": delta, "finish_reason": end}]} for delta, end in deltas]
    if (request.stream_options or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    yield from (f"data: {json.dumps(whole | chunk)}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"
