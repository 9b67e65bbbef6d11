"""What the endpoint makes of a call's fields and of an agent's errors. The tests play the model's part."""

import contextlib
import itertools
import json
import shutil
import socket
from types import SimpleNamespace

import httpx
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from megatron_grpo import InputError
from megatron_grpo.data.tokenizer import load_tokenizer
from megatron_grpo.environments.agents import session as sessions
from megatron_grpo.environments.agents.endpoint import Endpoint
from megatron_grpo.environments.agents.protocol import ChatReply, Refusal, read_request
from tests.environments import playing
from tests.environments.playing import CALL, open_pool, template_with_tools, user, with_words
from tests.support import published
from tests.support.runs import USER_CODE, wait_until

AGENTS = USER_CODE / "user_agents.py"
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in "fg"]
QUESTION = user("Go.")


def call(name):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{}}}}\n</tool_call>'


@pytest.fixture(scope="module")
def play(tmp_path_factory):
    """Runs an agent that makes these calls, against a model that would write these texts."""
    folder = tmp_path_factory.mktemp("agent")
    theirs = published.save_tokenizer(folder, "qwen3")
    tokenizer = load_tokenizer(folder, {})
    files = (folder / f"answers-{number}.json" for number in itertools.count())
    notices = []

    def play(calls, texts, raises=False):
        notices.clear()
        pool._notices._shown.clear()  # A pool gives each notice once.
        file = next(files)
        row = {"prompt": QUESTION, "calls": calls, "file": str(file), "raises": raises}
        played = playing.play(pool, tokenizer, row, texts, max_turns=3)
        return SimpleNamespace(
            completion=played.completion,
            cause=played.failure,
            read=[theirs.decode(ids) for ids in played.contexts],
            written=[theirs.decode(ids) for ids in played.replies],
            answers=json.loads(file.read_text()),
            notices=list(notices),
            theirs=theirs,
        )

    with open_pool({"agent": f"{AGENTS}:relays"}, notices.append, rewards=["environment"]) as pool:
        yield play


def prompt_of(result, messages, **variables):
    return result.theirs.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **variables)


def called(answer):
    return [each["function"]["name"] for each in answer["message"].get("tool_calls", [])]


@pytest.mark.parametrize(
    ("stop", "written", "reply"),
    [
        ("\nObservation:", "Act: é\n\nObservation:", "Act: é\n"),
        (["Observation: 7", "", "tion"], "Act: é\n\nObservation", "Act: é\n\nObserva"),
        (["\n\n"], "Act: é\n\n", "Act: é"),
        (["é"], "Act: é", "Act: "),
        (["Act"], "Act", ""),
    ],
)
def test_a_reply_ends_before_a_stop_string_and_the_next_turn_reads_only_the_reply(stop, written, reply, play):
    result = play([{"stop": stop}, {}], ["Act: é\n\nObservation: 7", "Done."])
    assert (result.answers[0]["message"]["content"], result.answers[0]["finish_reason"]) == (reply, "stop")
    assert result.written == [written, "Done.<|im_end|>"]
    history = [*QUESTION, {"role": "assistant", "content": reply}, *user("Observation: 42")]
    assert result.read[1] == prompt_of(result, history)
    assert result.completion.messages[:2] == history[1:]


def test_a_call_before_a_stop_string_is_made(play):
    result = play([{"stop": "Observation:", "tools": TOOLS}, {"tools": TOOLS}], [call("f") + "Observation: 7", "Done."])
    assert called(result.answers[0]) == ["f"] and "Observation" not in result.read[1]


@pytest.mark.parametrize("fields", [{"max_tokens": 3}, {"max_completion_tokens": 3, "max_tokens": 5}])
def test_a_reply_ends_at_the_calls_token_limit(fields, play):
    result = play([fields, {"max_tokens": 6}], ["Three and more", "Done."])
    replies = [(answer["message"]["content"], answer["finish_reason"]) for answer in result.answers]
    assert replies == [("Thr", "length"), ("Done.", "stop")]
    history = [*QUESTION, {"role": "assistant", "content": "Thr"}, *user("Observation: 42")]
    assert result.read[1] == prompt_of(result, history)


@pytest.mark.parametrize(
    ("choice", "turns", "names"),
    [
        ("none", 1, []),
        ("auto", 1, ["f"]),
        ({"type": "function", "function": {"name": "g"}}, 3, ["g"]),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}, 2, []),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}, 3, ["g"]),
    ],
)
def test_the_model_is_sampled_until_its_reply_meets_the_tool_choice(choice, turns, names, play):
    result = play([{"tools": TOOLS, "tool_choice": choice}], [call("f"), "No.", call("f") + call("g")])
    assert called(result.answers[0]) == names
    assert result.read == [prompt_of(result, QUESTION, tools=TOOLS)] * turns


def test_a_model_that_never_makes_a_required_call_overruns(play):
    result = play([{"tools": TOOLS, "tool_choice": "required"}], ["No."] * 3, raises=True)
    assert result.answers[0]["code"] == "rollout_limit_reached" and result.completion.overran


def test_without_parallel_calls_the_second_is_neither_made_nor_read_again(play):
    result = play([{"tools": TOOLS, "parallel_tool_calls": False}] * 2, [call("f") + call("g"), "Done."])
    assert called(result.answers[0]) == ["f"] and call("f") in result.read[1] and call("g") not in result.read[1]


def test_a_calls_variables_reach_the_template_and_what_has_no_effect_is_said_once(play):
    fields = {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low", "temperature": 0}
    result = play([fields, fields, {"response_format": {"type": "json_object"}}], ["One.", "Two."])
    assert result.read[0] == prompt_of(result, QUESTION, enable_thinking=False) != prompt_of(result, QUESTION)
    names = ["temperature", "reasoning_effort", "response_format"]
    assert all(name in notice for name, notice in zip(names, result.notices, strict=True))


@pytest.mark.parametrize(
    ("calls", "overran"),
    [([{}], False), ([{"max_tokens": 2}], False), ([{}] * 4, True), ([{}, {"messages": user("x" * 5000)}], True)],
)
def test_an_agent_that_raises_has_failed_and_only_a_refusal_at_a_limit_excuses_it(calls, overran, play):
    result = play(calls, ["Text."] * 3, raises=True)
    assert (result.completion.failed, result.completion.overran) == (True, overran)
    assert "Traceback" in result.cause and "its own fault" in result.cause
    assert ["its own fault" in notice for notice in result.notices] == [True] * overran
    assert len(result.written) == min(3, sum("messages" not in fields for fields in calls))


def test_a_rollout_without_an_answer_names_the_refusal_and_has_one_token(play):
    result = play([{"response_format": {"type": "json_object"}}], ["Text that no agent would read."])
    assert result.completion.failed and not result.completion.overran
    assert "response_format is not supported" in result.cause and result.written == ["T"]


def test_wrong_calls_get_openais_errors_and_a_repeated_one_is_answered_once(tmp_path, tiny, monkeypatch):
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    with socket.socket() as proxy:
        # As clusters set it. This one takes no connections, so calls to the endpoint must pass it by.
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.delenv("no_proxy", raising=False)
        monkeypatch.delenv("NO_PROXY", raising=False)
        with open_pool({"agent": f"{AGENTS}:errs"}, rewards=["environment"]) as pool:
            row = {"prompt": user("20"), "folder": str(tmp_path)}
            played = playing.play(pool, load_tokenizer(tiny, {}), row, ["30", "31"], max_length=256)

    expected = {
        "key": (401, "invalid_api_key", "API key"),
        "path": (404, "unknown_url", "use /v1/chat/completions"),
        "json": (400, None, "cannot be read"),
        "empty": (400, None, "at least one message"),
        "n": (400, None, "$.n"),
        "image": (400, None, "image_url"),
        "tools": (400, None, "does not show the model its tools"),
        "size": (413, "request_too_large", "8 MiB"),
        "context": (400, "context_length_exceeded", "environment.max_length"),
    }
    (notes,) = tmp_path.iterdir()
    told = json.loads(notes.read_text())
    for name, (status, code, cause) in expected.items():
        error = told[name][1]["error"]
        assert (told[name][0], error["code"]) == (status, code) and cause in error["message"]
    assert told["curl"][1]["choices"] == told["repeated"][1]["choices"]
    assert told["url"].startswith("http://127.0.0.1:")
    # The call that was too long does not count as a truncation, since a later one was answered.
    assert (played.completion.extras["environment/turns"], played.finish_reason, played.failure) == (1, "stop", None)


@pytest.mark.slow
def test_an_agent_on_the_agents_sdk_gets_its_tool_calls_whether_or_not_the_template_shows_them(tmp_path, tiny):
    pytest.importorskip("agents")
    model = with_words(tiny, tmp_path / "model", [CALL % x for x in (20, 21, 22, 23)])
    hides_calls = template_with_tools(model)
    shows_calls = hides_calls.replace(
        " </s>", " {% for c in m.tool_calls %}{{ c.function.arguments.x }} {% endfor %}</s>"
    )
    texts = [f"30 {CALL % 20} {CALL % 21}", f"{CALL % 22} 31", CALL % 23]

    with open_pool({"agent": f"{USER_CODE / 'user_sdk_agent.py'}:solve"}, rewards=["environment"]) as pool:
        for template in (hides_calls, shows_calls):
            tokenizer = load_tokenizer(model, {"chat_template": template})
            played = playing.play(pool, tokenizer, {"prompt": user("20")}, texts, max_turns=3)

            later_turns = played.completion.turns[1:]
            assert [turn.follows for turn in later_turns] == ["history", "history"]
            assert [[token for token in turn.token_ids if token > 13] for turn in later_turns] == [[40, 42], [44]]
            assert (played.completion.environment_reward, played.failure) == (20 + 21 + 22 + 23, None)
            assert played.finish_reason == "length"  # Its fourth call was refused.


@pytest.mark.parametrize(
    ("name", "rewards", "message"),
    [
        ("needs_a_column", ["environment"], "missing a required argument: 'solution'"),
        ("troubled", ["math"], "add `environment` to rewards"),
    ],
)
def test_what_would_go_wrong_in_every_rollout_ends_the_run(name, rewards, message, tiny):
    row = {"prompt": QUESTION, "kind": "never calls", "folder": ""}
    with open_pool({"agent": f"{AGENTS}:{name}"}, rewards=rewards) as pool, pytest.raises(InputError, match=message):
        playing.play(pool, load_tokenizer(tiny, {}), row, [])


def request_with(fields):
    return read_request(json.dumps({"messages": QUESTION} | fields).encode())


def test_fields_that_ask_for_nothing_pass_without_a_word():
    fields = {"n": 1, "stream": False, "stop": [], "logprobs": False, "logit_bias": {}, "presence_penalty": 0.0}
    fields |= {"response_format": {"type": "text"}, "tool_choice": "auto", "seed": None, "store": True, "user": "me"}
    assert request_with(fields | {"modalities": ["text"], "max_tokens": None, "tools": []}).notices == []


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {}}}},
        {"logit_bias": {"5": 100}},
        {"logprobs": True},
        {"functions": [{"name": "f"}]},
        {"web_search_options": {}},
        {"guided_choice": ["a"]},
        {"max_tokens": 0},
        {"max_completion_tokens": "9"},
        {"stop": [1]},
        {"stop": "x" * 257},
        {"tool_choice": "required"},
        {"tool_choice": "sometimes", "tools": TOOLS},
        {"tool_choice": {"type": "function", "function": {"name": "h"}}, "tools": TOOLS},
        {"chat_template_kwargs": {"tokenize": True}},
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(fields):
    with pytest.raises(Refusal, match=next(iter(fields))):
        request_with(fields)


def test_no_field_of_openais_that_changes_a_reply_is_passed_over_in_silence():
    silent = set()
    for name in CompletionCreateParamsBase.__annotations__.keys() - {"messages"}:
        with contextlib.suppress(Refusal):
            request = request_with({name: "odd"})
            if request == request_with({}):
                silent.add(name)
    caching = {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prediction"}
    assert silent == caching | {"metadata", "safety_identifier", "service_tier", "store", "user"}


def test_the_wait_for_a_refusal_is_not_the_agents_time_but_endless_tries_are(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(sessions, "time", SimpleNamespace(monotonic=lambda: clock.now))
    session = sessions.Session(timeout=30)
    session.restart_clock()
    overdue = []
    for _ in range(6):
        session.add(sessions.PendingChatRequest(b"", request_with({})), repeated=False)
        clock.now += 100
        session.answer(Refusal("no"))
        session.next_event()
        overdue.append(session.overdue)
    assert overdue == [False] * 4 + [True] * 2


def test_a_call_that_any_client_gives_up_and_repeats_is_answered_once():
    session = sessions.Session(timeout=30)
    with contextlib.closing(Endpoint("127.0.0.1", {"key": session})) as endpoint:
        options = {"json": {"messages": QUESTION}, "headers": {"Authorization": "Bearer key"}, "trust_env": False}
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(f"{endpoint.url}/chat/completions", timeout=httpx.Timeout(30, read=0.5), **options)
        waiting = session.next_event().result(30)
        wait_until(lambda: waiting.abandoned, 30)
        session.answer(ChatReply("Once.", [], False, 1, 1))
        reply = httpx.post(f"{endpoint.url}/chat/completions", timeout=30, **options).json()
    assert reply["choices"][0]["message"]["content"] == "Once." and not session.next_event().done()
