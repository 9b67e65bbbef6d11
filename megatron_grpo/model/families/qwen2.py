"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from collections.abc import Iterator
from typing import Any

from megatron_grpo.model.families.base import LayerTensor
from megatron_grpo.model.families.llama import Llama


class Qwen2(Llama, model_type="qwen2"):
    @classmethod
    def read(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return super().read({"max_position_embeddings": 32768, "num_key_value_heads": 32} | fields)

    def layer_options(self) -> dict[str, Any]:
        return super().layer_options() | {"add_qkv_bias": True}

    def qkv_tensors(self) -> Iterator[LayerTensor]:
        yield from super().qkv_tensors()
        yield LayerTensor("self_attention.linear_qkv.bias", self.qkv_shapes(), 0, self.kv_heads)
