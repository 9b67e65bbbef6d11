"""Environments and agents outlive outages, lost processes and their own bad values."""

import math
import os
import signal
import threading

import pytest

from megatron_grpo.data.tokenizer import load_tokenizer
from megatron_grpo.data.tool_calls import ToolCall
from megatron_grpo.environments.hosting import as_reward
from megatron_grpo.environments.pool import StartAgainError
from megatron_grpo.runtime.faults import read_faults
from megatron_grpo.runtime.outages import Outages
from tests.environments.playing import open_pool, play, user
from tests.rewards.servers import sandbox_server
from tests.runtime.striking import SERVICES, orders  # noqa: F401
from tests.support.runs import wait_until

DIARY = {"factory": f"{SERVICES}:Diary"}
AGENT = {"agent": f"{SERVICES}:agent"}
FATES = [(signal.SIGKILL, "was killed (SIGKILL)"), (signal.SIGSTOP, "stood still (SIGSTOP)")]


def messages(folder):
    return [fault.message for fault in read_faults(folder)]


@pytest.mark.parametrize("value", [math.nan, -math.inf, 10**400, "1", [1], 1j], ids=lambda value: f"{value!r:.5}")
def test_what_is_no_finite_number_is_no_reward(value):
    with pytest.raises(ValueError, match="should return a finite number or None"):
        as_reward(value)


def test_a_bad_value_from_an_environment_fails_one_rollout(orders):  # noqa: F811
    with open_pool(DIARY, rewards=["environment"]) as pool:
        for key in ("nan", "number", "good"):
            pool.reset(key, {})
        pool.step("nan", "nan")
        assert "get_reward should return a finite number or None, not nan" in pool.finish("nan").result().error
        assert "step should return text, messages or None, not 7" in pool.step("number", "number").result().error
        assert pool.finish("good").result().reward == 0


@pytest.mark.slow
@pytest.mark.parametrize(("number", "fate"), FATES)
def test_an_environment_keeps_its_state_when_its_worker_is_struck(orders, number, fate):  # noqa: F811
    with open_pool(DIARY, rewards=["environment"]) as pool:
        pool.reset("a", {})
        pool.reset("dice", {"dice": True})
        assert pool.step("a", "1").result().content == "1"

        idle = (orders / "pid").read_text()
        os.kill(int(idle), number)
        assert pool.step("a", "2").result().content == "1 2"
        with pytest.raises(StartAgainError):
            pool.step("dice", "1").result()

        (orders / "step").write_text(str(int(number)))
        assert pool.step("a", "3").result().content == "1 2 3"
        assert pool.finish("a").result().reward == 3
    pids = (idle, (orders / "struck").read_text())
    assert messages(orders) == [f"the environment worker with pid {pid} {fate}" for pid in pids]


@pytest.mark.slow
def test_what_a_call_did_before_an_outage_is_undone(orders):  # noqa: F811
    outages = Outages()
    with open_pool(DIARY, outages=outages, rewards=["environment"]) as pool:
        pool.reset("a", {}).result()
        (orders / "step is down").touch()
        answer = pool.step("a", "1")
        wait_until(lambda: outages.has_news, 60)
        (orders / "step is down").unlink()
        assert answer.result().content == "1"


@pytest.mark.slow
def test_the_model_never_reads_that_the_sandbox_is_down(monkeypatch):
    outages = Outages()
    with sandbox_server() as server:
        monkeypatch.setenv("MEGATRON_GRPO_SANDBOX", f"http://127.0.0.1:{server.server_port}")
        pool_context = open_pool({"tools": ["megatron_grpo.rewards:python"]}, outages=outages)
    with pool_context as pool:
        answer = pool.use_tools("a", [ToolCall("python", {"code": "print(6 * 7)"})])
        wait_until(lambda: outages.has_news or answer.done(), 60)
        with sandbox_server(server.server_port):
            assert answer.result().results == [("42\n", False)]


@pytest.mark.slow
def test_an_agent_that_is_run_again_gets_its_old_answers(orders, tiny):  # noqa: F811
    tokenizer = load_tokenizer(tiny, {})
    outages = Outages()
    expected_faults = []
    with open_pool(AGENT, outages=outages, rewards=["environment"]) as pool:

        def rollout(**columns):
            played = play(pool, tokenizer, {"prompt": user("20"), **columns}, ["30 31", "32"])
            return played.contexts, played.completion.environment_reward, played.failure

        unbroken = rollout()
        assert unbroken[1:] == (1, None)
        for place in ("agent", "parent"):
            for number, fate in FATES:
                (orders / place).write_text(str(int(number)))
                assert rollout() == unbroken
                expected_faults.append(f"the agent worker with pid {(orders / 'struck').read_text()} {fate}")
        assert messages(orders) == expected_faults

        def end_outage():
            wait_until(lambda: outages.has_news, 60)
            (orders / "agent is down").unlink()

        (orders / "agent is down").touch()
        threading.Thread(target=end_outage).start()
        assert rollout() == unbroken
        assert not (orders / "agent is down").exists()

        (orders / "agent").write_text(str(int(signal.SIGKILL)))
        with pytest.raises(StartAgainError):
            rollout(dice=True)
        for value in (math.nan, "1"):
            assert f"should return a finite number or None, not {value!r}" in rollout(reward=value)[2]
