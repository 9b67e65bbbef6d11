"""Start a Python program under bubblewrap: no network, none of the user's files, and one process of bounded size."""

import contextlib
import functools
import json
import math
import os
import platform
import select
import shutil
import signal
import subprocess
import sys
import sysconfig
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from megatron_grpo.config.redaction import redacted
from megatron_grpo.errors import InputError, OutageError
from megatron_grpo.runtime.sandbox.seccomp import PROCESSORS, seccomp_filter
from megatron_grpo.runtime.service import Service

BUBBLEWRAP = "bubblewrap"
UNCONFINED = "none"
OUTPUT_BYTES = 2**22
START_SECONDS = 120
"""What an interpreter may take to start and import libraries, on a busy machine with a slow file system."""
_SERVER_MARGIN_SECONDS = 30
_WRONG_ADDRESS_OR_KEY = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
_MOST_OPEN_FILES = 64
_SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")
# One hash seed gives a set the same order in the tests' process and the program's, and in every run.
_VARIABLES = {"MALLOC_ARENA_MAX": "1", "PYTHONHASHSEED": "0", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
# Data sets hold answers with more digits than Python has converted by default since 3.11.
_PYTHON_OPTIONS = ("-s", "-S", "-P", "-B", "-X", "utf8", "-X", "int_max_str_digits=0")
# This runs first in the new interpreter. Its arguments are the descriptors of the program and of a pipe, five limits,
# and the import path. A byte on the pipe says that the sandbox works, whatever the program then does.
_START = """
import posix, resource, site, sys
site.setquit()
program, started, *limits = map(int, sys.argv[1:8])
for name, limit in zip(("AS", "CPU", "FSIZE", "NOFILE", "CORE"), limits):
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))

with open(program, encoding="utf-8") as file:
    source = file.read()

# The program finds things as if Python had been started on its file.
sys.path += sys.argv[8:]
sys.argv[:] = ["program.py"]
sys.setrecursionlimit(sys.getrecursionlimit() + 2)
main = type(sys)("__main__")
main.__file__ = "program.py"
sys.modules["__main__"] = main

posix.write(started, b"!")
posix.close(started)
exec(compile(source, "program.py", "exec"), vars(main))
"""


class SandboxError(InputError):
    """The sandbox is set up wrongly. That says nothing about the program, and must not reach the model."""


class Result(NamedTuple):
    """How a program ended, and what it wrote to standard output and standard error."""

    status: int | None
    """None if the program ran out of time."""
    output: str
    errors: str


@dataclass(frozen=True)
class Sandbox:
    """Where a program runs, and its limits. It holds no process: each `run` or `start` makes a new one."""

    kind: str = BUBBLEWRAP
    """`bubblewrap`, `none`, or the URL of a SandboxFusion server."""
    seconds: float = 5.0
    memory_mib: int = 1024
    packages: tuple[Path, ...] = ()
    """The files and folders of the installed packages that the program may import."""
    output_bytes: int = OUTPUT_BYTES
    may_fork: bool = False
    """Only for trusted code, which applies `seccomp_filter` itself before it runs any other."""
    is_trial: bool = False
    """It is started only to see whether it starts."""

    @property
    def is_server(self) -> bool:
        return self.kind.startswith(("http://", "https://"))

    def run(self, source: str, given: str = "") -> Result:
        """Run a program to its end, with `given` as its standard input."""
        if self.is_server:
            return _server(self.kind, self.seconds).call(self._run_on_server, source, given)

        content = given.encode(errors="replace")
        # The sandbox has no /proc, to which /dev/stdin leads, so a program that opens that name needs a copy there.
        named_input = content if "/dev/stdin" in source else None
        with memory_file(content) as stdin, memory_file() as output, memory_file() as errors:
            with self.start(source, named_input, stdin=stdin, stdout=output, stderr=errors) as process:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(self.seconds)
                status = process.returncode
            return Result(status, _text_of(output), _text_of(errors))

    @contextlib.contextmanager
    def start(self, source: str, named_input: bytes | None = None, **streams: Any) -> Iterator[subprocess.Popen[bytes]]:
        """Start a program, which is killed at the end of the scope. What it writes, its output included, is bounded.

        `named_input` is what it finds in /dev/stdin. `streams` go to `Popen`.
        """
        reader, writer = os.pipe()
        with open(reader, "rb", buffering=0) as started:
            try:
                process = self._spawn(source, named_input, writer, streams)
            except OSError as error:
                raise self._start_error(str(error)) from None
            finally:
                os.close(writer)

            with process:
                try:
                    has_started = is_readable(started, START_SECONDS) and started.read(1)
                    if not has_started:
                        raise self._start_error(_complaint(process, streams["stderr"]))
                    yield process
                finally:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)

    def _start_error(self, cause: str) -> Exception:
        """A machine may be short of processes or memory for a while. But no wait cures limits that allow no start."""
        if not self.is_trial and Sandbox(self.kind)._starts() and not self._starts():
            return SandboxError(f"the sandbox does not start with these limits and packages: {cause}")
        return OutageError("the sandbox", f"it does not start: {cause}")

    def _starts(self) -> bool:
        try:
            replace(self, is_trial=True).run("pass")
        except OutageError:
            return False
        return True

    def _spawn(
        self, source: str, named_input: bytes | None, started_pipe: int, streams: dict[str, Any]
    ) -> subprocess.Popen[bytes]:
        python = os.path.realpath(sys.executable)
        with contextlib.ExitStack() as files:
            passed_descriptors = [started_pipe]

            def pass_as_file(content: bytes) -> str:
                """Put the content in a file that the new process inherits, and return its descriptor."""
                descriptor = files.enter_context(memory_file(content)).fileno()
                passed_descriptors.append(descriptor)
                return str(descriptor)

            command = []
            if self.kind == BUBBLEWRAP:
                command = _bubblewrap_command(python, self.packages)
                if named_input is not None:
                    command += ["--ro-bind-data", pass_as_file(named_input), "/proc/self/fd/0"]
                if not self.may_fork:
                    command += ["--seccomp", pass_as_file(seccomp_filter())]
                command += ["--remount-ro", "/"]

            program_file = pass_as_file(source.encode(errors="replace"))
            import_path = dict.fromkeys(str(path.parent) for path in self.packages)
            command += [python, *_PYTHON_OPTIONS, "-c", _START]
            command += [program_file, str(started_pipe), *map(str, self._limits()), *import_path]
            return subprocess.Popen(command, env=_VARIABLES, pass_fds=passed_descriptors, process_group=0, **streams)

    def _limits(self) -> list[int]:
        """The resource limits, in the order in which `_START` reads them."""
        memory_bytes = self.memory_mib * 2**20
        cpu_seconds = -1 if math.isinf(self.seconds) else int(self.seconds) + 1
        core_dump_bytes = 0
        return [memory_bytes, cpu_seconds, self.output_bytes, _MOST_OPEN_FILES, core_dump_bytes]

    def _run_on_server(self, source: str, given: str) -> Result:
        """Run a program through SandboxFusion's `run_code`."""
        body = {
            "language": "python",
            "code": source,
            "stdin": given,
            "run_timeout": self.seconds,
            "memory_limit_MB": self.memory_mib,
        }
        url = self.kind.rstrip("/").removesuffix("/run_code") + "/run_code"
        request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        try:
            with urllib.request.urlopen(request, timeout=self.seconds + _SERVER_MARGIN_SECONDS) as response:
                reply = json.load(response)
        except urllib.error.HTTPError as error:
            error.close()
            if error.code in _WRONG_ADDRESS_OR_KEY:
                raise SandboxError(f"{_server_name(url)} answers with the status {error.code}: check its URL") from None
            raise

        if reply["status"] == "SandboxError":
            raise OutageError(_server_name(url), f"it has failed: {reply.get('message')!s:.300}")
        result = reply["run_result"]
        status = result["return_code"] if result["status"] == "Finished" else None
        return Result(status, result["stdout"] or "", result["stderr"] or "")


@functools.cache
def _server(url: str, seconds: float) -> Service:
    probe = functools.partial(Sandbox(url, seconds)._run_on_server, "pass", "")
    return Service(_server_name(url), probe, timeout=seconds + _SERVER_MARGIN_SECONDS)


def _server_name(url: str) -> str:
    return f"the sandbox server at {redacted(url)}"


def memory_file(content: bytes = b"") -> BinaryIO:
    """A file in memory with this content, open at its start. Unlike a pipe, it never makes its writer wait."""
    file = os.fdopen(os.memfd_create("program"), "w+b")
    file.write(content)
    file.seek(0)
    return file


def is_readable(pipe: Any, seconds: float) -> bool:
    """Wait until the pipe has data or is closed, and say whether that came in time."""
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


def _text_of(file: BinaryIO) -> str:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")


def _complaint(process: subprocess.Popen[bytes], errors: Any) -> str:
    """What a sandbox that did not start has written to its standard error, which is a pipe or a memory file."""
    if process.stderr is None:
        text = _text_of(errors)
    elif is_readable(process.stderr, 1):
        text = os.read(process.stderr.fileno(), 2**16).decode(errors="replace")
    else:
        text = ""
    return text.strip()[-300:] or "it gave no reason"


@functools.cache
def bubblewrap_obstacle() -> str | None:
    """Why a program cannot be confined on this machine, or None if it can."""
    if not shutil.which("bwrap"):
        return "bubblewrap is not installed"
    if platform.machine() not in PROCESSORS:
        return f"there is no filter of system calls for {platform.machine()}"

    try:
        status, output, errors = Sandbox(seconds=60, is_trial=True).run("print(6 * 7)")
    except OutageError as error:
        return f"bubblewrap cannot run here ({error})"
    if status != 0 or output != "42\n":
        return f"bubblewrap cannot run here ({errors.strip()[-300:]})"
    return None


def require(kind: str, setting: str = "the reward's `sandbox`", suggest_server: bool = True) -> None:
    """Raise a `SandboxError` unless programs can run in this kind of sandbox, which `setting` has chosen."""
    if kind not in (BUBBLEWRAP, UNCONFINED) and not Sandbox(str(kind)).is_server:
        raise SandboxError(f"{setting} is {kind!r}: it must be bubblewrap, none, or a server's URL")
    if kind != BUBBLEWRAP:
        return

    obstacle = bubblewrap_obstacle()
    if obstacle:
        server = "name a SandboxFusion server's URL, or " if suggest_server else ""
        raise SandboxError(
            f"programs cannot be confined: {obstacle}. Install it and allow user namespaces. Or, in {setting}, "
            f"{server}choose none, which runs the model's code as you"
        )


def require_at_start(kind: str, setting: str = "the reward's `sandbox`") -> None:
    """`require`, for a worker that is loading. If an earlier one has loaded, a failure of bubblewrap is an outage."""
    try:
        require(kind, setting)
    except SandboxError as error:
        if kind == BUBBLEWRAP:
            raise OutageError("the sandbox", str(error)) from None
        raise


def _bubblewrap_command(python: str, packages: tuple[Path, ...]) -> list[str]:
    """The command for a sandbox that has only Python, the system's libraries, `packages` and a small /tmp."""
    command = [shutil.which("bwrap") or "bwrap"]
    command += ["--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--new-session"]
    command += ["--dev", "/dev", "--remount-ro", "/dev"]
    command += ["--size", str(4 * OUTPUT_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"]

    python_libraries = [str(Path(sys.base_prefix, folder)) for folder in (sys.platlibdir, "lib")]
    for path in (*_SYSTEM_LIBRARIES, python, *python_libraries):
        command += ["--ro-bind-try", path, path]

    # Without a virtual environment, as with conda, all installed packages lie within the standard library's folder.
    standard_library = sysconfig.get_path("stdlib", vars={"installed_base": sys.base_prefix})
    site_packages = Path(standard_library, "site-packages")
    must_hide = site_packages.is_dir() and not site_packages.is_symlink()
    if must_hide:
        command += ["--tmpfs", str(site_packages)]
    for package in packages:
        command += ["--ro-bind-try", str(package), str(package)]
    if must_hide:
        command += ["--remount-ro", str(site_packages)]
    return command
