"""Move a batch's tokens and images from the ranks that generated them to the ranks that train on them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec

from megatron_grpo.model.packing.planner import Item, by_group
from megatron_grpo.objective.base import Unit
from megatron_grpo.parallel.world import World
from megatron_grpo.records import Completion, Group, Image


class GroupPart(NamedTuple):
    """As much of a group as one data rank trains on."""

    group: Group
    """Without its completions."""
    completions: dict[int, Completion]
    """By their place in the whole group."""

    @classmethod
    def of(cls, group: Group, members: Iterable[int]) -> "GroupPart":
        completions = {member: group.completions[member] for member in members}
        return cls(msgspec.structs.replace(group, completions=[]), completions)

    def images(self, members: Iterable[int]) -> Iterator[Image]:
        """Those of the prompt, and of these completions' turns."""
        completions = [self.completions[member] for member in members]
        return msgspec.structs.replace(self.group, completions=completions).all_images()

    def with_images(self, change: Callable[[Image], Image]) -> "GroupPart":
        """A copy that has `change(image)` in place of each image."""
        joined = msgspec.structs.replace(self.group, completions=list(self.completions.values()))
        if not any(joined.all_images()):
            return self
        changed = joined.with_images(change)
        completions = dict(zip(self.completions, changed.completions, strict=True))
        return GroupPart(msgspec.structs.replace(changed, completions=[]), completions)


def fetch_groups(
    held: Mapping[int, Group], needs: list[list[Item]], units: Mapping[Item, Unit], world: World, dp_ranks: list[int]
) -> dict[int, GroupPart]:
    """One all-to-all, in which each rank gets the completions that its data rank `needs`, with their prompts.

    `held` are the groups on this rank. Under expert parallelism a group is spread over many data ranks, so whole
    groups would be several times as large as these parts. `dp_ranks` has each rank's data rank. The images come
    without their files.
    """
    for_dp_rank = []
    for items in needs:
        parts = {}
        for group_items in by_group(items):
            index = group_items[0].group
            if index in held:
                members = [member for item in group_items for member in units[item]]
                parts[index] = GroupPart.of(held[index], members).with_images(_without_file)
        for_dp_rank.append(parts)

    outgoing = [for_dp_rank[each] for each in dp_ranks]
    received: dict[int, GroupPart] = {}
    for parts in world.all_to_all_object(outgoing, dict[int, GroupPart]):
        received |= parts
    return received


def fetch_files(held: Iterable[Group], digests: Collection[str], world: World) -> dict[str, bytes]:
    """The files of the images with these digests, each from one rank that holds it. All ranks call this together."""
    files = {image.digest: image.data for group in held for image in group.all_images()}
    held_by_rank = world.all_gather_object(list(files), list[str])
    holders = {digest: rank for rank, its_digests in enumerate(held_by_rank) for digest in its_digests}

    requests: list[list[str]] = [[] for _ in range(world.size)]
    for digest in digests:
        holder = world.rank if digest in files else holders[digest]
        requests[holder].append(digest)

    replies = []
    for requested in world.all_to_all_object(requests, list[str]):
        replies.append({digest: files[digest] for digest in requested})
    received: dict[str, bytes] = {}
    for reply in world.all_to_all_object(replies, dict[str, bytes]):
        received |= reply
    return received


def _without_file(image: Image) -> Image:
    return image.changed(data=b"")
