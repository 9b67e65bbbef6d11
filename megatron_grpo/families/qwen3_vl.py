"""Qwen3-VL, dense and as a mixture: Qwen3 with positions along three axes, and image features for its first layers."""

from megatron_grpo.families.base import Fields
from megatron_grpo.families.parts.base import Shapes
from megatron_grpo.families.parts.rope import rope_fields
from megatron_grpo.families.parts.vision import Vision, in_each_block
from megatron_grpo.families.qwen3 import Qwen3, Qwen3Moe

_TOWER_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "in_channels": 3,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "num_position_embeddings": 2304,
}
_TEXT_DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5}


def qwen3_tower(
    whole: Fields, fields: Fields, image_id: int, mrope_section: tuple[int, ...], deepstack: int = 0
) -> Vision:
    """The tower of Qwen3-VL and of Qwen3.5. `image_id` and `mrope_section` hold where the config has none."""
    tower = _TOWER_DEFAULTS | whole["vision_config"]
    width = tower["hidden_size"]
    mlp_width = tower["intermediate_size"]
    merge_size = tower["spatial_merge_size"]
    merged = width * merge_size**2

    block: Shapes = {
        "attn.qkv": (3 * width, width),
        "attn.proj": (width, width),
        "mlp.linear_fc1": (mlp_width, width),
        "mlp.linear_fc2": (width, mlp_width),
    }
    merger: Shapes = {"linear_fc1": (merged, merged), "linear_fc2": (fields["hidden_size"], merged)}
    mergers = {f"visual.merger.{name}": shape for name, shape in merger.items()}
    mergers |= in_each_block("visual.deepstack_merger_list", deepstack, merger)

    return Vision(
        placeholder_id=whole.get("image_token_id", image_id),
        other_placeholder_ids=(whole.get("video_token_id", image_id + 1),),
        modules=("visual",),
        layers=tower["depth"],
        width=width,
        patch_size=tower["patch_size"],
        patch_values=tower["in_channels"] * tower["temporal_patch_size"] * tower["patch_size"] ** 2,
        patches_per_token=merge_size**2,
        block_linears=in_each_block("visual.blocks", tower["depth"], block),
        projector_linears=mergers,
        other_parameters=tower["num_position_embeddings"] * width,
        deepstack=deepstack,
        mrope_section=tuple(rope_fields(fields).get("mrope_section", mrope_section)),
        mrope_interleaved=True,
        merge_size=merge_size,
    )


class Qwen3VL(Qwen3, model_type="qwen3_vl"):
    defaults = Qwen3.defaults | _TEXT_DEFAULTS
    causal_lm = "Qwen3ForCausalLM"

    @classmethod
    def carries(cls, fields: Fields) -> tuple[str, ...]:
        return ("model.visual.",)

    @classmethod
    def tower(cls, whole: Fields, fields: Fields) -> Vision:
        tapped_blocks = whole["vision_config"].get("deepstack_visual_indexes", (8, 16, 24))
        return qwen3_tower(whole, fields, 151655, (24, 20, 20), deepstack=len(tapped_blocks))


class Qwen3VLMoe(Qwen3Moe, Qwen3VL, model_type="qwen3_vl_moe"):
    defaults = Qwen3Moe.defaults | _TEXT_DEFAULTS | {"num_key_value_heads": 16, "norm_topk_prob": True}
    fixed = Qwen3Moe.fixed | {"norm_topk_prob": True}
    causal_lm = "Qwen3MoeForCausalLM"
    peft_expert_modules = False
    transposes_experts = True
