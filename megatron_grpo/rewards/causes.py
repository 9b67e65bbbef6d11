"""Sort the messages of failures into kinds, so that an error can quote the one that matters."""

import re
from collections import Counter
from collections.abc import Iterable

_FRAME = re.compile(r'File "[^"\n]*", line \d+')

Tally = list[tuple[str, int]]
"""Messages, each with the number of completions that it stands for."""


def kind_of(cause: str) -> str:
    """What the messages of one fault have in common: a traceback's frames, or else the text without its numbers."""
    frames = _FRAME.findall(cause)
    return "\n".join(frames) if frames else re.sub(r"\d+", "", cause)


def by_kind(causes: Iterable[tuple[str, int]]) -> Tally:
    """The latest message of each kind, with that kind's total. The commonest is first, and of equals the latest."""
    counts: Counter[str] = Counter()
    messages: dict[str, str] = {}
    for cause, count in reversed(list(causes)):
        kind = kind_of(cause)
        counts[kind] += count
        messages.setdefault(kind, cause)
    return [(messages[kind], count) for kind, count in counts.most_common()]
