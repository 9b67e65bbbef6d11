"""Batches of completions that the data brings in its own columns, in place of an engine."""

import functools
import statistics

import numpy as np

from megatron_grpo.data.completions import encode_completions
from megatron_grpo.data.tokenizer import load_tokenizer
from megatron_grpo.launch.job import Job
from megatron_grpo.metrics.reporter import Listener
from megatron_grpo.parallel.world import World
from megatron_grpo.rollout.records import Batch, Completion, Group, GroupSummary, Rewards
from megatron_grpo.rollout.sources.base import BatchSource
from megatron_grpo.rollout.sources.setup import load_prompts
from megatron_grpo.state import SavedState


class OfflineSource(BatchSource):
    def __init__(self, job: Job, world: World, report: Listener) -> None:
        self._settings, self._world, self._report, data = job.config.rollout, world, report, job.config.data
        self._columns, self._context = job.config.completion_columns, job.architecture.context
        self._tokenizer = load_tokenizer(job.tokenizer, data.template_options, (), job.config.model.trust_remote_code)
        limit = min(data.max_prompt_length or self._context, self._context - 1)
        self._rows = load_prompts("train", job, limit, self._tokenizer, world, report.notice)
        self._digest, self._stream = self._rows.digest(), self._rows.stream(data.shuffle, job.config.seed)

    def collect(self, step: int) -> tuple[Batch, dict[str, float]]:
        draw, world = functools.partial(self._rows.next_usable, self._stream.draw), self._world
        drawn = list(enumerate(draw() for _ in range(self._settings.prompts_per_step)))
        held = {index: self._group(step, row) for index, row in drawn[world.rank :: world.size]}
        parts = world.all_gather_object({i: group.summary() for i, group in held.items()}, dict[int, GroupSummary])
        summaries = [parts[index % world.size][index] for index, _ in drawn]
        completions = [each for summary in summaries for each in summary.completions]
        metrics = {
            "completions/mean_length": statistics.fmean(each.length for each in completions),
            "completions/clipped_ratio": statistics.fmean(each.truncated for each in completions),
        }
        return Batch(summaries, held), metrics | self._rows.metrics()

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

    def _group(self, step: int, row: int) -> Group:
        prompt_ids, answers = encode_completions(self._rows[row], self._columns, self._tokenizer)
        room, completions = min(self._settings.max_completion_length, self._context - len(prompt_ids)), []
        for number, ids in enumerate(answers):
            kept = np.array(ids[:room], np.int32)
            rewards: Rewards = {self._columns[0]: float(number == 0)}
            # No version of the policy sampled these, so the mismatch check leaves them out.
            arrays = kept, np.zeros(len(kept), np.float32), np.full_like(kept, -1)
            completions.append(Completion(*arrays, finish_reason="length" if ids[room:] else "stop", rewards=rewards))
        return Group(step, np.array(prompt_ids, np.int32), completions)
