"""What one rank needs to generate and score completions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from megatron_grpo.data.rows import Row
from megatron_grpo.data.tokenizer import Tokenizer
from megatron_grpo.engine.images import ImageSettings
from megatron_grpo.engine.vllm_engine import Engine
from megatron_grpo.environments.scheduler import Conversations
from megatron_grpo.records import Completion
from megatron_grpo.rewards.calling import ScoringRequest
from megatron_grpo.rewards.pool import Classified, RewardPool
from megatron_grpo.runtime.outages import Outages


@dataclass(frozen=True)
class RolloutResources:
    """What all of a rank's tasks share. Only a replica's first rank has `rewards` and `conversations`."""

    engine: Engine
    tokenizer: Tokenizer
    max_length: int
    """The most tokens that one of the engine's sequences may have."""
    multi_turn: bool
    """Whether each completion is a conversation. Unlike `conversations`, every rank has this."""
    rewards: RewardPool | None
    conversations: Conversations | None
    outages: Outages
    classify: Callable[[Sequence[ScoringRequest]], list[Classified] | None] | None
    """The collective that runs the sharded reward models, if there are any."""
    parse_messages: bool = False
    """Whether reward functions get a completion's messages as TRL would parse them."""
    images: ImageSettings | None = None
    """Set where the run may have images."""

    def opening(self, row: Row, completion: Completion) -> str:
        """The part of the model's last turn that it did not write."""
        return self.tokenizer.opening(completion.messages[:-1] or row["prompt"])

    def close(self) -> None:
        if self.rewards is not None:
            self.rewards.close()
        if self.conversations is not None:
            self.conversations.pool.close()
        self.engine.close()
