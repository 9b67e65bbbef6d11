"""SmolVLM, and Idefics3 whose classes it shares: Llama beside a tower that reads an image in square tiles."""

from megatron_grpo.families.base import Fields
from megatron_grpo.families.llama import Llama
from megatron_grpo.families.parts.vision import Vision, in_each_block, siglip_linears

_TOWER_DEFAULTS = {
    "num_hidden_layers": 12,
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_channels": 3,
    "image_size": 224,
    "patch_size": 32,
}


class SmolVLM(Llama, model_type=("idefics3", "smolvlm")):
    # The published configs leave out sizes that are Llama's defaults.
    defaults = Llama.defaults | {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    }
    fixed = Llama.fixed | {"model_type": "llama"}
    causal_lm = "LlamaForCausalLM"
    language_module = "text_model"

    @classmethod
    def carries(cls, fields: Fields) -> tuple[str, ...]:
        return "model.vision_model.", "model.connector."

    @classmethod
    def tower(cls, whole: Fields, fields: Fields) -> Vision:
        tower = _TOWER_DEFAULTS | whole["vision_config"]
        layers = tower["num_hidden_layers"]
        width = tower["hidden_size"]
        tile_patches = (tower["image_size"] // tower["patch_size"]) ** 2
        patches_per_token = whole.get("scale_factor", 2) ** 2

        block = siglip_linears(width, tower["intermediate_size"])
        return Vision(
            placeholder_id=whole.get("image_token_id", 128257),
            modules=("vision_model", "connector"),
            language_module=cls.language_module,
            layers=layers,
            width=width,
            patch_size=tower["patch_size"],
            patch_values=tower["num_channels"] * tower["patch_size"] ** 2,
            patches_per_token=patches_per_token,
            most_tokens=17 * tile_patches // patches_per_token,  # Four by four tiles, and one of the whole
            block_linears=in_each_block("vision_model.encoder.layers", layers, block),
            projector_linears={
                "connector.modality_projection.proj": (fields["hidden_size"], width * patches_per_token)
            },
            other_parameters=tile_patches * width,
            tile_patches=tile_patches,
            tile_axis=1,
        )
