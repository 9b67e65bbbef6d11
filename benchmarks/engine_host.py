"""The host's time for one decode step, in the real vLLM and our `Engine`. Prints a Markdown table.

python benchmarks/engine_host.py [--sequences 256] [--steps 64] [--rounds 5]

The model runner is replaced by one that returns made-up tokens, so this measures the scheduler and all that happens
to a step's results. It leaves out the runner's own preparation of inputs. Times are the thread's CPU time: the
mean of the steps, in the best of several rounds.
"""

import argparse
import gc
import math
import os
import statistics
import tempfile
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
from markdown_table import print_header, print_row

from megatron_grpo.compat.megatron_cpu import hide_gpu_libraries
from megatron_grpo.config import load_config
from megatron_grpo.families import read_architecture
from megatron_grpo.job.prepare import Job
from megatron_grpo.runtime.placement import Placement, prepare_rank

VOCAB = 1024
PROMPT_LENGTH = 128
GROUP_SIZE = 8
WARMUP_STEPS = 20
MOST_KEPT = 256
# The name of each row, the size of its kept sets, and whether it looks for a stop string.
CASES = [
    ("plain", 0, False),
    ("top-p, 20 kept tokens", 20, False),
    ("top-p, 256 kept tokens", 256, False),
    ("plain, with a stop string", 0, True),
]


class MadeUpRunner:
    """Stands in for the executor's two calls, and counts its own time."""

    def __init__(self, core: Any) -> None:
        self._scheduler = core.scheduler
        self._rng = np.random.default_rng(0)
        self.kept = 0
        """The tokens that top-p keeps at each position."""
        self.top = 0
        """The likeliest tokens whose log-probs are returned."""
        self.seconds = 0.0
        core.model_executor.execute_model = self._execute
        core.model_executor.sample_tokens = lambda *_, **__: self._sampled

    def _execute(self, schedule: Any, **_: Any) -> Future[Any]:
        from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput

        start = time.thread_time()
        names = list(schedule.num_scheduled_tokens)
        sampled = self._rng.integers(2, VOCAB // 2, (len(names), 1))

        # The sampled token, and then the likeliest ones, of which it is the first.
        token_ids = (sampled + np.arange(-1, self.top).clip(0)).astype(np.int32)
        logprobs = np.full(token_ids.shape, -np.inf, np.float32)
        logprobs[:, : 1 + self.kept] = -1

        # A sequence whose prompt is still being read gets no token.
        new_tokens = sampled.tolist()
        for row, name in enumerate(names):
            if self._scheduler.requests[name].is_prefill_chunk:
                new_tokens[row] = []

        output = ModelRunnerOutput(
            req_ids=names,
            req_id_to_index={name: row for row, name in enumerate(names)},
            sampled_token_ids=new_tokens,
            logprobs=LogprobsLists(token_ids, logprobs, np.ones(len(names), np.int64)),
        )
        self._sampled: Future[Any] = Future()
        self._sampled.set_result(output)
        self.seconds += time.thread_time() - start
        return self._sampled


def start_engine(folder: Path, sequences: int, length: int) -> Any:
    """An engine on a tiny model, with room for so many sequences of that length."""
    import torch.distributed as dist
    from transformers import Qwen3Config

    from megatron_grpo.engine.settings import engine_settings
    from megatron_grpo.engine.vllm_engine import Engine

    Qwen3Config(
        architectures=["Qwen3ForCausalLM"],
        eos_token_id=1,
        vocab_size=VOCAB,
        hidden_size=32,
        intermediate_size=32,
        head_dim=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
    ).save_pretrained(folder)

    rollout = {"vllm_max_num_seqs": sequences, "top_k": MOST_KEPT, "vllm_kv_cache_gib": sequences * length / 2**20}
    config = load_config({"model": {"path": str(folder)}, "rollout": rollout})
    job = Job(config, read_architecture(folder), folder, folder, {}, training=False, deadline=math.inf)

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return Engine(engine_settings(job), length, [1], None, f"engine-host-{os.getpid()}-")


def stop_strings() -> Any:
    """A stop string that is sought through a real tokenizer, whose words never hold the string."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    from megatron_grpo.engine.request import StopStrings

    words = Tokenizer(models.WordLevel({str(number): number for number in range(VOCAB)}, unk_token="0"))
    return StopStrings(["</answer>"], PreTrainedTokenizerFast(tokenizer_object=words).decode)


def step_milliseconds(engine: Any, runner: MadeUpRunner, sequences: int, steps: int) -> float:
    """The mean time of a decode step, less the made-up runner's."""
    from megatron_grpo.engine.request import Decoding, logprobs_needed

    top_k = MOST_KEPT if runner.kept else 0
    runner.top = logprobs_needed(top_k, VOCAB)
    decoding = Decoding(2 * WARMUP_STEPS + steps, 1.0, top_k=top_k, trained=True)
    for number in range(sequences):
        prompt_ids = np.random.default_rng(number // GROUP_SIZE).integers(2, VOCAB, PROMPT_LENGTH)
        engine.add(str(number), prompt_ids, decoding, number)

    times = []
    for _ in range(WARMUP_STEPS + steps):
        runner.seconds = 0.0
        start = time.thread_time()
        ended = engine.step()
        times.append(time.thread_time() - start - runner.seconds)
        assert not ended

    for generated in engine.abort():
        assert len(generated.tokens.token_ids) > steps
        assert not runner.kept or set(generated.tokens.kept_counts) == {runner.kept}
    return 1000 * statistics.fmean(times[WARMUP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    os.environ.update(RANK="0", WORLD_SIZE="1", VLLM_LOGGING_LEVEL="ERROR")
    prepare_rank(Placement(0, 1, 0, 1))
    hide_gpu_libraries()

    with tempfile.TemporaryDirectory() as folder:
        length = PROMPT_LENGTH + 2 * WARMUP_STEPS + arguments.steps
        engine = start_engine(Path(folder), arguments.sequences, length)
        runner = MadeUpRunner(engine._engine.engine_core.engine_core)
        stop = stop_strings()
        gc.freeze()  # As a rank does.

        best: dict[str, float] = {}
        for _ in range(arguments.rounds):
            for name, kept, stops in CASES:
                runner.kept = kept
                engine._stop = stop if stops else None
                milliseconds = step_milliseconds(engine, runner, arguments.sequences, arguments.steps)
                best[name] = min(milliseconds, best.get(name, math.inf))
        engine.close()

    print_header(["sampling", "ms a step", "times plain"])
    for name, milliseconds in best.items():
        print_row([name, f"{milliseconds:.1f}", f"{milliseconds / best['plain']:.2f}"])


if __name__ == "__main__":
    main()
