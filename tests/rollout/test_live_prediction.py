"""Prediction with a real engine."""

import random
import statistics

import pytest

from tests.support.runs import live_settings, read_lines, train_on_stack, training_steps, write_lines


@pytest.mark.slow
def test_two_ranks_learn_a_telling_word_on_a_first_pass_and_spare_the_flat_groups(tmp_path, tiny):
    settings = live_settings(
        tmp_path,
        tiny,
        max_steps=24,
        parallel={"data": 2},
        rollout={"prompts_per_step": 8, "num_generations": 2, "max_completion_length": 2},
        sampling={"predict": True},
        optimizer={"learning_rate": 1e-5},
        checkpoint={"save": False},
    )
    rng = random.Random(0)
    rows = []
    for number in range(3200):
        words = [str(rng.randrange(20, 200)) for _ in range(4)]
        is_mixed = number % 4 == 0
        rows.append({"prompt": " ".join([*words, "7" if is_mixed else "8"])})
    write_lines(tmp_path / "prompts.jsonl", rows)
    (tmp_path / "reward.py").write_text(
        "def by_word(prompts):\n    return [float(i % 2) if p.endswith(' 7') else 0.0 for i, p in enumerate(prompts)]"
    )
    settings["rewards"] = [{"name": "r", "function": f"{tmp_path}/reward.py:by_word"}]

    run = train_on_stack(settings)
    steps = training_steps(run)
    late = steps[12:]
    assert statistics.fmean(step["sampling/groups_useful"] for step in late) > 0.75 * 8
    assert len({tuple(group["prompt_ids"]) for group in read_lines(run / "rollouts.jsonl")}) == 24 * 8

    # `reward` is that of the chosen prompts. Over all prompts, a quarter get 1/2.
    assert all(step["reward"] == step["sampling/groups_useful"] / 8 / 2 for step in steps)
    assert statistics.fmean(step["dataset_reward"] for step in late) == pytest.approx(1 / 8, abs=0.05)
    assert all(step["rollout/logprob_mismatch"] < 1e-3 and step["entropy"] > 0 for step in steps)
    assert all(step["rollout/effective_sample_size"] == pytest.approx(16) for step in steps)
