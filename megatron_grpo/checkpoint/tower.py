"""What a run has trained of a vision tower, on its way from one checkpoint to the next and to the export."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_grpo.checkpoint.stored_weights import TOWER_MASTER, TOWER_STATE, MegatronWeights
from megatron_grpo.model.vision.optimizer import MOMENTS, TowerOptimizer
from megatron_grpo.model.vision.tower import Tower
from megatron_grpo.model.weights.mapping import CheckpointChunk

TOWER_REFERENCE = "vision.reference."
"""The prefix of the keys of the tower of a reference that has moved."""

_UPDATES = f"{TOWER_STATE}step"


def learnt_tower(stored: MegatronWeights, dtype: torch.dtype) -> dict[str, Tensor]:
    """What a checkpoint has of a tower beyond its run's base, for a run in `dtype`: see `TowerState.learnt`."""
    read = stored.read_carried_master if dtype == torch.float32 else stored.read_carried
    # They are copied out of the files, which a later save may remove.
    return {name: read(name).clone() for name in stored.learnt_names()}


class TowerState:
    """Gives checkpoints and the export the policy's tower, its optimizer's state, and the tower of a moved reference.

    A job may resume a run that trained its tower, and not train it: the tower is frozen now, or there are no images
    any more. What the checkpoint has then waits in host memory, and goes unchanged into each later checkpoint.
    """

    def __init__(self, start: dict[str, Tensor], optimizer: TowerOptimizer | None) -> None:
        """`start` is what is `learnt` before this job's first update. Only a tower that trains has an `optimizer`."""
        self._start = start
        self._optimizer = optimizer
        self._waiting_state: list[CheckpointChunk] = []
        self._waiting_reference: list[CheckpointChunk] = []

    def learnt(self) -> dict[str, Tensor]:
        """The whole tensors that the base model's files lack, or have with other values. Nothing may write to them.

        They are the tower's trained weights by their names in those files, or with LoRA its adapter. A tower that
        never had an update has none, unless the run was given an adapter for it.
        """
        if self._optimizer is None or not self._optimizer.has_updated:
            return self._start
        tower = self._optimizer.tower
        return {tower.stored_name(name): parameter.detach() for name, parameter in tower.trained().items()}

    def chunks(self) -> Iterator[CheckpointChunk]:
        """This rank's part of the optimizer's state, in which each tensor is flat."""
        optimizer = self._optimizer
        if optimizer is None or not optimizer.has_updated:
            yield from self._waiting_state
            return

        if dist.get_rank() == 0:
            yield _whole(_UPDATES, torch.tensor([optimizer.updates]))
        tower = optimizer.tower
        parameters = tower.trained()
        for name, start, master, state in optimizer.ranges():
            by_prefix = {f"{TOWER_STATE}{moment}.": state[moment] for moment in MOMENTS}
            if tower.dtype != master.dtype:
                by_prefix[TOWER_MASTER] = master
            for prefix, flat in by_prefix.items():
                yield CheckpointChunk(prefix + tower.stored_name(name), (parameters[name].numel(),), (start,), flat)

    def reference_chunks(self, tower: Tower | None) -> list[CheckpointChunk]:
        """This rank's part of the `tower` of a reference that has moved. A job without images has not loaded it."""
        if tower is None:
            return self._waiting_reference
        chunks = [_whole(TOWER_REFERENCE + name, values) for name, values in tower.tensors()]
        return chunks[dist.get_rank() :: dist.get_world_size()]

    @torch.no_grad()
    def restore(self, stored: MegatronWeights, holds_reference: bool) -> None:
        """Take the optimizer's state from a checkpoint, and the reference's tower unless the job `holds_reference`."""
        if not holds_reference:
            self._waiting_reference = self._own_share(stored, TOWER_REFERENCE)

        optimizer = self._optimizer
        if optimizer is None:
            self._waiting_state = self._own_share(stored, TOWER_STATE)
            return
        if not stored.has(TOWER_STATE):
            return

        optimizer.reset(int(stored.read_whole(_UPDATES)))
        optimizer.has_updated = True
        self._start = {}
        for name, start, master, state in optimizer.ranges():
            stored_name = optimizer.tower.stored_name(name)
            if stored_name not in stored.carried:  # An adapter on a module that the targets did not reach before
                continue
            own = slice(start, start + len(master))
            master.copy_(stored.read_carried_master(stored_name).view(-1)[own])
            for moment in MOMENTS:
                state[moment].copy_(stored.read_whole(f"{TOWER_STATE}{moment}.{stored_name}")[own])

    def _own_share(self, stored: MegatronWeights, prefix: str) -> list[CheckpointChunk]:
        names = stored.names(prefix)[dist.get_rank() :: dist.get_world_size()]
        return [_whole(prefix + name, stored.read_whole(prefix + name)) for name in names]


def _whole(key: str, tensor: Tensor) -> CheckpointChunk:
    return CheckpointChunk(key, tuple(tensor.shape), (0,) * tensor.ndim, tensor)
