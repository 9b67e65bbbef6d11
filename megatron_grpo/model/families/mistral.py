"""Mistral: Llama with a sliding window, up to whose length it is plain attention."""

from typing import Any

from megatron_grpo.model.families.llama import Llama

_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


class Mistral(Llama, model_type="mistral"):
    @classmethod
    def read(cls, fields: dict[str, Any]) -> dict[str, Any]:
        shape = super().read(fields := _DEFAULTS | fields | {"use_sliding_window": False})
        return shape | {"context": min(shape["context"], fields["sliding_window"] or shape["context"])}
