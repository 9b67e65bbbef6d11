"""Settings: dynamic sampling."""

from typing import Literal

from megatron_grpo.config.base import BelowOne, Count, Natural, NonNegative, Section, Share


class SamplingConfig(Section):
    """Dynamic sampling. The other keys need `dynamic: true`, but `max_staleness` also bounds asynchronous runs."""

    dynamic: bool = False
    """Replace groups that have no learning signal."""
    max_groups_per_step: Count | None = None
    """Most groups that a step may generate or look at, over all replicas. Default: 16 x `prompts_per_step`."""
    on_exhausted: Literal["train", "skip", "error"] = "train"
    """At that bound: train on what there is, keep it for the next step, or save the model and stop."""
    max_empty_steps: Count = 10
    """Stop after this many steps in a row without any reward or, with `dynamic`, without a useful group."""
    max_staleness: Natural = 2
    """Most policy versions by which a trained token may lag. 0 is strictly on-policy."""
    lookahead: NonNegative | None = None
    """Batches to generate ahead where engines have room. Default: 0.75 x `max_staleness`."""
    filter_reward: str | None = None
    """The reward, or key of a reward's dict, that the filter reads. Default: the weighted sum, before shaping."""
    tolerance: NonNegative = 1e-6
    """Rewards this close count as equal. Relative for rewards beyond 1 in size."""
    min_pass_rate: Share = 0.0
    """Drop groups with a lower share of right completions."""
    max_pass_rate: Share = 1.0
    """Drop groups with a higher share of right completions."""
    filter_function: str | None = None
    """Your own further test of a group: `f(rewards, completion_ids, prompt_ids) -> bool`."""
    screen_generations: Count | None = None
    """Sample this many completions first, and finish the group only if their rewards differ."""
    max_extra_generations: Natural = 0
    """Further completions to try for a group with equal rewards, before it is given up."""
    buffer_size: Natural = 0
    """Trained groups to keep for reuse. 0 switches the replay buffer off."""
    buffer_share: BelowOne = 0.25
    """Share of a batch taken from the buffer before generating. At the bound, the buffer also fills the rest."""
    buffer_max_reuse: Count = 1
    """Times that a group may come back from the buffer."""
    buffer_max_age: Count | None = None
    """Most policy versions by which a buffered group may lag. Default and upper limit: `max_staleness`."""
    skip_probability: Share = 0.0
    """Chance of passing over a prompt whose recent groups had no signal."""
    skip_after: Count = 1
    """Groups in a row without signal after which a prompt may be passed over."""
    max_skips: Count = 4
    """A prompt passed over this many times in a row is taken again."""
