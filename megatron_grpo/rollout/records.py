"""What generation produces. Token ids are the truth: text is decoded for rewards and never encoded again."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import msgspec

from megatron_grpo.errors import InputError

Rewards = dict[str, float | None]


class Turn(msgspec.Struct):
    """Tokens that the model read before one of its turns, and did not write."""

    start: int
    """The model's own tokens before them."""
    token_ids: list[int]
    follows: Literal["history", "prompt", "nothing"] = "history"
    """What stands before them. Anything but the history forks the conversation into another row."""

    def context(self, history: list[int], prompt_ids: list[int]) -> list[int]:
        """What the model has before it when its turn begins."""
        return {"history": history, "prompt": prompt_ids, "nothing": []}[self.follows] + self.token_ids


class Completion(msgspec.Struct, omit_defaults=True):
    token_ids: list[int]
    """The model's own, over all its turns."""
    logprobs: list[float]
    """The engine's, after temperature."""
    finish_reason: Literal["stop", "length"] | None
    """None while it is being generated."""
    rewards: Rewards
    """Empty until it is scored. None means that a reward does not apply."""
    versions: list[int] = []
    """The policy version that sampled each token. Empty means the group's."""
    failed: bool = False
    """A reward function failed on it, so all its rewards are None."""
    extras: dict[str, float] = {}
    """Further figures that reward functions reported."""
    turns: list[Turn] = []
    messages: list[dict[str, Any]] = []
    """With an environment or tools, the conversation after the prompt."""
    environment_reward: float | None = None
    values: list[tuple[int, float]] = []
    """For each step, the tokens before it and the estimated value there."""

    @property
    def truncated(self) -> bool:
        return self.finish_reason == "length"

    def context(self, prompt_ids: list[int]) -> list[int]:
        """What the model has before it now."""
        row, done = list(prompt_ids), 0
        for turn in self.turns:
            row, done = turn.context(row + self.token_ids[done : turn.start], prompt_ids), turn.start
        return row + self.token_ids[done:]

    def last_text(self, decode: Callable[[list[int]], str]) -> str:
        """All its text, or in a conversation that of the last message."""
        return self.messages[-1]["content"] if self.messages else decode(self.token_ids)


class CompletionSummary(msgspec.Struct, array_like=True):
    """A completion without its tokens."""

    length: int
    truncated: bool
    rewards: Rewards
    staleness: int = 0
    failed: bool = False
    extras: dict[str, float] = {}
    read: int = 0
    """Tokens in its turns."""

    @property
    def scored(self) -> bool:
        return is_scored(self.rewards)


class GroupSummary(msgspec.Struct, array_like=True):
    """A group without its tokens: enough for advantages, metrics and packing, and small enough for every rank."""

    prompt_length: int
    completions: list[CompletionSummary]


class Group(msgspec.Struct, omit_defaults=True):
    """One prompt's completions. As a line of a rollout file, it names the step that trained on it."""

    step: int
    prompt_ids: list[int]
    completions: list[Completion]
    version: int = 0
    """The policy's version at that step: the number of earlier steps that had a batch."""

    def staleness(self, completion: Completion) -> list[int]:
        return [self.version - version for version in completion.versions] or [0] * len(completion.token_ids)

    def summary(self) -> GroupSummary:
        summaries = [
            CompletionSummary(
                length=len(completion.token_ids),
                truncated=completion.truncated,
                rewards=completion.rewards,
                staleness=self.version - min(completion.versions, default=self.version),
                failed=completion.failed,
                extras=completion.extras,
                read=sum(len(turn.token_ids) for turn in completion.turns),
            )
            for completion in self.completions
        ]
        return GroupSummary(len(self.prompt_ids), summaries)


class Batch(msgspec.Struct):
    """The groups that one step trains on."""

    summaries: list[GroupSummary]
    """All of them, in order, the same on every rank."""
    held: dict[int, Group]
    """Those whose tokens are on this rank, by their place in the batch. Each is on exactly one rank."""
    probes: list[Group] = []
    """For the mismatch check alone, on every rank: what each replica has just sampled from the current weights."""


class Sample(msgspec.Struct):
    """One group as text, for people to read."""

    step: int
    prompt: str
    completions: list[tuple[str, Rewards]]


def is_scored(rewards: Rewards) -> bool:
    """Whether any of a completion's rewards applies."""
    return any(value is not None for value in rewards.values())


def total_reward(rewards: Rewards, weights: Mapping[str, float]) -> float | None:
    """The weighted sum of the rewards that apply. None if none does."""
    terms = [weight * value for name, weight in weights.items() if (value := rewards.get(name)) is not None]
    return sum(terms) if terms else None


def named_reward(completion: Completion | CompletionSummary, name: str) -> float | None:
    """The reward of that name, or else the key of a reward's dict, as `acc` or `reward_name/acc`."""
    if name in completion.rewards or not is_scored(completion.rewards):
        return completion.rewards.get(name)
    keys = [f"rewards/{name}", *(f"rewards/{reward}/{name}" for reward in completion.rewards)]
    if len(found := [key for key in keys if key in completion.extras]) > 1:
        raise InputError(f"several rewards have the key {name}: name one, such as {found[0].removeprefix('rewards/')}")
    return completion.extras[found[0]] if found and math.isfinite(completion.extras[found[0]]) else None
