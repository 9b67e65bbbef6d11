"""Load a program as the module `solution`."""

import builtins
import importlib
import sys
import types
from typing import Any

# LeetCode has imported these, and their names, before a solution begins. The first that has a name gives it.
_AT_HAND = ("typing", "collections", "functools", "itertools", "heapq", "bisect", "math", "operator", "string", "copy")
_ALSO_AT_HAND = ("random", "re", "statistics", "datetime", "io", "json", "sys")
_LEETCODE_RECURSION = 100_000


def load(preamble: str, source: str, like_leetcode: bool) -> types.ModuleType:
    """`preamble` is the code that the prompt gave. It is compiled apart, as `source` may import from `__future__`."""
    module = types.ModuleType("solution")
    module.__file__ = "solution.py"
    sys.modules["solution"] = module
    parts = [compile(part, "solution.py", "exec", dont_inherit=True) for part in (preamble, source)]
    if like_leetcode:
        sys.setrecursionlimit(_LEETCODE_RECURSION)
        names = _LeetCodeBuiltins(vars(builtins))
        vars(module)["__builtins__"] = names
        vars(module)["__getattr__"] = names.attribute  # for tests that use them too
    for part in parts:
        exec(part, vars(module))
    return module


def resolve(name: str) -> Any:
    """The module or the class that a name such as `os.path` stands for."""
    return importlib.import_module("pkgutil").resolve_name(name) if "." in name else importlib.import_module(name)


class _LeetCodeBuiltins(dict[str, Any]):
    def attribute(self, name: str) -> Any:
        try:
            return self.__missing__(name)
        except KeyError:
            raise AttributeError(name) from None

    def __missing__(self, name: str) -> Any:
        if name in (*_AT_HAND, *_ALSO_AT_HAND):
            self[name] = importlib.import_module(name)
            return self[name]
        # typing also has a Counter and an OrderedDict, which are only for annotations.
        for module in ("collections", *_AT_HAND, *_ALSO_AT_HAND):
            library = importlib.import_module(module)
            if not name.startswith("_") and hasattr(library, name):
                self[name] = getattr(library, name)
                return self[name]
        raise KeyError(name)
