"""A replica's bookkeeping, without an engine."""

import weakref
from types import SimpleNamespace
from typing import Any

from megatron_grpo.engine.replica import Replica, Task
from megatron_grpo.engine.request import Decoding
from megatron_grpo.records import NO_IDS, Completion, Group
from megatron_grpo.sampling.filter import keep_all


def test_a_replica_is_freed_without_the_garbage_collector() -> None:
    """Each step's estimate of values makes a new one, which holds all the continuations' tokens."""
    resources: Any = SimpleNamespace(
        engine=SimpleNamespace(tokens_written=0),
        tokenizer=SimpleNamespace(decode=str),
        rewards=None,
        conversations=None,
    )
    replica = Replica(Task([], Decoding(max_tokens=1, temperature=1.0), "0", keep_all, max_steps=1), resources)
    reference = weakref.ref(replica)

    del replica

    assert reference() is None


def test_a_resumed_group_keeps_only_the_suppressed_tokens_that_this_engine_cannot_sample_either() -> None:
    resources: Any = SimpleNamespace(
        engine=SimpleNamespace(tokens_written=0, suppressed_ids=[4, 5]),
        tokenizer=SimpleNamespace(decode=str),
        rewards=None,
        conversations=None,
        multi_turn=False,
    )
    replica = Replica(Task([{}], Decoding(max_tokens=1, temperature=1.0), "0", keep_all, max_steps=1), resources)
    group = Group(0, NO_IDS, [Completion.started()], suppressed_ids=[3, 4])

    replica.adopt(0, 0, group, steps_done=0)

    assert group.suppressed_ids == [4]
