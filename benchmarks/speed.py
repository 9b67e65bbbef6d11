"""Time this trainer and TRL in turn, on the same cores, model, dtype, prompts and lengths.

python benchmarks/speed.py [--gsm8k TRAIN_JSONL] [--only long short step scale images answers] [--model qwen3.5]

`long` and `short` are the training phase alone, on the same random rollouts. `step` is a whole step, with generation.
`scale` leaves TRL out, and compares `long` with ten times its batch. `images` is the training phase of SmolVLM,
with one image in each prompt and the completions of `long`. `answers` is the same with short ones.
"""

import argparse
import json
import random
import statistics
import tempfile
from pathlib import Path
from typing import Any

import contest
from markdown_table import print_table

from megatron_grpo.config import Config, load_config
from megatron_grpo.config.model import ParallelConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
GROUP_SIZE = 8
END_TOKEN = 2
# A prompt's tokens, and a completion's fewest and most.
SHAPES = {"long": (256, 16, 128), "short": (32, 32, 256)}
IMAGE_SHAPES = {"images": SHAPES["long"], "answers": (0, 4, 32)}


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

    config = transformers.Qwen3_5TextConfig(
        hidden_size=640,
        intermediate_size=2048,
        num_hidden_layers=12,
        vocab_size=49152,
        num_attention_heads=4,
        num_key_value_heads=1,
        linear_num_key_heads=6,
        linear_num_value_heads=6,
        tie_word_embeddings=True,
        eos_token_id=END_TOKEN,
    )
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForCausalLM(config)
    print(f"{model.num_parameters():,} parameters")

    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return str(folder)


def replay_config(folder: Path, arguments: argparse.Namespace, shape: str, copies: int = 1) -> Config:
    """Write rollouts of random tokens to replay. Every group has mixed rewards, so no completion can be skipped."""
    prompt_length, shortest, longest = (SHAPES | IMAGE_SHAPES)[shape]
    rng = random.Random(0)

    def random_ids(count: int) -> list[int]:
        return [rng.randrange(100, 49_000) for _ in range(count)]

    def completion(reward: float) -> dict[str, object]:
        ids = [*random_ids(rng.randint(shortest, longest) - 1), END_TOKEN]
        return {"token_ids": ids, "logprobs": [0.0] * len(ids), "finish_reason": "stop", "rewards": {"r": reward}}

    path = folder / "rollouts.jsonl"
    with path.open("w") as file:
        for step in range(1, arguments.warmup + arguments.steps + 1):
            for _ in range(arguments.groups):
                group = {
                    "step": step,
                    "prompt_ids": random_ids(prompt_length),
                    "completions": [completion(member % 2) for member in range(GROUP_SIZE)],
                }
                for _ in range(copies):
                    print(json.dumps(group), file=file)
    return load_config(settings(arguments, arguments.groups * copies, longest, replay=path))


def images_config(folder: Path, arguments: argparse.Namespace, shape: str) -> Config:
    """Random completions after prompts that each have their own picture, as one tile."""
    import PIL.Image
    import transformers

    one_tile = {"do_image_splitting": False}
    processor = transformers.AutoProcessor.from_pretrained(VISION_MODEL, **one_tile)
    config = replay_config(folder, arguments, shape)
    path = config.rollout.replay

    lines = []
    for number, line in enumerate(path.read_text().splitlines()):
        picture = PIL.Image.frombytes("RGB", (512, 512), random.Random(number).randbytes(3 * 512 * 512))
        picture.save(folder / f"{number}.png")
        # trl_side.py finds a group by the number in its prompt.
        content = [{"type": "image"}, {"type": "text", "text": str(number)}]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        (prompt_ids,) = processor(images=[[picture]], text=[text])["input_ids"]

        group = json.loads(line) | {"prompt_ids": prompt_ids, "images": [f"{number}.png"]}
        for completion in group["completions"]:
            completion["token_ids"][-1] = processor.tokenizer.eos_token_id
        lines.append(json.dumps(group))
    path.write_text("\n".join(lines))

    config = config.model_copy(update={"parallel": ParallelConfig(memory_trial=False)})  # The default token budget
    return config.changed("model", path=VISION_MODEL, image_processor_kwargs=one_tile)


def whole_step_config(folder: Path, arguments: argparse.Namespace) -> Config:
    """Write GSM8K's first questions as prompts to generate from."""
    count = (arguments.warmup + arguments.steps) * arguments.groups
    path = folder / "prompts.jsonl"
    with path.open("w") as file:
        for line in arguments.gsm8k.read_text().splitlines()[:count]:
            question = json.loads(line)["question"]
            print(json.dumps({"prompt": [{"role": "user", "content": question}], "answer": ""}), file=file)
    return load_config(settings(arguments, arguments.groups, 128), ["--data.path", str(path)])


def config_for(work: str, folder: Path, arguments: argparse.Namespace) -> Config:
    if work == "step":
        return whole_step_config(folder, arguments)
    if work in IMAGE_SHAPES:
        return images_config(folder, arguments, work)
    if work == "scale":
        return replay_config(folder, arguments, "long")
    return replay_config(folder, arguments, work)


def median_and_range(values: list[float], style: str = ".1f") -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def compare(ours: contest.Lines, other: contest.Lines, warmup: int) -> list[str]:
    """The table's cells. The ratio is taken step by step, as the steps' work differs."""
    our_seconds = [step["time/step"] for step in ours[warmup:]]
    other_seconds = [step["time/step"] for step in other[warmup:]]
    ratios = [theirs / mine for mine, theirs in zip(our_seconds, other_seconds, strict=True)]
    return [
        median_and_range(our_seconds),
        median_and_range(other_seconds),
        median_and_range(ratios, ".2f"),
        f"{ours[-1]['memory/peak_host_gib']:.2f}, {other[-1]['memory/peak_host_gib']:.2f}",
        f"{ours[0]['grad_norm']:.4f}, {other[0]['grad_norm']:.4f}",
        median_and_range([step["speed/mfu"] for step in ours[warmup:]], ".0%"),
    ]


def whole_step_notes(ours: contest.Lines, trl: contest.Lines, warmup: int) -> list[str]:
    """Where our step's time goes, and whether both trainers generated about as much."""
    timed = ours[max(1, warmup) :]  # The first step has no `time/between`.
    notes = []
    for name, phases in (("generation", ["generate"]), ("the rest", ["sync", "controller", "between"])):
        shares = []
        for step in timed:
            seconds = sum(step[f"time/{phase}"] for phase in phases)
            shares.append(seconds / step["time/step"])
        notes.append(f"Share of our whole step beside training, {name}: {median_and_range(shares, '.1%')}")

    our_tokens = sum(step["sampling/tokens_generated"] for step in ours)
    trl_tokens = sum(step["sampling/tokens_generated"] for step in trl)
    notes.append(f"Tokens generated: {our_tokens:.0f} and {trl_tokens:.0f}")
    return notes


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    contest.add_arguments(parser)
    parser.add_argument(
        "--only", nargs="+", default=[*SHAPES, "step"], choices=[*SHAPES, "step", "scale", *IMAGE_SHAPES]
    )
    parser.add_argument("--model", default=MODEL, help="a name or folder, or qwen3.5 for a random one")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's train.jsonl, for the whole step")
    parser.add_argument("--tokens", type=int, default=1536, help="our micro-batch; the default is 4 x (256 + 128)")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--groups", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--warmup", type=int, default=2, help="untimed steps, in which both trainers' memory grows")
    parser.add_argument("--profile", action="store_true", help="print our last step's slowest operators, without TRL")
    arguments = parser.parse_args()
    if "step" in arguments.only and not arguments.gsm8k:
        parser.error("the whole step needs --gsm8k")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    rows = []
    notes = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if arguments.model == "qwen3.5":
            arguments.model = random_qwen3_5(folder / "model")

        for work in arguments.only:
            config = config_for(work, folder, arguments)
            if arguments.profile:
                contest.ours(config.changed("profile", steps=[config.max_steps]))
                continue

            ours = contest.ours(config)
            if work == "scale":
                other = contest.ours(replay_config(folder, arguments, "long", copies=10))
            else:
                other = contest.trl(config, arguments)

            rows.append([work, *compare(ours, other, arguments.warmup)])
            print(rows[-1], flush=True)
            if work == "step":
                notes += whole_step_notes(ours, other, arguments.warmup)

    header = ["work", "our s", "TRL's s (scale: ours at 10 x)", "ratio", "peak GiB", "first gradient norms", "our MFU"]
    if rows:
        print_table(header, rows)
    for note in notes:
        print(note)


if __name__ == "__main__":
    main()
