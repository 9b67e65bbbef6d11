"""Delayed scaling, with scales that hold for a whole step.

Transformer Engine would move them during each forward and backward pass, and apart for the reference. The old,
reference and current log-probs would then be rounded differently, and a ratio or a KL that should be exact would be
noise. With its update switched off, its casts still record the largest value that each tensor has had.
"""

from collections.abc import Callable, Sequence

import torch

from megatron_grpo.model.sharded import ShardedModel
from megatron_grpo.parallel.world import World

# For each linear layer, the largest input, weight and gradient of each of the latest steps.
History = dict[str, list[list[float]]]
_STEPS = 16
# Where those land: under the limits of E4M3, E4M3 and E5M2, with room for the next step to exceed them.
_TARGETS = (448 / 2, 448 / 2, 57344 / 16)
# With a scale of 1 a gradient underflows, which hides the next layer's. No path has more than two such layers.
_CALIBRATION_PASSES = 3


class DelayedScales:
    def __init__(self, policy: ShardedModel, others: Sequence[ShardedModel], world: World, history: History) -> None:
        self._linears = [linear for model in (policy, *others) for linear in model.linears()]
        self._world, self.history, self.started = world, history, False
        if policy.kernels.transformer_engine:
            from transformer_engine.pytorch.quantization import FP8GlobalStateManager

            FP8GlobalStateManager.reduce_and_update_fp8_tensors = lambda forward=True: None

    def start(self, trial_pass: Callable[[], object]) -> None:
        """`trial_pass` runs all models forward, which makes their FP8 state, and the policy backward."""
        saved = self.history
        for _ in range(1 if saved else _CALIBRATION_PASSES):
            self.history = {}
            trial_pass()
            self.end_step()
        self.history, self.started = saved or self.history, True
        self._set_scales()

    def end_step(self) -> None:
        """All ranks keep all layers' figures, so that a checkpoint suits any layout."""
        seen = []
        for name, linear in self._linears:
            forward, backward = (linear.fp8_meta[key].amax_history for key in ("scaling_fwd", "scaling_bwd"))
            # Three and two columns for each matrix product, of which grouped experts have several.
            seen.append((name, torch.cat([forward.view(-1, 3).amax(0)[:2], backward.view(-1, 2).amax(0)[:1]])))
            forward.zero_()
            backward.zero_()
        largest: dict[str, list[float]] = {}
        own = [(name, values.nan_to_num(0, 0).tolist()) for name, values in seen]
        for part in self._world.all_gather_object(own, list[tuple[str, list[float]]]):
            for name, values in part:
                largest[name] = list(map(max, values, largest.get(name, values)))
        self.history = {name: [*self.history.get(name, []), values][-_STEPS:] for name, values in largest.items()}
        self._set_scales()

    def _set_scales(self) -> None:
        for name, linear in self._linears:
            largest = torch.tensor(self.history[name]).amax(0)
            scales = torch.where(largest > 1e-30, torch.tensor(_TARGETS) / largest, 1.0).to(self._world.device)
            linear.fp8_meta["scaling_fwd"].scale.view(-1, 3)[:, :2] = scales[:2]
            linear.fp8_meta["scaling_bwd"].scale.view(-1, 2)[:, 0] = scales[2]
