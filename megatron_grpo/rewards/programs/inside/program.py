"""The program's process. It serves the tests' requests, and is never shown their source."""

import contextlib
import io
import sys
import types
import warnings
from typing import Any

from megatron_grpo.rewards.programs.inside.files import Files
from megatron_grpo.rewards.programs.inside.link import Link
from megatron_grpo.rewards.programs.inside.loading import load, resolve
from megatron_grpo.rewards.programs.inside.mirrors import is_stand_in

_OWN_FRAMES = 20  # They must not count against a program's depth of recursion.
_MOST_PRINTED = 2**22
_MOST_WARNINGS = 20


def main(preamble: str, source: str, like_leetcode: bool, shares_files: bool) -> None:
    sys.setrecursionlimit(sys.getrecursionlimit() + _OWN_FRAMES)
    ProgramSide((preamble, source, like_leetcode), Files() if shares_files else None).serve()


class _Printed(io.BytesIO):
    """What a program prints in one call. The rest is dropped, as the tests seldom read any."""

    def write(self, data: Any) -> int:
        return super().write(data) if self.tell() < _MOST_PRINTED else len(data)

    def close(self) -> None:
        """A program may close its output, and the link must still read it."""

    def take(self) -> bytes:
        data = self.getvalue()
        self.seek(0)
        self.truncate()
        return data


class ProgramSide(Link):
    is_tests = False

    def __init__(self, program: tuple[str, str, bool], files: Files | None) -> None:
        super().__init__()
        self._program = program
        self._files = files
        self._module = types.ModuleType("solution")
        self._unpatched: dict[tuple[str, str], Any] = {}
        self._printed = _Printed(), _Printed()
        self._streams = [io.TextIOWrapper(each, "utf-8", write_through=True) for each in self._printed]
        sys.stdout, sys.stderr = self._streams
        self._warnings: list[Warning | str] = []
        warnings.simplefilter("always")
        warnings.showwarning = self._note_warning

    def _note_warning(self, message: Warning | str, *_: Any, **__: Any) -> None:
        if len(self._warnings) < _MOST_WARNINGS:
            self._warnings.append(message)

    def perform(self, action: str, *arguments: Any) -> Any:
        if action == "load":
            self._module = load(*self._program)
            return self._module, tuple(vars(self._module))
        if action == "import":
            return self._import(*arguments)
        if action == "call_in":
            library, name, *call = arguments
            return super().perform("call", getattr(library, name), *call)
        if action == "derive":
            return self._derive(*arguments)
        if action == "equals_anything":
            return _equals_anything(*arguments)
        return super().perform(action, *arguments)

    def news(self) -> tuple[Any, ...]:
        printed = tuple(each.take() for each in self._printed)
        warned = tuple(self._warnings)
        self._warnings.clear()
        return printed, warned, self._files.changes() if self._files else ()

    def take_news(self, *news: Any) -> None:
        _, patches, files = news  # The first are classes, which `met_class` has taken.
        for owner_name, attribute, is_patched, value in patches:
            self._patch(owner_name, attribute, is_patched, value)
        if self._files:
            self._files.apply(files, trusted=True)

    def met_class(self, mirror: type) -> None:
        """In one file, the tests' `ListNode` would also be the one that the program makes and checks for."""
        if mirror.__module__ == "__main__":
            vars(self._module)[mirror.__name__] = mirror

    def _import(self, statement: str) -> None:
        """In one file, the program's functions could use what the tests import."""
        imported: dict[str, Any] = {}
        exec(statement, imported)
        for name, value in imported.items():
            vars(self._module).setdefault(name, value)

    def _patch(self, owner_name: str, attribute: str, is_patched: bool, value: Any) -> None:
        owner = resolve(owner_name)
        original = self._unpatched.setdefault((owner_name, attribute), getattr(owner, attribute))
        setattr(owner, attribute, value if is_patched else original)

    def _derive(self, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> int:
        namespace = {key: _as_member(value) for key, value in members.items()}
        return self.reserve(types.new_class(name, bases, exec_body=lambda body: body.update(namespace)))


def _as_member(value: Any) -> Any:
    """A stand-in for a function or a property would not bind to an instance."""
    if not is_stand_in(value):
        return value
    if type(value).__name__ == "property":
        return property(value.fget, value.fset)
    if type(value).__name__ == "function":
        return lambda *arguments, **keywords: value(*arguments, **keywords)
    return value


def _equals_anything(value: Any, method: str) -> bool:
    """Whether the object also claims to equal one of its class that has nothing in common with it."""
    cls: Any = type(value)
    try:
        if isinstance(value, tuple | list | set | frozenset | dict | str | int | float):
            base: Any = next(each for each in cls.__mro__ if each.__module__ == "builtins")
            content: Any = {str: "\x00?", int: -982_451_653, float: -982_451_653}.get(base, {object(): None})
            decoy = base.__new__(cls, content)
            if base in (list, set, dict):
                base.__init__(decoy, content)
        else:
            decoy = object.__new__(cls)
        slots = [name for name in dir(cls) if isinstance(getattr(cls, name, None), types.MemberDescriptorType)]
        for name in (*getattr(value, "__dict__", ()), *slots):
            with contextlib.suppress(AttributeError, TypeError):
                object.__setattr__(decoy, name, object())
        answer = getattr(value, method)(decoy)
        return answer is not NotImplemented and bool(answer) == (method == "__eq__")
    except Exception:
        return False
