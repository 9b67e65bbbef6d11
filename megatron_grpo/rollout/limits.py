"""How large the groups of a source's batches can be. The memory trial makes its micro-batches from this."""

from typing import NamedTuple

from megatron_grpo.config import Config
from megatron_grpo.engine.request import logprobs_needed
from megatron_grpo.model.packing.stems import outline
from megatron_grpo.model.packing.tree import PackedGroup
from megatron_grpo.records import Group


class GroupLimits(NamedTuple):
    """The most of each that any one group has. Lengths are in tokens."""

    completions: int = 0
    prompt: int = 0
    targets: int = 0
    """The tokens of a completion that the model wrote."""
    after_prompt: int = 0
    """A completion's input tokens: those that it wrote but the last, and those that it read between its turns."""
    item: int = 0
    """The input tokens that must share a micro-batch: a prompt, and the completions that one term of the loss reads."""
    kept: int = 0
    """The size of a token's kept set, or 0 where there are none."""
    has_images: bool = False
    """Whether a group may have any, so that the trainer needs the vision tower."""
    largest_image: tuple[int, int, int] = (0, 0, 0)
    """The tokens, the width and the height of the image with the most tokens, as far as that is known."""

    @classmethod
    def of_group(cls, group: Group, compares: int) -> "GroupLimits":
        """The sizes of this group, for a loss whose terms each read `compares` completions."""
        lengths = outline(PackedGroup(group.prompt, group.completions)).lengths
        inputs = sorted(length - 1 for length in lengths)
        kept_counts = [each.kept_counts for each in group.completions if each.kept_counts is not None]
        image_sizes = [(image.tokens, image.width, image.height) for image in group.all_images()]
        return cls(
            completions=len(group.completions),
            prompt=len(group.prompt_ids),
            targets=max(len(each.token_ids) for each in group.completions),
            after_prompt=inputs[-1],
            item=len(group.prompt_ids) + sum(inputs[-compares:]),
            kept=max((int(counts.max()) for counts in kept_counts), default=0),
            has_images=bool(image_sizes),
            largest_image=max(image_sizes, default=(0, 0, 0)),
        )

    @classmethod
    def of_rollouts(cls, config: Config, longest_prompt: int, context: int, vocab: int) -> "GroupLimits":
        """What an engine may generate. A conversation is taken to be one sequence, which fills its whole length."""
        rollout = config.rollout
        first_round = config.sampling.screen_generations or rollout.num_generations
        targets = rollout.max_completion_length
        after_prompt = targets - 1
        sequence = longest_prompt + after_prompt

        if config.environment.active:
            sequence = min(context, config.environment.max_length) - 1
            targets = min(targets, sequence)
            after_prompt = sequence - 1

        further_completions = config.loss.objective.compares - 1
        return cls(
            completions=max(rollout.num_generations, first_round + config.sampling.max_extra_generations),
            prompt=longest_prompt,
            targets=targets,
            after_prompt=after_prompt,
            item=sequence + further_completions * after_prompt,
            kept=logprobs_needed(rollout.most_kept, vocab),
        )

    def joined(self, other: "GroupLimits") -> "GroupLimits":
        """The limits that hold for the groups of both."""
        return GroupLimits._make(map(max, self, other))
