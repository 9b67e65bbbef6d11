"""Get from vLLM what training needs: kept sets at a bearable cost, and routes from either model runner."""

import functools
from typing import Any

import numpy as np


@functools.cache
def drop_impossible_logprobs() -> None:
    """vLLM would make Python objects of all the top log-probs asked for, most of which top-p has set to -inf."""
    from vllm.v1.engine.logprobs import LogprobsProcessor

    update = LogprobsProcessor._update_sample_logprobs

    def trimmed(processor: Any, lists: Any) -> None:
        ids, logprobs, *rest = lists
        width = np.isfinite(logprobs).sum(1).max(initial=1)  # They are sorted, after the sampled token's.
        update(processor, (ids[:, :width], logprobs[:, :width], *rest))

    LogprobsProcessor._update_sample_logprobs = trimmed


class RouteRecorder:
    """Each request's routes [tokens but the last, all layers, k], also where it is aborted.

    The V2 model runner records them itself. For V1, which a CPU takes, hooks on the routers fill the same lists.
    """

    def __init__(self, engine: Any) -> None:
        from vllm.distributed import get_tp_group
        from vllm.model_executor.layers.fused_moe import routed_experts_capturer as capture

        core, config = engine.engine_core.engine_core, engine.vllm_config
        self._states, self._scheduler = engine.output_processor.request_states, core.scheduler
        self._blocks: dict[bytes, np.ndarray] = {}
        """The routes of the prefix cache's blocks, by their hashes."""
        if config.aux_output_config.enabled:
            if not get_tp_group().is_first_rank:  # It has a scheduler of its own here, but its worker records nothing.
                core.scheduler.aux_output_connector.take_output = lambda *_: None
            return
        self._runner = core.model_executor.driver_worker.model_runner
        self._capturer = capture.RoutedExpertsCapturer(config.scheduler_config.max_num_batched_tokens, config)
        capture.bind_routed_experts_capturer(self._runner.get_model(), self._capturer)
        self._runner.execute_model = functools.partial(self._record, self._runner.execute_model)

    def chunks(self, internal_id: str) -> list[np.ndarray]:
        """The list that grows while the request runs."""
        return self._states[internal_id].routed_experts_chunks

    def clear_cache(self) -> None:
        self._blocks.clear()

    def _record(self, execute: Any, schedule: Any, *arguments: Any, **options: Any) -> Any:
        result, batch, counts = (
            execute(schedule, *arguments, **options),
            self._runner.input_batch,
            schedule.num_scheduled_tokens,
        )
        names = batch.req_ids if counts else []
        rows = self._capturer.snapshot_routing_data(schedule.total_num_scheduled_tokens).cpu().numpy()
        parts = np.split(rows, np.cumsum([counts[name] for name in names]))
        size = self._scheduler.hash_block_size
        # A request may begin with blocks that another computes in the same step.
        for start, name, part in sorted(zip(batch.num_computed_tokens_cpu.tolist(), names, parts, strict=False)):
            chunks, hashes = self.chunks(name), self._scheduler.requests[name].block_hashes
            if sum(map(len, chunks)) != start:  # It is new, or was preempted.
                chunks[:] = [self._blocks[each] for each in hashes[: start // size]]
            chunks.append(part)
            if completed := range(start // size, min(len(hashes), (start + len(part)) // size)):
                chunks[:] = [np.concatenate(chunks)]
                for block in completed:
                    self._blocks.setdefault(hashes[block], chunks[0][block * size : (block + 1) * size].copy())
        return result
