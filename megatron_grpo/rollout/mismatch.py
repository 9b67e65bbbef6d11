"""Notice an engine that holds other weights than the trainer."""

from collections.abc import Mapping

from megatron_grpo.config import Config
from megatron_grpo.errors import GRPOError

_DEFAULT_MAX_MISMATCH = {"float32": 0.01, "bfloat16": 0.15, "fp8": 0.5}


def check_mismatch(metrics: Mapping[str, float], config: Config) -> None:
    """Recorded log-probs may come from any weights, so only a live engine's are held to the limit."""
    precision = "fp8" if config.uses_fp8 else config.model.dtype
    limit = config.rollout.max_logprob_mismatch or _DEFAULT_MAX_MISMATCH[precision]
    if config.generates and not (mismatch := metrics.get("rollout/logprob_mismatch", 0.0)) <= limit:
        raise GRPOError(
            f"rollout/logprob_mismatch is {mismatch:.3g}, above rollout.max_logprob_mismatch ({limit:g}): the "
            "engine holds other weights than the trainer, or computes another model. If this model's rounding "
            "alone explains that much, raise the limit"
        )
