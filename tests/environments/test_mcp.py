"""Tools from MCP servers. No rollout sees what another has done to one, and none outlives its worker."""

import contextlib
import os
import signal
import socket
import subprocess
import sys

import pytest

from megatron_grpo import InputError, OutageError
from megatron_grpo.data.tool_calls import ToolCall
from megatron_grpo.environments.pool import StartAgainError
from megatron_grpo.environments.tools.service import EnvironmentService
from megatron_grpo.runtime.outages import Outages
from tests.environments.playing import CALL, FIRST_WORD, open_pool, template_with_tools, with_words
from tests.support.runs import (
    FUNCTIONS,
    USER_CODE,
    VOCAB,
    is_running,
    live_settings,
    make_config,
    read_lines,
    run_command,
    training_steps,
    wait_until,
)

pytest.importorskip("mcp")
pytestmark = pytest.mark.slow  # A server takes a second to start.
SERVER = [sys.executable, str(USER_CODE / "user_mcp_server.py")]


@contextlib.contextmanager
def served(port=0):
    """The settings for a server that wants the key `open-sesame`, and its port."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        port = listener.getsockname()[1]
        process = subprocess.Popen([*SERVER, str(listener.fileno())], pass_fds=[listener.fileno()])
    try:
        yield {"url": f"http://127.0.0.1:{port}/mcp", "key_variable": "SESAME"}, port
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def http_server():
    with served() as server:
        yield server


def ask(pool, key, name, **arguments):
    return pool.use_tools(key, [ToolCall(name, arguments)]).result()


def notes(pool, keys):
    """Each of these rollouts notes its key in turn."""
    return [ask(pool, key, "note", word=key).results[0].content for key in keys]


def server_pid(pool, key):
    return int(ask(pool, key, "act").results[0].content)


def test_a_live_model_calls_an_mcp_servers_tool(tmp_path, tiny):
    model = with_words(tiny, tmp_path / "model", [CALL % (i - 150) for i in range(FIRST_WORD, VOCAB)])
    environment = {"mcp_servers": [{"command": SERVER, "tools": ["double"], "shared": True}], "workers": 1}
    settings = live_settings(
        tmp_path,
        model,
        max_steps=1,
        environment=environment,
        data={"chat_template": template_with_tools(model)},
        rollout={"max_completion_length": 60, "prompts_per_step": 2},
    )
    result = run_command(settings)
    assert result.returncode == 0, result

    calls = []
    for group in read_lines(tmp_path / "run" / "rollouts.jsonl"):
        for completion in group["completions"]:
            turns = completion.get("turns", [])
            last_start = turns[-1]["start"] if turns else 0
            made = [i for i in completion["token_ids"][:last_start] if i >= FIRST_WORD]
            assert [i for turn in turns for i in turn["token_ids"] if i > 13] == [2 * (i - 150) for i in made]
            calls += made
    assert calls and training_steps(tmp_path / "run")[0]["rollout/logprob_mismatch"] < 1e-3


def test_each_rollout_has_its_own_process_which_ends_with_it():
    with open_pool({"mcp_servers": [{"command": SERVER}]}) as pool:
        assert notes(pool, "abab") == ["a", "b", "a a", "b b"]
        first = server_pid(pool, "a")
        second = server_pid(pool, "b")
        pool.finish("a").result()
        wait_until(lambda: not is_running(first), 30)
        assert notes(pool, "b") == ["b b b"]
        pool.discard("b")
        wait_until(lambda: not is_running(second), 30)


def test_a_server_is_shared_on_request():
    with open_pool({"mcp_servers": [{"command": SERVER, "shared": True}]}) as pool:
        assert notes(pool, "a") == ["a"]
        pool.finish("a").result()
        assert notes(pool, "b") == ["a b"]


def test_a_server_that_fails_is_restarted_and_none_outlives_its_worker(monkeypatch):
    monkeypatch.setenv("GIVEN", "yes")
    monkeypatch.setenv("WITHHELD", "no")
    servers = [{"command": SERVER, "variables": ["GIVEN"]}]
    environment = {"mcp_servers": servers, "factory": f"{USER_CODE / 'user_tools.py'}:Fatal", "timeout": 2}
    with open_pool(environment) as pool:

        def use(name, **arguments):
            return ask(pool, "key", name, **arguments).results[0]

        double, act, *_ = (schema["function"] for schema in pool.schemas)
        assert (double["description"], double["parameters"]["required"]) == ("Doubles a number.", ["x"])
        assert act["description"] == ""
        pool.reset("key", {}).result()
        first = server_pid(pool, "key")
        assert [use("act", what=name).content for name in ("GIVEN", "WITHHELD")] == ["yes", "unset"]

        # A tool's error leaves its server running.
        assert "not zero" in use("double", x=0).content
        assert use("double", y=1).failed
        assert use("double", x=4) == ("8", False)
        assert server_pid(pool, "key") == first

        # A server that hangs or exits is replaced.
        told = use("act", what="hang").content
        assert "timed out after 2 s" in told and "without what earlier calls did" in told
        wait_until(lambda: not is_running(first), 20)
        assert server_pid(pool, "key") != first
        assert use("act", what="exit").failed

        # A session does not survive the death of its worker, and a new process has another id to tell.
        before_the_worker_died = server_pid(pool, "key")
        pool.reset("other", {}).result()
        assert "its process died" in pool.step("other", "Any text.").result().error
        with pytest.raises(StartAgainError):
            ask(pool, "key", "act")
        pool.reset("key", {}).result()
        last = server_pid(pool, "key")
        wait_until(lambda: not is_running(before_the_worker_died), 20)
        os.kill(last, signal.SIGSTOP)  # So that it cannot end of its own accord.
    wait_until(lambda: not is_running(last), 20)


def test_each_rollout_has_its_own_session_at_a_url_and_gets_it_back_after_an_outage(monkeypatch):
    monkeypatch.setenv("SESAME", "open-sesame")
    outages = Outages()
    with contextlib.ExitStack() as stack:
        with served() as (settings, port):
            pool = stack.enter_context(open_pool({"mcp_servers": [settings]}, outages=outages))
            assert notes(pool, "abab") == ["a", "b", "a a", "b b"]

        answer = pool.use_tools("a", [ToolCall("note", {"word": "c"})])
        wait_until(lambda: outages.has_news or answer.done(), 60)
        assert [report.service for report in outages.take_news()] == [f"the MCP server {settings['url']}"]
        with served(port):
            assert answer.result(120).results == [("a a c", False)]
            assert notes(pool, "b") == ["b b b"]


def test_a_server_at_a_url_gets_its_key_and_faults_are_named(http_server, monkeypatch):
    def describe(server, **more):
        service = EnvironmentService(make_config(environment={"mcp_servers": [server], **more}).environment)
        service.describe()
        return service

    server, _ = http_server
    with pytest.raises(InputError, match="variable SESAME, which is not set"):
        describe(server)
    monkeypatch.setenv("SESAME", "open-sesame")
    assert describe(server).use_tool("key", "double", {"x": 21}) == ("42", False)
    with pytest.raises(InputError, match="two tools are named double"):
        describe(server, tools=[f"{FUNCTIONS}:double"])

    faults = {
        "has no tool triple, only double, act, show, note": server | {"tools": ["triple"]},
        "cannot connect to the MCP server http": {"url": server["url"]},
        "there is no program": {"command": ["no-such-program"]},
        "either command or url": {},
    }
    for message, fault in faults.items():
        with pytest.raises(InputError, match=message):
            describe(fault)
    with pytest.raises(OutageError, match="start_timeout"):
        describe({"command": ["sleep", "60"], "start_timeout": 0.1})
    with pytest.raises(InputError, match="cannot connect to the MCP server true"):
        open_pool({"mcp_servers": [{"command": ["true"]}]})
