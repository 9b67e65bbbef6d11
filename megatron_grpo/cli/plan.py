"""Estimate a run's memory on each device, and list the layouts that fit. Needs no GPU and no weights."""

import argparse
from collections.abc import Sequence

from megatron_grpo.config import load_config
from megatron_grpo.config.model import AXES
from megatron_grpo.errors import InputError
from megatron_grpo.launch.job import read_models, read_reward_models
from megatron_grpo.launch.layout import layout_errors

_SHOWN_LAYOUTS = 10
_CLUSTER = argparse.ArgumentParser("megatron-grpo plan CONFIG", add_help=False, allow_abbrev=False)
_CLUSTER.add_argument("--gpus", type=int, help="in the whole job (default: as many as the config's layout has)")
_CLUSTER.add_argument("--gpus-per-node", type=int, default=8, help="default: 8")
_CLUSTER.add_argument("--gpu-gib", type=float, default=80, help="one GPU's memory (default: 80)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", help="a YAML file of settings")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = _CLUSTER.format_help()


def run(arguments: argparse.Namespace) -> None:
    cluster, settings = _CLUSTER.parse_known_args(arguments.settings)
    config = load_config(arguments.config, settings)
    model, frozen = read_models(config)
    devices = config.parallel.ranks if cluster.gpus is None else cluster.gpus - config.rollout.engine_devices
    if min(devices, cluster.gpus_per_node) < 1 or not 0 < cluster.gpu_gib < float("inf"):
        raise InputError("--gpus-per-node and --gpu-gib must be above 0, and --gpus above rollout.engine_devices")
    from megatron_grpo.cli.memory import GIB, Planner

    planner = Planner(model, int(cluster.gpu_gib * GIB), frozen, read_reward_models(config))
    config = config.changed("parallel", data=config.parallel.data or max(1, devices // config.parallel.model_ranks))
    errors = list(layout_errors(config, model, frozen))
    if config.parallel.ranks != devices:
        errors.append(f"it has {config.parallel.ranks} ranks, and there are {devices} GPUs")
    if errors:
        print("The config's layout cannot run: " + "; ".join(errors))
    else:
        plan = planner.plan(config)
        print(f"The config's layout on {devices} GPUs, in GiB on each. Activations and phases are estimates.\n")
        parts, rows = ("weights", "gradients", "optimizer", "reference", "activations", "fp8_weights", "workspace"), []
        for number, stage in enumerate(plan.stages):
            sizes = [*(getattr(stage, name) for name in parts), *plan.phases(stage).values()]
            rows.append([number, f"{stage.parameters:,}", *(f"{size / GIB:.2f}" for size in sizes)])
        _table(["stage", "parameters", *parts, *plan.phases(plan.stages[0])], rows)
        if config.generates:
            weights, cache = plan.engine_weights / GIB, plan.engine_cache / GIB
            print(f"\nThe engine has {weights:.2f} of weights and {cache:.2f} of cache: {plan.cache_tokens:,} tokens.")
        if plan.reward_models:
            print(f"Reward models take {plan.reward_models / GIB:.2f} beside it.")
        host = max(stage.host for stage in plan.stages) * min(devices, cluster.gpus_per_node) / GIB
        disk = plan.checkpoint / GIB
        print(f"A node needs up to {host:.0f} GiB of host memory. A checkpoint has {disk:.1f} GiB.")
        print(f"It does not fit: {plan.obstacle}." if plan.obstacle else f"It fits {cluster.gpu_gib:g} GiB.")
        if plan.tight and not plan.obstacle:
            print(f"That is tight: it needs {plan.peak / GIB:.1f} GiB, which leaves little for these estimates' error.")

    plans = planner.layouts(config, devices, cluster.gpus_per_node)
    print(f"\n{len(plans)} layouts fit {devices} GPUs of {cluster.gpu_gib:g} GiB.", end=" ")
    if not plans:
        print("Lower parallel.max_tokens_per_microbatch or the lengths, or use more GPUs.")
        return
    print("Those with room to spare, and the least recomputation and model parallelism:\n")
    rows = []
    for plan in plans[:_SHOWN_LAYOUTS]:
        rest = plan.config.model.recompute, plan.config.rollout.vllm_tensor_parallel_size, f"{plan.peak / GIB:.1f}"
        rows.append([*(getattr(plan.config.parallel, name) for name in AXES), *rest, "tight" * plan.tight])
    _table([*AXES, "recompute", "engine ranks", "peak GiB", ""], rows)


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
