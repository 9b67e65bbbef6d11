"""The training phase on rollouts that share prefixes, in this checkout and in another.

python benchmarks/trees.py OTHER_CHECKOUT

Both replay the same random rollouts on SmolLM2-135M-Instruct, in turn. The first step warms up.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT, STEPS, rng = Path(__file__).resolve().parents[1], 3, random.Random(0)


def ids(count: int) -> list[int]:
    return [rng.randrange(100, 40_000) for _ in range(count)]


def completion(tokens: int, turns: list[dict] | None = None) -> dict:
    scored = {"logprobs": [0] * tokens, "finish_reason": "stop", "rewards": {"r": rng.random()}}
    return {"token_ids": ids(tokens), "turns": turns or [], **scored}


def shared_prompts() -> list[dict]:
    """16 prompts that share 400 of their 416 tokens, with 4 completions of 12 tokens."""
    system = ids(400)
    return [{"prompt_ids": system + ids(16), "completions": [completion(12) for _ in range(4)]} for _ in range(16)]


def forking_conversations() -> list[dict]:
    """2 conversations of 10 turns of 16 tokens after a prompt of 64. Each rewritten turn and its answer add 48."""

    def conversation() -> dict:
        history = ids(9 * 48)
        turns = [{"start": 16 * n, "token_ids": history[: 48 * n], "follows": "prompt"} for n in range(1, 10)]
        return completion(160, turns)

    return [{"prompt_ids": ids(64), "completions": [conversation(), conversation()]}]


def nothing_shared() -> list[dict]:
    """8 prompts of 64 tokens, with 4 completions of 32."""
    return [{"prompt_ids": ids(64), "completions": [completion(32) for _ in range(4)]} for _ in range(8)]


def train(checkout: Path, folder: Path, groups: list[dict]) -> list[dict]:
    rollout = {"replay": str(folder.with_name("groups.jsonl")), "max_completion_length": 160}
    rollout |= {"prompts_per_step": len(groups), "num_generations": len(groups[0]["completions"])}
    settings = {
        "max_steps": STEPS,
        "output_dir": str(folder),
        "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct", "dtype": "float32"},
        "rewards": [{"name": "r"}],
        "rollout": rollout,
        "loss": {"vllm_importance_sampling_correction": False},
        "parallel": {"max_tokens_per_microbatch": 2048},
        "checkpoint": {"save": False},
    }
    folder.with_suffix(".yaml").write_text(json.dumps(settings))
    command = [sys.executable, "-m", "megatron_grpo", "train", folder.with_suffix(".yaml")]
    subprocess.run(command, cwd=checkout, env=os.environ | {"PYTHONPATH": ""}, check=True, stdout=subprocess.DEVNULL)
    return list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    other = parser.parse_args().other
    for work in (shared_prompts, forking_conversations, nothing_shared):
        with tempfile.TemporaryDirectory() as name:
            folder, groups = Path(name), work()
            lines = [json.dumps({"step": step + 1, **group}) + "\n" for step in range(STEPS) for group in groups]
            (folder / "groups.jsonl").write_text("".join(lines))
            runs = [train(checkout, folder / label, groups) for checkout, label in ((other, "other"), (ROOT, "this"))]
        before, now = (statistics.mean(step["time/train"] for step in run[1:]) for run in runs)
        norms = " and ".join(f"{run[0]['grad_norm']:.4f}" for run in runs)
        figures = f"{before:.1f} s there, {now:.1f} s here, {before / now:.2f} times as fast"
        print(f"{work.__name__}: {figures}; gradient norms {norms}; saved {runs[1][0]['train_tokens_saved']:.0%}")


if __name__ == "__main__":
    main()
