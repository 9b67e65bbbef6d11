"""Made-up micro-batches that take as much memory as any that a run's steps can give a rank."""

import math
from dataclasses import dataclass

import numpy as np

from megatron_grpo.config.model import ParallelConfig
from megatron_grpo.families import Architecture
from megatron_grpo.model.packing.planner import lockstep_ranks, token_budget
from megatron_grpo.model.packing.tree import PackedGroup
from megatron_grpo.records import Completion, Prompt
from megatron_grpo.rollout.limits import GroupLimits
from megatron_grpo.serialization import Ints

# Some layers keep memory for each sequence. Completions are taken to have at least this share of their limit, on
# average over a micro-batch. With no such bound, that memory would not shrink with the token budget.
_SHORTEST_SHARE = 1 / 16


@dataclass(frozen=True)
class Share:
    """The most that one data rank trains on, in an update or in a step."""

    items: int
    """Terms of the loss. Ranks get equal work, so one may get nearly all of them if those are short."""
    compares: int
    """The completions in an item."""
    tokens: int
    """Input tokens, with each prompt once."""
    targets: int

    @classmethod
    def of(cls, limits: GroupLimits, groups: int, compares: int, dp_size: int) -> "Share":
        """Of that many groups, for a loss whose terms each read `compares` completions."""
        # A loss that compares completions takes one such term from each group.
        items_in_group = limits.completions if compares == 1 else 1
        items = groups * items_in_group

        # A rank has most tokens when all items are at the limits. Its part may begin in the middle of a group.
        own_items = math.ceil(items / dp_size)
        prompts = min(groups, math.ceil((own_items - 1) / items_in_group) + 1)
        tokens = prompts * limits.prompt + own_items * compares * limits.after_prompt
        tokens = min(tokens, own_items * limits.item)

        sequences = items * compares
        targets = min(sequences * limits.targets, tokens + sequences)  # Each one's last target is no input.
        return cls(items, compares, tokens, targets)


class LargestMicrobatches:
    """Makes the micro-batches of the memory trial.

    They hold as many tokens and targets as real ones can, and both the longest sequence and many short ones. They are
    no larger than that and as few as will do, because the trial delays each start.
    """

    def __init__(
        self,
        limits: GroupLimits,
        share: Share,
        parallel: ParallelConfig,
        fp8: str | None,
        model: Architecture,
        seed: int,
    ) -> None:
        """`share` is that of one update."""
        self._limits = limits
        self._share = share
        self._parallel = parallel
        self._budget = min(token_budget(parallel, fp8), share.tokens)
        self._vocab = model.vocab
        self._random = np.random.default_rng(seed)
        self._runs = 0
        self.tokens = max(self._budget, limits.item)
        """Those of the largest micro-batch."""

        # A layer with a window copies the prompt's last keys for each completion, so there prompts must be long.
        windows = [window for window in model.pair_flops if window and window < limits.item]
        self._least_prompt = min(limits.prompt, max(windows, default=1))

    def passes(self) -> list[list[list[PackedGroup]]]:
        """The micro-batches of each forward and backward pass that is to be tried."""
        longest = self._limits.item
        cp_size = self._parallel.context
        if cp_size > 1:
            # Beside its own keys, a context rank holds the earlier ones of two sequences that it cuts. The rank with
            # the end of this sequence holds as many.
            longest = min(self.tokens, self.tokens // cp_size + 2 * longest)
        passes = [self._pipeline_of(self.tokens, longest)]

        crowds_out_short_ones = longest > self._budget / 2
        if crowds_out_short_ones and self._budget > 1 and self._share.items > 1:
            passes.append(self._pipeline_of(self._budget, longest=0))
        return passes

    def _pipeline_of(self, tokens: int, longest: int) -> list[list[PackedGroup]]:
        """Enough micro-batches to fill the pipeline. Those for which an update has no tokens left are empty."""
        parallel = self._parallel
        count = 1
        if parallel.interleaving:  # Its first stage starts a second round before the first backward pass.
            count = 2 * parallel.pipeline
        elif parallel.pipeline > 1:  # A stage receives its next micro-batch during the first one's backward pass.
            count = parallel.pipeline + 1
        filled = min(count, self._share.items)

        tokens_left = self._share.tokens
        is_parted = tokens_left > self._budget or parallel.interleaving or lockstep_ranks(parallel) > 1
        if is_parted:  # Each further micro-batch may have a prompt again.
            tokens_left += (filled - 1) * self._limits.prompt

        microbatches = []
        for _ in range(filled):
            size = min(tokens, tokens_left)
            microbatches.append(self._microbatch(size, min(size, longest)))
            tokens_left -= size
        return microbatches + [[] for _ in range(count - filled)]

    def _microbatch(self, tokens: int, longest: int) -> list[PackedGroup]:
        """One sequence of `longest` tokens, unless that is 0, and short ones in the rest of the `tokens`."""
        limits = self._limits
        targets = min(tokens, self._share.targets)
        if tokens > self._budget:  # Only a single item can exceed the budget.
            targets = min(targets, self._share.compares * limits.targets)

        groups = []
        if longest:
            own_targets = math.ceil(targets * longest / tokens)
            groups += self._groups(longest, own_targets, sequences=1, least_prompt=1)
            tokens -= longest
            targets -= own_targets

        if tokens:
            shortest = math.ceil(_SHORTEST_SHARE * limits.targets)
            tokens_for_each = shortest + self._least_prompt / limits.completions
            sequences = min(self._share.items * self._share.compares, math.ceil(tokens / tokens_for_each))
            groups += self._groups(tokens, targets, sequences, self._least_prompt)
        return groups

    def _groups(self, tokens: int, targets: int, sequences: int, least_prompt: int) -> list[PackedGroup]:
        """Groups with that many input tokens and different completions in all, and at least that many targets."""
        fewest_groups = max(sequences / self._limits.completions, tokens / self._limits.item)
        count = min(sequences, math.ceil(fewest_groups))

        # A completion's last token is a target and no input.
        completion_inputs = max(0, min(targets - sequences, tokens - count * least_prompt))
        lengths = np.array(_even_parts(completion_inputs, sequences)) + 1
        prompt_lengths = _even_parts(tokens - completion_inputs, count)
        missing_targets = _even_parts(max(0, targets - int(lengths.sum())), count)

        groups = []
        for number, own_lengths in enumerate(np.array_split(lengths, count)):
            prompt = Prompt.of_text(self._token_ids(prompt_lengths[number]))
            completions = [self._completion(length) for length in own_lengths]
            # A pack has the tokens of equal completions once, and the targets of each.
            copies = math.ceil(missing_targets[number] / own_lengths[-1])
            groups.append(PackedGroup(prompt, completions + completions[-1:] * copies))
        return groups

    def _completion(self, length: int) -> Completion:
        token_ids = self._token_ids(length)
        completion = Completion(token_ids, np.zeros(length, np.float32), finish_reason="length", rewards={})
        kept = self._limits.kept
        if kept:
            sets = (token_ids[:, None] + np.arange(kept, dtype=np.int32)) % self._vocab
            completion.kept_counts = np.full(length, kept, np.int32)
            completion.kept_ids = sets.ravel()
        return completion

    def _token_ids(self, length: int) -> Ints:
        """Random ones. Each run begins with another token than those before it, so that a pack shares none."""
        token_ids = self._random.integers(self._vocab, size=length, dtype=np.int32)
        token_ids[0] = self._runs % self._vocab
        self._runs += 1
        return token_ids


def _even_parts(total: int, count: int) -> list[int]:
    each, spare = divmod(total, count)
    return [each + 1] * spare + [each] * (count - spare)
