"""Environments and tools in their workers: what they are given, and what their faults become."""

import re
import runpy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_grpo import InputError
from megatron_grpo.config.rollout import EnvironmentConfig
from megatron_grpo.data.tokenizer import load_tokenizer
from megatron_grpo.data.tool_calls import ToolCall, read_reply
from megatron_grpo.environments.tools.observations import within
from megatron_grpo.environments.tools.service import EnvironmentService
from tests.environments.playing import open_pool, play, user
from tests.support import published
from tests.support.runs import END, FUNCTIONS, ROOT, USER_CODE, wait_until

OWN = USER_CODE / "user_tools.py"
GAME = {"factory": f"{FUNCTIONS}:Game"}


@pytest.fixture(scope="module")
def game():
    with open_pool(GAME, rewards=["environment"]) as pool:
        yield pool


def test_an_environment_takes_its_columns_as_people_spell_them(game):
    assert game.reset("key", {"prompt": [], "KIND": "plain"}).result().content == " 77"


def test_a_rollout_whose_reset_fails_has_its_own_cause_and_one_token(game, tiny):
    played = play(game, load_tokenizer(tiny, {}), {"prompt": user("20")}, ["30 31"])
    assert (played.contexts, played.replies) == ([[1, 3, 20, END, 1, 4]], [[30]])
    assert played.completion.failed and "'kind'" in played.failure


def test_a_prompt_that_reset_makes_too_long_is_a_failure_and_no_truncation(game, tiny):
    played = play(game, load_tokenizer(tiny, {}), {"prompt": user("20"), "kind": "plain"}, ["30 31"], max_length=7)
    assert "with the text from reset, a prompt has 7 tokens" in played.failure
    assert (played.completion.failed, played.finish_reason, played.replies) == (True, "stop", [[30]])


def test_the_text_from_reset_is_added_to_content_in_parts(tmp_path):
    theirs = published.save_tokenizer(tmp_path, "qwen3")
    row = {"prompt": user([{"type": "text", "text": "Hi."}])}
    with open_pool({"factory": f"{FUNCTIONS}:Greeter"}) as pool:
        (context,) = play(pool, load_tokenizer(tmp_path, {}), row, ["Bye"]).contexts
    assert "user\nHi. Welcome.<|im_end|>" in theirs.decode(context)


def test_an_environments_reward_is_never_dropped_unnoticed():
    with pytest.raises(InputError, match="add `environment` to rewards"):
        open_pool(GAME)


@pytest.mark.slow
def test_a_tool_that_fails_or_hangs_becomes_an_observation_which_shows_no_key(monkeypatch, capfd):
    key = "made-up-key-2718"
    monkeypatch.setenv("SEARCH_KEY", key)
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    quotes = [ToolCall("quote", {"text": f"postgres refuses {key}", "fails": fails}) for fails in (True, False)]
    calls = [ToolCall("double", {"x": x}) for x in range(4)]
    calls += [ToolCall("other", {}), *read_reply("<tool_call>{").calls]
    with open_pool({"tools": [f"{FUNCTIONS}:double", f"{OWN}:quote"], "timeout": 0.5}) as pool:
        quoted_error, quoted_result = pool.use_tools("key", quotes).result().results
        results = pool.use_tools("key", calls).result().results

    assert [result.failed for result in results] == [True, True, True, False, True, True]
    causes = ["not zero", "timed out after 0.5 s", "environment.timeout", "6", "no tool named other", "JSON object"]
    assert all(cause in result.content for cause, result in zip(causes, results, strict=True))

    assert quoted_error == ("{'error': '<redacted> refuses <redacted>'}", True)
    assert quoted_result == ("postgres refuses <redacted>", False)
    wait_until(lambda: "refuses <redacted>" in capfd.readouterr().err, 30)


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second", "timeout"), [("exit", "hang", 0.5), ("eat", "exit", 60)])
def test_a_stuck_tool_spares_the_state_of_every_environment_on_its_worker(first, second, timeout):
    """The second fault strikes the standby that has taken over after the first."""
    environment = {"factory": f"{FUNCTIONS}:Tally", "timeout": timeout}
    with open_pool(environment, scoring={"max_memory_gib": 0.5}, rewards=["environment"]) as pool:

        def add(key, what):
            return pool.use_tools(key, [ToolCall("add", {"what": what})]).result().results[0]

        for key in "ab":
            pool.reset(key, {}).result()
            add(key, key)
        assert add("a", first).failed
        assert add("b", "2") == ("b 2", False)
        assert add("b", second).failed
        assert add("a", "\\ud83d") == ("a ?", False)
        assert [pool.finish(key).result().reward for key in "ab"] == [2, 2]


@pytest.mark.parametrize(("reuse", "rewards"), [(False, [1, 1]), (True, [1, 2])])
def test_a_rollout_gets_a_new_environment_unless_the_user_asks_for_reuse(reuse, rewards):
    service = EnvironmentService(EnvironmentConfig(factory=f"{OWN}:Forgetful", reuse_instances=reuse))
    given = []
    for key in "ab":
        service.reset(key, {})
        service.step(key, "a message")
        given.append(service.finish(key))
    assert given == rewards


def test_an_async_tool_behind_a_decorator_is_awaited_and_timed():
    service = EnvironmentService(EnvironmentConfig(tools=[f"{OWN}:wait"], timeout=0.2))
    assert service.use_tool("key", "wait", {"seconds": 0}) == ("done", False)
    assert service.use_tool("key", "wait", {"seconds": 600}) == ("{'error': 'it timed out after 0.2 s'}", True)


def test_two_tools_of_one_name_are_refused():
    with pytest.raises(InputError, match="two tools are named wait"):
        EnvironmentService(EnvironmentConfig(tools=[f"{OWN}:wait"] * 2)).describe()


def test_a_result_is_cut_to_the_users_limit():
    service = EnvironmentService(EnvironmentConfig(tools=[f"{OWN}:report"], max_observation_characters=1000))
    text = service.use_tool("key", "report", {}).content
    assert len(text) == 1000 and text.count("[... truncated ...]") == 1
    assert text.startswith("HEAD") and text.endswith("TAIL")


@given(st.integers(1, 100), st.integers(0, 120))
def test_a_cut_result_has_its_limits_length_a_mark_and_its_end(limit, length):
    result = "".join(chr(0x100 + number) for number in range(length))
    cut = within(result, limit)
    if length <= limit:
        assert cut == result
    else:
        head, tail = re.split(r"…|\n\[\.\.\. truncated \.\.\.\]\n", cut)
        assert len(cut) == limit and result.startswith(head) and result.endswith(tail) and len(tail) >= len(head)


def test_the_calculator_executes_nothing():
    calculator = runpy.run_path(ROOT / "examples" / "calculator" / "calculator.py")["calculator"]
    assert [calculator(text) for text in ("312 * 45", " -(1 + 2) / 4", "0.1 + 0.2")] == ["14040", "-0.75", "0.3"]
    for text in ("__import__('os').getpid()", "9 ** 9 ** 9", "(1)(2)", "...", "1" * 201):
        with pytest.raises(ValueError):
            calculator(text)
