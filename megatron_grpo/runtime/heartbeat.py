"""How a rank lets its launcher see it: a thread that writes the rank's state to a file, several times a second.

The rank judges nothing here. If it is stopped, or a call keeps Python's lock, the beats end, and the launcher sees that
too. A signal then still gets its stack.
"""

import contextlib
import faulthandler
import gc
import linecache
import os
import signal
import sys
import threading
import traceback
from collections import deque
from pathlib import Path
from types import FrameType

import msgspec

from megatron_grpo.runtime import activity, flight_recorder
from megatron_grpo.runtime.status import Ending

BEAT_SECONDS = 0.25
# Libraries and SLURM use the signals that have names.
STACK_SIGNAL = signal.SIGRTMIN + 7
_BEAT_BYTES = 2**14
_WAITING_SAMPLES = 12
_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
# A thread that is in one of these files, or just below, waits for other ranks.
_COMMUNICATION = (
    "/torch/distributed/distributed_c10d.py",
    "/torch/distributed/rendezvous.py",
    "/vllm/distributed/",
    "/megatron/core/pipeline_parallel/p2p_communication.py",
    f"{_PACKAGE}parallel/",
)


class Beat(msgspec.Struct):
    """A rank's state at one moment. Most fields are those of its `Activity`."""

    number: int = 0
    """Grows with each beat."""
    progress: int = 0
    """Grows unless the rank stands still."""
    step: int = 0
    steps: int = 0
    phase: str = activity.START_UP
    phase_start: float | None = None
    """By `time.monotonic`, which all processes of a node share."""
    usual_phase_seconds: float | None = None
    usual_step_seconds: float | None = None
    waiting: float = 0.0
    """The share of the last few seconds in which it waited for other ranks."""
    waits_now: bool = False
    place: str = ""
    """The line that its main thread runs, or from which it has called the standard library."""
    on_gpu: bool = False
    microbatch_tokens: int = 0
    ending: Ending | None = None
    last_words: str = ""
    collectives: list[str] | None = None
    """The unfinished ones, once the launcher has asked."""


class RankFiles:
    """The files through which a rank and its launcher talk, in the launcher's private folder."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.beat = folder / f"rank{rank}.beat"
        self.stack = folder / f"rank{rank}.stack"
        self.error = folder / f"rank{rank}.error"
        self.inquiry = folder / f"rank{rank}.inquiry"
        """Once this exists, the rank reads its flight recorder."""
        self._descriptor: int | None = None

    def create(self) -> None:
        """A beat overwrites its file in place, so a disk that fills up later cannot silence it."""
        self.beat.write_bytes(_padded(Beat()))

    def read_beat(self) -> Beat | None:
        """None if the file was caught in mid-write. It stays open, in case the temporary folder is swept."""
        if self._descriptor is None:
            self._descriptor = os.open(self.beat, os.O_RDONLY)
        try:
            return msgspec.json.decode(os.pread(self._descriptor, _BEAT_BYTES, 0), type=Beat)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


class Heartbeat:
    """The rank's side. Make it in the main thread, before anything that may hang."""

    def __init__(self, files: RankFiles) -> None:
        self._files = files
        self._descriptor = os.open(files.beat, os.O_WRONLY)
        self._stack_file = files.stack.open("w")
        faulthandler.register(STACK_SIGNAL, self._stack_file)

        self._main_thread = threading.get_ident()
        self._beat = Beat()
        self._position: object = None
        self._moves = 0
        self._waits: deque[bool] = deque(maxlen=_WAITING_SAMPLES)
        self._has_failed = False
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="heartbeat", daemon=True)
        self._thread.start()
        activity.current.on_new_phase = self.send

    def send(self) -> None:
        """Write the rank's step and phase as they are now."""
        current = activity.current
        with self._lock:
            beat = self._beat
            beat.number += 1
            beat.progress = current.advances + self._moves
            beat.step = current.step
            beat.steps = current.steps
            beat.phase = current.phase
            beat.phase_start = current.phase_start
            beat.usual_phase_seconds = current.usual_seconds(current.phase)
            beat.usual_step_seconds = current.usual_seconds(activity.STEP)
            beat.on_gpu = current.device == "cuda"
            beat.microbatch_tokens = current.microbatch_tokens
            beat.ending = current.ending
            beat.last_words = current.last_words[:1000]
            with contextlib.suppress(OSError):
                os.pwrite(self._descriptor, _padded(beat), 0)

    def stop(self) -> None:
        """End the thread, which must not be inside torch while the interpreter shuts down."""
        self._stopped.set()
        self._thread.join()
        self.send()

    def _run(self) -> None:
        while not self._stopped.wait(BEAT_SECONDS):
            try:
                self._look_at_threads()
                self.send()
                if self._beat.collectives is None and self._files.inquiry.exists():
                    self._read_flight_recorder()
                    self.send()
            except Exception:  # Without its beats, a healthy rank would be taken for a stuck one.
                if not self._has_failed:
                    traceback.print_exc()
                self._has_failed = True
                self.send()

    def _look_at_threads(self) -> None:
        """Note whether the rank has moved since the last beat, and whether it waits for others."""
        current = activity.current
        frames = _current_frames()
        del frames[threading.get_ident()]
        stack = [(frame.f_code, line) for frame, line in traceback.walk_stack(frames.get(self._main_thread))]
        waits = any(map(_waits_for_ranks, frames.values()))
        frames.clear()  # A frame keeps its tensors alive.
        if current.device == "cuda" and not waits:
            waits = flight_recorder.waits_in_nccl()

        code, line = next((each for each in stack if not _is_standard(each[0].co_filename)), stack[0])
        self._beat.place = f"{code.co_filename}:{line} in {code.co_name}"
        self._beat.waits_now = waits
        self._waits.append(waits)
        self._beat.waiting = sum(self._waits) / len(self._waits)

        # An endless loop in a library or in the user's code is no progress. At start-up, a long compilation is.
        if current.phase != activity.START_UP:
            stack = [(code, line) for code, line in stack if code.co_filename.startswith(_PACKAGE)]
        if stack != self._position:
            self._moves += 1
        self._position = stack

    def _read_flight_recorder(self) -> None:
        device = activity.current.device
        self._beat.collectives = flight_recorder.unfinished_collectives(device == "cuda")[:20] if device else []


def _current_frames() -> dict[int, FrameType]:
    """Each thread's innermost frame. Python 3.11 can deadlock if it collects garbage during that call."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def _is_standard(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) and "-packages/" not in path


def _waits_for_ranks(frame: FrameType) -> bool:
    """Whether the thread whose innermost frame this is waits in a collective on the host."""
    path = frame.f_code.co_filename
    is_trainers = path.startswith(_PACKAGE) or "/megatron/core/" in path
    if is_trainers and ".wait()" in linecache.getline(path, frame.f_lineno or 0):  # On a collective's handle
        return True

    if path.endswith("/torch/_ops.py") and frame.f_back is not None:  # vLLM's collectives on a CPU are operators.
        path = frame.f_back.f_code.co_filename
    return any(part in path for part in _COMMUNICATION)


def _padded(beat: Beat) -> bytes:
    return msgspec.json.encode(beat).ljust(_BEAT_BYTES)
