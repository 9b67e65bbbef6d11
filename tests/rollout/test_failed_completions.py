"""A completion that fails counts as wrong, and a run without rewards stops and says why."""

import contextlib
import statistics
import traceback

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_grpo import GRPOError
from megatron_grpo.config import load_config
from megatron_grpo.job.prepare import prepare_job
from megatron_grpo.objective.advantages import completion_advantages, step_advantages
from megatron_grpo.objective.dpo import DPO
from megatron_grpo.records import Group
from megatron_grpo.rewards.calling import ScoringRequest
from megatron_grpo.rewards.pool import RewardPool
from megatron_grpo.rollout.files import RolloutFile
from megatron_grpo.rollout.sources.eval_metrics import evaluation_metrics
from megatron_grpo.rollout.sources.failures import FailureWatch
from megatron_grpo.rollout.sources.metrics import RolloutMetrics
from megatron_grpo.rollout.sources.values import ValueEstimator, _GroupStates
from megatron_grpo.runtime.causes import by_kind
from megatron_grpo.sampling.controller import Outcome
from megatron_grpo.sampling.exhaustion import ExhaustionCheck
from megatron_grpo.sampling.messages import Verdict
from megatron_grpo.serialization import encode_state
from megatron_grpo.state import SavedState, record_file
from tests.support.runs import (
    FUNCTIONS,
    ints,
    live_settings,
    make_completion,
    make_config,
    merged,
    read_lines,
    run_command,
    training_steps,
    write_lines,
)

FAILED, OVERRAN = "failed", "overran"


def completion(result, names=("r",), length=1):
    """`result` is a reward, a dict of them, FAILED or OVERRAN."""
    failed = result in (FAILED, OVERRAN)
    rewards = result if isinstance(result, dict) else dict.fromkeys(names, None if failed else result)
    made = make_completion([5] * length, rewards=rewards)
    made.failed = failed
    made.overran = result == OVERRAN
    return made


def group(*results, names=("r",)):
    return Group(1, ints([1]), [completion(result, names) for result in results])


def advantages(groups, config):
    summaries = [each.summary() for each in groups]
    longest = config.rollout.max_completion_length
    return completion_advantages(summaries, config.advantage, config.reward_weights, longest)


def resumed(part, fresh, folder, **changes):
    """`fresh`, with the state of `part` as a checkpoint holds it."""
    (folder / "state").mkdir(exist_ok=True)
    for name, record in part.state_dict().items():
        record_file(folder, name).write_bytes(encode_state(record))
    fresh.load_state_dict(SavedState(folder, 1, changes))
    return fresh


ESTIMATORS = [
    *({"estimator": name} for name in ("mean", "median", "leave_one_out", "gae")),
    *({"scale_rewards": name} for name in ("none", "batch")),
    {"multi_objective_aggregation": "normalize_then_sum"},
    {"multi_objective_aggregation": "normalize_then_sum", "estimator": "median"},
]


@pytest.mark.parametrize("advantage", ESTIMATORS, ids=str)
def test_a_failure_is_trained_on_as_if_it_had_its_groups_lowest_reward(advantage):
    config = make_config(advantage=advantage)
    failing = [group(1, 0, FAILED, None), group(-3, OVERRAN, -1, FAILED), group(FAILED, FAILED, None)]
    by_hand = [group(1, 0, 0, None), group(-3, -3, -1, -3), group(None, None, None)]
    assert np.concatenate(advantages(failing, config)) == pytest.approx(np.concatenate(advantages(by_hand, config)))


SHAPED = {
    str(advantage): make_config(
        rewards=[{"name": "a"}, {"name": "penalty", "weight": -0.5}],
        rollout={"max_completion_length": 8},
        advantage=advantage | {"overlong_buffer_length": 6, "truncation_penalty": 0.3},
    )
    for advantage in (*ESTIMATORS, {"function": f"{FUNCTIONS}:rank_advantage"})
}
REWARDS = st.fixed_dictionaries({"a": st.integers(-2, 2), "penalty": st.none() | st.integers(-2, 2)})


@settings(max_examples=150, derandomize=True)
@given(st.lists(st.tuples(st.just(FAILED) | REWARDS, st.integers(1, 8)), min_size=2, max_size=6))
def test_a_failure_is_never_ahead_of_an_answer(drawn):
    members = [completion(result, ("a", "penalty"), length) for result, length in drawn]
    for each in members:
        each.finish_reason = "length" if len(each.token_ids) == 8 else "stop"
    failed = np.array([each.failed for each in members])
    other = group({"a": 0, "penalty": 1}, {"a": 3, "penalty": 0})
    for name, config in SHAPED.items():
        result, _ = advantages([Group(1, ints([1]), members), other], config)
        assert result[failed].max(initial=-np.inf) <= result[~failed].min(initial=np.inf) + 1e-9, name


def test_a_failure_escapes_no_length_penalty():
    shaping = {"overlong_buffer_length": 4, "scale_rewards": "none"}
    config = make_config(rollout={"max_completion_length": 4}, advantage=shaping)
    members = [completion(result, length=length) for result, length in ((1, 1), (0, 2), (FAILED, 1), (FAILED, 4))]
    shaped = np.array([0.75, -0.5, -0.5, -1])
    assert advantages([Group(1, ints([1]), members)], config)[0] == pytest.approx(shaped - shaped.mean())


def test_dpo_can_reject_a_failure_and_never_chooses_one():
    members = dict(enumerate(group(FAILED, 1, FAILED, None).summary().completions))
    select = DPO(make_config().loss).select
    assert select(members, np.array([0.5, 0.5, -1, 0])) == [{1: 1, 2: -1}]
    assert select({0: members[0], 2: members[2]}, np.array([0.5, 0.5, -1, 0])) == []


def test_with_values_a_failure_gets_the_lowest_reward_of_the_group_and_its_continuations():
    config = make_config(advantage={"estimator": "vineppo", "value_samples": 4})
    own = group(1, 1, FAILED)
    states = _GroupStates(own.completions, {b"": 0}, [{0: 0}] * 3)
    estimator = ValueEstimator(config.advantage, config.rollout, config.reward_weights, coordinator=None)
    estimator._set_values(states, [group(1, FAILED, -1, None).completions])
    assert [each.values for each in own.completions] == [[(0, pytest.approx(-1 / 3))]] * 3
    assert advantages([own], config)[0].tolist() == [1, 1, -1]


def test_a_failure_that_a_file_holds_without_values_is_trained_on_as_a_wrong_answer(tmp_path, tiny):
    base = {"token_ids": [7], "logprobs": [-1], "finish_reason": "stop"}
    members = [base | {"rewards": {"r": reward}, "values": [[0, 0.25]]} for reward in (1, 0)]
    members += [base | {"rewards": {"r": reward}, "failed": True} for reward in (None, 1)]
    path = write_lines(tmp_path / "old.jsonl", [{"step": 1, "prompt_ids": [1], "completions": members}])
    sections = {"rollout": {"replay": str(path)}, "advantage": {"estimator": "vineppo"}}
    job = prepare_job(load_config(live_settings(tmp_path, tiny, max_steps=1, **sections)))
    stored = RolloutFile(path, job.config, job.architecture).read(0)
    pairs = zip(advantages([stored], job.config)[0], stored.completions, strict=True)
    found = [step_advantages(reward, each.values, 1, job.config.advantage).item() for reward, each in pairs]
    assert found == [0.75, -0.25, -0.25, -0.25]


@pytest.mark.parametrize(
    ("results", "sampling", "verdict"),
    [
        ((1, 0, FAILED, FAILED), {}, Verdict.USEFUL),
        ((1, 0, FAILED, FAILED), {"min_pass_rate": 0.3}, Verdict.REJECTED),
        ((1, 0, FAILED, FAILED), {"max_pass_rate": 0.3}, Verdict.USEFUL),
        ((1, 2, FAILED, FAILED), {"max_pass_rate": 0.5}, Verdict.USEFUL),
        ((0, FAILED, OVERRAN, FAILED), {}, Verdict.ALL_WRONG),
        ((FAILED,) * 4, {}, Verdict.ALL_WRONG),
        ((1, 1, FAILED, FAILED), {}, Verdict.REJECTED),  # The prompt's history must not take it for solved.
    ],
)
def test_the_filter_counts_a_failure_as_wrong(results, sampling, verdict):
    config = make_config(rollout={"num_generations": 4}, sampling={"dynamic": True} | sampling)
    assert RolloutMetrics(config).filter.judge(0, group(*results)).verdict is verdict


def test_a_run_whose_groups_are_right_or_failed_is_not_called_too_easy():
    config = make_config(sampling={"dynamic": True, "max_empty_steps": 1})
    metrics = RolloutMetrics(config).of_step(Outcome(0, True, counted=[0]), {0: group(1, 1, FAILED, OVERRAN).summary()})
    assert (metrics["reward"], metrics["rewards/failures"], metrics["sampling/groups_all_right"]) == (0.5, 1, 0)
    assert "right or failed" in ExhaustionCheck(config.sampling, 1, 1).observe(1, metrics)


def evaluate(groups, config, metrics=None):
    results = [(label, each.summary(), "abcd"[: len(each.completions)]) for label, each in groups]
    return evaluation_metrics(results, config.eval, config.deciding_rewards, metrics or RolloutMetrics(config))


@pytest.mark.parametrize(("right", "wrong", "threshold"), [(1, 0, 1), (1, -1, 1), (-1, -5, -1), (0, -1, 0)])
def test_every_metric_of_an_evaluation_is_that_of_wrong_answers(right, wrong, threshold):
    sections = {"eval": {"num_generations": 2}, "scoring": {"pass_threshold": threshold}}
    config, names = make_config(rewards=[{"name": "r"}, {"name": "s", "weight": 0}], **sections), ("r", "s")

    def scores(bad):
        results = [("a", (right, bad)), ("a", (right, wrong)), ("b", (bad, bad)), ("b", (right, None))]
        groups = [(label, group(*each, names=names)) for label, each in results]
        for each in (member for _, one in groups for member in one.completions if member.rewards["r"] is not None):
            each.extras = {"rewards/r/acc": float(each.rewards["r"] == right)}
        metrics = evaluate(groups, config)
        return {name: x for name, x in metrics.items() if "failures" not in name and "zero_std" not in name}

    assert scores(FAILED) == scores(OVERRAN) == scores(wrong)
    assert scores(FAILED)["eval/reward"] == pytest.approx((3 * right + 4 * wrong) / 7)
    assert (scores(FAILED)["eval/avg@2"], scores(FAILED)["eval/b/pass@2"]) == (0.5, 0.5)


def test_a_failure_is_wrong_where_the_evaluation_has_no_wrong_answer(tmp_path):
    solved_six = [("a", group(result)) for result in [1] * 6 + [FAILED] * 2]
    config, metrics = make_config(), RolloutMetrics(make_config())
    assert [evaluate(solved_six, config)[f"eval/{name}"] for name in ("reward", "avg@1", "maj@1")] == [0.75] * 3
    metrics.of_rewards([group(1, -1).summary()])  # Training has shown what a wrong answer gets.
    assert evaluate(solved_six, config, resumed(metrics, RolloutMetrics(config), tmp_path))["eval/reward"] == 0.5
    other_rewards = resumed(metrics, RolloutMetrics(config), tmp_path, rewards=([], []))
    assert evaluate(solved_six, config, other_rewards)["eval/reward"] == 0.75
    zero_is_right = make_config(scoring={"pass_threshold": 0})
    assert evaluate([("a", group(0)), ("a", group(FAILED))], zero_is_right)["eval/reward"] == -0.5


def test_a_failure_has_the_worst_of_a_penalty_and_no_part_in_a_reward_that_does_not_apply():
    names = ("r", "penalty", "other")
    config = make_config(rewards=[{"name": "r"}, {"name": "penalty", "weight": -1}, {"name": "other"}])
    failed = group(FAILED, names=names)
    failed.completions[0].not_applicable = ["other"]
    metrics = evaluate([("a", group({"r": 1, "penalty": 4, "other": 1})), ("a", failed)], config)
    assert [metrics[f"eval/rewards/{name}/mean"] for name in names] == [0.5, 4, 1]
    assert (metrics["eval/reward"], metrics["eval/rewards/other/avg@1"], metrics["eval/avg@1"]) == (-2, 1, 0.5)


def failure_watch(config, notify=print):
    return FailureWatch(config.scoring, config.sampling, config.needs_rewards, notify)


def watch_step(watch, *results, last=False):
    causes = [("the cause", 1)] if FAILED in results else []
    return watch.check_step(Outcome(0, False), [group(*results).summary()], causes, last)


@pytest.mark.parametrize(
    ("results", "reason"),
    [
        ((None, None), r"For 2 of the last 2, every reward \(r\) was None"),
        ((FAILED, FAILED), "2 of the last 2 failed. Most often, the cause"),
        ((OVERRAN, OVERRAN), "gave up at a limit: raise environment.max_turns"),
        ((None, FAILED, OVERRAN), "was None .* gave up .* the cause"),
    ],
)
def test_a_run_or_an_evaluation_without_any_reward_says_why(results, reason):
    config = make_config(sampling={"max_empty_steps": 2})
    with pytest.raises(GRPOError, match=reason):
        watch_step(failure_watch(config), *results, last=True)
    watch = failure_watch(config)
    assert watch_step(watch, *results) is None
    with pytest.raises(GRPOError, match=reason):
        watch_step(watch, *results)
    with pytest.raises(GRPOError, match=reason):
        watch.check_evaluation([group(*results).summary()], [("the cause", 1)], 0, training=False)


def test_steps_without_a_reward_end_a_run_that_has_learnt_only_if_there_are_many_in_a_row(tmp_path):
    config = make_config(sampling={"max_empty_steps": 2})
    watch = failure_watch(config)
    assert [watch_step(watch, result) for result in (None, 0, None, 1, None)] == [None] * 5
    assert "2 steps in a row" in watch_step(resumed(watch, failure_watch(config), tmp_path), FAILED)
    older = failure_watch(config)
    older.load_state_dict(SavedState(tmp_path / "without the record"))
    assert watch_step(older, None, last=True) is None
    assert watch_step(failure_watch(make_config(teacher={"path": "unused"})), None, last=True) is None


def test_an_evaluation_without_rewards_ends_training_only_before_it_has_begun():
    notices = []
    watch = failure_watch(make_config(), notices.append)
    with pytest.raises(GRPOError, match="no completion of the evaluation"):
        watch.check_evaluation([group(None).summary()], [], 0, training=True)
    watch.check_evaluation([group(None).summary()], [], 5, training=True)
    watch.check_evaluation([group(OVERRAN).summary()], [], 0, training=True)
    assert len(notices) == 2


def test_a_step_that_finds_no_group_for_want_of_rewards_says_so():
    watch = failure_watch(make_config(sampling={"dynamic": True, "on_exhausted": "error"}))
    assert watch_step(watch, 0, 1) is None
    assert "the cause" in watch.check_step(Outcome(1, True), [group(FAILED).summary()], [("the cause", 1)], False)


def test_each_kind_of_failure_is_shown_once_and_the_commonest_is_quoted():
    def message(error):
        try:
            raise error
        except Exception:
            return f"the reward function r failed: {traceback.format_exc()}"

    causes = [message(error) for error in (KeyError("a"), OSError("b\nc"), OSError("d"))]
    assert by_kind((cause, 1) for cause in causes) == [(causes[2], 2), (causes[0], 1)]
    notices = []
    watch = failure_watch(make_config(), notices.append)
    watch.show_new_kinds(causes)  # A job may have only one step or evaluation.
    watch.show_new_kinds(causes[:1])
    assert len(notices) == 2 and "KeyError" in notices[0] and "OSError" in notices[1]


def test_the_pool_ends_a_run_with_the_cause_of_the_step_under_way():
    config = make_config(rewards=[f"{FUNCTIONS}:fails_by_kind", "math"], scoring={"workers": 1})

    def score(kind, count):
        return pool.submit(
            ScoringRequest({"prompt": "p", "kind": kind, "answer": None}, ["a"] * count, [[1]] * count, 0, 9)
        )

    with contextlib.closing(RewardPool(config.workers, {})) as pool:
        score("fine", 16).result()
        assert [each.not_applicable for each in score("old", 15).result()] == [["math"]] * 15
        pool.forget_causes()
        with pytest.raises(GRPOError, match=r"(?s)17 of the last 33 .*a new cause") as error:
            score("new", 2).result()
    assert "an old cause" not in str(error.value)


@pytest.mark.slow
def test_a_live_run_counts_failures_as_wrong_and_its_replay_has_the_same_gradient(tmp_path, tiny):
    rewards = [{"name": "r", "function": f"{FUNCTIONS}:by_first_token"}]
    held_out = {"path": str(tmp_path / "prompts.jsonl"), "max_prompts": 12, "on_start": False, "num_generations": 2}
    live = live_settings(tmp_path, tiny, max_steps=1, rewards=rewards, scoring={"max_failure_rate": 1})
    live = merged(live, rollout={"num_generations": 8, "max_completion_length": 3})
    result = run_command(merged(live, eval=held_out))
    assert result.returncode == 0 and result.stdout.count("KeyError: 'no such thing'") == 1, result

    step, scores = read_lines(tmp_path / "run" / "metrics.jsonl")
    table = pd.read_parquet(tmp_path / "run" / "completions")
    assert (table["failed"] == table["reward"].isna()).all()
    for split, logged in (("train", step["reward"]), ("eval", scores["eval/reward"])):
        rows = table[table["split"] == split]
        assert rows["failed"].any() and logged == pytest.approx(rows["reward"].fillna(-1).mean())
    assert scores["eval/avg@2"] == pytest.approx((rows["reward"] == 1).mean())

    groups = read_lines(tmp_path / "run" / "rollouts.jsonl")
    expected = []
    for one in groups:
        known = [each["rewards"]["r"] for each in one["completions"] if not each.get("failed")]
        filled = [min(known) if each.get("failed") else each["rewards"]["r"] for each in one["completions"]]
        expected += [(reward - statistics.fmean(filled)) / (statistics.stdev(filled) + 1e-4) for reward in filled]
    assert table[table["split"] == "train"]["advantage"].tolist() == pytest.approx(expected)
    again = merged(live, output_dir=str(tmp_path / "again"), rollout={"replay": str(tmp_path / "run/rollouts.jsonl")})
    assert run_command(again).returncode == 0
    assert 0 < training_steps(tmp_path / "again")[0]["grad_norm"] == pytest.approx(step["grad_norm"], rel=1e-4)


@pytest.mark.slow
def test_the_error_that_ends_a_run_quotes_its_own_cause(tmp_path, tiny):
    rewards = [{"name": "r", "function": f"{FUNCTIONS}:fails_by_kind"}]
    kinds = ["old", "fine", "new", "new"]
    rollout = {"prompts_per_step": 2, "num_generations": 2, "max_completion_length": 2}
    result = run_command(
        live_settings(tmp_path, tiny, kinds, rewards=rewards, rollout=rollout, data={"shuffle": False})
    )
    assert result.returncode == 1 and "an old cause" in result.stdout
    assert (tmp_path / "run" / "checkpoints" / "iter_0000001").is_dir()
    assert "a new cause" in result.stderr and "an old cause" not in result.stderr


@pytest.mark.slow
def test_a_run_whose_rewards_cease_keeps_its_model_and_one_that_never_had_any_leaves_none(tmp_path, tiny):
    base = {"token_ids": [7], "logprobs": [-1], "finish_reason": "stop"}

    def replay(name, *steps):
        members = [[base | {"rewards": {"r": reward}} for reward in rewards] for rewards in steps]
        lines = [{"step": n, "prompt_ids": [1], "completions": each} for n, each in enumerate(members, start=1)]
        rollout = {"replay": str(write_lines(tmp_path / f"{name}.jsonl", lines)), "num_generations": 2}
        sections = {"rollout": rollout | {"prompts_per_step": 1}, "sampling": {"max_empty_steps": 2}}
        run = live_settings(tmp_path, tiny, max_steps=len(steps), output_dir=str(tmp_path / name), **sections)
        result = run_command(run)
        assert result.returncode == 1 and "every reward (r) was None" in result.stderr, result
        return (tmp_path / name / "hf").exists()

    assert not replay("never", [None, None])
    assert replay("ceases", [0, 1], [None, None], [None, None], [0, 1])
