"""Llama, from which the other families inherit what they do not change."""

from collections.abc import Iterator
from typing import Any

from megatron_grpo.errors import InputError
from megatron_grpo.model.families.base import ATTENTION_NORM, MLP_NORM, Architecture, LayerTensor

# Fields that change the computation, with the one value that the model implements.
_FIXED: dict[str, Any] = {"hidden_act": "silu", "is_causal": True, "partial_rotary_factor": 1, "attention_dropout": 0}
_FIXED |= {"attention_bias": False, "mlp_bias": False}
_FIXED |= {"decoder_sparse_step": 1, "mlp_only_layers": [], "shared_expert_intermediate_size": 0}
_FIXED |= dict.fromkeys(("quantization_config", "auto_map", "dual_chunk_attention_config"))
_LLAMA3_FIELDS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_ROPE_FIELDS = {"default": (), "linear": ("factor",), "llama3": _LLAMA3_FIELDS}


class Llama(Architecture, model_type="llama"):
    @classmethod
    def read(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if others := [name for name in fields.get("layer_types") or [] if name != "full_attention"]:
            raise InputError(f"layer_types has {others[0]}, and only full_attention is supported")
        if fields.get("use_sliding_window") and fields.get("sliding_window", True):
            raise InputError("use_sliding_window is true, and sliding windows are not supported")
        rope, heads = fields.get("rope_scaling") or fields.get("rope_parameters") or {}, fields["num_attention_heads"]
        for name, supported in _FIXED.items():
            if (value := rope.get(name, fields.get(name))) not in (None, supported):
                raise InputError(f"{name} is {value!r}, and only {supported!r} is supported")
        if (rope_type := rope.get("rope_type", rope.get("type", "default"))) not in _ROPE_FIELDS:
            raise InputError(f"rope_type is {rope_type!r}, and only {', '.join(_ROPE_FIELDS)} are supported")
        return {
            "layers": fields["num_hidden_layers"],
            "hidden": fields["hidden_size"],
            "intermediate": fields["intermediate_size"],
            "heads": heads,
            "kv_heads": fields.get("num_key_value_heads") or heads,
            "head_dim": fields.get("head_dim") or fields["hidden_size"] // heads,
            "vocab": fields["vocab_size"],
            "context": fields.get("max_position_embeddings", 2048),
            "norm_epsilon": fields.get("rms_norm_eps", 1e-6),
            "tied": fields.get("tie_word_embeddings", False),
            "rope_theta": rope.get("rope_theta", fields.get("rope_theta", 10000.0)),
            "rope_type": rope_type,
            "rope_scaling": {name: rope[name] for name in _ROPE_FIELDS[rope_type]},
        }

    def layer_options(self) -> dict[str, Any]:
        return {"normalization": "RMSNorm", "gated_linear_unit": True, "add_bias_linear": False}

    def layer_tensors(self) -> Iterator[LayerTensor]:
        yield LayerTensor(ATTENTION_NORM, {"input_layernorm": (self.hidden,)})
        yield from self.qkv_tensors()
        shape = self.hidden, self.heads * self.head_dim
        yield LayerTensor("self_attention.linear_proj.weight", {"self_attn.o_proj": shape}, 1)
        yield from self.mlp_tensors()

    def qkv_tensors(self) -> Iterator[LayerTensor]:
        yield LayerTensor("self_attention.linear_qkv.weight", self.qkv_shapes(self.hidden), 0, self.kv_heads)

    def qkv_shapes(self, *columns: int) -> dict[str, tuple[int, ...]]:
        heads = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        return {f"self_attn.{name}_proj": (count * self.head_dim, *columns) for name, count in heads.items()}

    def mlp_tensors(self) -> Iterator[LayerTensor]:
        h, width = self.hidden, self.intermediate
        yield LayerTensor(MLP_NORM, {"post_attention_layernorm": (h,)})
        yield LayerTensor("mlp.linear_fc1.weight", {"mlp.gate_proj": (width, h), "mlp.up_proj": (width, h)}, 0)
        yield LayerTensor("mlp.linear_fc2.weight", {"mlp.down_proj": (h, width)}, 1)
