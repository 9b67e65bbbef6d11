"""AdamW for a vision tower, of which every rank has a copy and gives gradients for other images."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_grpo.config.training import OptimizerConfig
from megatron_grpo.model.vision.tower import Tower

MOMENTS = ("exp_avg", "exp_avg_sq")


class TowerRange(NamedTuple):
    """This rank's part of one flattened parameter of the tower. Over all ranks, the parts cover it once."""

    name: str
    """As in `Tower.trained`."""
    start: int
    master: Tensor
    state: dict[str, Tensor]
    """Adam's moments."""


class TowerOptimizer:
    """Sums the tower's gradients over all of the trainer's ranks, each of which updates one range of the weights.

    It is apart from megatron-core's optimizer, because an update without images must pass the tower by, as AdamW passes
    a parameter that has no gradient: no momentum, no weight decay, and no step in its count. It has no state before
    the first update with an image.
    """

    def __init__(self, tower: Tower, settings: OptimizerConfig) -> None:
        self.tower = tower
        self._settings = settings
        self._parameters = tower.trained()
        self.updates = 0
        """Adam's step count."""
        self.has_updated = False
        """Whether the run has ever updated the tower. A `reset` does not undo that."""

        # The parameters are laid end to end, and padded so that all ranks have an equal share.
        self._places: dict[str, range] = {}
        end = 0
        for name, parameter in self._parameters.items():
            self._places[name] = range(end, end + parameter.numel())
            end += parameter.numel()
        self._share = math.ceil(end / dist.get_world_size())
        self._first = self._share * dist.get_rank()

        self._masters: Tensor | None = None
        self._ranges: list[TowerRange] = []
        self._adam: torch.optim.AdamW | None = None
        self._gradient: Tensor | None = None
        """[share] This rank's part of the summed gradient, from `reduce_gradients` until the update."""

    def ranges(self) -> list[TowerRange]:
        """This rank's master weights and moments. There are none before `reset` or the first update."""
        return self._ranges

    def state_tensors(self) -> Iterator[Tensor]:
        if self._masters is not None:
            yield self._masters
        for own in self._ranges:
            yield from (own.state[name] for name in MOMENTS)

    def zero_grad(self) -> None:
        self._gradient = None
        self.tower.gradients.clear()

    @torch.no_grad()
    def reset(self, updates: int = 0) -> None:
        """Zero Adam's moments, and set its step count. Master weights stay, or else start as the tower's weights."""
        if self._adam is None:
            self._allocate()
        self.updates = updates
        for own in self._ranges:
            own.state.update({name: torch.zeros_like(own.master) for name in MOMENTS})
            own.state["step"] = own.master.new_tensor(updates)

    @torch.no_grad()
    def reduce_gradients(self) -> float:
        """Sum what all ranks' towers have gathered, and return the norm of the sum. All ranks call this together."""
        device = self.tower.device
        local = torch.zeros(self._share * dist.get_world_size(), dtype=torch.float32, device=device)
        for name, place in self._places.items():
            gradient = self.tower.gradients.pop(name, None)
            if gradient is not None:
                local[place.start : place.stop] = gradient.flatten()

        self._gradient = local
        if dist.get_world_size() > 1:
            self._gradient = local.new_empty(self._share)
            dist.reduce_scatter_tensor(self._gradient, local)

        # In one sum of float32 over a billion squares, the later ones would be rounded away.
        norms = torch.stack([torch.linalg.vector_norm(block) for block in self._gradient.split(2**20)])
        squares = norms.double().square().sum()
        dist.all_reduce(squares)
        return math.sqrt(squares.item())

    @torch.no_grad()
    def step(self, learning_rate: float, scale: float) -> None:
        """Update with the reduced gradient times `scale`, and give all ranks the new weights."""
        if self._adam is None:
            self.reset()
        assert self._adam is not None and self._gradient is not None

        self._gradient.mul_(scale)
        for own in self._ranges:
            start = self._places[own.name].start + own.start - self._first
            own.master.grad = self._gradient[start : start + len(own.master)]
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        self._adam.step()
        self._adam.zero_grad()
        self._gradient = None
        self.updates += 1
        self.has_updated = True
        self._gather_weights()

    def _gather_weights(self) -> None:
        assert self._masters is not None
        weights = self._masters.to(self.tower.dtype)
        if dist.get_world_size() > 1:
            own = weights
            weights = own.new_empty(self._share * dist.get_world_size())
            dist.all_gather_into_tensor(weights, own)
        for name, place in self._places.items():
            self._parameters[name].view(-1).copy_(weights[place.start : place.stop])

    def _allocate(self) -> None:
        settings = self._settings
        self._masters = torch.zeros(self._share, dtype=torch.float32, device=self.tower.device)
        decayed: list[Tensor] = []
        undecayed: list[Tensor] = []
        masters = []
        for name, place in self._places.items():
            start = max(place.start, self._first)
            stop = min(place.stop, self._first + self._share)
            if start >= stop:
                continue
            parameter = self._parameters[name]
            master = self._masters[start - self._first : stop - self._first]
            master.copy_(parameter.view(-1)[start - place.start : stop - place.start])
            masters.append((name, start - place.start, master))
            if parameter.ndim > 1:
                decayed.append(master)
            else:  # A norm or a bias
                undecayed.append(master)

        self._adam = torch.optim.AdamW(
            [{"params": decayed, "weight_decay": settings.weight_decay}, {"params": undecayed, "weight_decay": 0.0}],
            betas=(settings.adam_beta1, settings.adam_beta2),
            eps=settings.adam_epsilon,
            fused=True,
        )
        self._ranges = [TowerRange(name, start, master, self._adam.state[master]) for name, start, master in masters]
