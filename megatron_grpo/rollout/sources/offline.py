"""Batches of completions that the data brings in its own columns, in place of an engine."""

import functools
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from megatron_grpo.data.prompts import Prompts
from megatron_grpo.data.targets import Targets
from megatron_grpo.data.tokenizer import load_tokenizer
from megatron_grpo.environments.turns import forked
from megatron_grpo.job.prepare import Job
from megatron_grpo.metrics.reporter import Listener
from megatron_grpo.parallel.world import World
from megatron_grpo.records import Batch, Completion, Group, GroupSummary, Image, TokenData, Turn
from megatron_grpo.rollout.limits import GroupLimits
from megatron_grpo.rollout.sources.base import BatchSource
from megatron_grpo.rollout.sources.setup import image_processor, load_prompts
from megatron_grpo.serialization import Ints
from megatron_grpo.state import SavedState

# The name in checkpoints of the place in the data, whether or not its rows are pairs.
_RECORD = "pairs"


class OfflineSource(BatchSource):
    """The source for supervised and preference objectives. Each row becomes a group, as if an engine had written it.

    Every rank draws the same rows, and tokenises only its share of them.
    """

    def __init__(self, job: Job, world: World, report: Listener) -> None:
        config = job.config
        self._rows_per_batch = config.rollout.prompts_per_step
        self._columns = config.completion_columns
        self._world = world
        self._report = report

        tokenizer = load_tokenizer(job.tokenizer, config.data.template_options, (), config.model.trust_remote_code)
        tokenizer.image_processor = image_processor(job)
        context = job.architecture.context
        limit = min(config.data.max_prompt_length or context, context - 1)
        self._rows, self._held_out = load_prompts(job, limit, tokenizer, world, report.notice)

        self._stream = self._rows.stream(config.data.shuffle, config.seed, config.epoch_sizes(self._rows.sizes))
        self.digest = self._rows.digest()
        self.length = config.run_length(self._rows.sizes)
        self.limits = self._measure_large_rows(config.loss.objective.compares)

    def collect(self, step: int) -> tuple[Batch, dict[str, float]]:
        stream = self._stream
        row_numbers = [self._rows.next_usable(stream.draw, stream.upcoming) for _ in range(self._rows_per_batch)]
        batch = self._batch(step, self._rows, row_numbers)

        completions = [completion for summary in batch.summaries for completion in summary.completions]
        metrics = {
            "completions/mean_length": statistics.fmean(completion.length for completion in completions),
            "completions/clipped_ratio": statistics.fmean(completion.truncated for completion in completions),
        }
        return batch, metrics | self._rows.metrics()

    def held_out(self) -> Iterator[Batch]:
        rows = len(self._held_out)
        for start in range(0, rows, self._rows_per_batch):
            end = min(start + self._rows_per_batch, rows)
            yield self._batch(0, self._held_out, range(start, end))

    def state_dict(self) -> dict[str, object]:
        return {_RECORD: (self.digest, self._stream.drawn)}

    def load_state_dict(self, saved: SavedState) -> None:
        record = saved.get(_RECORD, tuple[str, list[int]])
        if record is None:  # The run had another source so far.
            return
        digest, drawn = record
        if digest == self.digest:
            self._stream.drawn = drawn
        else:
            self._report.notice("The rows have changed: they start from the beginning")

    def close(self) -> None:
        self._rows.close()
        self._held_out.close()

    def _measure_large_rows(self, compares: int) -> GroupLimits:
        """The limits of the rows that are likely to be the longest. All ranks call this together, and share them."""
        world = self._world
        own = GroupLimits(
            has_images=self._rows.has_images or self._held_out.has_images,
            largest_image=self._rows.largest_image,
        )
        for index in self._rows.large_rows[world.rank :: world.size]:
            group = self._group(0, self._rows.targets(index))
            own = own.joined(GroupLimits.of_group(group, compares))
        return functools.reduce(GroupLimits.joined, world.all_gather_object(own, GroupLimits))

    def _batch(self, step: int, rows: Prompts, row_numbers: Sequence[int]) -> Batch:
        """All ranks call this together. They take the rows in turn, and exchange their groups' summaries."""
        world = self._world
        held = {}
        for index in range(world.rank, len(row_numbers), world.size):
            held[index] = self._group(step, rows.targets(row_numbers[index]))

        own_summaries = {index: group.summary() for index, group in held.items()}
        by_rank = world.all_gather_object(own_summaries, dict[int, GroupSummary])
        summaries = [by_rank[index % world.size][index] for index in range(len(row_numbers))]
        return Batch(summaries, held)

    def _group(self, step: int, completions: list[Targets]) -> Group:
        """One row's completions. The first is the best, so it alone gets a reward of 1."""
        prompt_ids = np.array(completions[0].turns[0].context, np.int32)
        group = Group(step, prompt_ids, [], images=list(completions[0].images[0]))
        for member, targets in enumerate(completions):
            completion = _completion(targets, group)
            completion.rewards = {self._columns[0]: float(member == 0)}
            group.completions.append(completion)
        return group


def _completion(targets: Targets, group: Group) -> Completion:
    """The completion in which the model would have written these targets."""
    completion = Completion.started()
    for number, target in enumerate(targets.turns):
        if number > 0:  # The first turn's context is the prompt.
            context = np.array(target.context, np.int32)
            completion.turns.append(_next_turn(completion, context, targets.images[number], group))

        token_ids = np.array(target.ids, np.int32)
        logprobs = np.zeros(len(token_ids), np.float32)
        # No version of the policy sampled these, so the mismatch check leaves them out.
        versions = np.full_like(token_ids, -1)
        completion.extend(TokenData(token_ids, logprobs, versions))
    completion.finish_reason = "length" if targets.cut else "stop"
    return completion


def _next_turn(completion: Completion, context: Ints, images: Sequence[Image], group: Group) -> Turn:
    """The turn that puts `context`, which has these images, before the completion's next token."""
    start = len(completion.token_ids)
    history = completion.context(group.prompt_ids)
    if np.array_equal(context[: len(history)], history):
        images_so_far = len(completion.context_images(group.images))
        return Turn(start, context[len(history) :], images=list(images[images_so_far:]))
    return forked(start, context, images, group)  # The template has rewritten earlier turns.
