"""The reward `code`, and the tool `python`."""

import contextlib
import functools
import inspect
import json
import os
import re
import secrets
import subprocess
import textwrap
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from megatron_grpo.errors import InputError
from megatron_grpo.rewards.answers import after_reasoning
from megatron_grpo.rewards.programs import assertions
from megatron_grpo.rewards.programs.sandbox import BUBBLEWRAP, Sandbox, memory_file, require
from megatron_grpo.rewards.text import Text, readings

_FENCE = re.compile(r"^[ \t]*```([^`\n]*)$", re.MULTILINE)
_SERVER_MARGIN_SECONDS = 30


def code_reward(
    prompts: Any = None,
    completions: Sequence[Text] = (),
    completion_ids: Any = None,
    *,
    tests: Sequence[Any],
    sandbox: str = BUBBLEWRAP,
    timeout: float = 5.0,
    memory_mib: int = 1024,
    parallel: int = 4,
    completion_prefixes: Sequence[str] | None = None,
    **_: Any,
) -> list[float | None]:
    """1 if the last code block passes all of the row's `tests`: inputs with their outputs, or Python assertions."""
    require(sandbox)
    programs = [last_block(after_reasoning(turn)) for turn, *_others in readings(completions, completion_prefixes)]
    with ThreadPoolExecutor(parallel) as threads:
        score = functools.partial(_score, Sandbox(sandbox, timeout, memory_mib))
        return list(threads.map(score, programs, list(map(_read_tests, tests))))


def python(code: str) -> str:
    """Runs a Python program with the standard library, and returns what it prints. Nothing is kept between calls.

    Args:
        code: The whole program.
    """
    require(kind := os.environ.get("MEGATRON_GRPO_SANDBOX", BUBBLEWRAP))
    status, output, errors = _run(Sandbox(kind), code)
    return output + errors + "The program ran out of time." * (status is None)


def last_block(text: str) -> str | None:
    """The last closed block that is marked as Python, or not marked."""
    fences = list(_FENCE.finditer(text))
    pairs = zip(fences[::2], fences[1::2], strict=False)
    blocks = [text[a.end() : b.start()] for a, b in pairs if a[1].strip().lower() in ("", "python", "py", "python3")]
    return textwrap.dedent(blocks[-1]) if blocks else None


def _read_tests(tests: Any) -> str | list[dict[str, str]] | None:
    """A list may come as JSON text, as in a CSV cell, and may hold lines of assertions, as in MBPP."""
    if isinstance(tests, str) and tests.lstrip().startswith("["):
        with contextlib.suppress(ValueError):
            tests = json.loads(tests)
    if isinstance(tests, list) and all(isinstance(each, str) for each in tests):
        tests = "\n".join(tests)
    if tests is None or isinstance(tests, str):
        return tests if tests and tests.strip() else None
    keys, given = ("input", "output"), tests if isinstance(tests, list) else [None]
    if all(isinstance(each, dict) and isinstance(each.get(key), str | int | float) for each in given for key in keys):
        return [{key: str(each[key]) for key in keys} for each in tests]
    raise InputError(f"tests should be Python source, or a list of texts as input and output, not {tests!r:.80}")


def _score(sandbox: Sandbox, program: str | None, tests: str | list[dict[str, str]] | None) -> float | None:
    if tests is None or program is None:
        return None if tests is None else 0.0
    if isinstance(tests, str):
        compile(tests, "the row's tests", "exec")  # Their own fault is a failure, and no 0.
        return float(_passes_assertions(sandbox, program, tests))
    results = ((_run(sandbox, program, test["input"]), test["output"]) for test in tests)
    return float(all(status == 0 and _lines(output) == _lines(wanted) for (status, output, _), wanted in results))


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]


def _passes_assertions(sandbox: Sandbox, program: str, tests: str) -> bool:
    if sandbox.kind.startswith("http"):  # A server runs one program. Only one that reaches the end prints the word.
        word = secrets.token_hex(16)
        status, output, _ = _run(sandbox, f"{program}\n{tests}\nprint('\\n{word}')")
        return status == 0 and _lines(output)[-1:] == [word]
    shared, pipe = inspect.getsource(assertions), subprocess.PIPE
    with (
        memory_file() as verdict,
        sandbox.start(f"{shared}\nserve({program!r})", stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as served,
        sandbox.start(
            f"{shared}\ncheck({tests!r})", stdin=served.stdout, stdout=served.stdin, stderr=verdict
        ) as checking,
    ):
        with contextlib.suppress(subprocess.TimeoutExpired):
            checking.wait(sandbox.seconds)
        return checking.returncode == 0 and os.pread(verdict.fileno(), 64, 0).decode() == f"{assertions.PASSED}\n"


def _run(sandbox: Sandbox, program: str, given: str = "") -> tuple[int | None, str, str]:
    """As `Sandbox.run`, or through SandboxFusion's `run_code`."""
    if not sandbox.kind.startswith("http"):
        return sandbox.run(program, given)
    body = {"language": "python", "code": program, "stdin": given, "run_timeout": sandbox.seconds}
    url, content = sandbox.kind.rstrip("/").removesuffix("/run_code"), body | {"memory_limit_MB": sandbox.memory_mib}
    request = urllib.request.Request(
        f"{url}/run_code", json.dumps(content).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=sandbox.seconds + _SERVER_MARGIN_SECONDS) as response:
        reply = json.load(response)
    if reply["status"] == "SandboxError":
        raise RuntimeError(f"the sandbox server failed: {reply.get('message')!s:.300}")
    result = reply["run_result"]
    return (
        result["return_code"] if result["status"] == "Finished" else None,
        result["stdout"] or "",
        result["stderr"] or "",
    )
