"""Find tool calls in a model's message, in the formats that Qwen, Llama, Mistral, GLM and gpt-oss write."""

import ast
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from megatron_grpo.data.tool_arguments import typed_arguments

Schemas = Sequence[dict[str, Any]]
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"<function=([^<>]+)>(.*?)(?:</function>|\Z)", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^<>]+)>\n?(.*?)\n?(?:</parameter>|\Z)", re.DOTALL)
_GLM_NAME = re.compile(r"\s*([\w.-]+)\s*(?:<arg_key>|\Z)")
_GLM_ARGUMENT = re.compile(r"<arg_key>([^<>]+)</arg_key>\s*<arg_value>(.*?)(?:</arg_value>|\Z)", re.DOTALL)
_HARMONY_START, _HARMONY_BODY, _HARMONY_END = "<|start|>", "<|message|>", "<|end|>"
_HARMONY_NAME = re.compile(r"to=functions\.([\w.-]+)")
_MISTRAL = "[TOOL_CALLS]"
_MISTRAL_NAMED = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\](\w+))?(?:\[ARGS\])?(\{.*)", re.DOTALL)


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    error: str | None = None
    """Why it cannot be made."""
    id: str | None = None
    """The model's own, if it wrote one."""


class Reply(NamedTuple):
    text: str
    """What the message says beside its calls."""
    calls: list[ToolCall]


def read_reply(text: str, tools: Schemas = ()) -> Reply:
    """Calls in a model's reasoning are not made. `tools` are the schemas, which give XML's parameters their types."""
    reasoning, closer, text = text.rpartition("</think>")
    rest, calls = _split(text, {tool["function"]["name"]: tool["function"] for tool in tools})
    return Reply((reasoning + closer + rest).rstrip(), calls)


def _split(text: str, tools: dict[str, Any]) -> Reply:
    if _HARMONY_BODY in text:
        return _harmony(text)
    if tagged := _TAGGED.findall(text):  # Qwen's JSON, or Qwen3-Coder's or GLM's XML
        calls = [_glm(each, tools) or _functions(each, tools) or [read_call(_loaded(each))] for each in tagged]
        return Reply(_TAGGED.sub("", text), [call for each in calls for call in each])
    if _MISTRAL in text:
        before, *sections = text.split(_MISTRAL)
        return Reply(before, [call for section in sections for call in _mistral(section)])
    if functions := _functions(text, tools):  # Llama's tags for a custom tool
        return Reply(_FUNCTION.sub("", text), functions)
    whole = text.strip().removeprefix("<|python_tag|>")
    value = _loaded(whole)
    if isinstance(value, dict) and "name" in value and ("parameters" in value or str(value["name"]) in tools):
        return Reply("", [read_call(value)])
    written = _python_calls(whole, tools)
    return Reply("" if written else text, written)


def read_call(call: Any) -> ToolCall:
    if isinstance(call, dict) and isinstance(call.get("name"), str):
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = _loaded(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            own_id = call["id"] if re.fullmatch("[A-Za-z0-9]{9}", str(call.get("id"))) else None
            return ToolCall(call["name"], arguments, id=own_id and str(own_id))
    return ToolCall("unknown", {}, "a tool call should be a JSON object with a name and arguments")


def with_types(call: ToolCall, tools: Schemas) -> ToolCall:
    """A call that transformers has parsed, which leaves values as text behind a `$ref` or in Python's quotes."""
    for tool in tools:
        if tool["function"]["name"] == call.name:
            return call._replace(arguments=typed_arguments(call.arguments, tool["function"].get("parameters") or {}))
    return call


def _mistral(section: str) -> list[ToolCall]:
    """A JSON list, or in newer models a name and its arguments."""
    if named := _MISTRAL_NAMED.fullmatch(section):
        return [read_call({"name": named[1], "id": named[2], "arguments": named[3]})]
    value = _loaded(section)
    return [read_call(call) for call in (value if isinstance(value, list) and value else [value])]


def _harmony(text: str) -> Reply:
    """gpt-oss writes several messages in a turn, of which the last may be addressed to a function."""
    *earlier, (header, _, body) = (message.partition(_HARMONY_BODY) for message in text.split(_HARMONY_START))
    if not (name := _HARMONY_NAME.search(header)):
        return Reply(text, [])
    said = "\n".join(each.removesuffix(_HARMONY_END) for _, _, each in earlier)
    return Reply(said, [read_call({"name": name[1], "arguments": body})])


def _glm(text: str, tools: dict[str, Any]) -> list[ToolCall]:
    if not (name := _GLM_NAME.match(text)):
        return []
    return [read_call({"name": name[1], "arguments": _arguments(_GLM_ARGUMENT.findall(text), tools.get(name[1], {}))})]


def _arguments(pairs: list[tuple[str, str]], tool: dict[str, Any]) -> dict[str, Any]:
    return typed_arguments(dict(pairs), tool.get("parameters") or {})


def _functions(text: str, tools: dict[str, Any]) -> list[ToolCall]:
    calls = []
    tagged = text.lstrip().startswith("<function=") or "</function>" in text
    for name, body in _FUNCTION.findall(text) if tagged else ():
        arguments = _arguments(_PARAMETER.findall(body), tools.get(name, {}))
        calls.append(read_call({"name": name, "arguments": arguments or body.strip() or {}}))
    return calls


def _python_calls(text: str, tools: dict[str, Any]) -> list[ToolCall]:
    """Llama 3.2's `[f(a=1), g()]`, where every name is a tool's. It is parsed, and never run."""
    if not text.startswith(tuple(f"[{name}(" for name in tools)):
        return []
    try:
        nodes: Any = ast.parse(text, mode="eval").body
        calls = []
        for node in nodes.elts:
            arguments = {word.arg: ast.literal_eval(word.value) for word in node.keywords}
            call = _loaded(json.dumps({"name": node.func.id, "arguments": arguments}))
            calls.append(read_call(None if node.args else call))
        return calls
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError):
        return [read_call(None)]


def _loaded(text: str) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()  # Half a surrogate pair could not be saved.
        return value
    except (ValueError, RecursionError):
        return None
