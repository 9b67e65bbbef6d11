"""A verifiers environment as an agent, on the real library."""

import pytest

from megatron_grpo.data.tokenizer import load_tokenizer
from megatron_grpo.runtime.outages import Outages
from tests.environments.playing import open_pool, play, user
from tests.rewards.servers import judge_server
from tests.support.runs import ROOT, USER_CODE, live_settings, merged, read_lines, run_command, training_steps

JUDGED = """
from openai import AsyncOpenAI

async def judged(judge, prompt, completion, answer):
    return float("score" in await judge(prompt, completion, answer))

def load_judged():
    rubric = vf.JudgeRubric(judge_client=AsyncOpenAI(base_url=%r, api_key="none", max_retries=0))
    rubric.add_reward_func(judged)
    return vf.SingleTurnEnv(dataset=Dataset.from_list([{"question": "20", "answer": "7"}]), rubric=rubric)

agent = VerifiersEnvironment(load_judged, errors_score_zero=True).agent
"""


def write_game(tmp_path, further_source=""):
    library = ROOT / "build" / "sources" / "verifiers"
    if not library.is_dir():
        pytest.skip("verifiers is not there: run tools/fetch_sources.sh")
    file = tmp_path / "game.py"
    source = (USER_CODE / "user_verifiers.py").read_text()
    file.write_text(f"import sys; sys.path.append({str(library)!r})\n{source}{further_source}")
    return file


@pytest.mark.slow
def test_a_judge_that_is_down_in_a_rubric_is_never_scored(tmp_path, tiny):
    tokenizer = load_tokenizer(tiny, {})
    outages = Outages()
    with judge_server() as server:
        environment = {"agent": f"{write_game(tmp_path, JUDGED % server.url)}:agent", "timeout": 120}
        with open_pool(environment, outages=outages, rewards=["environment"]) as pool:
            row = {"prompt": user("20"), "answer": "7"}
            server.fault = lambda said: 503 if len(server.seen) == 1 else None
            played = play(pool, tokenizer, row, ["30"])
            assert (played.completion.environment_reward, played.failure, len(played.replies)) == (1, None, 1)
            assert len(server.seen) == 2 and "status 503" in outages.take_news()[0].problem

            server.fault = lambda said: 500
            assert "server may be down, as it answers with the status 500" in play(pool, tokenizer, row, ["30"]).failure


@pytest.mark.slow
def test_a_verifiers_environment_trains_through_the_endpoint(tmp_path, tiny):
    file = write_game(tmp_path)
    sections = {"data": {"path": f"{file}:rows", "shuffle": False}, "rewards": ["environment"]}
    sections |= {"environment": {"agent": f"{file}:agent", "max_turns": 3, "timeout": 120}}
    settings = live_settings(tmp_path, tiny, max_steps=1, scoring={"max_failure_rate": 1}, **sections)
    result = run_command(merged(settings, rollout={"num_generations": 2, "max_completion_length": 180}))
    assert result.returncode == 0, result
    groups = read_lines(tmp_path / "run" / "rollouts.jsonl")
    plain, endless, down, unscorable = groups
    assert all(group["prompt_ids"][:3] == [1, 5, 77] for group in groups)
    for group, solved, turns in ((plain, 1, 2), (endless, 0, 3)):
        assert any(len(each.get("turns", [])) + 1 == turns for each in group["completions"])
        for each in group["completions"]:
            said = " ".join(message["content"] for message in each["messages"] if message["role"] == "assistant")
            assert each["rewards"] == {"environment": 0.5 * len(said.split()) + solved}
    assert any(each.get("failed") for each in down["completions"])
    assert all(each["failed"] and each["rewards"] == {"environment": None} for each in unscorable["completions"])
    assert training_steps(tmp_path / "run")[0]["rollout/logprob_mismatch"] < 1e-3
