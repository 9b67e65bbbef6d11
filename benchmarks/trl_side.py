"""TRL's side of contest.py, which runs this in a process of its own: python trl_side.py FOLDER"""

import functools
import json
import os
import resource
import runpy
import statistics
import sys
import time
from pathlib import Path
from typing import Any

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"

import PIL.Image
import torch
from datasets import Dataset
from transformers import AutoProcessor, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

FOLDER = Path(sys.argv[1])
SETTINGS = json.loads((FOLDER / "settings.json").read_text())
ROLLOUT = SETTINGS["rollout"]
GROUP_SIZE = ROLLOUT["num_generations"]
BATCH_SIZE = ROLLOUT["prompts_per_step"] * GROUP_SIZE
LONGEST = 320  # A prompt with its completion


def read(path: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def replayed() -> dict[str, Any]:
    """The trainer's arguments for training on our file of rollouts. A prompt is the number of a group in it."""
    groups = read(ROLLOUT["replay"])

    def recorded(prompts: list[Any], trainer: GRPOTrainer) -> dict[str, list[Any]]:
        rows = []
        for index, prompt in enumerate(prompts):  # TRL repeats a prompt for each of its completions.
            number = prompt if isinstance(prompt, str) else prompt[0]["content"][-1]["text"]
            group = groups[int(number)]
            rows.append((group, group["completions"][index % GROUP_SIZE]))
        return {
            "prompt_ids": [group["prompt_ids"] for group, _ in rows],
            "completion_ids": [completion["token_ids"] for _, completion in rows],
            "logprobs": [completion["logprobs"] for _, completion in rows],
            "recorded_reward": [completion["rewards"]["r"] for _, completion in rows],
        }

    def reward(recorded_reward: list[float], **_: Any) -> list[float]:
        return recorded_reward

    arguments: dict[str, Any] = {"reward_funcs": reward, "rollout_func": recorded}
    if "images" not in groups[0]:
        rows = [{"prompt": str(index)} for index in range(len(groups))]
        return arguments | {"train_dataset": Dataset.from_list(rows)}

    rows = []
    for index, group in enumerate(groups):
        picture = PIL.Image.open(Path(ROLLOUT["replay"]).parent / group["images"][0])
        rows.append({"prompt": [{"role": "user", "content": str(index)}], "image": picture})
    model = SETTINGS["model"]
    processor = AutoProcessor.from_pretrained(model["path"], padding_side="left", **model["image_processor_kwargs"])
    return arguments | {"train_dataset": Dataset.from_list(rows), "processing_class": processor}


def live() -> dict[str, Any]:
    """The trainer's arguments for generating from our prompts, with our reward function."""
    (entry,) = SETTINGS["rewards"]
    file, _, name = entry["function"].rpartition(":")
    function = functools.partial(runpy.run_path(file)[name], **entry["kwargs"])

    def reward(completions: list[Any], completion_ids: list[list[int]], answer: list[str], **_: Any) -> list[float]:
        return function(completions=completions, completion_ids=completion_ids, answer=answer)

    return {"reward_funcs": reward, "train_dataset": Dataset.from_list(read(SETTINGS["data"]["path"]))}


@torch.no_grad()
def evaluate(trainer: GRPOTrainer) -> float:
    """The mean reward of one sample for each held-out prompt, from the whole distribution."""
    rows = read(SETTINGS["eval"]["path"])
    tokenizer = trainer.processing_class
    inputs = tokenizer.apply_chat_template(
        [row["prompt"] for row in rows], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
    output = trainer.model.generate(**inputs, **sampling, max_new_tokens=ROLLOUT["max_completion_length"])

    prompt_width = inputs["input_ids"].shape[1]
    completion_ids = []
    for ids in output[:, prompt_width:].tolist():
        if tokenizer.eos_token_id in ids:  # Padding follows it.
            ids = ids[: ids.index(tokenizer.eos_token_id) + 1]
        completion_ids.append(ids)

    completions = [[{"content": text}] for text in tokenizer.batch_decode(completion_ids, skip_special_tokens=True)]
    return statistics.fmean(trainer.reward_funcs[0](completions, completion_ids, [row["answer"] for row in rows]))


class Recorder(TrainerCallback):
    """Times TRL's steps and evaluates its model, and keeps both as lines like those of our metrics.jsonl."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self.trainer = trainer
        self.lines: list[dict[str, float]] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.perf_counter() - self.start

    def on_log(self, _arguments: Any, state: Any, _control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" not in logs:
            return

        figures = {
            "time/step": self.seconds,
            "sampling/tokens_generated": logs["completions/mean_length"] * BATCH_SIZE,
            "memory/peak_host_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        }
        self.lines.append({"step": state.global_step, **logs, **figures})
        if SETTINGS["eval"]["path"] and state.global_step % SETTINGS["eval"]["steps"] == 0:
            self.lines.append({"step": state.global_step, "eval/reward": evaluate(self.trainer)})


def use_vllm() -> dict[str, Any]:
    """Give TRL's engine our settings for a CPU, and a weight sync that works there. Returns TRL's own settings."""
    from trl.generation import vllm_generation

    from megatron_grpo.compat.vllm import repack_output_layer

    def sync_weights(self: Any) -> None:
        """TRL would write into parameters that the CPU back end has replaced by packed copies."""
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": self._iter_named_params()})
        self.llm.apply_model(repack_output_layer)
        self.llm.reset_prefix_cache()

    vllm_generation.LLM = functools.partial(
        vllm_generation.LLM,
        dtype=SETTINGS["model"]["dtype"],
        enforce_eager=True,
        block_size=32,
        num_gpu_blocks_override=BATCH_SIZE * LONGEST // 32,
        kv_cache_memory_bytes=2**30,
    )
    vllm_generation.VLLMGeneration.sync_weights = sync_weights
    return {"use_vllm": True, "vllm_max_model_length": LONGEST, "vllm_importance_sampling_correction": False}


def main() -> None:
    optimizer = SETTINGS["optimizer"]
    engine_arguments = {}
    if SETTINGS["vllm"] and not ROLLOUT["replay"]:
        engine_arguments = use_vllm()

    arguments = GRPOConfig(
        output_dir=str(FOLDER),
        model_init_kwargs={"dtype": "float32"},  # Its default. `bf16` then means autocast.
        use_cpu=True,
        bf16=SETTINGS["model"]["dtype"] == "bfloat16",
        gradient_checkpointing=False,  # On by default, which costs TRL a second forward pass.
        per_device_train_batch_size=SETTINGS["microbatch"],
        gradient_accumulation_steps=BATCH_SIZE // SETTINGS["microbatch"],
        num_generations=GROUP_SIZE,
        max_completion_length=ROLLOUT["max_completion_length"],
        learning_rate=optimizer["learning_rate"],
        lr_scheduler_type=optimizer["lr_scheduler_type"],
        max_steps=SETTINGS["max_steps"],
        seed=SETTINGS["seed"],
        shuffle_dataset=SETTINGS["data"]["shuffle"],
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **engine_arguments,
    )
    task = replayed() if ROLLOUT["replay"] else live()
    trainer = GRPOTrainer(SETTINGS["model"]["path"], args=arguments, **task)

    recorder = Recorder(trainer)
    trainer.add_callback(recorder)
    trainer.train()
    (FOLDER / "results.json").write_text(json.dumps(recorder.lines))


main()
