"""Batches and evaluations from the engines on these ranks."""

import functools
import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from torch import Tensor

from megatron_grpo.checkpoint.resume import SavedRun
from megatron_grpo.launch.job import Job
from megatron_grpo.launch.watchdog import Watchdog
from megatron_grpo.metrics.reporter import Listener
from megatron_grpo.model.fp8.emulation import rounded_weights
from megatron_grpo.parallel.world import World
from megatron_grpo.rewards.answers import vote
from megatron_grpo.rewards.pool import check_failure_rate
from megatron_grpo.rollout.engine.coordinator import Coordinator, Times
from megatron_grpo.rollout.engine.probe import sample_probe
from megatron_grpo.rollout.engine.replica import Replica, Task
from megatron_grpo.rollout.engine.vllm_engine import Decoding
from megatron_grpo.rollout.records import Batch, Completion, Group, GroupSummary, Sample
from megatron_grpo.rollout.sources.base import BatchSource
from megatron_grpo.rollout.sources.eval_metrics import evaluation_metrics
from megatron_grpo.rollout.sources.metrics import SamplingMetrics
from megatron_grpo.rollout.sources.partial_rollouts import restore_sampling, sampling_parts
from megatron_grpo.rollout.sources.setup import equip
from megatron_grpo.rollout.sources.values import estimate_values
from megatron_grpo.sampling.controller import Controller, Outcome, plain_controller
from megatron_grpo.sampling.filter import judge, keep_all

_ROLLOUTS_WITHOUT_CALLS = 32


class ColocatedSource(BatchSource):
    def __init__(
        self, job: Job, world: World, watchdog: Watchdog, report: Listener, saved: SavedRun | None = None
    ) -> None:
        config, rollout = job.config, job.config.rollout
        self._config, self._world, self._report = config, world, report
        self._link = Coordinator(world, rollout.vllm_tensor_parallel_size, rollout.deterministic)
        self._equipment, prompts, self._held_out = equip(job, world, self._link, watchdog, report.notice)
        self._engine, self._tokenizer = self._equipment.engine, self._equipment.tokenizer
        self._prompts, self._failure_shown, self._evaluated = prompts, False, False
        conversations = self._equipment.conversations
        self._without_calls: float | None = 0 if conversations and conversations.pool.schemas else None
        """Rollouts so far, while there are tools and none has been called."""
        self._times: Times | None = None
        """Of the batch under way, if there is one."""

        decoding = Decoding(rollout.max_completion_length, rollout.temperature)
        self._task = Task(
            prompts, decoding, str(config.seed), functools.partial(judge, config=config), config.max_steps
        )
        self._replica = Replica(self._task, self._equipment)
        self._tally = SamplingMetrics(config, saved)
        stream = prompts.stream(config.data.shuffle, config.seed)
        self._carried = stream, prompts.digest(), self._replica, self._link
        state = restore_sampling(saved, *self._carried, report.notice) if saved else None
        self.controller = Controller(config, functools.partial(prompts.next_usable, stream.draw), state)

    def generate(self, step: int, called: Callable[[], bool] = bool) -> bool:
        """Work on the step's batch until it is ready, or until the first rank is `called`. Returns whether it is."""
        controller = self.controller
        if self._times is None:
            controller.begin(self._config.max_steps - step)
            self._times = Times()
            self._clear_cache_for_repeatability()
        self._replica.resume(step - 1, controller.state.version - controller.lag)
        self._link.generate(controller, self._replica, self._times, called)
        return controller.done

    def collect(self, step: int) -> tuple[Batch, dict[str, float]]:
        if self._times is None or not self.controller.done:
            self.generate(step)
        assert self._times is not None
        times, self._times, outcome = self._times, None, self.controller.finish()
        figures = {"time/engine_idle": (times.whole - times.working) / self._world.size}
        if self._config.advantage.continuations:
            setting = self._config, self._task, self._equipment, self._link
            figures |= estimate_values(*setting, self._replica, outcome.fresh, step)
        groups, summaries = self._gather(outcome, self._replica)
        held = {
            index: msgspec.structs.replace(groups[position], step=step)
            for index, position in enumerate(outcome.batch)
            if position in groups
        }
        if group := next(iter(held.values()), None):
            texts = [(self._transcript(each), each.rewards) for each in group.completions]
            self._report.sample(Sample(step, self._tokenizer.decode(group.prompt_ids), texts))
        figures = self._world.all_reduce_sum(figures) | self._world.all_reduce_max(
            {"time/engine": times.whole, "time/controller": times.deciding}
        )
        batch = Batch([summaries[position] for position in outcome.batch], held)
        metrics = self._tally.metrics(outcome, summaries) | figures | self._prompts.metrics()
        self._check_tool_use(metrics, step)
        return batch, metrics

    def evaluate(self, steps_done: int) -> dict[str, float]:
        """Generation as in training, without a filter. Every evaluation has the same seeds, so they compare well."""
        config, settings, rows, start = self._config, self._config.eval, self._held_out, time.perf_counter()
        decoding = Decoding(
            settings.max_completion_length or config.rollout.max_completion_length,
            config.rollout.temperature if settings.temperature is None else settings.temperature,
            settings.top_p,
            settings.top_k,
        )
        if len(config.rewards) > 1 and not self._evaluated:
            deciding = (
                ", or where that does not apply, ".join(config.deciding_rewards) or "the weighted sum of the rewards"
            )
            threshold = config.scoring.pass_threshold
            self._report.notice(
                f"A completion is right when {deciding} is at least {threshold:g}. eval.reward chooses another."
            )
        self._evaluated = True
        controller = plain_controller(config, len(rows), settings.num_generations)
        task = Task(rows, decoding, f"{config.seed}/eval", keep_all, config.max_steps)
        replica = Replica(task, self._equipment)
        replica.resume(steps_done, 0)
        self._replica.pause()
        self._clear_cache_for_repeatability()
        self._link.generate(controller, replica, Times())
        groups, summaries = self._gather(controller.finish(), replica)
        own = {
            i: [
                vote(self._equipment.opening(rows[i], c) + c.last_text(self._tokenizer.decode))
                for c in group.completions
            ]
            for i, group in groups.items()
        }
        votes = {
            i: each for part in self._world.all_gather_object(own, dict[int, list[str]]) for i, each in part.items()
        }
        results = [(rows.label(i), summaries[i], votes[i]) for i in range(len(rows))]
        return evaluation_metrics(results, config) | {"time/eval": time.perf_counter() - start}

    def probe(self, step: int) -> list[Group]:
        """One group from each replica. It draws no prompt from the run's stream, and is not scored."""
        prompts, places = self._prompts, itertools.count(step)
        row = prompts[prompts.next_usable(lambda: next(places) % len(prompts))]
        prompt_ids = self._tokenizer.encode(row["prompt"])
        self._replica.pause()
        room, seed = self._equipment.max_length - len(prompt_ids), step * self._link.replicas + self._link.replica
        group = sample_probe(self._engine, prompt_ids, room, self._task.decoding, seed)
        return [
            each for each in self._world.all_gather_object(group if self._link.leads else None, Group | None) if each
        ]

    def parts(self) -> dict[str, Any]:
        return sampling_parts(self.controller.state, *self._carried) | self._tally.parts(self._world.rank)

    def load_weights(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        model = self._config.model
        if self._config.rollout.fp8 and model.fp8_emulate:
            tensors = rounded_weights(tensors, model.fp8 or "tensorwise")
        self._replica.pause()
        self._engine.load_weights(tensors)

    def sleep(self) -> None:
        self._engine.sleep()

    def close(self) -> None:
        self._prompts.close()
        self._held_out.close()
        self._equipment.close()

    def _clear_cache_for_repeatability(self) -> None:
        if self._config.rollout.deterministic:  # A cached prefix rounds otherwise than one computed anew.
            self._engine.clear_cache()

    def _check_tool_use(self, metrics: dict[str, float], step: int) -> None:
        if self._without_calls is None or metrics.get("tools/call_frequency"):
            self._without_calls = None
            return
        self._without_calls += metrics["rewards/scored"]
        if self._without_calls >= _ROLLOUTS_WITHOUT_CALLS or step == self._config.max_steps:
            self._report.notice(
                f"warning: there are tools, but no tool call was found in {self._without_calls:g} rollouts. See "
                "samples.jsonl: the model makes none, is cut off first, or writes them in a format that is not read"
            )
            self._without_calls = None

    def _transcript(self, completion: Completion) -> str:
        lines = [f"[{message['role']}] {message.get('content')}" for message in completion.messages]
        return "\n".join(lines) or self._tokenizer.decode(completion.token_ids)

    def _gather(self, outcome: Outcome, replica: Replica) -> tuple[dict[int, Group], dict[int, GroupSummary]]:
        """Of the groups that an outcome names: those on this rank, and the summaries of all."""
        replica.await_scores(outcome.counted)
        groups = {
            position: msgspec.structs.replace(replica.groups[position], version=outcome.version)
            for position in (*outcome.counted, *outcome.batch)
            if self._link.leads and position in replica.groups
        }
        replica.release(outcome.released)
        own = {position: group.summary() for position, group in groups.items()}
        parts = self._world.all_gather_object(
            (own, self._equipment.first_failure), tuple[dict[int, GroupSummary], str | None]
        )
        summaries = {position: summary for part, _ in parts for position, summary in part.items()}
        if first := next((failure for _, failure in parts if failure), None):
            self._check_failures(first, [summaries[position] for position in outcome.counted])
        return groups, summaries

    def _check_failures(self, first: str, summaries: list[GroupSummary]) -> None:
        failed = [each.failed for summary in summaries for each in summary.completions if each.rewards]
        check_failure_rate(sum(failed), len(failed), self._config.scoring, first)
        if not self._failure_shown:
            self._failure_shown = True
            self._report.notice(
                f"{first}\nCompletions that fail alone too are left out, and counted in rewards/failures."
            )
