"""Take groups to the ranks that need their tokens."""

from collections.abc import Mapping, Sequence, Set

from megatron_grpo.parallel.world import World
from megatron_grpo.rollout.records import Group


def deliver(world: World, held: Mapping[int, Group], needs: Sequence[Set[int]]) -> dict[int, Group]:
    """Send each group straight from the rank that holds it to every rank r that has it in `needs[r]`."""
    outgoing = [{index: group for index, group in held.items() if index in wanted} for wanted in needs]
    return {
        index: group for part in world.all_to_all_object(outgoing, dict[int, Group]) for index, group in part.items()
    }
