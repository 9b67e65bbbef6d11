"""The mismatch between engine and trainer for a mixture in bfloat16, with and without routing replay.

python benchmarks/routing.py

One live step on a random Qwen3-MoE records the routes. Its rollouts are then replayed without them.
"""

import sys
import tempfile
from pathlib import Path

import megatron_grpo
from megatron_grpo import api
from megatron_grpo.compat import processor

sys.path.append(str(Path(__file__).resolve().parents[1]))
from megatron_grpo.training import rank
from tests.support.runs import live_settings, make_model, merged, training_steps

SHAPE = {
    "hidden_size": 256,
    "num_hidden_layers": 8,
    "initializer_range": 0.06,
    "tie_word_embeddings": False,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
}
ROLLOUT = {
    "routing_replay": True,
    "prompts_per_step": 16,
    "num_generations": 8,
    "max_completion_length": 64,
    "temperature": 1.0,
}


def print_mismatch(label: str, run: Path) -> None:
    (step,) = training_steps(run)
    shown = {name: round(value, 4) for name, value in step.items() if name.startswith(("train_tokens", "rollout/"))}
    print(label, shown)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = make_model(folder / "model", family="qwen3_moe", **SHAPE)
        sections = {"model": {"dtype": "bfloat16"}, "checkpoint": {"save": False}}
        live = live_settings(folder, model, max_steps=1, rollout=ROLLOUT, **sections)
        megatron_grpo.train(live)

        replayed = {"routing_replay": False, "replay": folder / "run" / "rollouts.jsonl"}
        megatron_grpo.train(merged(live, output_dir=folder / "without", rollout=replayed))

        print_mismatch("with routing replay", folder / "run")
        print_mismatch("without", folder / "without")


def run_as_rank() -> None:
    """A rank whose engine runs in bfloat16 also on a processor that is slow at it."""
    processor.lacks_bfloat16 = lambda: False
    rank.main(*sys.argv[1:])


if __name__ == "__main__":
    if sys.argv[1:]:
        run_as_rank()
    else:
        api.RANK_MODULE = Path(__file__).stem
        main()
