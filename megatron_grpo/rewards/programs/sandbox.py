"""Start a Python program under bubblewrap: no network, none of the user's files, and one process of bounded size."""

import contextlib
import functools
import os
import platform
import shutil
import signal
import struct
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_grpo.errors import InputError

BUBBLEWRAP, UNCONFINED = "bubblewrap", "none"
OUTPUT_BYTES = 2**22
_SYSTEM = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")
# Each processor's number in the kernel's audit.h, its clone, and its other calls that make a process or hold memory
# outside the address space: fork, vfork, memfd_create, shmget, msgget and io_uring_setup.
_CALLS = {"x86_64": (0xC000003E, 56, (57, 58, 319, 29, 68, 425)), "aarch64": (0xC00000B7, 220, (279, 194, 186, 425))}
_CLONE3, _CLONE_THREAD, _X32 = 435, 0x10000, 0x40000000
# This runs first in the new interpreter. Its arguments are the limits, and the descriptor that holds the program.
_START = """
import resource, sys
for name, limit in zip(("AS", "CPU", "FSIZE", "NOFILE", "CORE"), map(int, sys.argv[1:])):
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
with open(int(sys.argv[6]), encoding="utf-8") as file:
    source = file.read()
del sys.argv[1:]
exec(compile(source, "program.py", "exec"), {"__name__": "__main__"})
"""


@dataclass(frozen=True)
class Sandbox:
    kind: str = BUBBLEWRAP
    seconds: float = 5.0
    memory_mib: int = 1024

    @contextlib.contextmanager
    def start(self, source: str, **streams: Any) -> Iterator[subprocess.Popen[bytes]]:
        """The process is killed at the end of the scope. Files that it writes, its output included, are bounded."""
        with memory_file(source.encode(errors="replace")) as program, memory_file(_seccomp_filter()) as rules:
            limits = self.memory_mib * 2**20, int(self.seconds) + 1, OUTPUT_BYTES, 64, 0, program.fileno()
            python = os.path.realpath(sys.executable)
            command = [
                python,
                "-I",
                "-S",
                "-X",
                "utf8",
                "-c",
                "import site; site.setquit()" + _START,
                *map(str, limits),
            ]
            if self.kind == BUBBLEWRAP:
                command = [*_confinement(python), "--seccomp", str(rules.fileno()), *command]
            passed = [program.fileno(), rules.fileno()]
            process = subprocess.Popen(
                command, env={"MALLOC_ARENA_MAX": "1"}, pass_fds=passed, process_group=0, **streams
            )
        with process:
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def run(self, source: str, given: str = "") -> tuple[int | None, str, str]:
        """The exit status, or None after too long, and what the program wrote to its two outputs."""
        with memory_file(given.encode(errors="replace")) as stdin, memory_file() as out, memory_file() as errors:
            with self.start(source, stdin=stdin, stdout=out, stderr=errors) as process:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(self.seconds)
                status = process.returncode
            first, second = (
                os.pread(each.fileno(), OUTPUT_BYTES, 0).decode(errors="replace") for each in (out, errors)
            )
        return status, first, second


def memory_file(content: bytes = b"") -> Any:
    file = os.fdopen(os.memfd_create("program"), "w+b")
    file.write(content)
    file.seek(0)
    return file


@functools.cache
def bubblewrap_obstacle() -> str | None:
    """Why a program cannot be confined on this machine."""
    if not shutil.which("bwrap"):
        return "bubblewrap is not installed"
    if platform.machine() not in _CALLS:
        return f"there is no filter of system calls for {platform.machine()}"
    status, output, errors = Sandbox(seconds=60).run("print(6 * 7)")
    return None if (status, output) == (0, "42\n") else f"bubblewrap cannot run here ({errors.strip()[-300:]})"


def require(kind: str) -> None:
    if kind == BUBBLEWRAP and (obstacle := bubblewrap_obstacle()):
        ways = "name a SandboxFusion server's URL as the sandbox, or choose none, which runs the model's code as you"
        raise InputError(f"programs cannot be confined: {obstacle}. Install it and allow user namespaces, {ways}")
    if kind not in (BUBBLEWRAP, UNCONFINED) and not kind.startswith(("http://", "https://")):
        raise InputError(f"the sandbox is {kind!r}: it must be bubblewrap, none, or a server's URL")


def _confinement(python: str) -> list[str]:
    """Only the interpreter, its standard library and the system's libraries are there, and a small /tmp."""
    command = [
        shutil.which("bwrap") or "bwrap",
        "--unshare-all",
        "--cap-drop",
        "ALL",
        "--die-with-parent",
        "--new-session",
    ]
    for path in (*_SYSTEM, python, str(Path(sys.base_prefix, sys.platlibdir)), str(Path(sys.base_prefix, "lib"))):
        command += ["--ro-bind-try", path, path]
    command += ["--dev", "/dev", "--remount-ro", "/dev", "--size", str(4 * OUTPUT_BYTES), "--tmpfs", "/tmp"]
    return [*command, "--remount-ro", "/", "--chdir", "/tmp"]


def _seccomp_filter() -> bytes:
    """Threads are allowed, and new processes are not. A limit on their number would not hold for root."""
    if platform.machine() not in _CALLS:
        return b""
    processor, clone, others = _CALLS[platform.machine()]
    load, equal, at_least, has_bits = 0x20, 0x15, 0x35, 0x45  # Classic BPF
    allow, refuse, unknown = ((0x06, 0, 0, result) for result in (0x7FFF0000, 0x50001, 0x50026))  # EPERM and ENOSYS
    rules = [(load, 0, 0, 4), (equal, 1, 0, processor), refuse, (load, 0, 0, 0), (at_least, 0, 1, _X32), refuse]
    rules += [(equal, 0, 1, _CLONE3), unknown]  # Its flags cannot be read. The C library then takes clone.
    rules += [rule for call in others for rule in ((equal, 0, 1, call), refuse)]
    rules += [(equal, 1, 0, clone), allow, (load, 0, 0, 16), (has_bits, 1, 0, _CLONE_THREAD), refuse, allow]
    return b"".join(struct.pack("HBBI", *rule) for rule in rules)
