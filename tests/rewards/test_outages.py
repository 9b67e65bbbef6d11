"""An outage or a lost worker changes no reward. A completion that breaks its service or its worker fails alone."""

import asyncio
import contextlib
import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron_grpo import InputError, OutageError, Service
from megatron_grpo.rewards import code_reward, judge, judge_reward
from megatron_grpo.rewards.calling import ScoringRequest
from megatron_grpo.rewards.pool import RewardPool
from megatron_grpo.runtime.faults import read_faults
from megatron_grpo.runtime.outages import Outages
from megatron_grpo.runtime.service import RequestError
from tests.rewards.servers import grade, judge_server, judge_settings
from tests.runtime.striking import SERVICES, orders  # noqa: F401
from tests.support.runs import USER_CODE, free_port, make_config, wait_until

TEXTS = list("abcdefgh")
GRADES = [grade(text) / 10 for text in TEXTS]


@contextlib.contextmanager
def open_pool(rewards, **scoring):
    """A function that submits completions, and the pool's outages."""
    outages = Outages()
    config = make_config(rewards=rewards, scoring={"workers": 1} | scoring)
    with contextlib.closing(RewardPool(config.workers, {}, outages=outages)) as pool:
        yield lambda texts: pool.submit(ScoringRequest({"prompt": "Q"}, texts, [[1]] * len(texts), 0, 1)), outages


def rewards_of(future):
    return [next(iter(result.rewards.values())) for result in future.result(120)]


@pytest.fixture(scope="module")
def judged():
    with judge_server() as server:
        (reward,) = judge_settings(server.url, timeout=1)
        reward["function"] = f"{USER_CODE / 'user_judge.py'}:judge_reward"
        with open_pool([reward], timeout=1.5) as (submit, outages):
            yield server, submit, outages


@pytest.mark.slow
@pytest.mark.parametrize("fault", [503, 500, 408, "reset", "stall"])
def test_a_judge_that_is_down_gets_few_requests_and_changes_no_reward(judged, fault):
    """The stall also outlasts scoring.timeout."""
    server, submit, outages = judged
    server.seen.clear()
    server.fault = lambda said: fault
    scores = submit(TEXTS)
    wait_until(lambda: sum(said not in TEXTS for _, said in server.seen) >= 2 or scores.done(), 60)  # Two probes
    assert len(server.seen) <= 8 + 3
    (report,) = outages.take_news()
    assert server.url in report.service and not report.is_over

    server.fault = lambda said: None
    assert rewards_of(scores) == GRADES
    assert [report.is_over for report in outages.take_news()] == [True]


@pytest.mark.slow
def test_a_judge_is_left_alone_for_as_long_as_it_asks(judged):
    server, submit, outages = judged
    server.seen.clear()
    server.fault = lambda said: (429, {"Retry-After": "2"}) if len(server.seen) == 1 else None
    assert rewards_of(submit(["a"])) == GRADES[:1]
    assert server.seen[1][0] - server.seen[0][0] >= 2
    assert not outages.take_news()


@pytest.mark.slow
@pytest.mark.parametrize(("bad", "fault", "tries"), [("unreadable", None, 2), ("x", 500, 5), ("y", "stall", 3)])
def test_a_completion_that_breaks_the_judge_fails_alone_and_is_the_only_one_asked_again(judged, bad, fault, tries):
    server, submit, outages = judged
    server.seen.clear()
    server.fault = lambda said: fault if said == bad else None
    assert rewards_of(submit([bad, *TEXTS[1:]])) == [None, *GRADES[1:]]
    asked = Counter(said for _, said in server.seen)
    assert [asked[text] for text in (bad, *TEXTS[1:])] == [tries] + [1] * 7
    assert len(server.seen) <= 14 and not outages.take_news()


def test_a_request_that_takes_its_service_down_is_blamed_in_the_end():
    is_up = [True]

    def request(text):
        if text == "fatal":
            is_up[0] = False
        if not is_up[0]:
            raise ConnectionResetError

    service = Service("it", lambda: request("probe"), retries=1)
    for _ in range(4):
        with pytest.raises(OutageError):
            service.call(request, "fatal")
        is_up[0] = True
        time.sleep(0.25)  # as a rank would, before it tries again
        service.call(request, "harmless")
    with pytest.raises(RequestError, match="goes down whenever"):
        service.call(request, "fatal")


@pytest.mark.parametrize(
    ("status", "error"), [(401, InputError), (403, InputError), (404, InputError), (503, OutageError)]
)
def test_a_wrong_key_or_path_is_no_outage(status, error):
    with judge_server() as server:
        server.fault = lambda said: status
        with pytest.raises(error):
            asyncio.run(judge_reward(["Q"], ["a"], base_url=server.url, model="grader", rubric="Be fair."))
    judge._judge.cache_clear()  # A later server may get the same port.


def test_a_sandbox_server_that_is_gone_is_an_outage():
    with pytest.raises(OutageError, match=r"the sandbox server at .* no connection"):
        code_reward(completions=["```\nx = 1\n```"], tests=["assert x"], sandbox=f"http://127.0.0.1:{free_port()}")


@pytest.mark.slow
def test_a_refused_connection_in_a_users_function_is_an_outage(orders):  # noqa: F811
    port = free_port()
    rewards = [{"function": f"{SERVICES}:asks_a_server", "kwargs": {"url": f"http://127.0.0.1:{port}"}}]
    with open_pool(rewards) as (submit, outages):
        scores = submit(TEXTS)
        wait_until(lambda: outages.has_news, 60)
        with judge_server(port):
            assert rewards_of(scores) == [1] * 8


def test_an_outage_while_a_function_is_imported_refuses_a_new_run_and_holds_up_one_that_has_worked(orders):  # noqa: F811
    workers = make_config(rewards=[f"{SERVICES}:counts"]).workers
    (orders / "import is down").touch()
    with pytest.raises(InputError, match="the oracle is unavailable"):
        RewardPool(workers, {})

    outages = Outages()
    with ThreadPoolExecutor(1) as thread:
        pool = thread.submit(RewardPool, workers, {}, outages=outages, has_worked=True)
        wait_until(lambda: outages.has_news or pool.done(), 60)
        (orders / "import is down").unlink()
        pool.result().close()
    assert [(report.service, report.is_over) for report in outages.take_news()] == [("the oracle", True)]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "fate"), [(signal.SIGKILL, "was killed"), (signal.SIGSTOP, "stood still")])
def test_a_worker_that_is_struck_at_any_moment_changes_no_reward_and_is_named(orders, number, fate):  # noqa: F811
    pids = []
    (orders / "import").write_text(str(int(number)))
    with open_pool([f"{SERVICES}:counts"]) as (submit, _):
        pids.append((orders / "struck").read_text())

        (orders / "reward").write_text(str(int(number)))
        assert rewards_of(submit(["a"])) == [1]
        pids.append((orders / "struck").read_text())

        pids.append((orders / "calls").read_text().split()[-1])
        os.kill(int(pids[-1]), number)
        wait_until(lambda: len(read_faults(orders)) == 3, 60)  # Nobody calls it.
        assert rewards_of(submit(["a"])) == [1]

        pids.append((orders / "calls").read_text().split()[-1])
        os.kill(int(pids[-1]), number)
        assert rewards_of(submit(["more than a socket holds" * 10**5])) == [1]

    faults = read_faults(orders)
    assert {fault.kind for fault in faults} == {"worker"}
    assert [fault.message.partition(" (")[0] for fault in faults] == [
        f"the reward worker with pid {pid} {fate}" for pid in pids
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("text", "calls"), [("kills", 2), ("hangs", 1)])
def test_a_completion_that_always_costs_its_worker_fails_after_few_calls(orders, text, calls):  # noqa: F811
    with open_pool([f"{SERVICES}:counts"], timeout=1) as (submit, _):
        assert rewards_of(submit([text])) == [None]
    assert len((orders / "calls").read_text().split()) == calls
