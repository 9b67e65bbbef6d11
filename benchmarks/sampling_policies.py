"""Generated tokens and seconds for each useful group, under each sampling policy, with live vLLM.

python benchmarks/sampling_policies.py

Only the generation phase runs, on fixed weights, so that all policies face the same task: 16 of the
quick start's sums and 8 products that the model cannot do.
"""

import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from markdown_table import print_table

from megatron_grpo.config import load_config
from megatron_grpo.job.prepare import Job, prepare_job
from megatron_grpo.runtime.placement import Placement, prepare_rank

QUICK_START = Path(__file__).resolve().parents[1] / "examples" / "quickstart"
COMMON = "--max_steps 10 --rollout.prompts_per_step 4 --sampling.max_groups_per_step 24 --eval.path null"
FILTER = "--sampling.dynamic true --sampling.predict false"
DYNAMIC = f"{FILTER} --sampling.lookahead 0"
POLICIES = {
    "off": "--max_steps 20",
    "the filter": FILTER,
    "`max_staleness: 0`": f"{DYNAMIC} --sampling.max_staleness 0",
    "`screen_generations: 4`": f"{DYNAMIC} --sampling.screen_generations 4",
    "`max_extra_generations: 8`": f"{DYNAMIC} --sampling.max_extra_generations 8",
    "`buffer_size: 16`": f"{DYNAMIC} --sampling.buffer_size 16",
    "`predict: true`": f"{DYNAMIC} --sampling.predict true",
}


def write_prompts(path: Path) -> None:
    """Sums from the quick start, which has each in both orders, and products of numbers with three digits."""
    lines = (QUICK_START / "train.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines[:32:2]]
    for a, b in zip(range(317, 900, 73), range(883, 300, -71), strict=False):
        rows.append({"prompt": [{"role": "user", "content": f"What is {a} * {b}?"}], "answer": str(a * b)})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def generate(job: Job, placement: Placement) -> list[dict[str, Any]]:
    """Collect each step's batch from the initial weights. Returns each step's metrics, with its `seconds`."""
    prepare_rank(placement)

    # These import torch, which reads what `prepare_rank` has set.
    from megatron_grpo.checkpoint.adapters import initial_weights
    from megatron_grpo.engine.settings import engine_settings
    from megatron_grpo.engine.sync import WeightSync
    from megatron_grpo.metrics.reporter import Reporter
    from megatron_grpo.model.weights.local import LocalShards
    from megatron_grpo.parallel.groups import init_distributed
    from megatron_grpo.rollout.sources.colocated import ColocatedSource

    reporter = Reporter(job.config, sys.stderr, active=False)
    world, _ = init_distributed(job.config, placement)
    source = ColocatedSource(job, world, reporter)
    sync = WeightSync.from_files(engine_settings(job), world)
    weights = LocalShards(initial_weights(job).read)

    steps = []
    for step in range(1, job.config.max_steps + 1):
        source.update_weights(sync.update(weights, source.controller.state.version))
        start = time.perf_counter()
        _, metrics = source.collect(step)
        steps.append(metrics | {"seconds": time.perf_counter() - start})
    source.close()
    return steps


def measure(policy: str) -> list[str]:
    """Generate with a policy's settings, and return the table's cells."""
    with tempfile.TemporaryDirectory() as folder:
        write_prompts(Path(folder, "prompts.jsonl"))
        paths = ["--output_dir", folder, "--data.path", f"{folder}/prompts.jsonl"]
        job = prepare_job(load_config(QUICK_START / "config.yaml", paths + COMMON.split() + policy.split()))
        job.logs.mkdir()
        steps = generate(job, Placement(0, 1, 0, 1, f"file://{folder}/rendezvous"))

    # A dynamic run trains only on useful groups, and a group from the buffer counts again.
    useful_metric = "sampling/groups_trained" if job.config.sampling.dynamic else "sampling/groups_useful"
    useful = sum(step[useful_metric] for step in steps)
    places = len(steps) * job.config.rollout.prompts_per_step
    tokens = sum(step["sampling/tokens_generated"] for step in steps)
    seconds = sum(step["seconds"] for step in steps)
    return [f"{useful:.0f}", f"{useful / places:.0%}", f"{tokens / useful:.0f}", f"{seconds / useful:.2f}"]


def main() -> None:
    rows = []
    # A process can start only one engine.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, policy in POLICIES.items():
            cells = pool.submit(measure, policy).result()
            rows.append([name, *cells])
    print_table(["policy", "useful groups", "of the batches' places", "tokens each", "seconds each"], rows)


if __name__ == "__main__":
    main()
