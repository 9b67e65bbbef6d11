"""The small records that the controller reads and writes. None holds tokens."""

import enum

import msgspec


class Verdict(enum.IntEnum):
    """What the filter makes of a group. Checkpoints hold these numbers."""

    USEFUL = 0
    ALL_RIGHT = 1
    ALL_WRONG = 2
    REJECTED = 3
    """By the bounds on pass rate or the user's filter, for want of two scored completions, or as right or failed."""
    UNDECIDED = 4
    """Its rewards are equal so far, and it gets more completions."""
    PROMISING = 5
    """It passed screening, and gets the rest of its completions."""


class Report(msgspec.Struct, array_like=True):
    """The filter's verdict on a group whose completions so far are all scored."""

    position: int
    """The group's place in the order of issue, counted over the whole run."""
    verdict: Verdict
    more: int = 0
    """The completions to add before the final verdict."""
    priority: float = 0.0
    """For the replay buffer, which keeps the highest: the spread of a useful group's rewards."""


class Cache(msgspec.Struct, array_like=True):
    """What admission needs to know of a replica's KV cache."""

    room: int
    """Tokens that are free, after the controller's reserve for each completion. Below 0 if it is overbooked."""
    prompt_tokens: int
    """The mean length of its groups' prompts, or 0 if it has none."""
    tokens_written: int
    """Since the replica's last status."""
    completions_finished: int
    """Since the replica's last status."""


class Status(msgspec.Struct, array_like=True):
    """What a replica tells every copy of the controller in one exchange."""

    load: int
    """Completions that the replica is generating."""
    reports: list[Report]
    called: bool = False
    """In an asynchronous run, the trainer has a call waiting."""
    unclassified: int = 0
    """Finished completions that wait for the sharded reward models."""
    cache: Cache | None = None
    """Without it, only the number of sequences limits the replica."""
    has_parcels: bool = False
    """It has written completions of other replicas' groups, and it is time to send them home."""
    has_news: bool = False
    """It has an outage or an error of which all ranks must learn."""


class Order(msgspec.Struct):
    """Start a group, or add to it. In a *split* group, each completion after the first has an order of its own."""

    replica: int
    position: int
    prompt: int
    count: int
    later: int = 0
    """The further completions of a split group, which any replica may be ordered to write."""
    home: int | None = None
    """In the order for one of those, the replica that has its group."""
    member: int = 0
    """With `home`, the completion's place in its group."""
