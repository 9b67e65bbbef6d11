"""Score answers with scorers that run them as code. Each answer gets a fork, so that it cannot affect the next."""

import contextlib
import ctypes
import json
import os
import pickle
import select
import signal
import struct
import sys
from typing import Any, NoReturn

_SET_DUMPABLE, _SET_SECCOMP, _SECCOMP_FILTER, _SET_DEATH_SIGNAL = 4, 22, 2, 1  # Options of prctl
_MOST_REPLY_BYTES = 4096


def serve(rules: bytes) -> None:
    """Answer each pickled request with a line of JSON. `rules` is the filter of system calls for the forks."""
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "w")
    for descriptor in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    os.environ["MPLCONFIGDIR"] = "/tmp" if rules else __import__("tempfile").gettempdir()
    _prctl(_SET_DUMPABLE, 0)  # A fork cannot then write to this process's memory.
    datasets = {}
    while requests.peek(1):
        key, content, entry, timeout = pickle.load(requests)
        reply: Any = "ready"
        if timeout is None:
            datasets[key] = pickle.loads(content)
            with contextlib.suppress(Exception):  # What it imports on its first call is then there for all forks.
                datasets[key].score_answer(entry["answer"], entry)
        else:
            reply = _score_in_fork(datasets[key], content, entry, timeout, rules)
        print(json.dumps(reply), file=replies, flush=True)


def _score_in_fork(dataset: Any, answer: str, entry: dict[str, Any], timeout: float, rules: bytes) -> Any:
    word = os.urandom(16).hex().encode()  # An answer that writes a score to each open file does not know it.
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            _score(dataset, answer, entry, writer, word, rules)
        finally:
            os._exit(1)
    os.close(writer)
    try:
        if not select.select([reader], [], [], timeout)[0]:
            return "timeout"
        reply = os.read(reader, _MOST_REPLY_BYTES)
        return json.loads(reply.removeprefix(word)) if reply.startswith(word) else None
    except (ValueError, RecursionError):
        return None
    finally:
        os.close(reader)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _score(dataset: Any, answer: str, entry: dict[str, Any], writer: int, word: bytes, rules: bytes) -> NoReturn:
    os.closerange(3, writer)
    os.closerange(writer + 1, 64)
    os.dup2(1, 2)
    _prctl(_SET_DEATH_SIGNAL, signal.SIGKILL)
    if rules:
        buffer = ctypes.create_string_buffer(rules)
        program = ctypes.create_string_buffer(struct.pack("HP", len(rules) // 8, ctypes.addressof(buffer)))
        _prctl(_SET_SECCOMP, _SECCOMP_FILTER, ctypes.addressof(program))
    sys.set_int_max_str_digits(sys.int_info.default_max_str_digits)  # as where the library runs by itself
    reply: Any
    try:
        reply = float(dataset.score_answer(answer, entry))
    except Exception as error:
        reply = {"error": f"{type(error).__name__}: {error}"[:300]}
    os.write(writer, word + json.dumps(reply).encode())
    os._exit(0)


def _prctl(option: int, first: int, second: int = 0) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))):
        raise OSError(ctypes.get_errno(), "prctl failed")
