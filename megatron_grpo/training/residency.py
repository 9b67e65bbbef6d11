"""What is on the device when."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor

from megatron_grpo.engine.sync import WeightSync
from megatron_grpo.model.offload import OffloadedState
from megatron_grpo.model.weights.fusion import Named
from megatron_grpo.model.weights.local import LocalShards
from megatron_grpo.rollout.sources.base import BatchSource
from megatron_grpo.training.learner import Learner


class Residency:
    """Lets the engine and the trainer take turns on a device that may not hold both.

    A phase enters the engine's scope or the trainer's, and gets the part that it may use. The turn changes only when
    the other scope is entered, so phases of one kind in a row cost no offload and no weight sync.
    """

    def __init__(
        self, source: BatchSource, sync: WeightSync, build_learner: Callable[[], Learner], offload: bool
    ) -> None:
        self._source = source
        self._sync = sync
        self._offloaded = OffloadedState() if offload else None
        self._engine_is_current = False
        # An engine that takes the adapter apart keeps the base between syncs, unless it sleeps.
        self._engine_keeps_base = sync.sends_adapter_apart and not offload
        self._engine_has_base = False
        if offload:
            source.sleep()
        self._learner = build_learner()

    @contextmanager
    def engine(self, around_sync: AbstractContextManager[None] | None = None) -> Iterator[BatchSource]:
        """The engine is awake and has the policy's weights. With offload, the trainer's state is on the host."""
        with around_sync or nullcontext():
            if not self._engine_is_current:
                self._make_room()
                base = not self._engine_has_base
                update = self._sync.update(self.weights(), self._learner.version, base, self._tower_to_send(base))
                self._source.update_weights(update)
                self._engine_is_current = True
                self._engine_has_base = self._engine_keeps_base
        yield self._source

    @contextmanager
    def trainer(self) -> Iterator[Learner]:
        """The optimizer and the frozen models are on the device. With offload, the engine sleeps."""
        if self._offloaded:
            self._source.sleep()
            self._offloaded.restore()
        self._engine_is_current = False
        yield self._learner

    def weights(self) -> LocalShards:
        """This rank's shards of the policy. They never leave the device, so this needs no scope."""
        return self._learner.policy.model.local_shards()

    def learnt_tower(self) -> dict[str, Tensor]:
        """What the run has trained of the policy's vision tower. This needs no scope either."""
        return self._learner.policy.tower_state.learnt()

    def close(self) -> None:
        self._make_room()  # The engine must wake to close.
        self._source.close()

    def _tower_to_send(self, base: bool) -> Named | None:
        """The vision tower goes with the base, and whenever it trains: vLLM takes its adapter only merged."""
        tower = self._learner.policy.model.tower
        if tower is not None and (base or tower.trained()):
            return tower.tensors()
        return None

    def _make_room(self) -> None:
        if self._offloaded and not self._engine_is_current:
            self._learner.offload(self._offloaded)
