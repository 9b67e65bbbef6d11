"""Digests of the user's functions, by which a resumed run sees that one was edited although no setting changed."""

import hashlib
import itertools
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from megatron_grpo.config import Config
from megatron_grpo.config.functions import named_functions
from megatron_grpo.config.python_inputs import Reward, Settings
from megatron_grpo.job.function_digest import FunctionDigest

# A larger file, such as a database, is known by its size and time.
_MOST_BYTES_READ = 2**26


@dataclass(frozen=True)
class UserCode:
    """What a checkpoint records of the user's code."""

    functions: dict[str, str] = field(default_factory=dict)
    """By its setting, a digest of each function with all of the user's code that it uses."""
    files: dict[str, str] = field(default_factory=dict)
    """By its path, a digest of each file that the code or the arguments of a reward or an environment name."""


def given_functions(config: Config, rewards: Mapping[str, Reward], source: Settings | None) -> dict[str, object]:
    """By their setting, the functions of `config` that came from Python: `rewards`, and those in its `source`."""
    given: dict[str, object] = {}
    if not config.generates:
        return given

    for index, entry in enumerate(config.rewards):
        if entry.name in rewards:
            reward = rewards[entry.name]  # A function, or a function and its weight
            given[f"rewards.{index}.function"] = reward if callable(reward) else reward[0]

    environment = source.get("environment") if isinstance(source, Mapping) else None
    if isinstance(environment, Mapping):
        for key in ("agent", "factory"):
            if callable(environment.get(key)):
                given[f"environment.{key}"] = environment[key]
        for index, tool in enumerate(environment.get("tools", ())):
            if callable(tool):
                given[f"environment.tools.{index}"] = tool
    return given


def read_user_code(config: Config, given: Mapping[str, object]) -> UserCode:
    """The digests of the functions that the settings name, and of those `given` from Python."""
    functions: dict[str, FunctionDigest] = {}
    for key, spec in named_functions(config).items():
        if key not in given:
            functions[key] = FunctionDigest()
            functions[key].sources.add_named(spec.rpartition(":")[0])
    for key, given_function in given.items():
        functions[key] = FunctionDigest(given_function)
    if config.generates:
        for index, server in enumerate(config.environment.mcp_servers):
            functions[f"environment.mcp_servers.{index}"] = _command_digest(server.command)

    # A reward's arguments may name files too, such as a rubric.
    named_files = FunctionDigest([reward.kwargs for reward in config.rewards]).sources.named_files
    for key, function in functions.items():
        if key.startswith(("rewards", "environment")):
            named_files |= function.sources.named_files

    return UserCode(
        functions={key: function.digest() for key, function in functions.items()},
        files={str(path): file_digest(path) for path in sorted(named_files)},
    )


def read_named_code_again(config: Config, earlier: UserCode, given: Collection[str]) -> UserCode:
    """For a restart, whose ranks import the user's files anew. The functions `given` from Python stay as pickled."""
    now = read_user_code(config, dict.fromkeys(given))
    pickled = {key: earlier.functions[key] for key in given}
    files = {path: file_digest(Path(path)) for path in earlier.files}
    return UserCode(now.functions | pickled, files | now.files)


def file_digest(path: Path) -> str:
    """A text that changes with the file's content. It begins with the size, which `has_only_grown` reads."""
    try:
        status = path.stat()
        if status.st_size > _MOST_BYTES_READ:
            return f"{status.st_size} bytes at {status.st_mtime_ns}"
        content = path.read_bytes()
        return f"{len(content)} bytes, {hashlib.sha256(content).hexdigest()}"
    except OSError:
        return "unreadable"


def has_only_grown(path: Path, digest: str) -> bool:
    """Whether a file has had something added to its end since it had that `file_digest`, as a log has."""
    try:
        old_size = int(digest.partition(" ")[0])
        if path.stat().st_size <= old_size:
            return False
        with path.open("rb") as file:
            if old_size > _MOST_BYTES_READ:  # Its digest says nothing of the content.
                return True
            return digest.endswith(hashlib.sha256(file.read(old_size)).hexdigest())
    except (OSError, ValueError):  # It is or was unreadable.
        return False


def _command_digest(command: Sequence[str]) -> FunctionDigest:
    """The Python code that an MCP server's command runs, as a file or after `-m`, and the other files that it names."""
    digest = FunctionDigest()
    digest.sources.note_strings(command[1:], Path.cwd())
    for previous, word in itertools.pairwise(["", *command]):
        if previous == "-m" or (word.endswith(".py") and os.path.isfile(word)):
            digest.sources.add_named(word)
    return digest
