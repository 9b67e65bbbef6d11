"""Send groups' tokens to the ranks that need them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set

from megatron_grpo.parallel.world import World
from megatron_grpo.records import Batch, Group, GroupSummary

_ROUND_TOKENS = 2**21
_TOKEN_BYTES = 32  # So many bytes of an image's file count as a token.


def deliver(world: World, held: Mapping[int, Group], needs: Sequence[Set[int]]) -> dict[int, Group]:
    """One all-to-all: each group goes from the rank that holds it to every rank r that has it in `needs[r]`."""
    outgoing = []
    for needed in needs:
        outgoing.append({index: group for index, group in held.items() if index in needed})

    received: dict[int, Group] = {}
    for groups in world.all_to_all_object(outgoing, dict[int, Group]):
        received.update(groups)
    return received


def gather_in_rounds(world: World, batch: Batch) -> Iterator[list[Group]]:
    """The batch's groups in order on rank 0, about `_ROUND_TOKENS` at a time. All ranks must read to the end.

    A whole batch may not fit in one rank's memory.
    """
    held_bytes = {index: _image_bytes(group) for index, group in batch.held.items()}
    image_bytes: dict[int, int] = {}
    for of_one_rank in world.all_gather_object(held_bytes, dict[int, int]):
        image_bytes |= of_one_rank

    rounds: dict[int, set[int]] = defaultdict(set)
    tokens_so_far = 0
    for index, summary in enumerate(batch.summaries):
        tokens_so_far += _tokens(summary) + image_bytes[index] // _TOKEN_BYTES
        rounds[tokens_so_far // _ROUND_TOKENS].add(index)

    other_ranks: list[set[int]] = [set()] * (world.size - 1)
    for indices in rounds.values():
        groups = deliver(world, batch.held, [indices, *other_ranks])
        yield [groups[index] for index in sorted(groups)]


def _image_bytes(group: Group) -> int:
    return sum(len(image.data) for image in set(group.all_images()))


def _tokens(summary: GroupSummary) -> int:
    return summary.prompt_length + sum(completion.length + completion.read for completion in summary.completions)
