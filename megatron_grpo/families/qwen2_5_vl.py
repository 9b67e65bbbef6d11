"""Qwen2.5-VL: Qwen2 with positions along three axes, and a tower that reads most of an image in windows."""

from megatron_grpo.families.base import Fields
from megatron_grpo.families.parts.base import Shapes
from megatron_grpo.families.parts.rope import rope_fields
from megatron_grpo.families.parts.vision import Vision, in_each_block
from megatron_grpo.families.qwen2 import Qwen2

_TOWER_DEFAULTS = {
    "depth": 32,
    "hidden_size": 3584,
    "intermediate_size": 3420,
    "in_channels": 3,
    "patch_size": 14,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
}


class Qwen25VL(Qwen2, model_type="qwen2_5_vl"):
    defaults = Qwen2.defaults | {
        "num_key_value_heads": 8,
        "max_window_layers": 80,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    }
    causal_lm = "Qwen2ForCausalLM"

    @classmethod
    def carries(cls, fields: Fields) -> tuple[str, ...]:
        return "visual.", "model.visual."

    @classmethod
    def tower(cls, whole: Fields, fields: Fields) -> Vision:
        tower = _TOWER_DEFAULTS | whole["vision_config"]
        layers = tower["depth"]
        width = tower["hidden_size"]
        mlp_width = tower["intermediate_size"]
        merge_size = tower["spatial_merge_size"]
        merged = width * merge_size**2

        block: Shapes = {
            "attn.qkv": (3 * width, width),
            "attn.proj": (width, width),
            "mlp.gate_proj": (mlp_width, width),
            "mlp.up_proj": (mlp_width, width),
            "mlp.down_proj": (width, mlp_width),
        }
        return Vision(
            placeholder_id=whole.get("image_token_id", 151655),
            other_placeholder_ids=(whole.get("video_token_id", 151656),),
            modules=("visual",),
            layers=layers,
            width=width,
            patch_size=tower["patch_size"],
            patch_values=tower["in_channels"] * tower["temporal_patch_size"] * tower["patch_size"] ** 2,
            patches_per_token=merge_size**2,
            block_linears=in_each_block("visual.blocks", layers, block),
            projector_linears={
                "visual.merger.mlp.0": (merged, merged),
                "visual.merger.mlp.2": (fields["hidden_size"], merged),
            },
            windowed_layers=len(set(range(layers)) - set(tower["fullatt_block_indexes"])),
            window_patches=(tower["window_size"] // tower["patch_size"]) ** 2,
            mrope_section=tuple(rope_fields(fields).get("mrope_section", (16, 24, 24))),
            merge_size=merge_size,
        )
