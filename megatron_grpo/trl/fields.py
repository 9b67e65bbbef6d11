"""The fields of TRL's config that no setting stands for, with TRL's defaults. `config` has the honoured ones."""

import copy
import dataclasses
import functools
from typing import Any


def _group(unset: str = "", off: str = "", on: str = "", **others: Any) -> dict[str, Any]:
    """Defaults by name. The names in `unset` default to None, those in `off` to False, and those in `on` to True."""
    flags = {name: value for names, value in ((unset, None), (off, False), (on, True)) for name in names.split()}
    return flags | others


# Any value is accepted, since none changes what is trained.
IGNORED = {
    # Kernels, memory and communication
    **_group("tf32 gradient_checkpointing_kwargs torch_empty_cache_steps liger_kernel_config", "use_liger_kernel"),
    **_group("torch_compile_backend torch_compile_mode", "torch_compile use_cache", pad_to_multiple_of="auto"),
    **_group("ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend"),
    **_group("fsdp_config", on="ds3_gather_for_generation", local_rank=-1),
    # Which program generates, and where a server would be
    **_group("cache_implementation transformers_continuous_batching_config", vllm_model_impl="vllm"),
    **_group("vllm_server_base_url", "use_transformers_continuous_batching use_transformers_paged"),
    **_group(vllm_server_host="0.0.0.0", vllm_server_port=8000, vllm_server_timeout=240.0, vllm_group_port=51216),
    # Data loaders and evaluation's batches
    **_group("dataloader_prefetch_factor dataloader_multiprocessing_context", dataloader_num_workers=0),
    **_group(off="dataloader_drop_last dataloader_persistent_workers", on="dataloader_pin_memory dataloader_in_order"),
    **_group("eval_accumulation_steps", "eval_use_gather_object batch_eval_metrics", "eval_do_concat_batches"),
    **_group(off="prediction_loss_only", per_device_eval_batch_size=8, include_for_metrics=[]),
    # TRL's GRPOTrainer does not act on these either.
    **_group("data_seed label_names", "do_train do_eval do_predict", "average_tokens_across_devices"),
    **_group(label_smoothing_factor=0.0, train_sampling_strategy="random", length_column_name="length"),
    # What is shown, and what a checkpoint holds beyond the model
    **_group("disable_tqdm num_completions_to_print", "log_completions log_unique_prompts", "log_multimodal", debug=""),
    **_group(on="log_on_each_node logging_nan_inf_filter skip_memory_metrics", include_num_input_tokens_seen="no"),
    **_group(off="save_only_model enable_jit_checkpoint", log_level="passive", log_level_replica="warning"),
    # These need push_to_hub or report_to="trackio", which are refused.
    **_group("hub_token hub_private_repo hub_model_id hub_revision", "hub_always_push", hub_strategy="every_save"),
    **_group("trackio_space_id trackio_bucket_id trackio_static_space_id", project="huggingface"),
}

# Only the default is accepted. Each group stands under what its error says.
REFUSED = {
    "the layout is given by the argument `parallel`": _group("deepspeed fsdp parallelism_config accelerator_config"),
    "the optimizer is AdamW on all weights": _group("optim_args optim_target_modules"),
    "a run has one type: use bf16": _group(off="fp16 fp16_full_eval bf16_full_eval cast_lm_head_to_fp32"),
    "no noise is added to embeddings": _group("neftune_noise_alpha"),
    "set parallel={'max_tokens_per_microbatch': ...} to save memory": _group(off="auto_find_batch_size"),
    "the loss could not account for it": _group("vllm_structured_outputs_regex", repetition_penalty=1.0),
    "every column goes to the rewards: remove those that should not": _group(off="remove_unused_columns"),
    "upload what save_model() writes": _group("log_completions_hub_repo", "push_to_hub"),
    "set settings={'checkpoint': {'keep_best': True}}, and convert that one": _group(off="load_best_model_at_end"),
    "all nodes must share output_dir": _group(off="save_on_each_node"),
    "a resumed run goes on with its next prompts": _group(off="ignore_data_skip"),
    "checkpoints hold no state of callbacks": _group(off="restore_callback_states_from_checkpoint"),
}


def _field(name: str, default: Any) -> tuple[str, Any, Any]:
    """With a type, so that transformers' argument parser can read it."""
    if isinstance(default, list):
        return name, list[str], dataclasses.field(default_factory=functools.partial(copy.copy, default))
    # A script's own subclass gets a generated `repr`, which must show no key either.
    field = dataclasses.field(default=default, repr=name not in ("hub_token", "vllm_server_base_url"))
    return name, str | None if default is None else type(default), field


_DEFAULTS = [item for group in (IGNORED, *REFUSED.values()) for item in group.items()]
OtherFields: Any = dataclasses.make_dataclass("OtherFields", [_field(*item) for item in _DEFAULTS], kw_only=True)
