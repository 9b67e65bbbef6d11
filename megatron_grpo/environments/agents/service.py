"""The agent as a worker process holds it. Each rollout runs in a fork, so its hang or crash is its own."""

import asyncio
import base64
import contextlib
import ctypes
import functools
import inspect
import mimetypes
import mmap
import multiprocessing
import os
import random
import signal
import sys
import time
import traceback
import warnings
from multiprocessing.connection import Connection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np

from megatron_grpo.config.functions import import_function
from megatron_grpo.config.rollout import EnvironmentConfig
from megatron_grpo.data.images import row_images, with_pictures
from megatron_grpo.data.rows import Row, spelt_for
from megatron_grpo.environments.content import Part, with_images_replaced
from megatron_grpo.environments.hosting import allow_many_open_files, as_reward
from megatron_grpo.errors import InputError, OutageError
from megatron_grpo.records import Image
from megatron_grpo.runtime.children import ChildProcesses
from megatron_grpo.runtime.placement import die_with_parent
from megatron_grpo.runtime.sandbox import check_python_tool, raise_python_tool_fault
from megatron_grpo.runtime.sandbox.process import SandboxError
from megatron_grpo.runtime.service import recognising_outages, time_limits
from megatron_grpo.runtime.worker import FROZEN_SECONDS, KILLED, STOOD_STILL
from megatron_grpo.text import encodable, shortened

_TRACEBACK_CHARACTERS = 10_000  # It fits a pipe, so the fork can end before it is read.


class AgentExit(NamedTuple):
    """How an agent's function has ended."""

    reward: float | None = None
    error: str | None = None
    misuse: bool = False
    """The error would repeat in every rollout."""
    outage: OutageError | None = None
    lost: tuple[int, str] | None = None
    """If its process was killed or frozen, which may have come from outside: its id, and which of the two."""
    starts_again: bool = False
    """It was run again, and has not made the same calls."""


class _Fork(NamedTuple):
    pid: int
    group: ChildProcesses
    """The fork, and the programs that it starts."""
    result: Connection
    """Where it sends its `AgentExit`."""
    waits_until: ctypes.c_double
    """In memory that it shares: until when it may be waiting for a server, by the monotonic clock."""


class AgentService:
    """Imports the agent's module once, and runs its function in a fork for each rollout."""

    def __init__(self, settings: EnvironmentConfig, base_url: str) -> None:
        os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # That library would send traces to OpenAI.
        _exempt_from_proxy(base_url)
        allow_many_open_files()
        self._base_url = base_url
        self._agent = import_function(settings.agent or "", settings.pickled)
        self._signature = inspect.signature(self._agent)
        self._forks: dict[str, _Fork] = {}
        self._frozen_since: dict[str, float] = {}
        check_python_tool([self._agent])

    def start(self, key: str, api_key: str, row: Row) -> None:
        """Start one rollout's agent, and return at once."""
        group = ChildProcesses()
        parent = os.getpid()
        reader, writer = multiprocessing.Pipe(duplex=False)
        waits_until = ctypes.c_double.from_buffer(mmap.mmap(-1, ctypes.sizeof(ctypes.c_double)))
        with warnings.catch_warnings(action="ignore"):  # that the fork has none of the other threads
            pid = os.fork()

        if pid == 0:
            try:
                os.setpgid(0, group.id)
                die_with_parent(parent)
                time_limits[:] = [functools.partial(_leave_time, waits_until)]
                writer.send(self._run_in_fork(key, api_key, row))
                sys.stdout.flush()
            finally:
                os._exit(0)

        writer.close()
        self._forks[key] = _Fork(pid, group, reader, waits_until)

    def ended(self) -> dict[str, AgentExit]:
        """The rollouts whose agent has ended since the last call."""
        exits = {}
        for key, fork in self._forks.items():
            # WNOWAIT leaves the process for `stop` to reap, so that its id is not given to another before that.
            status = os.waitid(os.P_PID, fork.pid, os.WEXITED | os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
            if status is None:
                self._frozen_since.pop(key, None)
            elif status.si_code != os.CLD_STOPPED:
                exits[key] = _exit_of(fork, status)
            elif time.monotonic() > self._frozen_since.setdefault(key, time.monotonic()) + FROZEN_SECONDS:
                exits[key] = AgentExit(error=f"its process {STOOD_STILL}", lost=(fork.pid, STOOD_STILL))
        for key in exits:
            self.stop(key)
        return exits

    def deserves_more_time(self, key: str) -> bool:
        """Whether a silent agent may be frozen, or waiting for a server. Either will show by itself."""
        return key in self._frozen_since or time.monotonic() < self._forks[key].waits_until.value

    def stop(self, key: str) -> None:
        """Kill a rollout's agent, with the programs that it has started."""
        self._frozen_since.pop(key, None)
        fork = self._forks.pop(key, None)
        if fork is None:
            return
        os.kill(fork.pid, signal.SIGKILL)
        os.waitpid(fork.pid, 0)
        fork.group.kill()
        fork.result.close()

    def _run_in_fork(self, key: str, api_key: str, row: Row) -> AgentExit:
        random.seed(key)  # Else all forks would draw the same numbers.
        np.random.seed(random.getrandbits(32))
        agent_exit = self._call_agent(api_key, row)

        # The agent may have caught the error of a sandbox that is broken.
        try:
            raise_python_tool_fault()
        except SandboxError as error:
            return AgentExit(error=f"cannot go on: {error}", misuse=True)
        except OutageError as outage:
            return AgentExit(outage=outage)
        return agent_exit

    def _call_agent(self, api_key: str, row: Row) -> AgentExit:
        try:
            row = _with_images(row)
        except InputError as error:
            return AgentExit(error=encodable(f"it cannot be given its row: {error}"))

        offered = spelt_for(self._signature, row | {"base_url": self._base_url, "api_key": api_key})
        parameters = self._signature.parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        arguments = {name: value for name, value in offered.items() if takes_any or name in parameters}
        try:
            self._signature.bind(**arguments)
        except TypeError as error:
            return AgentExit(error=f"cannot be called: {error}. On offer are {', '.join(offered)}", misuse=True)

        try:
            with recognising_outages("the agent"):
                result: Any = self._agent(**arguments)
                if inspect.iscoroutine(result):
                    result = asyncio.run(result)
        except OutageError as outage:  # The user's own subclass might not load in the rank.
            return AgentExit(outage=OutageError(outage.service, outage.problem, outage.retry_after))
        except BaseException:
            return AgentExit(error=encodable(shortened(traceback.format_exc(), _TRACEBACK_CHARACTERS)))

        try:
            return AgentExit(reward=as_reward(result))
        except ValueError as error:
            return AgentExit(error=encodable(f"it {error}"))


def _with_images(row: Row) -> Row:
    """The row with PIL images in its columns, and with a prompt that OpenAI's clients can send as it is."""
    given = with_pictures(row)
    if given is row or isinstance(row["prompt"], str):
        return given
    images = iter(row_images(row))
    return given | {"prompt": with_images_replaced(row["prompt"], lambda _: [_url_part(next(images))])}


def _url_part(image: Image) -> Part:
    media_type, _ = mimetypes.guess_type(image.path)
    url = f"data:{media_type or 'application/octet-stream'};base64,{base64.b64encode(image.data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _leave_time(waits_until: ctypes.c_double, seconds: float) -> None:
    waits_until.value = max(waits_until.value, time.monotonic() + seconds)


def _exit_of(fork: _Fork, status: os.waitid_result) -> AgentExit:
    """What a fork that has ended has sent, or else how it died."""
    with contextlib.suppress(EOFError):
        if fork.result.poll():
            return fork.result.recv()
    cause = "exit status" if status.si_code == os.CLD_EXITED else "signal"
    was_killed = status.si_code == os.CLD_KILLED and status.si_status == signal.SIGKILL
    lost = (fork.pid, KILLED) if was_killed else None
    return AgentExit(error=f"its process died, with {cause} {status.si_status}", lost=lost)


def _exempt_from_proxy(url: str) -> None:
    """Clusters often set an HTTP proxy, from which the endpoint cannot be reached."""
    already_exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = [host for host in (already_exempt, urlsplit(url).hostname) if host]
    os.environ["no_proxy"] = ",".join(hosts)
    os.environ["NO_PROXY"] = ",".join(hosts)
