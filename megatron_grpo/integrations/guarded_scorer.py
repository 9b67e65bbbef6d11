"""Call a reasoning-gym scorer so that it cannot run the model's answer with the user's rights.

No list says which scorers do that. Python announces each `eval` and `exec` before it happens, however deep in a library
such as SymPy. A scorer is stopped there, and from then on is called in the sandbox.
"""

import contextlib
import functools
import inspect
import json
import math
import os
import pickle
import subprocess
import sys
import threading
import types
from typing import Any

import cloudpickle

from megatron_grpo.errors import OutageError
from megatron_grpo.runtime.sandbox.packages import package_files, script
from megatron_grpo.runtime.sandbox.process import (
    BUBBLEWRAP,
    START_SECONDS,
    Sandbox,
    SandboxError,
    is_readable,
    memory_file,
    require,
    seccomp_filter,
)

# Python's audit events for running text or data as code, or as a command.
_RUNS_CODE = frozenset(
    {
        "exec",
        "function.__new__",
        "pickle.find_class",
        "ctypes.dlopen",
        "subprocess.Popen",
        "os.system",
        "os.exec",
        "os.posix_spawn",
        "os.spawn",
        "os.fork",
    }
)
_MEMORY_MIB = 4096
# What `_score_here` and the audit hook tell each other. The hook sees every thread, and must stop only the scorer's.
_watch = threading.local()


class _RunsCode(BaseException):
    """Stops a scorer that is about to run code. It is not an Exception, which scorers catch."""


class GuardedScorer:
    """One task's scorer. It runs in this process until it first tries to run code, and from then on in the sandbox."""

    def __init__(self, task: str, dataset: Any) -> None:
        self._task = task
        self._dataset = dataset
        self._is_tried = False
        self._runs_code = False

    def try_out(self, entry: dict[str, Any], sandbox: str) -> None:
        """Stop a run at its first completion, whatever that says, if the task needs a sandbox that is not there."""
        if not self._is_tried:
            self._is_tried = True
            with contextlib.suppress(Exception):
                self._score_here("0", entry)
        if self._runs_code:
            self._require(sandbox)

    def score(self, answer: str, entry: dict[str, Any], sandbox: str, timeout: float) -> float:
        """An answer that the scorer cannot read is wrong. One that hangs or crashes it raises an error."""
        try:
            return self._score_anywhere(answer, entry, sandbox, timeout)
        except (SandboxError, OutageError, TimeoutError, ChildProcessError):
            raise
        except Exception:
            # If it raises for the right answer too, it is the scorer or the row that is at fault.
            self._score_anywhere(entry["answer"] or "", entry, sandbox, timeout)
            return 0.0

    def _score_anywhere(self, answer: str, entry: dict[str, Any], sandbox: str, timeout: float) -> float:
        if not self._runs_code:
            score = self._score_here(answer, entry)
            if score is not None:
                return score

        self._require(sandbox)
        packages = _packages_of(type(self._dataset).__module__)
        server = _server(sandbox, packages, os.getpid())
        return server.score(self._dataset, answer, entry, timeout)

    def _require(self, sandbox: str) -> None:
        try:
            require(sandbox, suggest_server=False)
        except SandboxError as error:
            raise SandboxError(f"reasoning-gym's {self._task} runs the model's answer as code, but {error}") from None

    def _score_here(self, answer: str, entry: dict[str, Any]) -> float | None:
        """Score in this process, under the audit hook. Returns None if the scorer was about to run code."""
        _install_hook()
        texts = (entry.get("answer"), *entry.get("metadata", {}).values())
        _watch.own_texts = {text.encode() for text in texts if isinstance(text, str)}
        _watch.is_own_code = False
        _watch.stopped = False

        _watch.is_on = True
        try:
            score = float(self._dataset.score_answer(answer, entry))
        except BaseException:
            if not _watch.stopped:
                raise
        finally:
            _watch.is_on = False

        if _watch.stopped:  # A bare `except` may have caught the stop.
            self._runs_code = True
            return None
        return score


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_stop_code)


def _stop_code(event: str, arguments: tuple[Any, ...]) -> None:
    """The audit hook."""
    # This comes first: the hook is still called while Python exits, when this module's names are None.
    if not getattr(_watch, "is_on", False):
        return
    if event != "compile" and event not in _RUNS_CODE:
        return

    # Some scorers evaluate the problem's own text, which `eval` compiles just before it runs it.
    if event == "compile":
        _watch.is_own_code = isinstance(arguments[0], bytes) and arguments[0] in _watch.own_texts
        return
    if event == "exec" and _watch.is_own_code:
        _watch.is_own_code = False
        return

    # A module that the scorer imports has to run.
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not GuardedScorer._score_here.__code__:
        if frame.f_code.co_filename.startswith("<frozen importlib."):
            return
        frame = frame.f_back

    _watch.stopped = True
    raise _RunsCode


@functools.cache
def _packages_of(task_module: str) -> frozenset[str]:
    """reasoning-gym, and what the module of a task that the user has registered takes from other packages."""
    names = {"reasoning_gym", "cloudpickle"}
    if not task_module.startswith("reasoning_gym."):
        module = sys.modules[task_module]
        cloudpickle.register_pickle_by_value(module)  # The user's file is not in the sandbox.
        for value in vars(module).values():
            origin = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
            names.add(str(origin).partition(".")[0])
    return frozenset(names - {"megatron_grpo", "__main__"})


class _Server:
    """A sandbox that has imported the library, which takes seconds, and forks for each answer."""

    def __init__(self, kind: str, packages: frozenset[str]) -> None:
        self._sandbox = Sandbox(kind, math.inf, _MEMORY_MIB, package_files(packages), may_fork=True)
        self._lock = threading.Lock()
        self._resources = contextlib.ExitStack()
        self._process: Any = None
        self._known: set[int] = set()
        """The `id` of each task's dataset that the process has loaded."""

    def score(self, dataset: Any, answer: str, entry: dict[str, Any], timeout: float) -> float:
        with self._lock:
            reply = self._exchange(dataset, answer, entry, timeout)

        if reply == "timeout":
            raise TimeoutError(f"scoring the answer {answer!r:.80} took over {timeout:g} s")
        if isinstance(reply, dict):
            raise ValueError(f"the scorer raised {reply.get('error')!s:.300}")
        if not isinstance(reply, float) or not math.isfinite(reply):
            raise ChildProcessError(f"the answer {answer!r:.80} ended the process that scored it")
        return reply

    def _exchange(self, dataset: Any, answer: str, entry: dict[str, Any], timeout: float) -> Any:
        """The server's reply, or None if the answer has killed it."""
        try:
            if self._process is None or self._process.poll() is not None:
                self._start()
            if id(dataset) not in self._known:
                self._introduce(dataset, entry)
            return self._ask((id(dataset), answer, entry, timeout), timeout + START_SECONDS)
        except BaseException:
            self._stop()
            raise

    def _start(self) -> None:
        self._stop()
        rules = seccomp_filter() if self._sandbox.kind == BUBBLEWRAP else b""
        source = script("megatron_grpo.rewards.programs.inside.scorers:serve", rules)
        self._errors = self._resources.enter_context(memory_file())
        started = self._sandbox.start(source, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors)
        self._process = self._resources.enter_context(started)

    def _stop(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._resources.close()
        self._process = None
        self._known.clear()

    def _introduce(self, dataset: Any, entry: dict[str, Any]) -> None:
        """Have the server load a task's dataset."""
        errors = os.dup(self._errors.fileno())  # If the server dies, `_ask` closes the original.
        try:
            reply = self._ask((id(dataset), cloudpickle.dumps(dataset), entry, None), START_SECONDS)
            if reply != "ready":
                complaint = os.pread(errors, 2**16, 0).decode(errors="replace").strip()[-300:]
                raise SandboxError(f"reasoning-gym does not load in the sandbox: {complaint}")
        finally:
            os.close(errors)
        self._known.add(id(dataset))

    def _ask(self, request: tuple[Any, ...], seconds: float) -> Any:
        """The server's reply. If none comes in time, the server is stopped and the result is None."""
        with contextlib.suppress(BrokenPipeError, ValueError):
            self._process.stdin.write(pickle.dumps(request))
            self._process.stdin.flush()
            if is_readable(self._process.stdout, seconds):
                return json.loads(self._process.stdout.readline())
        self._stop()
        return None


@functools.cache
def _server(kind: str, packages: frozenset[str], pid: int) -> _Server:
    """One for each process: a fork must not share its parent's pipes."""
    return _Server(kind, packages)
