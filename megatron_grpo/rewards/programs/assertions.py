"""Run assertions in one process against a program in another, which so can neither read nor skip them.

This file's text runs in both sandboxes, with only the standard library. Plain data cross as literals, and other objects
of the program's as proxies, which are equal to nothing and have no truth value.
"""

import ast
import builtins
import collections.abc
import importlib
import os
import sys
from typing import Any, TextIO

PASSED = "passed"


def serve(source: str) -> None:
    """The program's side: run it, send its names, and answer requests for attributes and calls."""
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    module = type(sys)("solution")
    objects: list[Any] = [sys.modules.setdefault("solution", module)]
    exec(compile(source, "solution.py", "exec"), vars(module))
    print(list(vars(module)), file=replies, flush=True)
    for line in requests:
        number, attribute, arguments, keywords = ast.literal_eval(line)
        try:
            values = [objects[value] if is_object else value for is_object, value in arguments]
            result = getattr(objects[number], attribute) if attribute else objects[number](*values, **keywords)
            reply = _encoded(result, objects)
        except Exception as error:
            reply = repr(
                ("error", next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins").__name__)
            )
        print(reply, file=replies, flush=True)


def _encoded(result: Any, objects: list[Any]) -> str:
    result = dict(result) if isinstance(result, collections.abc.Mapping) else result
    if isinstance(result, float):  # An infinity has no literal.
        return repr(("float", str(result)))
    try:
        return repr(("value", ast.literal_eval(repr(result))))
    except (ValueError, SyntaxError):
        objects.append(result)
        return repr(("object", len(objects) - 1))


class _Proxy:
    def __init__(self, number: int, channel: tuple[TextIO, TextIO]) -> None:
        self._number, self._channel = number, channel

    def __getattr__(self, name: str) -> Any:
        return self._ask(name, [], {})

    def __call__(self, *values: Any, **keywords: Any) -> Any:
        return self._ask(None, [(True, x._number) if isinstance(x, _Proxy) else (False, x) for x in values], keywords)

    def __iter__(self) -> Any:
        return iter(self._ask("__iter__", [], {})()._ask("__next__", [], {}), object())

    def __bool__(self) -> bool:
        raise TypeError("an object of the program's has no truth value")

    def _ask(self, attribute: str | None, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        replies, requests = self._channel
        try:
            print(repr((self._number, attribute, arguments, keywords)), file=requests, flush=True)
            kind, value = ast.literal_eval(replies.readline())
        except BaseException:  # The program has ended. No `except` in the tests may hide that.
            os._exit(1)
        if kind == "error":
            error = getattr(builtins, value)
            raise error if issubclass(error, Exception) else Exception
        return _Proxy(value, self._channel) if kind == "object" else float(value) if kind == "float" else value


def check(tests: str) -> None:
    """The tests' side. The program cannot replace what is built in, or a module of the standard library."""
    channel = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    verdict = os.fdopen(os.dup(2), "w")
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    code, program, scope = compile(tests, "tests.py", "exec"), _Proxy(0, channel), dict[str, Any](__name__="__main__")
    used = {node.id for node in ast.walk(ast.parse(tests)) if isinstance(node, ast.Name)}
    for name in used & set(ast.literal_eval(channel[0].readline())) - set(vars(builtins)):
        scope[name] = importlib.import_module(name) if name in sys.stdlib_module_names else getattr(program, name)
    exec(code, scope)
    print(PASSED, file=verdict, flush=True)
