"""Qwen3.5: gated delta nets in most layers, and attention with an output gate in the others."""

from dataclasses import replace

from megatron_grpo.families.base import Fields, layer_type
from megatron_grpo.families.llama import Llama, plain_attention, without
from megatron_grpo.families.parts.attention import Attention, DeltaNet
from megatron_grpo.families.parts.mlp import MLP, Experts
from megatron_grpo.families.parts.vision import Vision
from megatron_grpo.families.qwen3 import qwen_mlp
from megatron_grpo.families.qwen3_vl import qwen3_tower


class Qwen35(Llama, model_type=("qwen3_5", "qwen3_5_text")):
    defaults = Llama.defaults | {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    }
    fixed = without(Llama.fixed, "partial_rotary_factor") | {"attn_output_gate": True, "output_gate_type": "swish"}
    causal_lm = "Qwen3_5ForCausalLM"
    zero_centered_norms = True
    stored_by_head = False

    @classmethod
    def attention(cls, fields: Fields, layer: int) -> Attention | DeltaNet:
        ends_interval = (layer + 1) % fields["full_attention_interval"] == 0
        default = "full_attention" if ends_interval else "linear_attention"
        if layer_type(fields, layer, default, "linear_attention") == "full_attention":
            return replace(plain_attention(fields), qk_norm=True, output_gate=True)
        return DeltaNet(
            key_heads=fields["linear_num_key_heads"],
            value_heads=fields["linear_num_value_heads"],
            key_dim=fields["linear_key_head_dim"],
            value_dim=fields["linear_value_head_dim"],
            kernel=fields["linear_conv_kernel_dim"],
            stored_by_head=cls.stored_by_head,
        )

    @classmethod
    def carries(cls, fields: Fields) -> tuple[str, ...]:
        return "model.visual.", "mtp."

    @classmethod
    def tower(cls, whole: Fields, fields: Fields) -> Vision:
        return qwen3_tower(whole, fields, image_id=248056, mrope_section=(11, 11, 10))


class Qwen35Moe(Qwen35, model_type=("qwen3_5_moe", "qwen3_5_moe_text")):
    defaults = Qwen35.defaults | {
        "num_key_value_heads": 2,
        "norm_topk_prob": True,
        "shared_expert_intermediate_size": 512,
    }
    fixed = without(Qwen35.fixed, "shared_expert_intermediate_size") | {"norm_topk_prob": True}
    causal_lm = "Qwen3_5MoeForCausalLM"
    peft_expert_modules = False

    @classmethod
    def mlp(cls, fields: Fields, layer: int) -> MLP | Experts:
        return qwen_mlp(fields, layer)
