"""Made-up micro-batches that take as much memory as any that a run's steps can give a rank."""

import math
from dataclasses import dataclass

import numpy as np

from megatron_grpo.config.model import ParallelConfig
from megatron_grpo.model.packing.planner import token_budget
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
    sequences: int
    tokens: int
    """Input tokens, with each prompt once."""
    targets: int

    @classmethod
    def of(cls, limits: GroupLimits, groups: int, compares: int, dp_size: int) -> "Share":
        """Of that many groups, for a loss whose terms each read `compares` completions."""
        # A loss that compares completions takes one such term from each group.
        items_in_group = limits.completions if compares == 1 else 1
        items = math.ceil(groups * items_in_group / dp_size)
        sequences = items * compares

        # A share may begin in the middle of a group.
        prompts = min(groups, math.ceil((items - 1) / items_in_group) + 1)
        tokens = prompts * limits.prompt + sequences * limits.after_prompt
        return cls(items, sequences, min(tokens, items * limits.item), sequences * limits.targets)


class LargestMicrobatches:
    """Makes the micro-batches of the memory trial.

    They hold as many tokens and targets as real ones can, and both the longest sequence and many short ones. They are
    no larger than that and as few as will do, because the trial delays each start.
    """

    def __init__(
        self, limits: GroupLimits, share: Share, parallel: ParallelConfig, fp8: str | None, vocab: int, seed: int
    ) -> None:
        """`share` is that of one update."""
        self._limits = limits
        self._share = share
        self._parallel = parallel
        self._budget = min(token_budget(parallel, fp8), share.tokens)
        self._vocab = vocab
        self._random = np.random.default_rng(seed)
        self._runs = 0
        self.tokens = max(self._budget, limits.item)
        """Those of the largest micro-batch."""

    def passes(self) -> list[list[list[PackedGroup]]]:
        """The micro-batches of each forward and backward pass that is to be tried."""
        longest = self._limits.item
        passes = [self._pipeline_of(self.tokens, longest)]
        if longest > self._budget / 2 and self._budget > 1 and self._share.items > 1:
            # The longest sequence has left little room for short ones.
            passes.append(self._pipeline_of(self._budget, longest=0))
        return passes

    def _pipeline_of(self, tokens: int, longest: int) -> list[list[PackedGroup]]:
        """Enough micro-batches to fill the pipeline. Those for which an update has no tokens are empty."""
        stages = self._parallel.pipeline
        count = 1
        if self._parallel.interleaving:  # Its first stage starts a second round before the first backward pass.
            count = 2 * stages
        elif stages > 1:  # A stage receives its next micro-batch before the first one's backward pass is over.
            count = stages + 1

        # Each micro-batch has its own copy of a prompt that a group's parts share.
        new_tokens = max(1, tokens - self._limits.prompt)
        most_filled = 1 if self._share.tokens <= tokens else math.ceil(self._share.tokens / new_tokens)
        filled = min(count, most_filled, self._share.items)
        microbatches = [self._microbatch(tokens, longest) for _ in range(filled)]
        return microbatches + [[] for _ in range(count - filled)]

    def _microbatch(self, tokens: int, longest: int) -> list[PackedGroup]:
        """One sequence of `longest` tokens, unless that is 0, and short ones in the rest of the `tokens`."""
        limits = self._limits
        targets = min(tokens, self._share.targets)
        if tokens > self._budget:  # Only a single item can exceed the budget.
            targets = self._share.targets // self._share.items

        groups = []
        if longest:
            own_targets = math.ceil(targets * longest / tokens)
            groups += self._groups(longest, own_targets, sequences=1)
            tokens -= longest
            targets -= own_targets
        if tokens:
            shortest = math.ceil(_SHORTEST_SHARE * limits.targets)
            sequences = min(self._share.sequences, math.ceil(tokens / shortest))
            groups += self._groups(tokens, targets, sequences)
        return groups

    def _groups(self, tokens: int, targets: int, sequences: int) -> list[PackedGroup]:
        """Groups with that many input tokens and completions in all, and as near that many targets as can be."""
        fewest_groups = max(sequences / self._limits.completions, tokens / self._limits.item)
        count = min(sequences, math.ceil(fewest_groups))

        # A completion's last token is a target and no input. Each prompt needs a token.
        completion_inputs = int(np.clip(targets - sequences, 0, tokens - count))
        lengths = np.array(_even_parts(completion_inputs, sequences)) + 1
        prompt_lengths = _even_parts(tokens - completion_inputs, count)

        groups = []
        for prompt_length, own_lengths in zip(prompt_lengths, np.array_split(lengths, count), strict=True):
            prompt = Prompt.of_text(self._token_ids(prompt_length))
            groups.append(PackedGroup(prompt, [self._completion(length) for length in own_lengths]))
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
