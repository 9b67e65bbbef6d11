"""Gemma 3: windows in most layers, with a rotation of their own, and a norm after each part as well as before it."""

from dataclasses import replace

from megatron_grpo.families.base import Fields, sliding_window
from megatron_grpo.families.llama import Llama, plain_attention, without
from megatron_grpo.families.parts.attention import Attention
from megatron_grpo.families.parts.mlp import MLP
from megatron_grpo.families.parts.vision import Vision, in_each_block, siglip_linears

_TOWER_DEFAULTS = {
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_channels": 3,
    "image_size": 224,
    "patch_size": 16,
}


class Gemma3(Llama, model_type=("gemma3", "gemma3_text")):
    # The published configs leave out whatever has its default value, even the sizes.
    defaults = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "pad_token_id": 0,
    }
    fixed = without(Llama.fixed, "hidden_act") | {
        "hidden_activation": "gelu_pytorch_tanh",
        "use_bidirectional_attention": False,
    }
    causal_lm = "Gemma3ForCausalLM"
    zero_centered_norms = True
    gelu = True
    scaled_embedding = True
    post_norms = ("post_attention_layernorm", "post_feedforward_layernorm")

    @classmethod
    def attention(cls, fields: Fields, layer: int) -> Attention:
        ends_pattern = (layer + 1) % fields["sliding_window_pattern"] == 0
        window = sliding_window(fields, layer, default=not ends_pattern)

        # Newer configs have a rotation for each type of layer. In older ones, `rope_scaling` is for full attention.
        rope_by_type = fields.get("rope_parameters") or {}
        if window:
            rope = {"rope_theta": fields["rope_local_base_freq"]} | (rope_by_type.get("sliding_attention") or {})
        else:
            rope = (rope_by_type.get("full_attention") or {}) | (fields.get("rope_scaling") or {})

        attention = plain_attention(fields | {"rope_scaling": None, "rope_parameters": rope})
        return replace(attention, qk_norm=True, window=window, scale=fields["query_pre_attn_scalar"] ** -0.5)

    @classmethod
    def mlp(cls, fields: Fields, layer: int) -> MLP:
        return MLP(width=fields["intermediate_size"], norm_name="pre_feedforward_layernorm")

    @classmethod
    def carries(cls, fields: Fields) -> tuple[str, ...]:
        return "vision_tower.", "multi_modal_projector.", "model.vision_tower.", "model.multi_modal_projector."

    @classmethod
    def tower(cls, whole: Fields, fields: Fields) -> Vision:
        tower = _TOWER_DEFAULTS | whole["vision_config"]
        layers = tower["num_hidden_layers"]
        width = tower["hidden_size"]
        patches = (tower["image_size"] // tower["patch_size"]) ** 2
        tokens = whole.get("mm_tokens_per_image", 256)

        block = siglip_linears(width, tower["intermediate_size"])
        return Vision(
            placeholder_id=whole.get("image_token_index", 262144),
            other_placeholder_ids=(whole.get("boi_token_index", 255999),),
            modules=("vision_tower", "multi_modal_projector"),
            layers=layers,
            width=width,
            patch_size=tower["patch_size"],
            patch_values=tower["num_channels"] * tower["patch_size"] ** 2,
            patches_per_token=patches // tokens,
            most_tokens=tokens,
            block_linears=in_each_block("vision_tower.encoder.layers", layers, block),
            projector_linears={},
            other_parameters=(patches + fields["hidden_size"]) * width,  # The positions, and the projector's matrix
            tile_patches=patches,
            bidirectional=True,
        )
