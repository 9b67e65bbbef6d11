"""Judge a scored group: useful, useless, or in need of more completions."""

import math
import statistics
from collections.abc import Iterable, Sequence

from megatron_grpo.config import Config
from megatron_grpo.config.functions import import_function
from megatron_grpo.errors import InputError
from megatron_grpo.rollout.records import Completion, CompletionSummary, Group, is_scored, named_reward, total_reward
from megatron_grpo.sampling.messages import Report, Verdict


def passes(reward: float, config: Config) -> bool:
    return reward >= config.scoring.pass_threshold - config.sampling.tolerance


def uniform_verdict(values: list[float], config: Config) -> Verdict | None:
    """Why these rewards give no signal, or None if they differ."""
    if len(values) < 2:
        return Verdict.REJECTED
    tolerance = config.sampling.tolerance
    if not math.isclose(min(values), max(values), rel_tol=tolerance, abs_tol=tolerance):
        return None
    return Verdict.ALL_RIGHT if passes(values[0], config) else Verdict.ALL_WRONG


def filter_rewards(completions: Iterable[Completion | CompletionSummary], config: Config) -> list[float | None]:
    """The task reward: length shaping would let an all-wrong group pass on its lengths alone."""
    name = config.sampling.filter_reward
    return [
        named_reward(each, name) if name else total_reward(each.rewards, config.reward_weights) for each in completions
    ]


def is_masked(completions: Sequence[Completion | CompletionSummary], config: Config) -> bool:
    """Whether the loss would leave out, as truncated, every completion that has a reward."""
    scored = [each for each in completions if is_scored(each.rewards)]
    return config.loss.mask_truncated_completions and bool(scored) and all(each.truncated for each in scored)


def useless_verdict(
    values: list[float], completions: Sequence[Completion | CompletionSummary], config: Config
) -> Verdict | None:
    """Why a group gives no gradient, or None if it gives one. `values` are those of its `filter_rewards` that apply."""
    verdict = uniform_verdict(values, config)
    return Verdict.REJECTED if verdict is None and is_masked(completions, config) else verdict


def check_reward_key(setting: str, name: str | None, completions: Sequence[CompletionSummary], config: Config) -> bool:
    """Refuse a name that is neither a reward nor a key of one. Returns whether these completions could tell."""
    scored = [each for each in completions if each.scored]
    if (
        scored
        and name
        and name not in config.reward_weights
        and all(named_reward(each, name) is None for each in scored)
    ):
        keys = sorted(
            {key.removeprefix("rewards/") for each in scored for key in each.extras if key.startswith("rewards/")}
        )
        raise InputError(f"{setting} is {name!r}, but the rewards are {', '.join([*config.reward_weights, *keys])}")
    return bool(scored)


def keep_all(position: int, _group: Group) -> Report:
    return Report(position, Verdict.USEFUL)


def judge(position: int, group: Group, config: Config) -> Report:
    settings, size, count = config.sampling, config.rollout.num_generations, len(group.completions)
    if not settings.dynamic:
        return keep_all(position, group)
    rewards = filter_rewards(group.completions, config)
    values = [reward for reward in rewards if reward is not None]

    if (verdict := useless_verdict(values, group.completions, config)) is not None:
        first = settings.screen_generations or size
        more = min(first, first + settings.max_extra_generations - count)
        return Report(position, Verdict.UNDECIDED, more) if more > 0 else Report(position, verdict)
    if count < size:
        return Report(position, Verdict.PROMISING, size - count)
    pass_rate = statistics.fmean(passes(value, config) for value in values)
    if not settings.min_pass_rate <= pass_rate <= settings.max_pass_rate or not _user_keeps(group, rewards, config):
        return Report(position, Verdict.REJECTED)
    return Report(position, Verdict.USEFUL, priority=statistics.pstdev(values))


def _user_keeps(group: Group, rewards: list[float | None], config: Config) -> bool:
    if not (spec := config.sampling.filter_function):
        return True
    ids = [completion.token_ids for completion in group.completions]
    keep = import_function(spec)(rewards=rewards, completion_ids=ids, prompt_ids=group.prompt_ids)
    if keep not in (True, False):
        raise InputError(f"sampling.filter_function {spec} should return True or False, but returned {keep!r:.80}")
    return bool(keep)
