"""Settings: dynamic sampling."""

from typing import Any, Literal

from pydantic import model_validator

from megatron_grpo.config.base import BelowOne, Count, Natural, NonNegative, Section, Share

_SKIPPING_KEYS = ("skip_probability", "skip_after", "max_skips")


class SamplingConfig(Section):
    """This section sets up dynamic sampling, which fills each batch with useful groups: those whose rewards differ, so
    that they have a gradient. Most keys need `dynamic: true`."""

    dynamic: bool = False
    """Groups that are not useful are dropped, and other prompts are sampled in their place."""
    predict: bool | None = None
    """Prompts are chosen by how much they are predicted to teach for their tokens, before anything is generated. This
    also works without `dynamic`. The default is true with `dynamic`, unless `data.shuffle` is false."""
    max_groups_per_step: Count | None = None
    """A step generates or looks at no more than this many groups, over all replicas. The default is 16 x
    `rollout.prompts_per_step`."""
    on_exhausted: Literal["train", "skip", "error"] = "train"
    """This says what a step does if it reaches `max_groups_per_step` without a full batch. `train` trains on the
    smaller batch, `skip` keeps its groups for the next step, and `error` saves the model and stops."""
    max_empty_steps: Count = 10
    """The run stops after this many steps in a row without a useful group. Without `dynamic`, it stops after as many in
    which no completion got a reward."""
    max_staleness: Natural = 2
    """A token that is trained on was sampled from weights at most this many rollout steps old. With 0, training is
    strictly on-policy. This also applies with `rollout.engine_devices`."""
    lookahead: NonNegative | None = None
    """While a step waits for its last groups, engines that have room generate up to this many batches ahead. The
    default is 0.75 x `max_staleness`."""
    filter_reward: str | None = None
    """This reward, or this key of the dict that a reward returns, decides whether a group is useful. The default is the
    weighted sum of the rewards, before any length penalty."""
    tolerance: NonNegative = 1e-6
    """Rewards that differ by no more than this count as equal. For rewards above 1 in absolute value, it is a relative
    difference."""
    min_pass_rate: Share = 0.0
    """A group is dropped if less than this share of its completions are right, by `scoring.pass_threshold`."""
    max_pass_rate: Share = 1.0
    """A group is dropped if more than this share of its completions are right."""
    filter_function: str | None = None
    """Your own function is a further test of each useful group. It is called as `f(rewards, completion_ids,
    prompt_ids)`, and returns whether to keep the group."""
    screen_generations: Count | None = None
    """A prompt first gets only this many completions, and the rest of its group only if their rewards differ."""
    max_extra_generations: Natural = 0
    """A group whose rewards are all equal gets up to this many further completions before it is dropped."""
    buffer_size: Natural = 0
    """A replay buffer keeps up to this many groups that were trained on, to train on them again. With 0 there is no
    buffer."""
    buffer_share: BelowOne = 0.25
    """Up to this share of each batch comes from the buffer. A step that reaches `max_groups_per_step` also fills the
    rest of its batch from there."""
    buffer_max_reuse: Count = 1
    """A group may come back from the buffer this many times."""
    buffer_max_age: Count | None = None
    """A group leaves the buffer when the weights that sampled it are more than this many rollout steps old. The default
    is `max_staleness`, which is also the most that is allowed."""

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, settings: Any) -> Any:
        """Stored configs have three keys for passing over prompts by their history, which is now part of `predict`."""
        if not isinstance(settings, dict):
            return settings
        return {key: value for key, value in settings.items() if key not in _SKIPPING_KEYS}
