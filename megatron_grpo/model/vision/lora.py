"""A low-rank adapter on a linear module of a vision tower, which is never split over ranks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class TowerAdapter:
    """Adds scale x B A to what a module computes. A and B become that module's parameters, under PEFT's names."""

    def __init__(self, linear: torch.nn.Module, a: Tensor, b: Tensor, scale: float) -> None:
        """`a` [rank, inputs] and `b` [outputs, rank] are those that the run starts from. They start frozen."""
        weight = linear.get_parameter("weight")
        self.a = torch.nn.Parameter(a.to(weight, copy=True), requires_grad=False)
        self.b = torch.nn.Parameter(b.to(weight, copy=True), requires_grad=False)
        self._scale = scale
        linear.add_module("lora_A", torch.nn.ParameterDict({"weight": self.a}))
        linear.add_module("lora_B", torch.nn.ParameterDict({"weight": self.b}))
        linear.register_forward_hook(self._add_to)

        self._initial = (self.a.detach().clone(), self.b.detach().clone())
        self.as_initial = False

    def merged(self, weight: Tensor) -> Tensor:
        """The module's `weight` with the adapter's update, in float32."""
        return torch.addmm(weight.float(), self.b.detach().float(), self.a.detach().float(), alpha=self._scale)

    def _add_to(self, _linear: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        a, b = self._initial if self.as_initial else (self.a, self.b)
        narrow = F.linear(inputs[0], a)
        return output.add(F.linear(narrow, b), alpha=self._scale)
