"""Qwen3: Llama with a norm on each head's queries and keys. Its mixture of experts has those in every layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megatron_grpo.model.families.base import EXPERTS, LayerTensor
from megatron_grpo.model.families.llama import Llama


class Qwen3(Llama, model_type="qwen3"):
    @classmethod
    def read(cls, fields: dict[str, Any]) -> dict[str, Any]:
        defaults = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128}
        return super().read(defaults | fields) | {"qk_norm": True}

    def qkv_tensors(self) -> Iterator[LayerTensor]:
        yield from super().qkv_tensors()
        for name in "qk":
            yield LayerTensor(f"self_attention.{name}_layernorm.weight", {f"self_attn.{name}_norm": (self.head_dim,)})


@dataclass(frozen=True, kw_only=True)
class Qwen3Moe(Qwen3, model_type="qwen3_moe"):
    normalize_top_k: bool

    @classmethod
    def read(cls, fields: dict[str, Any]) -> dict[str, Any]:
        width = {"intermediate_size": fields["moe_intermediate_size"]}
        return super().read({"num_key_value_heads": 4, "head_dim": None} | fields | width) | {
            "experts": fields.get("num_local_experts") or fields["num_experts"],
            "experts_per_token": fields["num_experts_per_tok"],
            "normalize_top_k": fields.get("norm_topk_prob", False),
        }

    def layer_options(self) -> dict[str, Any]:
        return super().layer_options() | {"moe_router_pre_softmax": not self.normalize_top_k}

    def mlp_tensors(self) -> Iterator[LayerTensor]:
        h, width = self.hidden, self.intermediate
        yield LayerTensor("pre_mlp_layernorm.weight", {"post_attention_layernorm": (h,)})
        yield LayerTensor("mlp.router.weight", {"mlp.gate": (self.experts, h)})
        for expert in range(self.experts):
            gate, up, down = (f"mlp.experts.{expert}.{part}_proj" for part in ("gate", "up", "down"))
            yield LayerTensor(f"{EXPERTS}linear_fc1.weight", {gate: (width, h), up: (width, h)}, expert=expert)
            yield LayerTensor(f"{EXPERTS}linear_fc2.weight", {down: (h, width)}, expert=expert)
