"""Estimate what a vision tower adds to a job's memory and time. Every rank holds all of it.

The images are taken to fill the prompts, as the planner reads none of them.
"""

import math
from dataclasses import replace

from megatron_grpo.families import Architecture
from megatron_grpo.model.vision.sharing import FEATURE_BYTES_ON_DEVICE, feature_bytes, keeps_activations
from megatron_grpo.plan import hardware
from megatron_grpo.plan.hardware import RankGroup
from megatron_grpo.plan.trainer_memory import StageMemory
from megatron_grpo.plan.trainer_settings import TrainerSettings, number_bytes
from megatron_grpo.plan.workload import Workload

# Assumed: transformers' unfused layers reach this share of the rate of large products.
_EFFICIENCY = 0.35
# What a block keeps for each patch, beside its linear layers' inputs and outputs: in float32, this many times its width
# for the norms and the rotation.
_WIDE_COPIES = 4
# A master weight and two moments, whatever the run's type.
_STATE_BYTES = 12


class TowerEstimates:
    """One model's tower, in one layout and for one workload. Sizes are bytes on one rank."""

    def __init__(self, model: Architecture, settings: TrainerSettings, workload: Workload) -> None:
        assert model.vision
        self._vision = model.vision
        self._hidden = model.hidden
        self._settings = settings
        self._workload = workload
        self._number_bytes = number_bytes(settings.model)
        self.weights = self._vision.parameters * self._number_bytes

        self._has_backward = not settings.model.freeze_vision
        self.trained = self._vision.parameters if self._has_backward and not model.lora else 0
        """The parameters that have gradients and Adam's state. An adapter's are too few to count."""

        self._largest_image = min(workload.longest_prompt, self._vision.most_tokens) * self._vision.patches_per_token
        self._groups = math.ceil(workload.groups / settings.updates / settings.dp_size)
        """Of one update, on one data rank."""
        self._prompt_tokens = self._groups * workload.longest_prompt
        self._keeps_activations = keeps_activations(self._vision, settings.parallel, self._prompt_tokens)

    def added_to(self, stage: StageMemory, other_towers: int) -> StageMemory:
        """A stage's memory with the tower. `other_towers` are the parameters of a teacher's and a named reference's."""
        if self._settings.reference_copy == "weights":
            other_towers += self._vision.parameters
        features = min(FEATURE_BYTES_ON_DEVICE, self.features())
        kept = self._batch() if self._has_backward and self._keeps_activations else 0

        # The tower runs when the language model keeps nothing. Its gradients exist only then, in float32, and twice
        # while they are summed over the ranks.
        in_tower = max(self.encoding(), 8 * self.trained)
        if self._has_backward:
            with_gradients = self.encoding() + self._batch() + (4 + self._number_bytes) * self.trained
            in_tower = max(in_tower, with_gradients)
        in_language_model = kept + stage.activations + stage.fp8_weights + stage.workspace
        return replace(
            stage,
            parameters=stage.parameters + self._vision.parameters,
            weights=stage.weights + self.weights,
            optimizer=stage.optimizer + _STATE_BYTES * self.trained // self._settings.parallel.ranks,
            reference=stage.reference + other_towers * self._number_bytes,
            activations=stage.activations + kept + features,
            workspace=stage.workspace + max(0, in_tower - in_language_model),
        )

    def added_to_forward(self, stage: StageMemory) -> StageMemory:
        """The same for a job that only evaluates a loss."""
        return replace(
            stage,
            parameters=stage.parameters + self._vision.parameters,
            weights=stage.weights + self.weights,
            workspace=max(stage.workspace, self.encoding()) + min(FEATURE_BYTES_ON_DEVICE, self.features()),
        )

    def encoding(self) -> int:
        """The activations of one block, for the largest batch of patches."""
        return max(self._largest_image, self._settings.parallel.max_tokens_per_microbatch) * self._block_bytes()

    def forward_seconds(self, ranks: int, groups: float) -> float:
        """For these ranks together to encode the images of so many groups."""
        tokens = self._workload.prompt
        images = math.ceil(tokens / self._vision.most_tokens)
        flops = images * self._vision.forward_flops(math.ceil(tokens / images))
        rate = hardware.BFLOAT16_PRODUCTS * _EFFICIENCY if self._number_bytes == 2 else hardware.FLOAT32_PRODUCTS
        return math.ceil(groups / ranks) * flops / rate

    def scoring_seconds(self) -> float:
        """Of a pass over one update's images with no gradients."""
        return self.forward_seconds(self._settings.parallel.model_ranks, self._groups)

    def update_seconds(self, gpus_per_node: int) -> float:
        """Forward, and if it is trained forward again, backward, and the exchange of its gradients and weights."""
        if not self._has_backward:
            return self.scoring_seconds()
        everyone = RankGroup.of(self._settings.parallel.ranks, gpus_per_node)
        return 4 * self.scoring_seconds() + everyone.gather_seconds((4 + self._number_bytes) * self.trained)

    def features(self) -> int:
        """Those of an update's images at the most, with their gradients."""
        return feature_bytes(self._vision, self._prompt_tokens, self._hidden, self._number_bytes)

    def _batch(self) -> int:
        """What one batch of patches keeps for its backward pass."""
        vision = self._vision
        budget = self._settings.parallel.max_tokens_per_microbatch
        recomputed = max(budget, self._largest_image) * vision.layers * vision.width * self._number_bytes
        if self._settings.model.recompute == "full":
            return recomputed
        patches = min(budget, self._prompt_tokens * vision.patches_per_token)
        return max(recomputed, patches * vision.layers * self._block_bytes())

    def _block_bytes(self) -> int:
        """What one block keeps for each patch."""
        vision = self._vision
        sides = sum(outputs + inputs for outputs, inputs in vision.block_linears.values()) // vision.layers
        return sides * self._number_bytes + _WIDE_COPIES * vision.width * 4
