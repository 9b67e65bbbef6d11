"""What to tell someone who gave a setting that does not exist. docs/migrating.md has the same names."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_MINIBATCHES = "optimizer.steps_per_generation, the number of mini-batches in a step, each with one update"
_TOKENS = "parallel.max_tokens_per_microbatch, which counts tokens and does not change the result"
# TRL's and verl's names, or the ends of them, with what stands for each here. None means that nothing does.
_THEIRS: dict[str, str | None] = {
    "num_train_epochs total_epochs": "num_train_epochs",
    "total_training_steps": "max_steps",
    "model_name_or_path model_name model.path": "model.path",
    "model_revision": "model.revision",
    "bf16 fp16 torch_dtype": "model.dtype, which is bfloat16 or float32",
    "gradient_checkpointing enable_gradient_checkpointing": "model.recompute: full",
    "dataset_name train_dataset train_files": "data.path or data.sources",
    "eval_dataset val_files": "eval.path or eval.sources",
    "shuffle_dataset": "data.shuffle",
    "prompt_key": "data.prompt_column",
    "generation_batch_size": "rollout.prompts_per_step, which counts prompts and not completions",
    "train_batch_size": "rollout.prompts_per_step",
    "num_generations rollout.n": "rollout.num_generations",
    "num_generations_eval": "eval.num_generations",
    "max_response_length max_new_tokens max_completion_length": "rollout.max_completion_length",
    "generation_kwargs engine_kwargs": "rollout.stop for stop strings, and rollout.vllm_kwargs for the engine",
    "per_device_train_batch_size per_device_eval_batch_size ppo_max_token_len_per_gpu": _TOKENS,
    "ppo_micro_batch_size ppo_micro_batch_size_per_gpu": _TOKENS,
    "gradient_accumulation_steps ppo_mini_batch_size": _MINIBATCHES,
    "ppo_epochs": "optimizer.num_iterations",
    "lr": "optimizer.learning_rate",
    "lr_warmup_steps": "optimizer.warmup_steps, which counts updates",
    "lr_warmup_steps_ratio": "optimizer.warmup_ratio",
    "lr_scheduler_kwargs min_lr_rate min_lr_ratio": "optimizer.min_lr, which is a rate and not a share of the peak",
    "grad_clip": "optimizer.max_grad_norm",
    "clip_ratio clip_ratio_low": "loss.epsilon",
    "clip_ratio_high": "loss.epsilon_high",
    "clip_ratio_c": "loss.dual_clip",
    "loss_agg_mode": "loss.loss_type: dapo, grpo or luspo",
    "kl_loss_coef use_kl_loss": "loss.beta, with loss.use_bias_correction_kl: false",
    "entropy_coeff": "loss.entropy_coef",
    "vllm_importance_sampling_cap": "loss.vllm_importance_sampling_clip_max",
    "adv_estimator": "advantage.estimator",
    "norm_adv_by_std_in_grpo": "advantage.scale_rewards",
    "overlong_buffer.len": "advantage.overlong_buffer_length",
    "penalty_factor": "advantage.overlong_penalty",
    "filter_groups.enable": "sampling.dynamic",
    "filter_groups.metric": "sampling.filter_reward",
    "max_num_gen_batches gen_batch_size": "sampling.max_groups_per_step",
    "reward_funcs custom_reward_function.path custom_reward_function.name": "rewards.function, in each entry of a list",
    "reward_weights": "rewards.weight, in each entry of a list",
    "environment_factory": "environment.factory",
    "max_tool_calling_iterations": "environment.max_turns",
    "vllm_enable_sleep_mode": "rollout.offload",
    "gpu_memory_utilization": "rollout.vllm_gpu_memory_utilization",
    "rollout.tensor_model_parallel_size": "rollout.vllm_tensor_parallel_size",
    "rollout.expert_parallel_size rollout.data_parallel_size": "rollout.vllm_expert_parallel_size",
    "vllm_mode": "rollout.engine_devices, which is 0 for a colocated engine",
    "save_freq": "checkpoint.save_steps",
    "save_total_limit": "checkpoint.keep",
    "resume_from_checkpoint": "the same output_dir, which resumes by itself",
    "eval_steps test_freq": "eval.steps",
    "report_to project_name trainer.logger": "wandb.project, mlflow.experiment or swanlab.project",
    "log_completions": "completions.groups_per_step",
    "repetition_penalty lora_dropout logging_steps use_vllm": None,
    "model.lora_alpha": "lora.lora_alpha",
    "peft_config use_peft lora_r lora_rank": "lora.r",
    "lora_target_modules model.target_modules": "lora.target_modules",
}
_ANSWERS = {name: ours for names, ours in _THEIRS.items() for name in names.split()}
_MISSPELT = 0.83  # Two letters swapped in a word of six


def advice(key: str, value: Any, known: Sequence[str]) -> Iterator[str]:
    """A line for an unknown key, or one for each of the other trainers' settings in an unknown section."""
    answered = [(leaf, name) for leaf in _leaves(key, value) if (name := _their_name(leaf))]
    for leaf, name in answered:
        ours = _ANSWERS[name]
        yield f"unknown setting {leaf}. " + (f"Here, use {ours}." if ours else "It has no counterpart here.")
    if not answered:
        guesses = " or ".join(_guesses(key, known))
        rest = f"Did you mean {guesses}?" if guesses else "docs/settings.md lists them all."
        yield f"unknown setting {key}. {rest}"


def _leaves(key: str, value: Any) -> Iterator[str]:
    yield key
    for name, item in value.items() if isinstance(value, Mapping) and not _their_name(key) else ():
        yield from _leaves(f"{key}.{name}", item)


def _their_name(key: str) -> str | None:
    return next((name for name in _ANSWERS if f".{key}".endswith(f".{name}")), None)


def _guesses(key: str, known: Sequence[str]) -> list[str]:
    """The same name in another section, or a misspelling of one. Its own section goes first, and evaluation last."""
    section, _, name = key.rpartition(".")
    names = {each: each.rpartition(".")[2] for each in known}
    close = difflib.get_close_matches(name.lower().replace("-", "_"), set(names.values()), 1, _MISSPELT)
    found = [each for each in known if names[each] in close]
    own = [each for each in found if each.rpartition(".")[0] == section]
    return own or [each for each in found if not each.startswith("eval.")] or found
