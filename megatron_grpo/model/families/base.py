"""What a family gives: its config's meaning, its layers, and its table of tensors."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

FAMILIES: dict[str, type["Architecture"]] = {}
EXPERTS = "mlp.experts.experts."
# Transformer Engine fuses these norms with the linear layer behind them, and checkpoints use its names.
ATTENTION_NORM, MLP_NORM = "self_attention.linear_qkv.layer_norm_weight", "mlp.linear_fc1.layer_norm_weight"


class LayerTensor(NamedTuple):
    """A row of a family's table: one megatron parameter of each layer. `ParamMapping` explains the fields."""

    key: str
    hf_shapes: dict[str, tuple[int, ...]]
    """By the module's name within the layer. The key's ending says whether these are weights or biases."""
    axis: int | None = None
    interleave: int = 1
    expert: int | None = None


@dataclass(frozen=True, kw_only=True)
class Architecture(abc.ABC):
    """One model's shape. A family is a subclass that names its `model_type`."""

    frozen: ClassVar[tuple[str, ...]] = ()
    """Patterns of the megatron keys that are not trained, such as `*.router.weight`."""

    layers: int
    hidden: int
    intermediate: int
    """The width of the MLP, or of each expert."""
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    context: int
    norm_epsilon: float
    tied: bool
    rope_theta: float
    rope_type: str
    rope_scaling: dict[str, float]
    stop_ids: tuple[int, ...]
    qk_norm: bool = False
    experts: int = 0
    experts_per_token: int = 0

    def __init_subclass__(cls, model_type: str) -> None:
        FAMILIES[model_type] = cls

    @classmethod
    @abc.abstractmethod
    def read(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The constructor's arguments from those of `config.json`, with transformers' values for absent ones."""

    @abc.abstractmethod
    def layer_options(self) -> dict[str, Any]:
        """What megatron-core's `TransformerConfig` needs beyond the shape."""

    @abc.abstractmethod
    def layer_tensors(self) -> Iterator[LayerTensor]:
        """A layer's table. Stored fingerprints depend on its order."""

    @property
    def token_flops(self) -> int:
        """Of one layer's matrix products, forward, for one token."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return 2 * self.hidden * (attention + 3 * self.intermediate * (self.experts_per_token or 1) + self.experts)

    @property
    def pair_flops(self) -> int:
        """Of one layer's attention, forward, for one query and one key."""
        return 4 * self.heads * self.head_dim
