"""The mismatch between engine and trainer for a mixture in bfloat16, with and without routing replay.

python benchmarks/routing.py

One live step on a random Qwen3-MoE records the routes. Its rollouts are then replayed without them.
"""

import sys
import tempfile
from pathlib import Path

import megatron_grpo
from megatron_grpo.compat.processor import lacks_bfloat16

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support import live_settings, make_model, merged, training_steps

SHAPE = {"hidden_size": 256, "num_hidden_layers": 8, "initializer_range": 0.06, "tie_word_embeddings": False}
SHAPE |= {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 64, "norm_topk_prob": True}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = make_model(folder / "model", family="qwen3_moe", **SHAPE)
        rollout = {"routing_replay": True, "prompts_per_step": 16, "num_generations": 8, "max_completion_length": 64}
        sections = {"model": {"dtype": "bfloat16"}, "checkpoint": {"save": False}}
        live = live_settings(folder, model, max_steps=1, rollout=rollout | {"temperature": 1.0}, **sections)
        replayed = {"routing_replay": False, "replay": megatron_grpo.train(live) / "rollouts.jsonl"}
        megatron_grpo.train(merged(live, output_dir=folder / "without", rollout=replayed))
        print("The engine ran in", "float32" if lacks_bfloat16() else "bfloat16")
        for label, run in (("with routing replay", "run"), ("without", "without")):
            (step,) = training_steps(folder / run)
            shown = ("train_tokens", "rollout/")
            print(label, {key: round(value, 4) for key, value in step.items() if key.startswith(shown)})


if __name__ == "__main__":
    main()
