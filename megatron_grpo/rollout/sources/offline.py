"""Batches of completions that the data brings in its own columns, in place of an engine."""

import functools
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from megatron_grpo.data.completions import encode_completions, split_turns
from megatron_grpo.data.prompts import Prompts
from megatron_grpo.data.rows import Row
from megatron_grpo.data.tokenizer import load_tokenizer
from megatron_grpo.launch.job import Job
from megatron_grpo.metrics.reporter import Listener
from megatron_grpo.parallel.world import World
from megatron_grpo.rollout.environments.conversation import forked
from megatron_grpo.rollout.records import NO_IDS, Batch, Completion, Group, GroupSummary, TokenData, Turn
from megatron_grpo.rollout.sources.base import BatchSource
from megatron_grpo.rollout.sources.setup import load_prompts
from megatron_grpo.serialization import Ints
from megatron_grpo.state import SavedState


class OfflineSource(BatchSource):
    def __init__(self, job: Job, world: World, report: Listener) -> None:
        self._settings, self._world, self._report, data = job.config.rollout, world, report, job.config.data
        self._columns, self._context = job.config.completion_columns, job.architecture.context
        self._tokenizer = load_tokenizer(job.tokenizer, data.template_options, (), job.config.model.trust_remote_code)
        limit = min(data.max_prompt_length or self._context, self._context - 1)
        self._rows = load_prompts("train", job, limit, self._tokenizer, world, report.notice)
        self._held_out = load_prompts("test", job, limit, self._tokenizer, world, report.notice)
        self._stream = self._rows.stream(data.shuffle, job.config.seed, job.config.epoch_sizes(self._rows.sizes))
        self._digest, self.length = self._rows.digest(), job.config.run_length(self._rows.sizes)

    def collect(self, step: int) -> tuple[Batch, dict[str, float]]:
        draw = functools.partial(self._rows.next_usable, self._stream.draw)
        batch = self._batch(step, self._rows, [draw() for _ in range(self._settings.prompts_per_step)])
        completions = [each for summary in batch.summaries for each in summary.completions]
        metrics = {
            "completions/mean_length": statistics.fmean(each.length for each in completions),
            "completions/clipped_ratio": statistics.fmean(each.truncated for each in completions),
        }
        return batch, metrics | self._rows.metrics()

    def held_out(self) -> Iterator[Batch]:
        rows, size = range(len(self._held_out)), self._settings.prompts_per_step
        return (self._batch(0, self._held_out, rows[start : start + size]) for start in rows[::size])

    def state_dict(self) -> dict[str, object]:
        return {"pairs": (self._digest, self._stream.drawn)}

    def load_state_dict(self, saved: SavedState) -> None:
        digest, drawn = saved.get("pairs", tuple[str, list[int]]) or (self._digest, self._stream.drawn)
        if digest == self._digest:
            self._stream.drawn = drawn
        else:
            self._report.notice("The rows have changed: they start from the beginning")

    def close(self) -> None:
        self._rows.close()
        self._held_out.close()

    def _batch(self, step: int, rows: Prompts, numbers: Sequence[int]) -> Batch:
        world = self._world
        held = {i: self._group(step, rows[numbers[i]]) for i in range(world.rank, len(numbers), world.size)}
        parts = world.all_gather_object({i: group.summary() for i, group in held.items()}, dict[int, GroupSummary])
        return Batch([parts[index % world.size][index] for index in range(len(numbers))], held)

    def _group(self, step: int, row: Row) -> Group:
        """Only a single column can have several turns."""
        first, *later = split_turns(row, self._columns[0]) if len(self._columns) == 1 else [row]
        prompt, answers = encode_completions(first, self._columns, self._tokenizer)
        group = Group(step, np.array(prompt, np.int32), [])
        for number, ids in enumerate(answers):
            group.completions.append(completion := Completion.started())
            completion.rewards = {self._columns[0]: float(number == 0)}
            self._write(completion, ids, len(prompt))
        for each in later:
            context, (ids,) = encode_completions(each, self._columns, self._tokenizer)
            if not self._write(completion, ids, len(context), np.array(context, np.int32), group.prompt_ids):
                break
        return group

    def _write(
        self,
        completion: Completion,
        ids: list[int],
        before: int,
        context: Ints | None = None,
        prompt_ids: Ints = NO_IDS,
    ) -> bool:
        """Add a turn that follows `before` tokens, as far as there is room. A later one gives those as `context`."""
        start = len(completion.token_ids)
        room = max(0, min(self._settings.max_completion_length - start, self._context - before))
        if context is not None and room:
            history = completion.context(prompt_ids)  # A template may rewrite earlier turns, which forks the row.
            goes_on = np.array_equal(context[: len(history)], history)
            completion.turns.append(
                Turn(start, context[len(history) :]) if goes_on else forked(start, context, prompt_ids)
            )
        kept = np.array(ids[:room], np.int32)
        # No version of the policy sampled these, so the mismatch check leaves them out.
        completion.extend(TokenData(kept, np.zeros(len(kept), np.float32), np.full_like(kept, -1)))
        completion.finish_reason = "length" if ids[room:] or completion.truncated else "stop"
        return not completion.truncated
