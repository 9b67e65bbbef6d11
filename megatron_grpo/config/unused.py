"""Find settings that were changed, but have no effect beside the others, or not the one that was meant."""

import fnmatch
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_grpo.config.base import Section
from megatron_grpo.config.logs import logger_needs
from megatron_grpo.config.schema import Config


def unused_settings(config: Config) -> Iterator[str]:
    """A warning for each setting without effect. None is an error, so that one flag can switch a feature off."""
    sections = {name: section for name, section in config if isinstance(section, Section)}
    changed = [f"{name}.{key}" for name in sections for key in sections[name].model_dump(exclude_defaults=True)]
    for patterns, needed, is_met in _needs(config):
        keys = [key for pattern in patterns.split() for key in fnmatch.filter(changed, pattern)]
        if keys and not is_met:
            changed = [key for key in changed if key not in keys]
            yield f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect without {needed}"
    yield from _surprises(config)


def without_unread(settings: dict[str, Any]) -> dict[str, Any]:
    """Settings to record. Those of a replay name no reward function, environment or prompts, as it uses none."""
    if not settings["rollout"]["replay"]:
        return settings
    no_files: dict[str, Any] = {"path": None, "subset": None, "split": None, "kwargs": {}, "sources": []}
    no_environment: dict[str, Any] = {"agent": None, "factory": None, "tools": [], "mcp_servers": []}
    return settings | {
        "rewards": [entry | {"function": None, "model": None, "kwargs": {}} for entry in settings["rewards"]],
        "environment": settings.get("environment", {}) | no_environment,
        "data": settings["data"] | no_files,
        "eval": settings["eval"] | no_files,
    }


def _surprises(config: Config) -> Iterator[str]:
    """Settings that do have an effect, but hardly the one that was meant."""
    loss = config.loss
    cap = loss.upper_epsilon
    if loss.loss_type == "cispo" and not loss.function and cap < 1:
        yield f"cispo caps each token's weight at {cap:g}, not at 1 + {cap:g}: set loss.epsilon_high above 1, such as 5"
    if config.advantage.function:
        replaced = ["estimator"] * (config.advantage.estimator in ("median", "leave_one_out"))
        for name in replaced + ["scale_rewards"] * (config.advantage.scale_rewards == "batch"):
            yield f"advantage.function takes the place of advantage.{name}, which has no effect: remove one of them"


def _needs(config: Config) -> Iterator[tuple[str, str, object]]:
    """Patterns of keys, what those need, and whether they have it."""
    sampling, advantage, loss, guards = config.sampling, config.advantage, config.loss, config.guards
    selection = "sampling.max_groups_per_step sampling.on_exhausted sampling.lookahead"
    filtering = "sampling.*_pass_rate sampling.filter_function sampling.*_generations sampling.buffer_* sampling.*skip*"
    yield f"{selection} {filtering}", "sampling.dynamic: true", sampling.dynamic
    yield "sampling.buffer_*", "sampling.buffer_size", sampling.buffer_size
    yield "sampling.*skip*", "sampling.skip_probability", sampling.skip_probability
    yield "environment.*", "environment.agent, environment.factory or environment.tools", config.environment.active
    yield "environment.host", "environment.agent", config.environment.agent
    yield "advantage.step_separator advantage.max_value_steps", "advantage.value_samples", advantage.continuations
    yield "advantage.overlong_penalty", "advantage.overlong_buffer_length", advantage.overlong_buffer_length
    for name in ("sapo", "vespo"):
        yield f"loss.{name}_*", f"loss.loss_type: {name}", loss.loss_type == name and not loss.function
    yield "loss.epsilon*", "a loss that clips", loss.loss_type not in ("sapo", "vespo") and not loss.function
    yield "loss.epsilon", "a loss.loss_type that clips from below, which cispo does not", loss.loss_type != "cispo"
    yield "loss.vllm_*_clip_*", "loss.vllm_importance_sampling_correction", loss.vllm_importance_sampling_correction
    yield "loss.entropy_coef_* loss.entropy_target", "loss.use_adaptive_entropy: true", loss.use_adaptive_entropy
    decays = config.optimizer.lr_scheduler_type in ("linear", "cosine")
    yield "optimizer.min_lr", "optimizer.lr_scheduler_type: linear or cosine", decays
    yield "rollout.stop rollout.vllm_kwargs", "an engine that generates", config.generates
    yield "data.completion_column eval.completion_column", "loss.loss_type: sft", loss.objective.supervised
    yield "lora.*", "lora.r or lora.adapter", config.lora.active
    yield "teacher.*", "teacher.path", config.teacher.path
    yield "reference.path", "loss.beta above 0", loss.beta
    yield "reference.ref_*", "reference.sync_ref_model: true", config.reference.sync_ref_model
    yield "guards.reset_*", "a guard that causes resets", guards.resets
    yield "checkpoint.*_steps checkpoint.*_minutes checkpoint.keep*", "checkpoint.save: true", config.checkpoint.save
    yield "model.revision", "a hub name in model.path", not Path(config.model.path).is_absolute()
    yield "profile.ranks", "profile.steps", config.profile.steps
    yield from logger_needs(config)
    # Room for an evaluation's completions is left in the engine, whether or not there is one.
    evaluation = "eval.subset eval.split eval.steps eval.on_start eval.max_prompts eval.num_* eval.t* eval.reward"
    evaluation += " eval.min_p"
    yield evaluation, "eval.path or eval.sources", config.eval.datasets
