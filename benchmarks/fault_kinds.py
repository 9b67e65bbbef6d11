"""The faults that faults.py strikes, each with what the run must say of it."""

import contextlib
import functools
import json
import os
import random
import signal
import threading
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import psutil

from megatron_grpo.config.locate import tracked_checkpoint
from megatron_grpo.runtime import activity
from megatron_grpo.runtime.faults import Fault
from megatron_grpo.runtime.heartbeat import RankFiles

OUT_OF_MEMORY = "out of memory"
OUTAGE_SECONDS = 10


@dataclass
class Strike:
    """What was done to a run, in the terms of its `faults.jsonl`."""

    kind: str
    words: str
    """What the message must hold."""
    rank: int | None = None
    phase: str | None = None
    time: float = field(default_factory=time.time)

    @property
    def ends_ranks(self) -> bool:
        return self.kind not in ("worker", "outage")

    def is_named_by(self, fault: Fault) -> bool:
        is_placed = self.rank in (None, fault.rank) and self.phase in (None, fault.phase)
        return fault.kind == self.kind and self.words in fault.message and is_placed


class Judge(ThreadingHTTPServer):
    """An OpenAI-compatible server on this machine, whose grade is a hash of the question."""

    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _JudgeRequest)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.down_until = 0.0
        self.stalls = False
        """While it is down, it gives no answer. Else it answers 503."""
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that was killed has closed its connection."""


class _JudgeRequest(BaseHTTPRequestHandler):
    server: Judge

    def do_POST(self) -> None:
        question = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        seconds_down = self.server.down_until - time.time()
        if seconds_down > 0 and self.server.stalls:
            time.sleep(seconds_down)
        if seconds_down > 0:
            self.send_error(503)
            return

        score = zlib.crc32(question["messages"][-1]["content"].encode()) % 11
        message = {"role": "assistant", "content": json.dumps({"reason": "a hash", "score": score})}
        reply = json.dumps({"choices": [{"index": 0, "finish_reason": "stop", "message": message}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_: Any) -> None:
        pass


@dataclass
class Target:
    """A run that is under way on this machine."""

    run: Path
    judge: Judge
    has_engine_rank: bool
    """Rank 0 trains, and rank 1 generates. Else both do both."""

    def saved_step(self) -> int:
        return int(tracked_checkpoint(self.run / "checkpoints") or 0)

    def process(self, rank: int) -> psutil.Process:
        """The rank's live process, which is known by the log that it writes."""
        log = str(self.run / "logs" / f"rank{rank}.log")

        def find() -> psutil.Process | None:
            for process in psutil.process_iter():
                with contextlib.suppress(psutil.Error, OSError):
                    is_rank = "megatron_grpo.training.rank" in process.cmdline()
                    if is_rank and os.readlink(f"/proc/{process.pid}/fd/1") == log:
                        return process
            return None

        return _wait_for(find)

    def engine_rank(self, rng: random.Random) -> int:
        return 1 if self.has_engine_rank else rng.randrange(2)


def _wait_for(find: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        found = find()
        if found:
            return found
        time.sleep(0.005)
    raise SystemExit("the run has nothing to strike: it has ended, or it hangs")


def _signal_rank(process: psutil.Process, rank: int, number: int) -> Strike:
    process.send_signal(number)
    if number == signal.SIGKILL:
        return Strike("killed", f"rank {rank} was killed by SIGKILL", rank)
    return Strike("stuck", f"rank {rank} is stuck", rank)


def strike_rank(number: int, target: Target, rng: random.Random) -> Strike:
    rank = 0 if target.has_engine_rank else rng.randrange(2)
    return _signal_rank(target.process(rank), rank, number)


def strike_engine(number: int, target: Target, rng: random.Random) -> Strike:
    """vLLM runs inside a rank's process. Where that rank also trains, this waits until it generates."""
    rank = target.engine_rank(rng)
    process = target.process(rank)
    if not target.has_engine_rank:
        files = RankFiles(Path(process.cmdline()[-3]), rank)

        def phase() -> str | None:
            beat = files.read_beat()
            return beat and beat.phase

        _wait_for(lambda: phase() != "generate")
        _wait_for(lambda: phase() == "generate")
        time.sleep(rng.uniform(0, 0.03))

    strike = _signal_rank(process, rank, number)
    strike.phase = None if target.has_engine_rank else "generate"
    return strike


def strike_worker(number: int, target: Target, rng: random.Random) -> Strike:
    rank = target.engine_rank(rng)
    children = target.process(rank).children
    (worker, *_) = _wait_for(lambda: [child for child in children() if "worker_main" in " ".join(child.cmdline())])
    worker.send_signal(number)
    fate = "was killed" if number == signal.SIGKILL else "stood still"
    return Strike("worker", f"pid {worker.pid} {fate}", rank)


def strike_judge(stalls: bool, target: Target, rng: random.Random) -> Strike:
    target.judge.stalls = stalls
    target.judge.down_until = time.time() + OUTAGE_SECONDS
    strike = Strike("outage", f"the judge at {target.judge.url} is down")
    time.sleep(OUTAGE_SECONDS)
    return strike


def strike_memory(target: Target, rng: random.Random) -> Strike:
    rank = 0 if target.has_engine_rank else rng.randrange(2)
    (target.run / f"hungry{rank}").touch()
    return Strike("out of memory", f"rank {rank} ran out of memory", rank, "train")


def loss_that_may_run_out_of_memory(logprobs: Any, old_logprobs: Any, advantages: Any, sequence: Any) -> Any:
    """The plain policy gradient. Once `strike_memory` has left its file, it asks torch for 64 TiB."""
    current = activity.current
    if current.output_dir is not None and (current.output_dir / f"hungry{current.rank}").exists():
        (current.output_dir / f"hungry{current.rank}").unlink()
        logprobs.new_empty(2**44)
    return -advantages * (logprobs - old_logprobs).exp()


KINDS: dict[str, Callable[[Target, random.Random], Strike]] = {
    "rank killed": functools.partial(strike_rank, signal.SIGKILL),
    "rank frozen": functools.partial(strike_rank, signal.SIGSTOP),
    "engine killed": functools.partial(strike_engine, signal.SIGKILL),
    "engine frozen": functools.partial(strike_engine, signal.SIGSTOP),
    "worker killed": functools.partial(strike_worker, signal.SIGKILL),
    "worker frozen": functools.partial(strike_worker, signal.SIGSTOP),
    "judge answers 503": functools.partial(strike_judge, False),
    "judge stalls": functools.partial(strike_judge, True),
    OUT_OF_MEMORY: strike_memory,
}
