"""The weight sync and the export of published models at real layouts, with no GPU.

    python benchmarks/weight_sync.py bytes    what a rank sends, receives and writes, from the real plans
    python benchmarks/weight_sync.py time     the Python time of Qwen3-30B-A3B's sync, with the real vLLM

Both need tools/fetch_sources.sh, for the configs.
"""

import argparse
import collections
import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cost import config_folder, read_job
from markdown_table import print_header, print_row, print_table

GB = 1e9
_V3_TRAINER = "--parallel.pipeline 16 --parallel.expert 16"
_30B_TRAINER = "--parallel.tensor 2 --parallel.expert 8"
_TENSOR = "--rollout.vllm_tensor_parallel_size"
_EXPERT = "--rollout.vllm_expert_parallel_size"
# The model, the trainer's GPUs, and the settings.
LAYOUTS = [
    ("Qwen3-8B", 16, f"--parallel.tensor 2 {_TENSOR} 1"),
    ("Qwen3-8B", 16, f"--parallel.tensor 2 {_TENSOR} 4 --rollout.engine_devices 8"),
    ("Qwen3-30B-A3B", 32, f"{_30B_TRAINER} {_TENSOR} 4"),
    ("Qwen3-30B-A3B", 32, f"{_30B_TRAINER} {_TENSOR} 1 {_EXPERT} 8"),
    ("Qwen3-30B-A3B", 32, f"{_30B_TRAINER} {_TENSOR} 4 --rollout.engine_devices 16"),
    ("DeepSeek-V3", 256, f"{_V3_TRAINER} {_TENSOR} 1 {_EXPERT} 64"),
    ("DeepSeek-V3", 256, f"{_V3_TRAINER} {_TENSOR} 8 {_EXPERT} 64"),
    ("DeepSeek-V3", 256, f"{_V3_TRAINER} {_TENSOR} 8 {_EXPERT} 64 --rollout.engine_devices 64"),
]
# With these widths the model keeps its 48 layers of 128 experts, and so all of its Python, but has little to copy.
_NARROW = {
    "hidden_size": 32,
    "moe_intermediate_size": 32,
    "intermediate_size": 32,
    "head_dim": 32,
    "vocab_size": 1024,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "eos_token_id": 1,
    "bos_token_id": 1,
}
GPUS_PER_NODE = 8


def make_job(folder: Path, gpus: int, settings: str) -> Any:
    from megatron_grpo.job.prepare import Job

    # `read_job` refuses engines on devices of their own, as cost.py cannot count them. The sync's plan can.
    words, _, engine_devices = settings.partition("--rollout.engine_devices")
    config, model = read_job(folder, gpus, f"--model.dtype bfloat16 {words}".split())
    if engine_devices:
        config = config.changed("rollout", engine_devices=int(engine_devices))
    return Job(config, model, folder, folder, {}, training=True, deadline=math.inf)


def sync_of(job: Any, rank: int, group: Any = None, device: str = "meta") -> Any:
    """That rank's part in the job's weight sync."""
    import torch

    from megatron_grpo.engine.settings import engine_settings
    from megatron_grpo.engine.sync import WeightSync
    from megatron_grpo.model.weights.layouts import TrainerLayout

    layout = TrainerLayout.of(job.config.parallel, job.architecture)
    return WeightSync(engine_settings(job), layout, rank, group, torch.device(device))


def model_tensors(job: Any) -> list[Any]:
    import torch

    from megatron_grpo.model.weights.slices import table_tensors

    return table_tensors(job.architecture, 1, torch.bfloat16)


def rounds_of(plan: list[Any]) -> list[Any]:
    """The all-to-alls of a sync's plan."""
    rounds = []
    for transfer in plan:
        rounds += transfer.rounds
    return rounds


def sync_cells(job: Any, gpus: int) -> list[str]:
    """A shard here is an even split of every tensor, which is less than vLLM holds: it replicates some."""
    tensors = model_tensors(job)
    total = sum(tensor.nbytes(tensor.whole) for tensor in tensors)
    experts = sum(tensor.nbytes(tensor.whole) for tensor in tensors if tensor.stacks_experts)
    tp_size = job.config.rollout.vllm_tensor_parallel_size
    ep_size = max(tp_size, job.config.rollout.vllm_expert_parallel_size)
    shard = (total - experts) / tp_size + experts / ep_size

    last_rank = sync_of(job, job.config.ranks - 1)
    start = time.thread_time()
    plan = last_rank.plan()
    planning_seconds = time.thread_time() - start
    rounds = rounds_of(plan)
    received = message_bytes([exchange.receives for exchange in rounds])
    already_held = sum(piece.nbytes for transfer in plan for piece in transfer.own_pieces)
    loaded = already_held + received

    middle_rank = sync_of(job, gpus // 2)
    sent = message_bytes([exchange.sends for exchange in rounds_of(middle_rank.plan())])
    return [
        f"{total / GB:.0f}",
        f"{shard / GB:.1f}",
        f"{loaded / GB:.1f}",
        f"{loaded / shard:.2f}",
        f"{received / GB:.1f}",
        f"{sent / GB:.1f}",
        str(len(rounds)),
        f"{planning_seconds:.1f}",
    ]


def export_cells(job: Any, gpus: int) -> list[str]:
    """The export's files, the nodes that write them, and the most that one rank writes."""
    from megatron_grpo.checkpoint.distributed_export import plan_files, waves
    from megatron_grpo.checkpoint.tensor_files import SHARD_BYTES

    files = plan_files(model_tensors(job), job.architecture, False, {}, SHARD_BYTES)
    written: collections.Counter[int] = collections.Counter()
    for wave in waves(files, gpus):
        for writer, file in wave.items():
            written[writer] += file.nbytes

    nodes = {writer // GPUS_PER_NODE for writer in written}
    return [str(len(files)), f"{len(nodes)} of {gpus // GPUS_PER_NODE}", f"{max(written.values()) / GB:.1f}"]


def print_bytes(scratch: str) -> None:
    sizes = ["GB in all", "shard", "last rank gets", "times its shard", "of that, from others"]
    print_header(["model", "GPUs", "settings", *sizes, "a middle trainer rank sends", "all-to-alls", "s to plan"])
    exports = {}
    for name, gpus, settings in LAYOUTS:
        job = make_job(config_folder(name, scratch), gpus, settings)
        print_row([name, gpus, settings, *sync_cells(job, gpus)])
        exports[name] = [name, gpus, *export_cells(job, gpus)]

    print()
    print_table(["export of", "GPUs", "files", "nodes that write", "GB of the busiest rank"], exports.values())


def message_bytes(messages: list[dict[int, list[Any]]]) -> int:
    """Each message has the pieces for, or from, each other rank."""
    total = 0
    for message in messages:
        for pieces in message.values():
            total += sum(piece.nbytes for piece in pieces)
    return total


def thread_seconds(action: Callable[[], object]) -> tuple[float, float]:
    """This thread's CPU time for the first call, which plans and checks, and the median of the next five."""
    times = []
    for _ in range(6):
        start = time.thread_time()
        action()
        times.append(time.thread_time() - start)
    return times[0], statistics.median(times[1:])


def local_shards(job: Any, device: str) -> Any:
    """The first rank's weights, as zeros. Each expert is a parameter of its own, as in Transformer Engine."""
    import torch

    from megatron_grpo.model.weights.local import LocalShards
    from megatron_grpo.model.weights.mapping import param_mappings

    tp_size = job.config.parallel.tensor
    parameters = {
        mapping.place: torch.zeros(mapping.shard_shape(tp_size), dtype=torch.bfloat16, device=device)
        for mapping in param_mappings(job.architecture, tp_size)
    }
    return LocalShards(lambda mapping: parameters[mapping.place].detach(), 0, tp_size)


def time_transfer(job: Any) -> tuple[float, float]:
    """The first rank's sending and receiving at real size, on the meta device, with a group that moves nothing."""
    from torch._C._distributed_c10d import FakeProcessGroup

    sync = sync_of(job, 0, FakeProcessGroup._create_internal(0, job.config.ranks))
    shards = local_shards(job, "meta")

    def transfer() -> None:
        # The slices are made as they are asked for.
        for _ in sync.update(shards, version=0).slices:
            pass

    return thread_seconds(transfer)


def print_times(scratch: str) -> None:
    """Time the transfer at real size, and the real vLLM's loading on a narrow model."""
    from megatron_grpo.runtime.placement import Placement, prepare_rank

    # Each of these two calls must come before the imports that follow it.
    placement = Placement(0, 1, 0, 1, f"file://{scratch}/rendezvous")
    prepare_rank(placement)
    from megatron_grpo.compat.megatron_cpu import hide_gpu_libraries

    hide_gpu_libraries()
    from megatron_grpo.engine.settings import engine_settings
    from megatron_grpo.engine.vllm_engine import Engine
    from megatron_grpo.model.weights.update import WeightUpdate
    from megatron_grpo.parallel.groups import init_distributed

    folder = config_folder("Qwen3-30B-A3B", scratch)
    rows = {}
    for name, gpus, settings in LAYOUTS:
        if name == "Qwen3-30B-A3B" and "engine_devices" not in settings:
            rows[f"transfer at real size, {gpus} GPUs, {settings}"] = time_transfer(make_job(folder, gpus, settings))

    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | _NARROW))
    job = make_job(folder, 1, "--rollout.vllm_kv_cache_gib 0.05")
    init_distributed(job.config, placement)
    engine = Engine(engine_settings(job), 64, [1], None, Path(scratch).name)

    sync = sync_of(job, 0, device="cpu")
    shards = local_shards(job, "cpu")
    rows["narrow, on one rank: all of a sync"] = thread_seconds(
        lambda: engine.update_weights(sync.update(shards, version=0))
    )
    slices = list(sync.update(shards, version=0).slices)
    loading = f"narrow: vLLM's reload alone, of {len(slices)} tensors"
    rows[loading] = thread_seconds(lambda: engine.update_weights(WeightUpdate(iter(slices), version=0)))
    engine.close()

    print_header(["part", "s of CPU, first sync", "later syncs"])
    for part, (first, later) in rows.items():
        print_row([part, f"{first:.2f}", f"{later:.2f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["bytes", "time"])
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        if arguments.what == "bytes":
            print_bytes(scratch)
        else:
            print_times(scratch)


if __name__ == "__main__":
    main()
