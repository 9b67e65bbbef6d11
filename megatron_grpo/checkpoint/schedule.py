"""How often a run saves by itself: as often as it can afford."""

SHARE = 0.015
"""Of a job's time, this much goes to saving. That leaves room under 2% for its first saves, which come early."""

# The first save shows the cost, and that a job which has started again gets further than the last.
_FIRST_SECONDS = 60.0
_SHORTEST_SECONDS = 120.0
# A write beside the training takes a core, Python's lock and the network from it. This share of its time is charged.
_BACKGROUND_CHARGE = 0.1
# A save may have met a bad moment of the disk if it cost this many times more than any other of the last day.
_UNUSUAL_FACTOR = 2.0
_DAY_SECONDS = 24 * 3600.0
_SECOND_TRY_SECONDS = 30 * 60.0


class SaveSchedule:
    """Follows each save by enough training to pay for it. It reads no clock, and all times are in seconds.

    An unusually slow save would so put off the next for hours. Its cost is believed only once another has confirmed it.
    """

    def __init__(self, now: float, earlier_cost: float = 0.0) -> None:
        """`now` is when the job begins to train. `earlier_cost` is the `last_cost` of the run's previous job."""
        self.last_cost = earlier_cost
        self.interval = _FIRST_SECONDS
        """From the start of the last save to that of the next."""
        self._last_start = now
        self._costs: dict[float, float] = {now: earlier_cost}
        """Those of the last day's saves, by their start."""

    def is_due(self, now: float) -> bool:
        return now - self._last_start >= self.interval

    def note_save(self, start: float, blocked: float, background: float) -> None:
        """Take in a save that is on disk. Training stood still while `blocked`, and went on in the `background`."""
        cost = blocked + _BACKGROUND_CHARGE * background
        self._costs = {when: each for when, each in self._costs.items() if start - when < _DAY_SECONDS}
        believed_cost = _UNUSUAL_FACTOR * max(self._costs.values(), default=0.0)
        longest = max(believed_cost / SHARE, _SECOND_TRY_SECONDS)

        affordable = max(cost / SHARE, _SHORTEST_SECONDS)
        self.interval = min(affordable, longest)
        self._last_start = start
        self._costs[start] = cost
        self.last_cost = cost
