"""The pipe between the tests' process and the program's. One runs while the other waits for it.

Values that cannot change are copied. Lists, dicts and the like are copied too, and while both sides hold one, each
message carries the changes to it. Any other object stays where it is, and the other side gets a stand-in.
"""

import _pickle
import _thread
import contextlib
import copy
import importlib
import io
import itertools
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from sys import getrecursionlimit, setrecursionlimit  # By name, as the tests' `sys` sets both sides' limit.
from time import thread_time
from typing import Any, NoReturn

from megatron_grpo.rewards.programs.inside import mirrors, values

_MESSAGE_RECURSION = 10_000
_INSIDES = (types.FrameType, types.CodeType, types.TracebackType, types.CellType)


class _DataOnly(_pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise ValueError("a message may only hold plain data")


class Link:
    """Both sides know an object that has crossed by the same number: the tests' are even, and the program's odd."""

    is_tests: bool

    def __init__(self) -> None:
        """Take over standard input and output, which lead to the other process."""
        self._reader = os.fdopen(os.dup(0), "rb")
        self._writer = os.fdopen(os.dup(1), "wb")
        for descriptor in (0, 1):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        self._counter = itertools.count(0 if self.is_tests else 1, 2)
        self._objects: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}  # by `id`
        self._shared: dict[int, tuple[str, Any]] = {}  # Each container's kind, and its contents as both sides have them
        self._named: dict[int, tuple[str, str]] = {}  # What has crossed as a name in a library, by `id`
        self._new: list[tuple[Any, ...]] = []
        self._unsent: list[int] = []
        self._released: list[int] = []
        self._decoding = 0
        self._lock = _thread.RLock()
        self.messages = 0
        self.seconds = 0.0  # The processor's time that this side has spent on them
        mirrors.Mirror.link = self

    def perform(self, action: str, *arguments: Any) -> Any:
        """Do what the other side asks."""
        return _ACTIONS[action](*arguments)

    def news(self) -> tuple[Any, ...]:
        """What else has happened on this side since the last message, for the other side's `take_news`."""
        raise NotImplementedError

    def take_news(self, *news: Any) -> None:
        raise NotImplementedError

    def broken(self) -> NoReturn:
        """End this process, as the other has ended or sends nonsense. No `except` may hide that."""
        os._exit(1)

    def met_class(self, mirror: type) -> None:
        """One of the other side's classes has crossed for the first time."""

    def ask(self, action: str, *arguments: Any) -> Any:
        """Have the other side perform an action, and serve its own requests until it answers."""
        with self._lock:
            self._send(action, arguments)
            while True:
                kind, content = self._receive()
                if kind == "result":
                    return content
                if kind == "argument":
                    return _passed(action, arguments)[content]
                if kind == "error":
                    # Raising a class would make an error of this side's own, such as an exit that ends the tests well.
                    if not issubclass(type(content), BaseException):
                        self.broken()
                    raise content
                self._answer(kind, content)

    def serve(self) -> NoReturn:
        while True:
            self._answer(*self._receive())

    def derive(self, cls: type, *definition: Any) -> None:
        """Have the other side make a subclass of its own class, for which `cls` then stands."""
        number = self.ask("derive", *definition)
        self._register(number, cls)

    def reserve(self, cls: type) -> int:
        """A number for a class whose stand-in the other side has already."""
        return self._register(next(self._counter), cls)

    def _answer(self, action: str, arguments: tuple[Any, ...]) -> None:
        try:
            reply = "result", self.perform(action, *arguments)
        except BaseException as error:
            reply = "error", error
        # A copy of a tuple or a text would not be the same object.
        positions = [position for position, each in enumerate(_passed(action, arguments)) if each is reply[1]]
        if positions and reply[0] == "result":
            reply = "argument", positions[0]
        with self._lock:
            self._send(*reply)

    def _send(self, kind: str, content: Any) -> None:
        with self._exchanging():
            encoded = self._encode((content, self.news()))
            # While a message is being read, its containers are half filled.
            if not self._decoding:
                self._unsent += [number for number in self._shared if self._has_changed(number)]
            changes = []
            while self._unsent:
                changes.append(self._encode_contents(self._unsent.pop()))
            released = [] if self._decoding else self._release_unused()
            message = _pickle.dumps((kind, encoded, self._new, changes, released))
            self._new = []
            self._writer.write(len(message).to_bytes(8, "big") + message)
            self._writer.flush()
            self.messages += 1

    def _receive(self) -> tuple[str, Any]:
        with self._exchanging():
            size = int.from_bytes(self._reader.read(8), "big")
            kind, encoded, new, changes, released = _DataOnly(io.BytesIO(self._reader.read(size))).load()
            self._decoding += 1
            for number, *description in new:
                self._create(number, *description)
            for number, contents in changes:
                self._fill(number, contents)
            content, news = self._decode(encoded)
            self._decoding -= 1
            self._released += released
            while self._released and not self._decoding:
                self._forget(self._released.pop())
            self.take_news(*news)
            return kind, content

    @contextlib.contextmanager
    def _exchanging(self) -> Iterator[None]:
        """Any fault breaks the link. Tuples within tuples are read by recursion, which gets room of its own."""
        limit = getrecursionlimit()
        start = thread_time()
        try:
            setrecursionlimit(limit + _MESSAGE_RECURSION)
            yield
            setrecursionlimit(limit)
            self.seconds += thread_time() - start
        except BaseException:
            self.broken()

    def _register(self, number: int, value: Any) -> int:
        self._objects[number] = value
        self._numbers[id(value)] = number
        return number

    def _forget(self, number: int) -> None:
        del self._shared[number]
        del self._numbers[id(self._objects.pop(number))]

    def _has_changed(self, number: int) -> bool:
        kind, before = self._shared[number]
        return before is not None and not values.are_same(kind, before, values.contents(kind, self._objects[number]))

    def _release_unused(self) -> list[int]:
        """Stop sharing the containers that nothing else on this side refers to, or each call would look at all."""
        released = []
        for number in list(self._shared):
            is_plain = values.name_of(type(self._objects[number])) in values.CONTAINERS
            if is_plain and sys.getrefcount(self._objects[number]) == 2:  # The table's reference, and the argument
                self._forget(number)
                released.append(number)
        return released

    def _encode_contents(self, number: int) -> tuple[int, Any]:
        kind, _ = self._shared[number]
        contents = values.contents(kind, self._objects[number])
        self._shared[number] = kind, contents
        return number, contents if isinstance(contents, bytes) else self._encode_all(contents)

    def _fill(self, number: int, encoded: Any) -> None:
        kind, _ = self._shared[number]
        container = self._objects[number]
        new = encoded if isinstance(encoded, bytes) else self._decode_all(encoded)
        if self.is_tests and values.has_copy_hook(kind, new):
            raise ValueError("the program may not decide how the tests copy an object")
        values.fill(kind, container, new)
        self._shared[number] = kind, values.contents(kind, container)

    def _encode_all(self, elements: Iterable[Any]) -> list[Any]:
        listed = list(elements)
        return listed if values.ATOMS.issuperset(map(type, listed)) else list(map(self._encode, listed))

    def _decode_all(self, encoded: list[Any]) -> list[Any]:
        return encoded if values.ATOMS.issuperset(map(type, encoded)) else list(map(self._decode, encoded))

    def _encode(self, value: Any) -> Any:
        """An atom as it is, and anything else as a tuple that begins with its form."""
        cls = type(value)
        if cls in values.ATOMS:
            return value
        if cls is tuple:
            return "tuple", self._encode_all(value)
        if id(value) in self._numbers:
            return "known", self._numbers[id(value)]
        if self.is_tests and issubclass(cls, _INSIDES):
            return None
        path = self._named.get(id(value)) or self._library_path(value)
        if path is not None:
            self._named[id(value)] = path
            return "library", *path
        if issubclass(cls, type):
            return self._introduce(value, "class", *mirrors.describe_class(value))
        if cls is types.CoroutineType or cls.__name__ == "async_generator_asend":
            return "awaitable", self._encode(lambda: _run_awaitable(value))
        if issubclass(cls, BaseException):
            return self._introduce(value, "error", cls, value.args, tuple(vars(value).items()), value.__cause__)
        kind = values.kind_of(cls)
        if kind is None:
            return self._introduce(value, "object", cls)
        if kind in values.CONTAINERS:
            described = None if values.is_buffer(kind) else cls
            reference = self._introduce(value, "container", kind, described, values.layout(kind, value))
            self._shared[reference[1]] = kind, None
            self._unsent.append(reference[1])
            return reference
        base = next((each for each in values.BASES if values.name_of(each) == kind), cls)
        if base is not cls:
            return self._introduce(value, "data", cls, values.BASES[base](value))
        return "value", kind, self._encode_all(values.take_apart(kind, value))

    def _library_path(self, value: Any) -> tuple[str, str] | None:
        """Where the other side finds its own copy of a module, a class or a function."""
        cls = type(value)
        if cls is types.ModuleType:
            return (value.__name__, "") if self.is_tests or _is_library(value.__name__) else None
        if issubclass(cls, type):
            found = values.library_class(str(value.__module__), value.__name__) is value
            return (value.__module__, value.__name__) if found and values.is_common(value) else None
        # In the tests' process, `open` or `getattr` must not be at the program's service.
        if self.is_tests and cls in (types.BuiltinFunctionType, types.FunctionType):
            module = str(value.__module__)
            name = value.__name__
            if _is_library(module) and getattr(sys.modules.get(module), name, None) is value:
                return module, name
        if self.is_tests and cls is types.MethodDescriptorType and value.__objclass__ in values.ATOMS:
            return "builtins", value.__qualname__
        return None

    def _introduce(self, value: Any, form: str, *description: Any) -> tuple[str, int]:
        encoded = self._encode_all(description)
        number = self._register(next(self._counter), value)
        self._new.append((number, form, encoded))
        return "known", number

    def _decode(self, encoded: Any) -> Any:
        if type(encoded) is not tuple:
            return encoded
        form, *parts = encoded
        if form == "tuple":
            return tuple(self._decode_all(parts[0]))
        if form == "known":
            return self._objects[parts[0]]
        if form == "value":
            return values.build(parts[0], self._decode_all(parts[1]))
        if form == "awaitable":
            return _awaitable(self._decode(parts[0]))
        module, name = parts
        if self.is_tests and not _is_library(module):
            raise ValueError("the program may only name libraries")
        found = importlib.import_module(module)
        for attribute in filter(None, name.split(".")):
            found = getattr(found, attribute)
        is_data_class = isinstance(found, type) and values.is_common(found)
        if self.is_tests and name and not is_data_class and id(found) not in self._named:
            raise ValueError("the program may only name classes of data, and what the tests have named")
        self._named[id(found)] = module, name
        return found

    def _create(self, number: int, form: str, encoded: list[Any]) -> None:
        """Make this side's copy of an object that `_introduce` has described, or its stand-in."""
        if number in self._objects or (number % 2 == 0) == self.is_tests:
            raise ValueError("the number is not the other side's to give")
        description = self._decode_all(encoded)
        if form == "class":
            self._require_theirs(*description[2])
            value = mirrors.mirror_class(*description)
            self.met_class(value)
        elif form == "container":
            kind, cls, layout = description
            self._require_theirs(cls or object)
            value = values.empty(kind, cls, layout)
            self._shared[number] = kind, None
        else:
            value = self._instance(form, *description)
        self._register(number, value)

    def _instance(self, form: str, cls: Any, *state: Any) -> Any:
        self._require_theirs(cls)
        if form == "error":
            return _error(cls, *state)
        if form == "data":
            return type(state[0]).__new__(cls, state[0])
        return object.__new__(cls)

    def _require_theirs(self, *classes: type) -> None:
        for cls in classes:
            if not isinstance(cls, mirrors.Mirror) and id(cls) in self._numbers:
                raise ValueError("the class is this side's own")


def _passed(action: str, arguments: tuple[Any, ...]) -> Any:
    """The positional arguments of the call that an action makes."""
    return arguments[-2] if action in ("call", "special") else ()


def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names or package in ("numpy", "pandas")


def _error(cls: Any, arguments: tuple[Any, ...], attributes: tuple[Any, ...], cause: Any) -> BaseException:
    base: Any = next(each for each in cls.__mro__ if values.library_class("builtins", each.__name__) is each)
    error = base.__new__(cls, *arguments)
    try:
        base.__init__(error, *arguments)
    except TypeError:  # Its class had other arguments than those of its base.
        BaseException.__init__(error, *arguments)
    if not mirrors.is_stand_in(error):
        vars(error).update((name, value) for name, value in attributes if not mirrors.is_special(name))
    error.__cause__ = cause
    return error


async def _awaitable(run: Callable[[], Any]) -> Any:
    return run()


_loops: list[Any] = []


def _run_awaitable(awaitable: Any) -> Any:
    """Run it to its end on this side's own event loop, or without one where it is awaited from within that."""
    import asyncio

    if asyncio._get_running_loop() is None:
        if not _loops:
            _loops.append(asyncio.new_event_loop())
        return _loops[0].run_until_complete(awaitable)
    try:
        while True:
            if awaitable.send(None) is not None:
                raise RuntimeError("a callback cannot wait for its event loop, which waits for the other process")
    except StopIteration as end:
        return end.value


def _call_special(cls: type, name: str, arguments: tuple[Any, ...], keywords: Any) -> Any:
    instance, *others = arguments
    return _inherited(cls, name, instance)(*others, **dict(keywords))


def _inherited(cls: type, name: str, instance: Any) -> Any:
    """The attribute as the class itself defines it, whatever a subclass makes of it."""
    member = vars(cls)[name]
    if hasattr(type(member), "__get__"):
        return member.__get__(instance, type(instance))
    return member if mirrors.is_special(name) else getattr(instance, name)


_ACTIONS: dict[str, Callable[..., Any]] = {
    "get": getattr,
    "set": setattr,
    "delete": delattr,
    "dir": dir,
    "list": list,
    "item": lambda cls, key: cls[key],
    "call": lambda function, arguments, keywords: function(*arguments, **dict(keywords)),
    "copy": lambda value, deep: copy.deepcopy(value) if deep else copy.copy(value),
    "special": _call_special,
    "inherited": _inherited,
}
