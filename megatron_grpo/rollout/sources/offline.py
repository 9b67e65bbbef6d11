"""Batches of DPO's pairs from prompt files, in place of an engine."""

import functools
from typing import Any

from megatron_grpo.checkpoint.resume import SavedRun
from megatron_grpo.data.completions import encode_completions
from megatron_grpo.data.tokenizer import load_tokenizer
from megatron_grpo.launch.job import Job
from megatron_grpo.metrics.reporter import Reporter
from megatron_grpo.parallel.world import World
from megatron_grpo.rollout.records import Batch, Completion, Group, GroupSummary
from megatron_grpo.rollout.sources.base import BatchSource
from megatron_grpo.rollout.sources.prompts import load_prompts


class OfflineSource(BatchSource):
    def __init__(self, job: Job, world: World, report: Reporter, saved: SavedRun | None) -> None:
        self._config, self._world, data = job.config, world, job.config.data
        self._tokenizer = load_tokenizer(job.tokenizer, data.template_options)
        limit = min(data.max_prompt_length or job.architecture.context, job.architecture.context - 1)
        self._context = job.architecture.context
        self._rows = load_prompts("train", job, limit, self._tokenizer, world, report.notice)
        self._digest, self._stream = self._rows.digest(), self._rows.stream(data.shuffle, job.config.seed)
        if saved and saved.has("pairs"):
            digest, drawn = saved.part("pairs", tuple[str, list[int]])
            if digest == self._digest:
                self._stream.drawn = drawn
            else:
                report.notice("The pairs have changed: they start from the beginning")

    def collect(self, step: int) -> tuple[Batch, dict[str, float]]:
        draw, world = functools.partial(self._rows.next_usable, self._stream.draw), self._world
        drawn = list(enumerate(draw() for _ in range(self._config.rollout.prompts_per_step)))
        held = {index: self._group(step, row) for index, row in drawn[world.rank :: world.size]}
        parts = world.all_gather_object(
            {index: group.summary() for index, group in held.items()}, dict[int, GroupSummary]
        )
        summaries = [parts[index % world.size][index] for index, _ in drawn]
        completions = [each for summary in summaries for each in summary.completions]
        metrics = {
            "completions/mean_length": sum(each.length for each in completions) / len(completions),
            "completions/clipped_ratio": sum(each.truncated for each in completions) / len(completions),
        }
        return Batch(summaries, held), metrics | self._rows.metrics()

    def parts(self) -> dict[str, Any]:
        return {"pairs": (self._digest, self._stream.drawn)} if self._world.rank == 0 else {}

    def close(self) -> None:
        self._rows.close()

    def _group(self, step: int, row: int) -> Group:
        prompt_ids, answers = encode_completions(self._rows[row], self._config.completion_columns, self._tokenizer)
        room, completions = min(self._config.rollout.max_completion_length, self._context - len(prompt_ids)), []
        for reward, ids in zip((1.0, 0.0), answers, strict=True):
            kept = ids[:room]
            completions.append(
                Completion(kept, [0.0] * len(kept), "stop" if kept == ids else "length", {"chosen": reward})
            )
        return Group(step, prompt_ids, completions)
