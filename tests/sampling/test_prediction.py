"""Prediction on real rows, with groups that are drawn from known pass rates in place of an engine's."""

import random
import statistics
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from megatron_grpo.config import load_config
from megatron_grpo.config.data import DatasetConfig
from megatron_grpo.data.features import row_features
from megatron_grpo.parallel.world import World
from megatron_grpo.records import CompletionSummary, GroupSummary
from megatron_grpo.rollout.sources.chooser import PromptChooser
from megatron_grpo.rollout.sources.metrics import RolloutMetrics
from megatron_grpo.sampling.controller import Controller, Outcome
from megatron_grpo.sampling.messages import Report, Status, Verdict
from megatron_grpo.sampling.prediction import history
from megatron_grpo.sampling.prediction.choice import CANDIDATES, Choice, Contender, choose
from megatron_grpo.sampling.prediction.estimates import Calibration, DatasetReward
from megatron_grpo.sampling.prediction.predictor import Candidate, Forecast, Observed, Predictor
from megatron_grpo.sampling.state import Slot
from megatron_grpo.serialization import encode_state
from megatron_grpo.state import SavedState, record_file
from tests.data.helpers import load
from tests.support.runs import ROOT, make_config, write_lines

BATCH = 8


def words(rng, count=6):
    return " ".join(str(rng.randrange(20, 200)) for _ in range(count))


def rows_of_words(count, cue=""):
    """Every fourth row has the cue in its prompt."""
    rng = random.Random(0)
    return [{"prompt": f"{words(rng)} {cue if row % 4 == 0 and cue else 20}"} for row in range(count)]


def a_quarter_mixed(prompt, step, rng):
    """The others are easy or hard."""
    pass_rate = [0.5, 0, 0, 1][prompt % 4]
    return [float(rng.random() < pass_rate) for _ in range(8)]


def learn(chooser, slots, groups, version, filters=False):
    for position, slot in enumerate(slots):
        slot.position = position
    outcome = Outcome(version, exhausted=False, judged=slots, useful=sum(group.useful for group in groups))
    return chooser.learn(outcome, dict(enumerate(groups)), filters)


class Run:
    """Steps without dynamic sampling. `rewards(prompt, step, rng)` gives a group's."""

    def __init__(self, prompts, rewards=a_quarter_mixed, tokens=lambda prompt: 10):
        self.stream = prompts.stream(shuffle=True, seed=0)
        self.chooser = PromptChooser(prompts, self.stream.draw, "digest", 0, World(0, 1, None, None, None))
        self.rewards = rewards
        self.tokens = tokens
        self.step = 0
        self.metrics = []

    def steps(self, count):
        """The prompts that so many further steps have chosen."""
        prompts = []
        for _ in range(count):
            rng = random.Random(self.step)
            slots = []
            while len(slots) < BATCH:
                chosen = self.chooser.choose(BATCH - len(slots), set())
                slots += [Slot(0, prompt, choice=choice) for prompt, choice in chosen]
            groups = []
            for slot in slots:
                rewards = self.rewards(slot.prompt, self.step, rng)
                useful = len(set(rewards)) > 1
                groups.append(Observed(useful, float(np.std(rewards)), sum(rewards) / 8, self.tokens(slot.prompt)))
            self.metrics.append(learn(self.chooser, slots, groups, self.step))
            prompts += [slot.prompt for slot in slots]
            self.step += 1
        return prompts

    def share_after(self, steps, is_counted=lambda prompt: prompt % 4 == 0, over=15):
        self.steps(steps)
        return statistics.fmean(map(is_counted, self.steps(over)))


@pytest.fixture
def prompts_of(tmp_path, tiny):
    def prompts(*datasets, limit=200, weights=(1, 1)):
        sources = []
        for number, rows in enumerate(datasets):
            path = write_lines(tmp_path / f"{number}.jsonl", rows)
            sources.append(DatasetConfig(path=str(path), weight=weights[number]))
        return load(tmp_path, tiny, sources, limit, [])

    return prompts


def test_where_only_history_can_tell_most_groups_become_useful_and_the_chances_are_calibrated(prompts_of):
    run = Run(prompts_of([{"prompt": "20 21"}] * 128))
    assert run.share_after(30) > 0.75
    assert run.metrics[-1]["sampling/calibration_error"] < 0.1


@pytest.mark.parametrize("teller", ["word", "length", "label", "number", "field"])
def test_on_a_first_pass_what_prompts_have_in_common_tells(teller, prompts_of):
    rng = random.Random(1)
    rows = rows_of_words(6000, cue="7" if teller == "word" else "")
    for number, row in enumerate(rows):
        is_mixed = number % 4 == 0
        row |= {
            "word": {},
            "length": {"prompt": words(rng, 8 if is_mixed else rng.choice([3, 20]))},
            "label": {"level": "fair" if is_mixed else rng.choice(["easy", "hard"])},
            "number": {"solved": rng.uniform(0.4, 0.6) if is_mixed else rng.choice([0, 0.8]) + rng.random() / 5},
            "field": {"extra_info": {"index": number, "level": number % 4}},
        }[teller]
    run = Run(prompts_of(rows))
    assert run.share_after(30) > 0.75
    assert run.stream.drawn[0] < len(rows)


@pytest.mark.parametrize(("low", "high", "bonus"), [(-3, 5, 0), (1000, 1000.01, 0), (0, 1e-4, 0), (0, 1, 0.01)])
def test_rewards_may_have_any_scale_and_a_small_bonus_is_no_signal(low, high, bonus, prompts_of):
    def rewards(prompt, step, rng):
        return [low + (high - low) * right + bonus * rng.random() for right in a_quarter_mixed(prompt, step, rng)]

    assert Run(prompts_of(rows_of_words(6000, cue="7")), rewards).share_after(30) > 0.75


def test_prompts_that_were_too_hard_come_back_and_solved_ones_leave(prompts_of):
    def rewards(prompt, step, rng):
        """After step 60, the mixed ones are solved, and a third of the flat ones are within reach."""
        pass_rates = [0.5, 0, 0, 0] if step < 60 else [1, 0.5, 0, 0]
        return [float(rng.random() < pass_rates[prompt % 4]) for _ in range(8)]

    run = Run(prompts_of([{"prompt": "20 21"}] * 64), rewards)
    assert run.share_after(45) > 0.75
    assert run.share_after(30, lambda prompt: prompt % 4 == 1) > 0.7


def test_where_nothing_tells_the_prompts_are_chosen_about_evenly(prompts_of):
    run = Run(prompts_of(rows_of_words(64)), lambda _, __, rng: [float(rng.random() < 0.5) for _ in range(8)])
    counts = Counter(run.steps(160))
    assert len(counts) == 64 and min(counts.values()) >= 8 and max(counts.values()) <= 35  # 20 are expected.


def test_among_prompts_of_equal_signal_each_gets_about_the_same_tokens(prompts_of):
    """Of equal numbers of prompts of 10 and 30 tokens, 3/4 of the choices by merit are short, and half the blind."""
    rows = [{"prompt": "20 21", "long": bool(row % 2)} for row in range(2000)]
    run = Run(prompts_of(rows), lambda *_: [0.0, 1.0] * 4, tokens=lambda prompt: 30 if prompt % 2 else 10)
    assert run.share_after(10, lambda prompt: prompt % 2 == 0, over=60) == pytest.approx(0.725, abs=0.06)


def test_datasets_and_the_sources_within_one_keep_their_shares(prompts_of):
    """Only source `a` has a signal."""
    first = [{"prompt": "20", "data_source": "ab"[row % 4 > 0]} for row in range(400)]
    prompts = prompts_of(first, [{"prompt": "21", "data_source": "a"}] * 100, weights=(2, 1))
    run = Run(prompts, lambda prompt, step, rng: a_quarter_mixed(prompt if prompt < 400 else 1, step, rng))
    chosen = run.steps(100)
    assert statistics.fmean(prompt >= 400 for prompt in chosen) == pytest.approx(1 / 3, abs=0.02)
    assert statistics.fmean(prompt < 400 and prompt % 4 == 0 for prompt in chosen) == pytest.approx(1 / 6, abs=0.03)


def test_rows_that_prove_too_long_are_never_returned_and_are_soon_avoided(prompts_of, monkeypatch):
    monkeypatch.setattr("megatron_grpo.rollout.sources.setup._TOKENISED_ROWS", 100)
    rows = [{"prompt": "20 " * (100 if row % 2 else 5)} for row in range(4000)]
    run = Run(prompts_of(rows, limit=50), lambda *_: [0.0, 0.0, 0.0, 1.0] * 2)
    assert not any(prompt % 2 for prompt in run.steps(20))
    drawn_before = run.stream.drawn[0]
    run.steps(20)
    assert run.stream.drawn[0] - drawn_before < 1.2 * 20 * BATCH * CANDIDATES  # Blind choices would take twice as many.


def test_the_datasets_reward_is_estimated_although_the_chosen_prompts_have_another(prompts_of):
    def rewards(prompt, step, rng):
        return [float(rng.random() < (0.5 if prompt % 4 == 0 else 0)) for _ in range(8)]

    run = Run(prompts_of(rows_of_words(400, cue="7")), rewards)
    assert run.share_after(20, over=100) > 0.8
    assert statistics.fmean(step["dataset_reward"] for step in run.metrics) == pytest.approx(0.125, abs=0.02)


@pytest.mark.parametrize("unusable", [(), (0, 1, 5, 6, 7, 15)])
def test_that_estimate_has_no_bias_however_wrong_the_forecasts_are(unusable):
    """Some unusable prompts are rejected at once, and others give a group that no reward applies to."""
    rng = random.Random(0)
    rewards = [prompt / 15 for prompt in range(16)]
    contenders = []
    for prompt in range(16):
        forecast = Forecast(0.5, signal=0.3 + prompt / 40, reward=2.0 * (prompt in unusable) - prompt / 30, tokens=5)
        contenders.append(Contender(prompt, "ab"[prompt % 3 == 0], forecast))

    estimator = DatasetReward()
    groups = []
    for _ in range(15_000):
        ((prompt, choice),) = choose(contenders, set(), rng)
        estimator.note(choice, is_usable=prompt not in unusable[:3])
        if prompt in unusable[3:]:
            estimator.note_unscored(choice)
        elif prompt not in unusable:
            groups.append((choice, rewards[prompt]))

    true_mean = statistics.fmean(reward for prompt, reward in enumerate(rewards) if prompt not in unusable)
    assert statistics.fmean(reward for _, reward in groups) > true_mean + 0.1
    assert estimator.estimate(groups) == pytest.approx(true_mean, abs=0.04 if unusable else 0.015)


def test_a_step_that_stops_at_a_useful_group_does_not_count_that_one_in_the_estimate(prompts_of):
    """By Haldane, 2 useful groups among 5, of which the last is one, stand for a share of 1 in 4."""
    chooser = Run(prompts_of(rows_of_words(8))).chooser
    slots = [Slot(0, prompt, choice=Choice(0.5, 0.0, 0.0, 1.0)) for prompt in range(5)]
    groups = [Observed(bool(reward), reward, reward, 3) for reward in (0.0, 0.5, 0.0, 0.0, 0.5)]
    assert learn(chooser, slots, groups, 0, filters=True)["dataset_reward"] == 0.5 / 4


def test_useful_groups_that_expire_and_start_again_do_not_bias_the_estimate(prompts_of):
    """Each group is useful, with the reward 1/2, by the toss of a coin. A second toss would bring the mean to 1/8."""
    chooser = Run(prompts_of([{"prompt": "20"}] * 8)).chooser
    sampling = {"dynamic": True, "max_staleness": 0, "lookahead": 1}
    config = make_config(rollout={"prompts_per_step": 16, "vllm_max_num_seqs": 10**4}, sampling=sampling)
    controller = Controller(config.sampling, config.rollout, int)
    rng = random.Random(0)
    observed = {}
    estimates = []
    expired = 0
    for _ in range(100):
        controller.begin(steps_after=9)
        reports = []
        while not controller.done:
            orders = controller.advance([Status(0, reports)])
            reports = [Report(order.position, rng.choice([Verdict.USEFUL, Verdict.ALL_WRONG])) for order in orders]
            for report in reports:
                useful = report.verdict is Verdict.USEFUL
                observed[report.position] = Observed(useful, useful / 2, useful / 2, 5)
        outcome = controller.finish()
        expired += outcome.expired
        estimates.append(chooser.learn(outcome, observed, filters=True)["dataset_reward"])
    assert expired > 1000
    assert statistics.fmean(estimates) == pytest.approx(1 / 4, abs=0.025)


def test_length_favours_a_prompt_four_times_at_most_and_one_that_is_waiting_is_seldom_chosen():
    contenders = [Contender(prompt, "s", Forecast(0.9, 1.0, 0.5, 8000 if prompt < 8 else 50)) for prompt in range(16)]
    rng = random.Random(0)
    chosen = [choose(contenders, set(), rng)[0].prompt for _ in range(2000)]
    assert statistics.fmean(prompt < 8 for prompt in chosen) == pytest.approx(0.9 / 5 + 0.1 / 2, abs=0.03)
    chosen = [choose(contenders, set(range(8, 16)), rng)[0].prompt for _ in range(2000)]
    assert statistics.fmean(prompt < 8 for prompt in chosen) == pytest.approx(0.9 * 8 / 9 + 0.1 / 2, abs=0.03)


def test_bad_rows_among_the_prompts_that_teach_do_not_raise_the_rate_that_ends_a_run(prompts_of, monkeypatch):
    monkeypatch.setattr("megatron_grpo.rollout.sources.setup._TOKENISED_ROWS", 100)
    rows = rows_of_words(4000, cue="7")
    prompts = prompts_of(rows)
    real_size = prompts._size_of_drawn
    bad = SimpleNamespace(fault="its image is broken", bad_image=True)
    monkeypatch.setattr(prompts, "_size_of_drawn", lambda row, later: bad if row % 100 == 0 else real_size(row, later))
    Run(prompts).steps(120)
    metrics = prompts.metrics()
    assert metrics["data/rejected_prompts"] > 16 and metrics["data/rejected_rate"] < 0.014  # 1% of the rows are bad.


def test_the_calibration_error_is_the_mean_gap_in_each_range_of_chances():
    calibration = Calibration()
    for _ in range(50):  # Chances of 0.9 come true half of the time, and those of 0.1 never.
        for chance, useful in ((0.9, True), (0.1, False), (0.9, False), (0.1, False)):
            calibration.note(chance, useful)
    assert calibration.error == pytest.approx((0.4 + 0.1) / 2, abs=0.002)


def test_a_screened_groups_reward_is_that_of_its_first_completions_and_a_failure_is_wrong():
    config = make_config(rollout={"num_generations": 4}, sampling={"dynamic": True, "screen_generations": 2})
    completions = [CompletionSummary(3, False, {"r": None}, failed=True)]
    completions += [CompletionSummary(7, False, {"r": reward}) for reward in (1.0, 1.0, 0.0)]
    observed = RolloutMetrics(config).observed(GroupSummary(5, completions), Verdict.USEFUL)
    assert observed == Observed(useful=True, spread=0.5, reward=0.5, tokens=6)
    assert not RolloutMetrics(config).observed(GroupSummary(5, completions), Verdict.REJECTED).useful


def resumed(run, prompts, folder, **changes):
    """A new run from this one's stored state."""
    for name, record in run.chooser.state_dict().items():
        record_file(folder, name).parent.mkdir(exist_ok=True)
        record_file(folder, name).write_bytes(encode_state(record))
    new = Run(prompts)
    new.chooser.load_state_dict(SavedState(folder, **changes))
    new.stream.drawn = list(run.stream.drawn)
    new.step = run.step
    return new


def test_a_resumed_run_chooses_alike_unless_its_rewards_have_changed(prompts_of, tmp_path):
    prompts = prompts_of(rows_of_words(64, cue="7"))
    run = Run(prompts)
    run.steps(12)
    same = resumed(run, prompts, tmp_path)
    other = resumed(run, prompts, tmp_path, edited=["rewards.0.function"])
    assert same.steps(6) == run.steps(6)
    assert encode_state(same.chooser.state_dict()) == encode_state(run.chooser.state_dict())
    other.steps(1)
    assert other.metrics[0]["sampling/predicted_useful_share"] == 0.5


def test_the_prompts_that_a_stored_run_found_flat_become_history(prompts_of):
    checkpoint = SavedState(ROOT / "tests" / "format_1" / "live" / "checkpoints" / "iter_0000002")
    prompts = prompts_of([{"prompt": "20"}] * 40)
    chooser = PromptChooser(prompts, int, checkpoint.get("sampling", dict)["prompts"], 0, World(0, 1, None, None, None))
    chooser.load_state_dict(checkpoint)
    learn(chooser, [Slot(0, 0), Slot(1, 7)], [Observed(True, 0.5, 0.5, 9)] * 2, version=2)

    forecasts = chooser.state_dict()["prediction"].predictor.forecast([prompts.candidate(row) for row in range(1, 40)])
    low = [row for row, forecast in enumerate(forecasts, start=1) if forecast.chance < 0.9]
    assert set(low) - {7} == {4, 16, 25, 28, 37}
    assert [forecast.tokens for forecast in forecasts] == pytest.approx([9] * 39)


def test_history_forgets_the_prompts_that_were_tried_longest_ago(monkeypatch):
    monkeypatch.setattr(history, "MOST_PROMPTS", 8)
    remembered = history.History.new()
    prompts = [50, 3, 9_999_999, 7, 0, 41, 8, 12, 30]
    for version, prompt in enumerate(prompts):
        remembered.note([prompt, prompt], np.array([[version] * 4, [version + 1] * 4]), version)
    recalled = remembered.recall(prompts, version=10)
    assert recalled.groups.tolist() == [0] * 3 + [2] * 6
    assert recalled.means[3:, 0].tolist() == [3.5, 4.5, 5.5, 6.5, 7.5, 8.5]
    assert recalled.ages[3:].tolist() == [7, 6, 5, 4, 3, 2]


CELLS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats(allow_nan=False) | st.text(),
    lambda cells: st.lists(cells, max_size=2) | st.dictionaries(st.text(max_size=2), cells, max_size=2),
    max_leaves=3,
)
SIZES = st.sampled_from([0.0, 1e-300, 0.1, 1.0, 1e300])
GROUPS = st.builds(Observed, st.booleans(), SIZES, st.none() | SIZES | st.floats(-5, 5), st.none() | st.floats(0, 1e5))


@hypothesis_settings(max_examples=50)
@given(
    st.lists(st.tuples(st.text(), CELLS), min_size=1, max_size=3), st.lists(st.lists(GROUPS, max_size=4), max_size=6)
)
def test_any_rows_and_outcomes_give_forecasts_by_which_each_prompt_may_be_chosen(rows, steps):
    candidates = []
    for number, (text, cell) in enumerate(rows):
        candidates.append(Candidate(number, "s", row_features({"prompt": text, "cell": cell}, "s")))
    candidates = (candidates * CANDIDATES)[:CANDIDATES]
    predictor = Predictor()
    for version, groups in enumerate(steps):
        predictor.learn(candidates[: len(groups)], groups, version)

    forecasts = predictor.forecast(candidates)
    assert all(0 < each.chance < 1 and each.tokens >= 1 and np.isfinite(each.reward) for each in forecasts)
    ((_, choice),) = choose([Contender(0, "s", forecast) for forecast in forecasts], set(), random.Random(0))
    assert 0 < choice.weight <= 10 + 1e-9


@pytest.mark.parametrize(
    ("words", "predicts"),
    [
        ("", False),
        ("--sampling.predict true --data.shuffle false", True),
        ("--sampling.dynamic true", True),
        ("--sampling.dynamic true --sampling.predict false", False),
        ("--sampling.dynamic true --data.shuffle false", False),
        ("--sampling.dynamic true --sampling.skip_probability 0.5 --sampling.max_skips 2", True),
        ("--sampling.skip_probability 0.0 --sampling.skip_after 1 --sampling.max_skips 4", False),
        ("--sampling.dynamic true --rollout.replay file", False),
    ],
)
def test_dynamic_sampling_predicts_unless_the_order_is_fixed_and_stored_configs_open(words, predicts):
    assert load_config({"model": {"path": "m"}, "rewards": ["math"]}, words.split()).predicts == predicts
