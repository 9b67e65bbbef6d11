"""OpenAI's chat completions: requests as chat templates take them, and replies as clients read them."""

import json
import time
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from megatron_grpo.data.messages import REASONING_FIELDS, Message
from megatron_grpo.environments.agents.fields import check_other_fields
from megatron_grpo.environments.agents.tool_choice import GivenChoice, ToolChoice, read_tool_choice
from megatron_grpo.environments.given_images import ImageReader, text_messages
from megatron_grpo.environments.turns import TemplateCall, TurnLimits
from megatron_grpo.errors import InputError

_MEDIA_KEYS = ("audio", "images")
_MESSAGE_KEYS = ("role", "content", "name", "tool_call_id", "function_call", "refusal", *_MEDIA_KEYS, *REASONING_FIELDS)
# transformers would take these for arguments of its own, and not hand them to the template.
_NO_VARIABLES = ("add_generation_prompt", "chat_template", "continue_final_message", "tokenize", "tools")
_TokenCount = Annotated[int, msgspec.Meta(ge=1, le=2**62)]
_StopString = Annotated[str, msgspec.Meta(max_length=256)]


class Refusal(Exception):
    """The error with which the endpoint answers a call. Its `status` is one for which OpenAI's clients do not retry."""

    def __init__(self, message: str, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}


class _Function(msgspec.Struct):
    name: str
    strict: bool | None = None


class _Tool(msgspec.Struct):
    type: Literal["function"]
    function: _Function


class _Arguments(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] = ""


class _ToolCall(msgspec.Struct):
    id: str
    function: _Arguments


class _Honoured(msgspec.Struct):
    """The fields that the endpoint honours, as a client sends them."""

    messages: list[Message]
    model: str = "policy"
    tools: list[dict[str, Any]] | None = None
    tool_choice: GivenChoice = None
    parallel_tool_calls: bool | None = None
    max_tokens: _TokenCount | None = None
    max_completion_tokens: _TokenCount | None = None
    stop: _StopString | Annotated[list[_StopString], msgspec.Meta(max_length=64)] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    n: Literal[1] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None


class ChatRequest(NamedTuple):
    """An agent's call to /v1/chat/completions, checked, with its messages as chat templates take them."""

    messages: list[Message]
    model: str
    tools: list[dict[str, Any]]
    tool_choice: ToolChoice
    limits: TurnLimits
    variables: dict[str, Any]
    """For the chat template."""
    stream: bool
    streams_usage: bool
    notices: list[str]
    """For the user, about what it asks for in vain."""


class ChatReply(NamedTuple):
    """The model's answer to a `ChatRequest`."""

    content: str
    calls: list[TemplateCall]
    truncated: bool
    prompt_tokens: int
    completion_tokens: int


def read_request(body: bytes, images: ImageReader | None = None) -> ChatRequest:
    """Parse the body of an HTTP request. Raises `Refusal` if it is malformed, or asks for what cannot be given.

    Without `images`, its messages may have only text.
    """
    read = text_messages if images is None else images.messages
    try:
        fields = msgspec.json.decode(body, type=dict[str, Any])
        given = msgspec.convert(fields, _Honoured)
        tools = msgspec.convert(given.tools or [], list[_Tool])
        messages = read(_for_template(given.messages))
    except (msgspec.DecodeError, InputError, ValueError, RecursionError) as error:
        raise Refusal(f"the request cannot be read: {error}") from None
    if messages is None:
        raise Refusal("messages must be a list of at least one message, each with a role and content")

    other_fields = {name: value for name, value in fields.items() if name not in _Honoured.__struct_fields__}
    tool_names = [tool.function.name for tool in tools]
    try:
        notices = check_other_fields(other_fields)
        choice = read_tool_choice(given.tool_choice, given.parallel_tool_calls, tool_names)
        variables = _template_variables(given)
    except ValueError as error:
        raise Refusal(str(error), "unsupported_parameter") from None
    if any(tool.function.strict for tool in tools):
        notices.append("The agent's tools set strict, but arguments come as the model wrote them: check them there")

    stream_options = given.stream_options or {}
    return ChatRequest(
        messages=messages,
        model=given.model,
        tools=given.tools or [],
        tool_choice=choice,
        limits=_limits(given),
        variables=variables,
        stream=bool(given.stream),
        streams_usage=bool(stream_options.get("include_usage")),
        notices=notices,
    )


def _limits(given: _Honoured) -> TurnLimits:
    counts = [count for count in (given.max_tokens, given.max_completion_tokens) if count is not None]
    strings = given.stop or []
    if isinstance(strings, str):
        strings = [strings]
    return TurnLimits(min(counts, default=None), stop=tuple(string for string in strings if string))


def _template_variables(given: _Honoured) -> dict[str, Any]:
    """What a request sets in the chat template. As in vLLM's server, that includes `reasoning_effort`."""
    variables = dict(given.chat_template_kwargs or {})
    for name in _NO_VARIABLES:
        if name in variables:
            raise ValueError(f"chat_template_kwargs cannot have {name}, which is no variable of a template")
    if given.reasoning_effort is not None:
        variables["reasoning_effort"] = given.reasoning_effort
    return variables


def _for_template(given_messages: list[Message]) -> list[Message]:
    """A client's messages as chat templates take them."""
    messages = []
    tool_names: dict[str, str] = {}  # By the id of each call so far
    for given in given_messages:
        message: Message = {"content": ""}
        for key in _MESSAGE_KEYS:
            if given.get(key) is not None:
                message[key] = given[key]
        if message.get("role") == "developer":  # Most templates would leave it out.
            message["role"] = "system"

        # Templates want the tool's name with its result, where clients send only the call's id.
        tool_name = tool_names.get(str(message.get("tool_call_id")))
        if tool_name:
            message["name"] = tool_name

        calls = msgspec.convert(given.get("tool_calls") or [], list[_ToolCall])
        for call in calls:
            tool_names[call.id] = call.function.name
        if calls:
            message["tool_calls"] = [_template_call(call) for call in calls]
        messages.append(message)
    return messages


def _template_call(call: _ToolCall) -> TemplateCall:
    """Templates take a call's arguments as an object, where clients send JSON text."""
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        arguments = msgspec.json.decode(arguments)
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def response(request: ChatRequest, reply: ChatReply) -> dict[str, Any]:
    """The body of the answer to a request that does not stream."""
    choice = {"index": 0, "message": _client_message(reply), "finish_reason": _finish_reason(reply), "logprobs": None}
    return _header(request, "chat.completion") | {"choices": [choice], "usage": _usage(reply)}


def event_stream(request: ChatRequest, reply: ChatReply) -> str:
    """The body of the answer to a request that streams: server-sent events, of which the first has all the text."""
    message = _client_message(reply)
    for index, call in enumerate(message.get("tool_calls", ())):
        call["index"] = index

    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": _finish_reason(reply)}]},
    ]
    if request.streams_usage:
        chunks.append({"choices": [], "usage": _usage(reply)})

    header = _header(request, "chat.completion.chunk")
    events = [json.dumps(header | chunk) for chunk in chunks]
    events.append("[DONE]")
    return "".join(f"data: {event}\n\n" for event in events)


def _header(request: ChatRequest, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": request.model}


def _client_message(reply: ChatReply) -> Message:
    if not reply.calls:
        return {"role": "assistant", "content": reply.content}

    calls = []
    for call in reply.calls:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return {"role": "assistant", "content": reply.content or None, "tool_calls": calls}


def _finish_reason(reply: ChatReply) -> str:
    if reply.truncated:
        return "length"
    return "tool_calls" if reply.calls else "stop"


def _usage(reply: ChatReply) -> dict[str, int]:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": reply.prompt_tokens + reply.completion_tokens,
    }
