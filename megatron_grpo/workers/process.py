"""The rank's end of a worker process."""

import multiprocessing
import os
import subprocess
import time
from pathlib import Path
from typing import Any

from megatron_grpo.config import Config
from megatron_grpo.config.secrets import scrubbed
from megatron_grpo.errors import InputError
from megatron_grpo.parallel.children import ProcessGroup
from megatron_grpo.parallel.environment import child_environment

_POLL_SECONDS = 0.1


class CallError(Exception):
    """A call raised, ran out of time or memory, or killed its process."""


class Worker:
    """One process, started when first needed and again after it was lost. It ends with the thread that started it."""

    def __init__(self, config: Config, what: str, service: type, *arguments: Any) -> None:
        """The process holds a `service(*arguments)`. `what` names that in messages."""
        self._config, self._what, self._setup = config, what, (service, arguments)
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self._process is not None:
            return
        self._connection, theirs = multiprocessing.Pipe()
        self._group = ProcessGroup()
        with theirs:
            pipe = [theirs.fileno()]
            self._process = self._group.start("megatron_grpo.workers.serve", pipe, child_environment(), pipe)
        try:
            self._exchange(self._setup, self._config.parallel.timeout, "parallel.timeout")
        except CallError as error:
            raise InputError(f"cannot load {self._what}: {error}") from None

    def call(self, method: str, *arguments: Any, timeout: float, setting: str) -> Any:
        """`setting` is the timeout's name."""
        self.start()
        return self._exchange((method, arguments), timeout, setting)

    def stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        self._group.kill()
        self._connection.close()
        return process.returncode

    def _exchange(self, message: Any, timeout: float, setting: str) -> Any:
        deadline, limit = time.monotonic() + timeout, self._config.scoring.max_memory_gib
        try:
            self._connection.send(message)
            while not self._connection.poll(_POLL_SECONDS):
                if time.monotonic() > deadline:
                    self.stop()
                    raise CallError(f"it timed out after {timeout:g} s ({setting})")
                if self._resident_gib() > limit:
                    self.stop()
                    raise CallError(f"it took over {limit:g} GiB of memory (scoring.max_memory_gib)")
            status, reply = self._connection.recv()
        except (EOFError, OSError):
            raise CallError(f"its process died, with exit status {self.stop()}") from None
        if status != "ok":
            raise (InputError if status == "misuse" else CallError)(scrubbed(reply, self._config))
        return reply

    def _resident_gib(self) -> float:
        pages = Path(f"/proc/{self._process.pid}/statm").read_text().split()[1] if self._process else 0
        return int(pages) * os.sysconf("SC_PAGE_SIZE") / 2**30
