"""The real controller against simulated engines at DAPO's batch of 512 x 16. Prints a Markdown table.

python benchmarks/controller.py [--sampling.max_staleness 1 ...]
"""

import argparse

from simulation import Cluster, Result, Workload

from megatron_grpo.config import load_config

BATCH, GROUP = 512, 16


def row(work: Workload, ours: Result, baselines: list[Result]) -> list[str]:
    trained_tokens = work.mean_length(ours.trained) * len(ours.trained) * GROUP
    return [
        *(f"{(len(ours.trained) / ours.seconds) / (len(base.trained) / base.seconds):.2f}" for base in baselines),
        f"{trained_tokens / ours.useful_tokens:.1%}",
        f"{work.mean_length(ours.trained) / work.mean_length(ours.useful_seen) - 1:+.2%}",
        f"{ours.controller_seconds / ours.seconds:.3%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--replicas", type=int, nargs="+", default=[1, 4, 16, 64, 256])
    parser.add_argument("--useful", type=float, nargs="+", default=[0.3, 0.45, 0.6])
    parser.add_argument("--steps", type=int, default=20)
    arguments, overrides = parser.parse_known_args()
    settings = {"model": {"path": "."}, "max_steps": arguments.steps, "sampling": {"dynamic": True}}
    config = load_config(settings | {"rollout": {"prompts_per_step": BATCH, "num_generations": GROUP}}, overrides)
    print("| replicas | useful | speed vs rounds of 1,536 | vs rounds of 512 ", end="")
    print("| useful tokens trained | length bias | controller time |")
    print("|---" * 7 + "|")
    for share in arguments.useful:
        work = Workload(share, GROUP, config.seed)
        for replicas in arguments.replicas:
            cluster = Cluster(config, work, replicas)
            cells = row(work, cluster.stream(), [cluster.rounds(size) for size in (3 * BATCH, BATCH)])
            print(f"| {replicas} | {share:.0%} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
