"""From TRL's arguments to settings. TRL's steps are optimizer updates, and the settings' are rollout steps."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from megatron_grpo.errors import InputError
from megatron_grpo.trl.config import GRPOConfig, Unset

Settings = dict[str, Any]

_SAME_NAMES = {
    "rollout": "num_generations max_completion_length temperature top_p top_k min_p vllm_tensor_parallel_size",
    "eval": "top_p top_k min_p",
    "advantage": "scale_rewards multi_objective_aggregation",
    "loss": """loss_type epsilon epsilon_high delta beta use_bias_correction_kl importance_sampling_level
        mask_truncated_completions top_entropy_quantile off_policy_mask_threshold sapo_temperature_pos
        sapo_temperature_neg vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg entropy_coef use_adaptive_entropy
        entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target""",
    "reference": "sync_ref_model ref_model_mixup_alpha",
    "optimizer": "learning_rate adam_beta1 adam_beta2 adam_epsilon weight_decay num_iterations",
}
# The trainer counts TRL's steps, and finds its files, by what it gave for these.
_RESERVED = """max_steps num_train_epochs output_dir parallel rewards model.path lora.r lora.adapter
    rollout.prompts_per_step rollout.num_generations optimizer.steps_per_generation optimizer.num_iterations
    eval.steps"""
# For a prompt and tools' results. The engine's cache must hold a whole conversation, so not the model's context.
_CONVERSATION_TOKENS = 8192


class Schedule(NamedTuple):
    """A run's length, in optimizer updates."""

    per_generation: int
    per_epoch: int
    total: int


def prompts_per_step(args: GRPOConfig) -> int:
    return (args.generation_batch_size or 0) // args.num_generations


def updates_per_generation(args: GRPOConfig) -> int:
    return (args.steps_per_generation or 0) // args.gradient_accumulation_steps * args.num_iterations


def schedule(args: GRPOConfig, rows: int) -> Schedule:
    """For a data set of that many prompts."""
    updates, generations = updates_per_generation(args), rows // prompts_per_step(args)
    if not generations:
        needed = f"generation_batch_size / num_generations is {prompts_per_step(args)}"
        raise InputError(f"train_dataset has {rows} prompts, too few for one batch: {needed}")
    total = args.max_steps if args.max_steps >= 0 else math.ceil(args.num_train_epochs * generations * updates)
    if total <= 0 or total % updates:
        cause = f"max_steps is {total}" if args.max_steps >= 0 else f"num_train_epochs gives {total} steps"
        whole = f"a run is made of whole generations, each of {updates} steps"
        raise InputError(f"{cause}, but {whole}: set max_steps={max(1, math.ceil(total / updates)) * updates}")
    return Schedule(updates, generations * updates, total)


def translate(args: GRPOConfig, model: Any, multi_turn: bool = False, loaded_as: Any = None) -> Settings:
    """All settings that follow from the arguments, but for the run's length.

    `model` is transformers' config, and `loaded_as` the dtype of a model that was given as an object.
    """
    same = {section: _given(args, names) for section, names in _SAME_NAMES.items()}
    loading, text = args.section("model_init_kwargs"), model.get_text_config()
    if getattr(text, "attention_dropout", 0) and not args.disable_dropout:
        raise InputError(f"the model's attention_dropout is {text.attention_dropout}: set disable_dropout=True")
    dtype = loaded_as or loading.get("dtype", loading.get("torch_dtype", "float32"))
    dtype = str(model.dtype or "float32" if dtype == "auto" else dtype).removeprefix("torch.")
    aux_loss = args.router_aux_loss_coef
    if aux_loss is None and hasattr(text, "output_router_logits"):
        aux_loss = getattr(text, "router_aux_loss_coef", None)
    own = {
        "seed": args.seed,
        "model": {
            "dtype": "bfloat16" if args.bf16 else dtype,
            "recompute": "full" if args.gradient_checkpointing else "none",
            "trust_remote_code": loading.get("trust_remote_code", args.trust_remote_code),
        },
        "data": {"shuffle": args.shuffle_dataset, "drop_last": True, "max_rejected_rate": 0},
        # TRL stops when a reward raises, and sets it no time limit.
        "scoring": {"max_failure_rate": 0, "timeout": args.ddp_timeout, "parse_messages": True},
        "rollout": {"prompts_per_step": prompts_per_step(args), "deterministic": args.full_determinism},
        "loss": {"router_aux_loss_coef": aux_loss or 0},
        "optimizer": _optimizer(args),
        "parallel": {"timeout": args.ddp_timeout} | args.section("parallel"),
        "eval": {"num_generations": args.num_generations_eval or args.num_generations, "on_start": args.eval_on_start},
    }
    sampling = {"data": {"chat_template_kwargs": args.section("chat_template_kwargs")}}
    sampling |= {"rollout": args.section("generation_kwargs")}
    lengths = _conversations(args, text.max_position_embeddings) if multi_turn else _prompt_length(args)
    settings = merged(same, own, sampling, lengths, _engine(args), _reference(args), _checkpoints(args), _loggers(args))
    _leave_to_auto(settings, args)
    return settings


def overrides(args: GRPOConfig) -> Settings:
    """The user's own settings."""
    given = args.section("settings")
    for key in _RESERVED.split():
        section, _, name = key.partition(".")
        if section in given and (not name or name in given[section]):
            raise InputError(f"settings has {key}, which follows from the arguments of GRPOConfig and GRPOTrainer")
    return given


def drop_later_choices(settings: Settings, args: GRPOConfig) -> None:
    """Remove what `translate` did not choose in earlier releases, so that it does not count as the script's change."""
    keys = ["scoring.parse_messages", "environment.reuse_instances"]
    if not args.use_vllm:
        keys += [f"loss.vllm_importance_sampling_{name}" for name in ("correction", "mode", "clip_min", "clip_max")]
    given = overrides(args)
    for key in keys:
        section, _, name = key.partition(".")
        if name not in given.get(section, {}):
            settings.get(section, {}).pop(name, None)


def merged(*parts: Mapping[str, Any]) -> Settings:
    """Later parts' keys take the place of earlier ones', within each section."""
    whole: Settings = {}
    for key, value in (item for part in parts for item in part.items()):
        whole[key] = whole.get(key, {}) | dict(value) if isinstance(value, Mapping) else value
    return whole


def _leave_to_auto(settings: Settings, args: GRPOConfig) -> None:
    """Remove the settings whose arguments were left for `parallel.auto` to choose."""
    if args.gradient_checkpointing is None:
        del settings["model"]["recompute"]
    rollout = settings["rollout"]
    for name, value in list(rollout.items()):
        if isinstance(value, Unset):
            del rollout[name]


def _given(args: GRPOConfig, names: str) -> Settings:
    """None leaves a sampling limit off. Elsewhere the setting takes it, or refuses it."""
    values = {name: getattr(args, name) for name in names.split()}
    return {name: value for name, value in values.items() if value is not None or name not in ("top_k", "min_p")}


def _optimizer(args: GRPOConfig) -> Settings:
    floor, kind = args.section("lr_scheduler_kwargs"), args.lr_scheduler_type
    warmup = 0 if kind == "constant" else args.warmup_steps  # transformers' constant schedule has none.
    return {
        "lr_scheduler_type": kind.removesuffix("_with_min_lr"),
        "min_lr": floor.get("min_lr", floor.get("min_lr_rate", 0) * args.learning_rate),
        **({"warmup_ratio": warmup} if 0 < warmup < 1 else {"warmup_steps": int(warmup)}),
        "max_grad_norm": max(0, args.max_grad_norm or 0),
        "steps_per_generation": updates_per_generation(args) // args.num_iterations,
    }


def _engine(args: GRPOConfig) -> Settings:
    """vLLM samples whatever `use_vllm` says, so the correction for its log-probs applies either way."""
    names = [f"vllm_importance_sampling_{name}" for name in ("correction", "clip_min", "clip_max")]
    correction = _given(args, " ".join(names))
    mode = args.vllm_importance_sampling_mode
    # Without `use_vllm`, TRL trains on every completion. Its default mode would mask long ones in bfloat16.
    is_left_open = isinstance(mode, Unset) and not args.use_vllm
    correction["vllm_importance_sampling_mode"] = "token_truncate" if is_left_open else mode

    # TRL's defaults for memory are meant for its own vLLM, so they count only where a script has asked for that.
    memory: Settings = {}
    if args.use_vllm or args.vllm_gpu_memory_utilization != GRPOConfig.vllm_gpu_memory_utilization:
        memory["vllm_gpu_memory_utilization"] = args.vllm_gpu_memory_utilization
    if args.use_vllm:
        memory["offload"] = args.vllm_enable_sleep_mode
    return {"loss": correction, "rollout": memory}


def _prompt_length(args: GRPOConfig) -> Settings:
    context = args.vllm_max_model_length
    if not context:
        return {}
    if context <= args.max_completion_length:
        raise InputError(f"vllm_max_model_length is {context}, which leaves no prompt beside max_completion_length")
    return {"data": {"max_prompt_length": context - args.max_completion_length}}


def _conversations(args: GRPOConfig, context: int) -> Settings:
    """TRL reuses environments, cuts no tool's result, and bounds turns only by their tokens unless told to."""
    calls, room = args.max_tool_calling_iterations, args.max_completion_length
    length = min(context, args.vllm_max_model_length or _CONVERSATION_TOKENS + room)
    limits = {"max_turns": room if calls is None else calls + 1, "max_length": length, "reuse_instances": True}
    return {"environment": limits | {"timeout": args.ddp_timeout, "max_observation_characters": 2**31}}


def _reference(args: GRPOConfig) -> Settings:
    if not args.sync_ref_model:
        return {}
    steps, rest = divmod(args.ref_model_sync_steps, updates := updates_per_generation(args))
    if rest:
        between = f"the reference moves between generations, each of {updates} steps: make it a multiple of that"
        raise InputError(f"ref_model_sync_steps is {args.ref_model_sync_steps}, but {between}")
    return {"reference": {"ref_model_sync_steps": steps}}


def _checkpoints(args: GRPOConfig) -> Settings:
    """When to save is left to transformers' own callback."""
    if args.save_strategy == "no":
        return {"checkpoint": {"save": False}}
    limit = args.save_total_limit if (args.save_total_limit or 0) > 0 else None
    keeps_best = bool(limit and args.metric_for_best_model)
    if keeps_best and not (args.metric_for_best_model in ("reward", "eval_reward") and args.greater_is_better):
        raise InputError("with save_total_limit, metric_for_best_model must be 'reward', and greater_is_better true")
    return {"checkpoint": {"save_minutes": None, "keep": limit, "keep_best": keeps_best}}


def _loggers(args: GRPOConfig) -> Settings:
    """Projects are named by the variables that transformers reads."""
    name = args.run_name or Path(str(args.output_dir)).resolve().name
    loggers = {
        "wandb": {"project": os.environ.get("WANDB_PROJECT", "huggingface"), "name": name},
        "mlflow": {"experiment": os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default"), "name": name},
        "swanlab": {"project": os.environ.get("SWANLAB_PROJECT", name), "name": name},
    }
    return {key: section for key, section in loggers.items() if key in (args.report_to or ())}
