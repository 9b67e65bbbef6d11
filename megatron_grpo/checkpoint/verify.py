"""Run a Megatron checkpoint in megatron-core and a Hugging Face folder in transformers, and compare the logits."""

import gc
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image
import torch
import transformers
from torch import Tensor

from megatron_grpo.checkpoint.adapter_checkpoint import open_model
from megatron_grpo.compat.transformers import torch_kernels_only
from megatron_grpo.config import load_config
from megatron_grpo.errors import GRPOError
from megatron_grpo.families import Architecture
from megatron_grpo.images.decoding import read_image, to_file
from megatron_grpo.images.processor import ImageProcessor, has_processor
from megatron_grpo.model.packing.pack import build_pack
from megatron_grpo.model.packing.tree import PackedGroup
from megatron_grpo.model.sharded import ShardedModel
from megatron_grpo.model.vision.tower import Tower
from megatron_grpo.parallel.groups import destroy_distributed, init_distributed
from megatron_grpo.records import Image, Prompt
from megatron_grpo.runtime.placement import Placement, prepare_rank

_TOKENS = 64
_IMAGE_SHAPE = (40, 200, 3)  # Where a processor cuts images into square tiles, a strip gives few.
_TOLERANCE = 1e-3  # Of the largest logit. Float32 rounding gives about a hundredth of this.


class _Sample(NamedTuple):
    """One sequence."""

    inputs: dict[str, Tensor]
    """As transformers' model takes it."""
    images: list[Image]


@torch.no_grad()
def verify(megatron: Path, hugging_face: Path, model: Architecture) -> float:
    """The largest difference between the two models' logits on seeded tokens, in float32. Raises if it is too large.

    Where the model has a vision tower and a processor, an image comes first. Each model in turn is whole in memory.
    """
    length = min(_TOKENS, model.context)
    input_ids = torch.randint(model.vocab, [length], generator=torch.Generator().manual_seed(0))
    sample = _Sample({"input_ids": input_ids[None]}, [])
    if model.vision:
        is_placeholder = torch.isin(input_ids, torch.tensor(model.vision.suppressed_ids))
        sample = _Sample({"input_ids": input_ids[~is_placeholder][None]}, [])
        if has_processor(hugging_face):
            sample = _after_an_image(sample, ImageProcessor(hugging_face, model.vision, {}))

    logits = _megatron_logits(megatron, model, sample)
    gc.collect()
    expected = _hugging_face_logits(hugging_face, model, sample)

    difference = float((logits - expected).abs().max())
    limit = _TOLERANCE * max(1.0, float(expected.abs().max()))
    if not difference <= limit:  # NaN fails too.
        raise GRPOError(f"the logits of {megatron} and {hugging_face} differ by up to {difference:.3g}")
    return difference


def _after_an_image(text: _Sample, processor: ImageProcessor) -> _Sample:
    """The same tokens, behind an image of seeded noise."""
    picture = PIL.Image.fromarray(np.random.default_rng(0).integers(256, size=_IMAGE_SHAPE, dtype=np.uint8))
    image = processor.measured(read_image(to_file(picture)))
    inputs = dict(processor.processor(images=[[picture]], text=[processor.marker], return_tensors="pt"))
    del inputs["attention_mask"]

    text_ids = text.inputs["input_ids"]
    inputs["input_ids"] = torch.cat([inputs["input_ids"], text_ids], dim=1)
    for name in inputs:
        if name.endswith("type_ids"):
            inputs[name] = torch.cat([inputs[name], torch.zeros_like(text_ids)], dim=1)
    return _Sample(inputs, [image])


def _hugging_face_logits(folder: Path, model: Architecture, sample: _Sample) -> Tensor:
    """[tokens, vocab] From transformers' own classes, also where a checkpoint names code of its own."""
    class_name = "AutoModelForCausalLM"
    if model.vision:
        class_name = "AutoModelForImageTextToText"
    elif model.causal_lm and not model.multimodal:
        class_name = model.causal_lm

    transformers.logging.disable_progress_bar()
    with torch_kernels_only():
        loaded = getattr(transformers, class_name).from_pretrained(folder, dtype=torch.float32)
    return loaded(**sample.inputs).logits[0]


def _megatron_logits(folder: Path, model: Architecture, sample: _Sample) -> Tensor:
    """[tokens, vocab] From the model that training uses, with this process as a job's only rank."""
    config = load_config({"model": {"path": str(folder), "dtype": "float32"}})
    with tempfile.TemporaryDirectory() as temporary:
        placement = Placement(rank=0, size=1, local_rank=0, local_size=1, rendezvous=f"file://{temporary}/rendezvous")
        prepare_rank(placement)
        world, _ = init_distributed(config, placement)

        weights = open_model(folder, model)
        (chunk,) = ShardedModel(weights.read, config.model, config.parallel, model, world.device).chunks
        (input_ids,) = sample.inputs["input_ids"]
        prompt = Prompt.of_text(input_ids.int().numpy())._replace(images=sample.images)
        vision = model.vision
        bidirectional = bool(vision and vision.bidirectional)
        pack = build_pack([PackedGroup(prompt, [])], 1, world.device, bidirectional_images=bidirectional)
        if vision and sample.images:
            tower = Tower(folder, vision, weights.tower_tensors(vision, torch.float32), {}, torch.float32, world.device)
            (tokens,) = pack.image_tokens
            pack.segments.images = torch.from_numpy(tokens.rows), tower.encode(sample.images)[tokens.indices]

        hidden = chunk.hidden_states(pack).squeeze(1)
        logits = hidden @ chunk.output_weight()[: model.vocab].T
        destroy_distributed()
    return logits
