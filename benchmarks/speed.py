"""Time this trainer and TRL in turn, on the same cores, model, dtype, prompts and lengths.

python benchmarks/speed.py [--gsm8k TRAIN_JSONL] [--only long short step scale] [--model qwen3.5]
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path
from typing import Any

import contest

from megatron_grpo.config import Config, load_config

MODEL, GROUP_SIZE, END_TOKEN = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 2
# A prompt's tokens, and a completion's fewest and most.
SHAPES = {"long": (256, 16, 128), "short": (32, 32, 256)}


def settings(arguments: argparse.Namespace, groups: int, longest: int, **rollout: Any) -> dict[str, Any]:
    return {
        "max_steps": arguments.warmup + arguments.steps,
        "model": {"path": arguments.model, "dtype": arguments.dtype},
        "data": {"shuffle": False},
        "rewards": [{"name": "r", "function": f"{Path(__file__).with_name('alternating.py')}:reward"}],
        "rollout": {"prompts_per_step": groups, "max_completion_length": longest, **rollout},
        "loss": {"vllm_importance_sampling_correction": False},
        "parallel": {"max_tokens_per_microbatch": arguments.tokens},
    }


def random_qwen3_5(folder: Path) -> str:
    """Qwen3.5-0.8B's proportions at 103M parameters, with the vocabulary of `MODEL`."""
    import torch
    import transformers

    shape = {"hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 12, "vocab_size": 49152}
    shape |= {
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 6,
        "linear_num_value_heads": 6,
    }
    config = transformers.Qwen3_5TextConfig(**shape, tie_word_embeddings=True, eos_token_id=END_TOKEN)
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForCausalLM(config)
    print(f"{model.num_parameters():,} parameters")
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return str(folder)


def replay(folder: Path, arguments: argparse.Namespace, shape: str, copies: int = 1) -> Config:
    """Random tokens. Every group has mixed rewards, so no completion can be skipped."""
    (prompt, shortest, longest), rng, path = SHAPES[shape], random.Random(0), folder / "rollouts.jsonl"

    def ids(count: int) -> list[int]:
        return [rng.randrange(100, 49_000) for _ in range(count)]

    def completion(reward: float) -> dict[str, object]:
        tokens = [*ids(rng.randint(shortest, longest) - 1), END_TOKEN]
        return {"token_ids": tokens, "logprobs": [0.0] * len(tokens), "finish_reason": "stop", "rewards": {"r": reward}}

    with path.open("w") as file:
        for step in range(1, arguments.warmup + arguments.steps + 1):
            for _ in range(arguments.groups):
                group = {
                    "step": step,
                    "prompt_ids": ids(prompt),
                    "completions": [completion(i % 2) for i in range(GROUP_SIZE)],
                }
                file.write(f"{json.dumps(group)}\n" * copies)
    return load_config(settings(arguments, arguments.groups * copies, longest, replay=path))


def whole_step(folder: Path, arguments: argparse.Namespace) -> Config:
    with (folder / "prompts.jsonl").open("w") as file:
        for line in arguments.gsm8k.read_text().splitlines()[: (arguments.warmup + arguments.steps) * arguments.groups]:
            print(
                json.dumps({"prompt": [{"role": "user", "content": json.loads(line)["question"]}], "answer": ""}),
                file=file,
            )
    return load_config(settings(arguments, arguments.groups, 128), ["--data.path", file.name])


def spread(values: list[float], style: str = ".1f") -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def compare(name: str, first: contest.Lines, second: contest.Lines, warmup: int) -> list[str]:
    """The ratio is taken step by step, as the steps' work differs."""
    times = [[step["time/step"] for step in steps[warmup:]] for steps in (first, second)]
    peaks = [steps[-1]["memory/peak_host_gib"] for steps in (first, second)]
    ratios = spread([b / a for a, b in zip(*times, strict=True)], ".2f")
    norms = f"{first[0]['grad_norm']:.4f}, {second[0]['grad_norm']:.4f}"
    mfu = spread([step["speed/mfu"] for step in first[warmup:]], ".0%")
    return [name, *map(spread, times), ratios, f"{peaks[0]:.2f}, {peaks[1]:.2f}", norms, mfu]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    contest.add_arguments(parser)
    parser.add_argument("--only", nargs="+", default=[*SHAPES, "step"], choices=[*SHAPES, "step", "scale"])
    parser.add_argument("--model", default=MODEL, help="a name or folder, or qwen3.5 for a random one")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's train.jsonl, for the whole step")
    parser.add_argument("--tokens", type=int, default=1536, help="our micro-batch; the default is 4 x (256 + 128)")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--groups", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--warmup", type=int, default=2, help="untimed steps, in which both trainers' memory grows")
    parser.add_argument("--profile", action="store_true", help="print our last step's slowest operators, without TRL")
    arguments, rows, notes = parser.parse_args(), [], []
    if "step" in arguments.only and not arguments.gsm8k:
        parser.error("the whole step needs --gsm8k")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if arguments.model == "qwen3.5":
            arguments.model = random_qwen3_5(folder / "model")
        for work in arguments.only:
            config = (
                whole_step(folder, arguments)
                if work == "step"
                else replay(folder, arguments, work.replace("scale", "long"))
            )
            if arguments.profile:
                contest.ours(config.changed("profile", steps=[config.max_steps]))
                continue
            first = contest.ours(config)
            if work == "scale":
                second = contest.ours(replay(folder, arguments, "long", copies=10))
            else:
                second = contest.trl(config, arguments)
            rows.append(compare(work, first, second, arguments.warmup))
            print(rows[-1], flush=True)
            if work == "step":
                timed = first[max(1, arguments.warmup) :]
                for name, parts in {"generation": ["generate"], "the rest": ["sync", "controller", "between"]}.items():
                    shares = [sum(step[f"time/{part}"] for part in parts) / step["time/step"] for step in timed]
                    notes.append(f"Share of our whole step beside training, {name}: {spread(shares, '.1%')}")
                tokens = [sum(step["sampling/tokens_generated"] for step in steps) for steps in (first, second)]
                notes.append(f"Tokens generated: {tokens[0]:.0f} and {tokens[1]:.0f}")
    header = ["work", "our s", "TRL's s (scale: ours at 10 x)", "ratio", "peak GiB", "first gradient norms", "our MFU"]
    if rows:
        print(contest.table(header, rows), *notes, sep="\n")


if __name__ == "__main__":
    main()
