"""The arguments of vLLM that `rollout.vllm_kwargs` may not change."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatch

_SETTINGS = {
    "model hf_config_path": "model.path",
    "*revision": "model.revision",
    "tokenizer* skip_tokenizer_init": "model.tokenizer",
    "trust_remote_code": "model.trust_remote_code",
    "dtype": "model.dtype",
    "seed": "seed",
    "tensor_parallel_size": "rollout.vllm_tensor_parallel_size",
    "enable_expert_parallel data_parallel_size": "rollout.vllm_expert_parallel_size",
    "gpu_memory_utilization": "rollout.vllm_gpu_memory_utilization",
    "max_num_seqs": "rollout.vllm_max_num_seqs",
    "kv_cache_memory_bytes": "rollout.vllm_kv_cache_gib",
    "max_model_len": "data.max_prompt_length and rollout.max_completion_length",
    "enable_sleep_mode": "rollout.offload",
    "quantization*": "rollout.fp8",
    "enable_lora max_lora_rank": "lora.r",
    "enable_return_routed_experts aux_output_config": "rollout.routing_replay",
    "*generation_config return_sampling_mask": "rollout.temperature, top_p, top_k and min_p",
}
_REASONS = {
    "load_format model_impl runner convert hf_overrides *offload_* *_transfer_config": "the weight sync",
    "enable_eplb enable_elastic_ep expert_placement_strategy": "the placement of the experts",
    "logprobs_mode max_logprobs logits_processors speculative_config spec_* watermark_config": "the log-probs",
    "distributed_executor_backend worker_cls *parallel_size data_parallel_* nnodes": "the layout of the engine's ranks",
    "async_scheduling stream_interval scheduler_cls": "the handling of partial rollouts",
}


def vllm_kwargs_errors(names: Iterable[str]) -> Iterator[str]:
    fixes = {patterns: f"set {ours} instead" for patterns, ours in _SETTINGS.items()}
    fixes |= {patterns: f"it would upset {what}" for patterns, what in _REASONS.items()}
    for name in names:
        found = (fix for patterns, fix in fixes.items() if any(fnmatch(name, each) for each in patterns.split()))
        if fix := next(found, None):
            yield f"rollout.vllm_kwargs cannot have {name}: {fix}"
