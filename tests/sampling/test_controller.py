"""The real controller, under random finishing orders, replica counts and settings."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, field

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_grpo.sampling.controller import Controller
from megatron_grpo.sampling.messages import Cache, Order, Report, Status, Verdict
from megatron_grpo.sampling.prediction.choice import Choice, Chosen
from megatron_grpo.sampling.state import State
from tests.support.runs import make_config


def make_controller(config, draw=None, chance=lambda prompt: 0.5):
    """With `sampling.predict`, prompts are chosen in order, with these chances."""
    draw = draw or itertools.count().__next__

    def choose(count, waiting):
        return [Chosen(prompt, Choice(chance(prompt), 0, 0, 1)) for prompt in [draw() for _ in range(count)]]

    return Controller(config.sampling, config.rollout, draw, choose=choose if config.sampling.predict else None)


@dataclass
class Cluster:
    """Replicas whose groups take random times. It checks each step's outcome against its own books."""

    config: object
    useful: object
    replicas: int = 1
    seed: int = 0
    prompts: int = 1000
    restore: bool = False
    running: dict = field(default_factory=dict)  # position -> [replica, ticks left, completions]
    held: dict = field(default_factory=dict)  # position -> (prompt, version when started)
    starts: Counter = field(default_factory=Counter)
    counts: Counter = field(default_factory=Counter)
    uses: Counter = field(default_factory=Counter)
    started_prompts: list = field(default_factory=list)
    choices: list = field(default_factory=list)  # (step, prompt)

    def run(self, steps):
        self.rng = random.Random(self.seed)
        draw = itertools.cycle(range(self.prompts)).__next__

        def chance(prompt):
            """It depends on what has been learnt, so a prompt that timing let be chosen in another step would show."""
            judged = sum(len(outcome.judged) for outcome in self.outcomes)
            self.choices.append((len(self.outcomes), prompt))
            return (1 + (prompt + judged) % 9) / 10

        controller, self.outcomes, batches = make_controller(self.config, draw, chance), [], []
        for step in range(steps):
            if self.restore:
                state = msgspec.msgpack.decode(msgspec.msgpack.encode(controller.state), type=State)
                controller = make_controller(self.config, draw, chance)
                controller.state = state
            controller.begin(steps - step - 1)
            before = self.starts.total()
            for _ in range(10_000):
                orders = controller.advance(self.tick())
                if controller.done:
                    break
                for order in orders:
                    self.follow(order, controller.state.version)
            assert controller.done and not orders
            batches.append(self.settle(controller.finish(), self.starts.total() - before))
        assert self.counts == self.starts, "each group that was started is counted exactly once"
        return batches

    def tick(self):
        statuses = [Status(0, []) for _ in range(self.replicas)]
        for position, entry in list(self.running.items()):
            replica, entry[1], size = entry[0], entry[1] - 1, entry[2]
            if entry[1] > 0:
                statuses[replica].load += size
            elif entry[1] == 0:
                prompt, missing = self.held[position][0], self.config.rollout.num_generations - size
                verdict = Verdict.USEFUL if self.useful(prompt) else Verdict.ALL_WRONG
                if missing and prompt % 3 == 0:  # Resampled, whatever comes of it.
                    verdict = Verdict.UNDECIDED
                elif missing and (self.useful(prompt) or prompt % 3 == 1):  # Some pass screening and fail later.
                    verdict = Verdict.PROMISING
                else:
                    missing = 0
                statuses[replica].reports.append(Report(position, verdict, missing, priority=prompt % 7))
        for status in statuses if self.seed % 2 else ():  # Caches that are now full and now empty
            status.cache = Cache(self.rng.randint(-500, 2000), 20, self.rng.randrange(900), self.rng.randrange(3))
        return statuses

    def follow(self, order, version):
        ticks = int(self.rng.paretovariate(1.2)) % 40 + 1
        if order.position in self.held:
            replica, left, size = self.running[order.position]
            assert replica == order.replica and left <= 0
            self.running[order.position] = [replica, ticks, size + order.count]
        else:
            self.held[order.position] = order.prompt, version
            self.running[order.position] = [order.replica, ticks, order.count]
            self.starts[order.position] += 1
            self.started_prompts.append(order.prompt)

    def settle(self, outcome, started):
        settings, size = self.config.sampling, self.config.rollout.prompts_per_step
        self.outcomes.append(outcome)
        assert max(started, len(outcome.counted)) <= (settings.max_groups_per_step or 16 * size)
        assert (len(outcome.batch) == size) != outcome.exhausted and len(set(outcome.batch)) == len(outcome.batch)
        self.counts.update(outcome.counted)
        for position in outcome.batch:
            prompt, version = self.held[position]
            assert self.useful(prompt) and outcome.version - version <= settings.max_staleness
            assert self.running[position][1] <= 0 and self.running[position][2] == self.config.rollout.num_generations
            assert (self.uses[position] > 0) == (position in outcome.reused)
            self.uses[position] += 1
            assert self.uses[position] <= 1 + settings.buffer_max_reuse
        batch = [self.held[position][0] for position in outcome.batch]
        for position in outcome.released:
            del self.held[position], self.running[position]
        assert len(self.held) <= outcome.carried + settings.buffer_size, "nothing is kept for ever"
        return batch


def dynamic(size=4, capacity=256, **sampling):
    rollout = {"prompts_per_step": size, "num_generations": 4, "vllm_max_num_seqs": capacity}
    return make_config(rollout=rollout, sampling={"dynamic": True, **sampling})


@st.composite
def scenarios(draw, buffer=True):
    size = draw(st.integers(1, 6))
    staleness = draw(st.integers(0, 3))
    config = dynamic(
        size,
        capacity=draw(st.sampled_from([1, 8, 256])),
        max_groups_per_step=size + draw(st.integers(0, 30)),
        max_staleness=staleness,
        lookahead=draw(st.sampled_from([None, 0, 0.5, 5])),
        on_exhausted=draw(st.sampled_from(["train", "skip"])),
        screen_generations=draw(st.sampled_from([None, 2])),
        predict=draw(st.booleans()),
        buffer_size=draw(st.sampled_from([0, 3])) if staleness and buffer else 0,
        buffer_max_reuse=draw(st.integers(1, 2)),
    )
    flags = draw(st.lists(st.booleans(), min_size=1, max_size=40))
    return config, flags.__getitem__, len(flags)


@given(scenarios(), st.integers(1, 9), st.integers())
def test_bound_accounting_and_staleness_hold_and_saved_state_goes_on_alike(scenario, replicas, seed):
    config, useful, prompts = scenario
    unbroken = Cluster(config, useful, replicas, seed, prompts).run(6)
    assert Cluster(config, useful, replicas, seed, prompts, restore=True).run(6) == unbroken


@given(scenarios(buffer=False), st.integers(1, 9), st.integers())
def test_batches_do_not_depend_on_who_finished_first(scenario, replicas, seed):
    config, useful, prompts = scenario
    one, other = Cluster(config, useful, replicas, seed, prompts), Cluster(config, useful, 1, 0, prompts)
    assert one.run(6) == other.run(6)
    assert one.choices == other.choices
    for outcome, others in zip(one.outcomes, other.outcomes, strict=True):
        assert [slot.position for slot in outcome.judged] == [slot.position for slot in others.judged]


@given(st.integers(0, 3), st.integers(1, 9), st.integers(), st.booleans())
def test_batches_are_the_useful_prompts_in_their_order(staleness, replicas, seed, predict):
    config = dynamic(max_staleness=staleness, predict=predict)
    batches = Cluster(config, lambda prompt: prompt % 3 == 0, replicas, seed).run(5)
    assert batches == [list(range(12 * step, 12 * step + 12, 3)) for step in range(5)]


def test_without_dynamic_sampling_a_step_generates_its_batch_and_no_more():
    config = make_config(rollout={"prompts_per_step": 3}, sampling={"screen_generations": 2, "buffer_size": 9})
    cluster = Cluster(config, lambda prompt: True, replicas=2)
    assert cluster.run(2) == [[0, 1, 2], [3, 4, 5]]
    assert cluster.started_prompts == list(range(6))


@pytest.mark.parametrize(("policy", "expected"), [("train", [[0], [4], [8]]), ("skip", [[], [0, 4], []])])
def test_at_the_bound_a_step_trains_on_what_there_is_or_keeps_it(policy, expected):
    config = dynamic(2, max_groups_per_step=4, on_exhausted=policy)
    assert Cluster(config, lambda prompt: prompt % 4 == 0).run(3) == expected


def test_groups_in_flight_follow_the_measured_share():
    controller = make_controller(dynamic(20, capacity=10_000, max_staleness=0))
    for _ in range(3):
        controller.begin(9)
        orders = first = controller.advance([Status(0, [])])
        while not controller.done:
            verdicts = [Report(o.position, Verdict.ALL_RIGHT if o.prompt % 4 else Verdict.USEFUL) for o in orders]
            orders = controller.advance([Status(0, verdicts)])
        controller.finish()
    assert 76 <= len(first) <= 84


def test_groups_that_passed_screening_are_not_replaced_while_they_finish():
    controller = make_controller(dynamic(2, screen_generations=2, lookahead=0))
    controller.state.groups_seen = 2.0  # Half were useful so far.
    controller.begin(9)
    assert len(controller.advance([Status(0, [])])) == 4
    reports = [Report(i, Verdict.ALL_WRONG) if i % 2 else Report(i, Verdict.PROMISING, 2) for i in range(4)]
    assert [(order.position, order.count) for order in controller.advance([Status(0, reports)])] == [(0, 2), (2, 2)]


def test_a_replica_with_room_is_refilled_while_another_is_still_busy():
    controller = make_controller(dynamic(4, capacity=4))
    controller.begin(9)
    assert [order.replica for order in controller.advance([Status(0, []), Status(0, [])])] == [0, 1]
    (order,) = controller.advance([Status(4, []), Status(0, [Report(1, Verdict.ALL_WRONG)])])
    assert (order.replica, order.position) == (1, 2)


def plain(groups, longest, may_split=False):
    rollout = {"prompts_per_step": groups, "num_generations": 4, "max_completion_length": longest}
    config = make_config(rollout=rollout)
    controller = Controller(config.sampling, config.rollout, itertools.count().__next__, may_split)
    controller.begin(9)
    return controller


def with_room(*rooms, load=8, prompt_tokens=0):
    return [Status(load, [], cache=Cache(room, prompt_tokens, 0, 0)) for room in rooms]


def test_groups_wait_for_room_in_a_cache_and_go_to_the_roomiest():
    """With a limit of 4,000 the reserve is 0.55 x 2,000. A group takes 4,400 tokens, and as a last one needs 2,200."""
    controller = plain(12, 4000)
    assert [order.replica for order in controller.advance(with_room(7000, 12_000, 1, load=0))] == [1, 1, 0, 1, 0, 2]
    assert controller.advance(with_room(2200, 2200, 2200)) == []
    # Now prompts are known to have 3,000 tokens, so 9,000 are room for one group.
    (order,) = controller.advance(with_room(-50, 0, 9000, prompt_tokens=3000))
    assert (order.replica, order.position) == (2, 6)


def test_before_the_last_groups_a_replica_may_be_overbooked_by_one():
    assert [order.replica for order in plain(100, 4000).advance(with_room(-4400, -4399, 1))] == [2, 1, 2]


def test_last_groups_that_had_to_wait_are_split_unless_their_prompts_are_long():
    controller = plain(3, 4000, may_split=True)
    assert controller.advance(with_room(3000, 0)) == [Order(0, 0, 0, 4)]
    assert controller.advance(with_room(1000, 2000, prompt_tokens=1101)) == []
    first = controller.advance(with_room(1000, 2000, prompt_tokens=10))
    assert first == [Order(1, 1, 1, 1, later=3), Order(0, 1, 1, 1, home=1, member=1), Order(1, 1, 1, 1, 0, 1, 2)]
    rest = controller.advance(with_room(10**6, 0))
    assert [(each.position, each.home, each.member) for each in rest[:3]] == [(1, 1, 3), (2, None, 0), (2, 0, 1)]
    assert len(rest) == 5


def test_a_replica_that_has_its_most_sequences_does_not_hold_up_one_with_less_room():
    statuses = with_room(10**6, load=256) + with_room(3000)
    assert [order.replica for order in plain(8, 4000).advance(statuses)] == [1]


def test_the_reserve_follows_the_tokens_written_and_not_the_first_completions_to_end():
    controller = plain(100, 4000)
    controller.advance([Status(99, [], cache=Cache(0, 0, 100 * 50, 1))])  # 1 of 100 has ended, after 50 tokens.
    assert controller.reserve == 1100
    controller.advance([Status(0, [], cache=Cache(0, 0, 100 * 150, 99))])
    assert controller.reserve == 110


def test_the_buffer_returns_the_best_group_within_its_limits():
    cluster = Cluster(dynamic(buffer_size=2, buffer_max_age=1, lookahead=0), lambda prompt: True)
    # Priority is the prompt's number modulo 7. Prompt 6 comes back only once, and 5 is then too old.
    assert cluster.run(4) == [[0, 1, 2, 3], [4, 5, 6, 3], [7, 8, 9, 6], [10, 11, 12, 9]]


def test_prompts_are_chosen_only_a_little_ahead_and_more_once_those_are_sure_to_be_too_few():
    """Four useful groups and a margin make 7, which takes 14 chances of a half, in rounds of four."""
    controller = make_controller(dynamic(4, predict=True, lookahead=0))
    controller.begin(9)
    assert len(controller.state.window) == 16
    for position in range(13):
        assert len(controller.state.window) == 16
        controller.advance([Status(0, [])])
        controller.advance([Status(0, [Report(position, Verdict.ALL_WRONG)])])
    assert len(controller.state.window) == 32 and not controller.done
