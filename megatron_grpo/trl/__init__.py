"""TRL 1.20.0's `GRPOConfig` and `GRPOTrainer`, translated to this trainer's settings. TRL need not be installed."""

from megatron_grpo.trl.config import GRPOConfig
from megatron_grpo.trl.trainer import GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer"]
