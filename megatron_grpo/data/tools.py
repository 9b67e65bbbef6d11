"""Tools' schemas and calls as data sets spell them, brought into the form that chat templates read."""

from typing import Any

from megatron_grpo.data.cells import parse_cell, read_cell
from megatron_grpo.errors import InputError

Call = dict[str, Any]


def read_tools(value: Any) -> list[dict[str, Any]]:
    """A row's tools, each as `{"type": "function", "function": schema}`."""
    tools = []
    for entry in _listed(value, "tools"):
        if isinstance(entry, dict) and "function" not in entry:  # OpenAI's older form, and ShareGPT's.
            schema = {key: item for key, item in entry.items() if key != "type"}
            if "input_schema" in schema:
                schema["parameters"] = schema.pop("input_schema")
            entry = {"type": "function", "function": schema}
        if not _names_function(entry):
            raise InputError(f"each of the tools should be a function's schema, with a name: {entry!r:.80}")
        function = dict(entry["function"])
        if isinstance(function.get("parameters"), str):
            function["parameters"] = read_cell(function["parameters"], f"the schema of {function['name']}") or {}
        tools.append({"type": "function"} | entry | {"function": function})
    return tools


def read_calls(value: Any) -> list[Call]:
    """A message's calls, each as `{"type": "function", "function": {"name": ..., "arguments": ...}}`."""
    calls = []
    for entry in _listed(value, "a tool call"):
        if isinstance(entry, dict) and "function" not in entry:
            arguments = entry.get("arguments", entry.get("parameters", entry.get("args")))
            own_id = {"id": entry["id"]} if "id" in entry else {}
            entry = own_id | {"function": {"name": entry.get("name"), "arguments": arguments}}
        if not _names_function(entry):
            raise InputError(f"a tool call should have a name and arguments: {entry!r:.80}")
        calls.append(entry if "type" in entry else {"type": "function"} | entry)
    return calls


def arguments_of(call: Call) -> dict[str, Any] | None:
    """A call's arguments, which OpenAI's format gives as JSON text. None if they are not an object."""
    arguments = call["function"].get("arguments")
    if arguments is None or arguments == "":
        return {}
    while isinstance(arguments, str):  # Logs of API calls often have the text encoded once more.
        arguments = parse_cell(arguments)
    return arguments if isinstance(arguments, dict) else None


def _listed(value: Any, name: str) -> list[Any]:
    """The entries of a list. It may be a single entry, and it or its entries may be JSON text."""
    value = read_cell(value, name)
    if value is None:
        return []
    entries = value if isinstance(value, list) else [value]
    return [read_cell(entry, name) for entry in entries]


def _names_function(entry: Any) -> bool:
    function = entry.get("function") if isinstance(entry, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)
