"""How a rank tells the process that started it about a step, and hears what that process's callbacks ask for.

They talk over a Unix socket in the launcher's private folder, which no other user can reach. Each event has a
connection of its own. If either side dies, the kernel closes it, so the other does not wait for ever.
"""

import contextlib
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path

# As a C `timeval`. A rank that freezes in mid-message must not hold up the launcher that is to notice it.
_RECEIVE_TIMEOUT = struct.pack("ll", 30, 0)


@dataclass
class StepEvent:
    """What a callback gets after each step, and after an evaluation that is no part of one."""

    step: int
    max_steps: int
    metrics: dict[str, float]
    """As in `metrics.jsonl`, with those of the step's evaluation if it had one."""
    updates: list[dict[str, float]] = field(default_factory=list)
    """Each optimizer update's own metrics. Those of one that was skipped are empty."""
    saving: bool = False
    """A checkpoint of this step is due already."""
    _requests: set[str] = field(default_factory=set, repr=False)

    def stop(self) -> None:
        """End the run after this step as if it were the last: save, write the model, and return."""
        self._requests.add("stop")

    def save(self) -> None:
        """Write a checkpoint of this step."""
        self._requests.add("save")

    def evaluate(self) -> None:
        """Evaluate now, unless this step has been. A further event brings the result."""
        self._requests.add("evaluate")


Callback = Callable[[StepEvent], object]


class Callbacks:
    """The caller's callbacks, which run in its own process, where their variables live.

    They hear of each step once. A job that is started again repeats the steps since its last checkpoint, and gets the
    answers that those steps got the first time.
    """

    def __init__(self, functions: Sequence[Callback], stop_step: int | None = None) -> None:
        self.functions = functions
        self.error: Exception | None = None
        """What a callback raised. The run then stops, after a save if it writes checkpoints."""
        self.stop_step = stop_step
        """The step after which one of them has asked to stop."""
        self._answers: dict[tuple[int, bool], set[str]] = {}
        """By an event's step, and whether it was that step's own or an evaluation after it."""

    def answer(self, event: StepEvent) -> set[str]:
        """What they ask for. Once a callback has raised, none is called again."""
        if self.error is not None:
            return {"error"}
        key = (event.step, "loss" in event.metrics)
        if key in self._answers:
            return self._answers[key]

        try:
            for function in self.functions:
                function(event)
        except Exception as error:
            self.error = error
            return {"error"}

        self._answers[key] = event._requests
        if "stop" in event._requests:
            self.stop_step = event.step
        return event._requests


class CallbackServer:
    """The launcher's end of the socket."""

    def __init__(self, folder: Path, callbacks: Callbacks) -> None:
        self._callbacks = callbacks
        self._listener: socket.socket | None = None
        if callbacks.functions:
            self._listener = socket.socket(socket.AF_UNIX)
            with _socket_address(folder) as address:
                self._listener.bind(address)
            self._listener.listen()

    def answer(self, seconds: float) -> None:
        """Wait at most this long for an event, and answer it with what the callbacks ask for."""
        if self._listener is None:
            time.sleep(seconds)
            return
        if not wait([self._listener], seconds):
            return

        peer, _ = self._listener.accept()
        peer.setblocking(True)  # The caller's script may have set a default timeout for all sockets.
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _RECEIVE_TIMEOUT)
        # A rank that has died in mid-conversation needs no answer. The launcher learns of it by its exit status.
        with Connection(peer.detach()) as connection, contextlib.suppress(EOFError, OSError):
            event = connection.recv()
            connection.send(self._callbacks.answer(event))

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()


def tell_launcher(folder: Path, event: StepEvent) -> set[str]:
    """The rank's side. Returns the names of the event's methods that the callbacks called, or `error` if one raised."""
    with _socket_address(folder) as address, Client(address, "AF_UNIX") as connection:
        connection.send(event)
        return connection.recv()


@contextlib.contextmanager
def _socket_address(folder: Path) -> Iterator[str]:
    """A short path to the socket in `folder`. An address holds only 107 bytes, and TMPDIR alone may be longer."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/callbacks"
    finally:
        os.close(descriptor)
