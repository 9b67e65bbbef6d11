"""Estimate what a layer keeps for its backward pass, in bytes for each of a context rank's tokens."""

from megatron_grpo.config import Config
from megatron_grpo.model.families import Architecture
from megatron_grpo.model.families.base import Layer
from megatron_grpo.model.families.parts.attention import Attention, DeltaNet, LatentAttention, Mixer
from megatron_grpo.model.families.parts.mlp import MLP, Experts


def uses_fp8_kernels(config: Config) -> bool:
    return bool(config.model.fp8) and not config.model.fp8_emulate


def layer_activations(config: Config, model: Architecture, layer: Layer, width: int) -> float:
    """`width` is the bytes of a number."""
    parallel, fp8 = config.parallel, uses_fp8_kernels(config)
    own = 1 / parallel.tensor if parallel.sequence else 1  # This rank's share of the tokens between layers
    operand = 1 if fp8 else width  # A linear layer keeps its input as the product read it.
    if model.lora:  # Only the adapter keeps it then, and that stays out of FP8.
        operand = width

    def attention(part: Mixer) -> float:
        """Its inputs, with all context ranks' keys and values, its output, and a log-sum-exp for each head."""
        if isinstance(part, DeltaNet):  # The inputs of the convolution, the delta rule, the norm and the gate
            values = part.value_heads * part.value_dim
            first_states = 4 * values * part.key_dim / config.rollout.max_completion_length  # One for each completion
            return ((2 * part.channels + 5 * values) * width + values * operand + first_states) / parallel.tensor
        assert isinstance(part, Attention | LatentAttention)
        queries, latent = part.heads * part.head_dim, 0.0
        if isinstance(part, Attention):
            keys = part.kv_heads * part.head_dim * max(1, parallel.tensor / part.kv_heads)
            others = part.qk_norm * (queries + keys) * width + part.output_gate * 2 * queries * width + fp8 * queries
        else:
            keys, others = queries, part.heads * part.value_dim * operand
            latent = own * ((part.query_rank or 0) + part.kv_rank) * (width + operand)
        return (
            latent + ((2 * queries + 2 * keys * parallel.context) * width + 4 * part.heads + others) / parallel.tensor
        )

    def mlp(part: MLP | Experts) -> float:
        unit = (2 * width + operand) / parallel.tensor
        if isinstance(part, MLP):
            return part.width * unit
        # With evenly spread tokens. Without Transformer Engine, the unweighted gate is kept too. A clamp keeps more.
        extra = 2 if part.biased else not fp8
        routed = part.width * (unit + extra * width / parallel.tensor) + own * model.hidden * operand
        return part.per_token * routed + part.shared_width * unit + part.shared_gate * own * model.hidden * width

    normed = operand * (isinstance(layer.mlp, Experts) if model.lora else 2)  # An adapter computes these again.
    norms = own * model.hidden * (2 * width + normed + len(model.post_norms) * width)
    return norms + attention(layer.attention) + mlp(layer.mlp)
