"""The tests' process. Names that the tests do not define are the program's, which runs in another process."""

import _thread
import builtins
import contextlib
import importlib
import os
import sys
import time
import types
import warnings
from os import _exit
from typing import Any, NoReturn

from megatron_grpo.rewards.programs.inside import mirrors, values
from megatron_grpo.rewards.programs.inside.files import Files
from megatron_grpo.rewards.programs.inside.link import Link
from megatron_grpo.rewards.programs.inside.loading import load, resolve
from megatron_grpo.rewards.programs.inside.runners import FAILED, TestRun

READY, UNUSED = "ready", " unused"
# Each message adds to the time limit, as one process would not have needed it, and so does the work on its contents,
# which is about the same on both sides. The limit grows to at most this many times itself.
_SECONDS_PER_MESSAGE, MOST_TIME = 0.0005, 4
_POLL_SECONDS = 0.05
# Calls whose effect the program would share in one process.
_ECHOED = (("random", "seed"), ("numpy.random", "seed"), ("sys", "setrecursionlimit"), ("os", "chdir"))


def main(plan: dict[str, Any], seconds: float, shares_files: bool) -> None:
    """Write two lines to standard error: `READY` when the program's time begins, and the verdict."""
    tests = TestRun(plan)
    module = types.ModuleType("__main__")
    link = TestsSide(plan, tests, vars(module), Files() if shares_files else None)
    _thread.start_new_thread(link.watch_time, (seconds,))
    try:
        link.load_program()
    except BaseException:
        link.broken()
    verdict = tests.run(module)
    link.end(verdict if link.is_used or verdict == FAILED else verdict + UNUSED)


def main_in_one_process(plan: dict[str, Any], program: tuple[str, str, bool], word: str) -> None:
    """For a sandbox server, which runs one file. Only a run that reaches the end prints the word."""
    tests = TestRun(plan)
    module = load(*program)
    sys.modules.update(dict.fromkeys(plan["program_modules"], module))
    scope = types.ModuleType("__main__")
    vars(scope).update({name: value for name, value in vars(module).items() if name in plan["program_names"]})
    vars(scope).update({name: importlib.import_module(library) for name, library in plan["unimported"].items()})
    tests.is_programs_exit = _was_raised_in_program
    verdict = tests.run(scope)
    os.write(1, f"\n{word} {verdict}\n".encode())
    _exit(0)


def _was_raised_in_program(stop: BaseException) -> bool:
    import traceback

    return any(frame.filename == "solution.py" for frame in traceback.extract_tb(stop.__traceback__))


class _Names(dict[str, Any]):
    """The tests' builtins. Python looks here for a name that the tests have not defined."""

    side: "TestsSide"

    def __missing__(self, name: str) -> Any:
        try:
            value = self.side.program_attribute(name)
        except AttributeError:
            raise KeyError(name) from None
        if callable(value):  # A variable is fetched each time, as the program may assign to it.
            self[name] = value
        return value


class _ProgramModule(types.ModuleType):
    """What `import solution` gives."""

    def __getattr__(self, name: str) -> Any:
        return mirrors.Mirror.link.program_attribute(name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(mirrors.Mirror.link.program, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(mirrors.Mirror.link.program, name)


class TestsSide(Link):
    is_tests = True

    def __init__(self, plan: dict[str, Any], tests: TestRun, scope: dict[str, Any], files: Files | None) -> None:
        super().__init__()
        self._verdicts = os.fdopen(os.dup(2), "wb", buffering=0)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        self._plan = plan
        self._scope = scope
        self._files = files
        self._offered: set[type] = set()
        self._is_loaded = False
        self.is_used = False
        tests.is_programs_exit = lambda stop: id(stop) in self._numbers
        # For each attribute that the tests may patch: its owner, its first value, and the one that the program has.
        self._patchable: dict[tuple[str, str], list[Any]] = {}
        for owner_name, attribute in plan["patchable"]:
            with contextlib.suppress(ImportError, AttributeError, ValueError):
                owner = resolve(owner_name)
                self._patchable[owner_name, attribute] = [owner, getattr(owner, attribute), getattr(owner, attribute)]
        self._verdicts.write(f"{READY}\n".encode())

    def load_program(self) -> None:
        self.program, defined = self.ask("load")
        self._is_loaded = True
        for statement in self._plan["shared_imports"]:
            self.ask("import", statement)
        own_builtins = self._plan["own_builtins"]
        names = _Names(vars(builtins))
        names.side = self
        for name in set(own_builtins) & set(defined):
            del names[name]
        names.update({name: importlib.import_module(library) for name, library in self._plan["unimported"].items()})
        self._scope["__builtins__"] = names
        module = _ProgramModule("solution")
        vars(module)["__all__"] = [name for name in self._plan["program_names"] if name in defined]
        sys.modules.update(dict.fromkeys(self._plan["program_modules"], module))
        if "globals()" in self._plan["source"]:
            self._scope |= {name: self.program_attribute(name) for name in defined if self._may_preload(name)}
        for library, function in _ECHOED:
            if library in sys.modules and function in self._plan["source"]:
                self._echo(sys.modules[library], function)

    def program_attribute(self, name: str) -> Any:
        if mirrors.is_special(name):
            raise AttributeError(name)
        self.is_used = True
        return getattr(self.program, name)

    def watch_time(self, seconds: float) -> None:
        sleep, clock = time.sleep, time.monotonic  # The tests may patch them.
        start = clock()
        limit = seconds
        while clock() - start < min(limit, MOST_TIME * seconds):
            sleep(_POLL_SECONDS)
            limit = seconds + self.messages * _SECONDS_PER_MESSAGE + 2 * self.seconds
        self.broken()

    def end(self, verdict: str) -> NoReturn:
        self._verdicts.write(f"{verdict}\n".encode())
        _exit(0)

    def broken(self) -> NoReturn:
        self.end(FAILED)

    def perform(self, action: str, *arguments: Any) -> Any:
        """The program may use the objects that it was given, but may not get from them to the tests' insides."""
        target = arguments[0]
        is_class = isinstance(target, type)
        if action == "special":
            instance = arguments[2][0]
            allowed = type(arguments[1]) is str and type(arguments[2]) is tuple
            allowed = allowed and arguments[1] in mirrors.SPECIAL_METHODS and self._was_given(instance)
            allowed = allowed and target in type(instance).__mro__ and not isinstance(instance, type)
            allowed = allowed and arguments[1] != "__init__"
        elif not self._was_given(target) or (is_class and target.__module__ != "__main__"):
            allowed = False
        elif action == "get" and arguments[1] == "__dataclass_fields__":
            return tuple(target.__dataclass_fields__)
        elif action == "get":
            allowed = mirrors.is_open(arguments[1]) and not (is_class and arguments[1] == "__dict__")
        elif action in ("set", "delete"):
            allowed = not is_class and not mirrors.is_special(arguments[1])
        else:
            allowed = action in ("call", "copy", "dir", "list", "item")
        if not allowed:
            raise AttributeError(f"the program may not {action} this")
        return super().perform(action, *arguments)

    def news(self) -> tuple[Any, ...]:
        classes = []
        for name in self._plan["data_classes"] if self._is_loaded else ():
            cls = self._scope.get(name)
            if isinstance(cls, type) and cls not in self._offered:
                self._offered.add(cls)
                classes.append(cls)
        patches = []
        for (owner_name, attribute), state in self._patchable.items():
            owner, first, sent = state
            now = getattr(owner, attribute, first)
            if now is not sent:
                state[2] = now
                patches.append((owner_name, attribute, now is not first, None if now is first else now))
        return tuple(classes), tuple(patches), self._files.changes() if self._files else ()

    def take_news(self, *news: Any) -> None:
        printed, warned, files = news
        for warning in warned:
            warnings.warn(warning, stacklevel=1)
        for stream, data in zip((sys.stdout, sys.stderr), printed, strict=True):
            if data:
                stream.write(data.decode(errors="replace"))
        if self._files:
            self._files.apply(files, trusted=False)

    def _was_given(self, value: Any) -> bool:
        """Not a list, an array or a table: the program has its own copy, and their methods reach files and `eval`."""
        if values.name_of(type(value)) in values.CONTAINERS or values.is_buffer(values.kind_of(type(value))):
            return False
        return self._numbers.get(id(value), 1) % 2 == 0 and not mirrors.is_stand_in(value)

    def _may_preload(self, name: str) -> bool:
        is_hook = name.lower().startswith(("_", "test", "pytest", "setup", "teardown", "load_tests"))
        return name in self._plan["source"] and not is_hook and name not in self._scope["__builtins__"] | self._scope

    def _echo(self, library: types.ModuleType, name: str) -> None:
        function = getattr(library, name)

        def on_both_sides(*arguments: Any, **keywords: Any) -> Any:
            result = function(*arguments, **keywords)
            self.ask("call_in", library, name, arguments, tuple(keywords.items()))
            return result

        setattr(library, name, on_both_sides)
