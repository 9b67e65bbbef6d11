"""How often a run saves by itself, and which of those checkpoints stay."""

import itertools
import random
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from megatron_grpo import InputError, train
from megatron_grpo.checkpoint import folder
from megatron_grpo.checkpoint.origin import Origin, changed_settings
from megatron_grpo.checkpoint.schedule import SaveSchedule
from megatron_grpo.config import load_config
from megatron_grpo.config.secrets import public_settings
from megatron_grpo.state import SavedState
from tests.support import forked
from tests.support.runs import make_config, random_groups, replay_settings, run_command, training_steps

MINUTE = 60
HOUR = 3600
DAY = 24 * HOUR


def simulate(costs, step_seconds, seconds, background=0.0, earlier_cost=0.0):
    """A job whose saves block for each of `costs` in turn. Returns their starts, and the share of time they took."""
    now = 0.0
    schedule = SaveSchedule(now, earlier_cost)
    starts = []
    lost = 0.0
    while now < seconds:
        now += step_seconds
        if schedule.is_due(now):
            cost = next(costs)
            starts.append(now)
            schedule.note_save(now, cost, background)
            now += cost
            lost += cost + background / 10
    return starts, lost / now


def gaps(starts):
    return [later - earlier for earlier, later in itertools.pairwise(starts)]


@pytest.mark.parametrize("step_seconds", [1, 30, 20 * MINUTE])
@pytest.mark.parametrize("cost", [0.1, 2, 20, 60, 5 * MINUTE])
@pytest.mark.parametrize("writes_for", [0, 10], ids=["foreground", "background"])
def test_saving_takes_under_two_percent_and_is_not_much_rarer_than_that_allows(cost, step_seconds, writes_for):
    rng = random.Random(0)
    costs = (cost * rng.uniform(0.5, 1.5) for _ in itertools.count())
    starts, share = simulate(costs, step_seconds, 7 * DAY, background=writes_for * cost)
    assert share < 0.02
    assert starts[0] <= max(MINUTE, step_seconds)

    dearest = 1.5 * cost + writes_for * cost / 10
    assert min(gaps(starts)) >= 2 * MINUTE
    assert max(gaps(starts)) <= max(2 * MINUTE, 70 * dearest) + step_seconds + dearest


@pytest.mark.parametrize("cheap_saves_before", [0, 1, 40])
def test_one_slow_save_puts_off_the_next_by_half_an_hour_at_most(cheap_saves_before):
    costs = itertools.chain([1] * cheap_saves_before, [10 * MINUTE], itertools.repeat(1))
    starts, _ = simulate(costs, 10, DAY)
    longest, second_longest = sorted(gaps(starts), reverse=True)[:2]
    assert longest <= 31 * MINUTE and second_longest <= 3 * MINUTE


def test_a_resumed_job_saves_early_but_need_not_learn_the_cost_twice():
    starts, share = simulate(itertools.repeat(60), 10, 4 * HOUR, earlier_cost=55)
    assert starts[0] == MINUTE and min(gaps(starts)) > HOUR and share < 0.02


@pytest.mark.parametrize("period", [2, 12, 100, 800])
def test_a_disk_that_is_slow_again_and_again_is_paid_for(period):
    costs = itertools.cycle([1] * (period - 1) + [5 * MINUTE])
    assert simulate(costs, 10, 7 * DAY)[1] < 0.02


@pytest.mark.parametrize(
    ("keep", "asked_for", "expected"),
    [
        (2, [], [9, 8]),
        (4, [3], [9, 8, 7, 3]),
        (1, [3, 6], [9, 6]),
        (2, [2, 4, 6], [9, 6, 4]),
        (2, [3, 6, 9], [9, 6]),
        (None, [], [9, 8]),
        (None, [2, 4, 6], [9, 6, 4, 2]),
    ],
)
def test_automatic_checkpoints_push_out_no_other_and_do_not_pile_up(keep, asked_for, expected, tmp_path):
    for step in range(1, 10):
        (tmp_path / "partial").mkdir()
        manifest = folder.Manifest(2, step, None, {}, automatic=step not in asked_for)
        folder.commit(tmp_path / "partial", tmp_path / f"iter_000000{step}", manifest, str(step))
        folder.prune(tmp_path, keep, keep_best=False)
    assert folder.saved_steps(tmp_path) == expected


def test_the_setting_takes_a_number_auto_or_null():
    def read(text):
        return load_config({"model": {"path": "a/b"}}, ["--checkpoint.save_minutes", text]).checkpoint.save_minutes

    assert [read(text) for text in ("5", "auto", "null")] == [5.0, "auto", None]
    for text in ("0", "soon"):
        with pytest.raises(
            InputError, match=r"^checkpoint.save_minutes is \S+: should be a number above 0, auto or null$"
        ):
            read(text)


def test_the_default_that_earlier_releases_recorded_is_no_change():
    recorded = public_settings(make_config(checkpoint={"save_minutes": 30}))
    assert changed_settings(Origin("", recorded), make_config()) == {}
    assert changed_settings(Origin("", recorded), make_config(checkpoint={"save_minutes": 30})) == {}
    chosen = Origin("", recorded, given=["checkpoint.save_minutes"])
    assert changed_settings(chosen, make_config()) == {"checkpoint.save_minutes": (30.0, "auto")}


def let_steps_take(minutes):
    """Move the clock of the checkpoints on by so much in each step, and by a minute more on each later rank."""
    from megatron_grpo.training import checkpoints

    skipped = []
    checkpoints.time = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(skipped))
    begin_step = checkpoints.Checkpoints.begin_step

    def begin_long_step(self):
        skipped.append(MINUTE * (minutes + self._world.rank))
        return begin_step(self)

    checkpoints.Checkpoints.begin_step = begin_long_step


def take_long_steps():
    let_steps_take(minutes=31)


def take_long_steps_and_write_until_step_four():
    from megatron_grpo.checkpoint.saver import Saver
    from megatron_grpo.runtime import activity

    take_long_steps()
    write = Saver._write

    def write_slowly(self, *arguments):
        deadline = time.monotonic() + 20
        while activity.current.step < 4 and time.monotonic() < deadline:
            time.sleep(0.01)
        write(self, *arguments)

    Saver._write = write_slowly


def take_short_steps():
    let_steps_take(minutes=0.7)


def saved_after(run):
    """The steps after which the run saved, but for its last."""
    return [line["step"] - 1 for line in training_steps(run) if "time/save" in line]


def kept(run):
    return folder.saved_steps(Path(run, "checkpoints"))


@pytest.mark.slow
def test_a_run_saves_by_itself_says_how_often_and_keeps_what_was_asked_for(tmp_path, tiny):
    checkpoint = {"save_steps": 3, "keep": 2, "background": False}
    settings = replay_settings(tmp_path, tiny, random_groups(5, 2, 2), checkpoint=checkpoint)
    result = run_command(settings, prepare=take_long_steps)
    assert result.stdout.count("A save held up training for") == 1 and "Saving every" in result.stdout
    assert saved_after(tmp_path / "run") == [1, 2, 3, 4] and kept(tmp_path / "run") == [5, 3]
    last_cost = SavedState(tmp_path / "run" / "checkpoints" / "iter_0000005").get("save_cost", float)
    assert last_cost in [line.get("time/save") for line in training_steps(tmp_path / "run")]


@pytest.mark.slow
def test_ranks_whose_clocks_differ_save_together(tmp_path, tiny):
    settings = replay_settings(tmp_path, tiny, random_groups(3, 2, 2), parallel={"data": 2}, checkpoint={"keep": None})
    assert run_command(settings, prepare=take_short_steps).returncode == 0
    assert saved_after(tmp_path / "run") == [2]


@pytest.mark.slow
def test_no_automatic_save_waits_for_the_last_and_keep_null_keeps_one_of_each_half_hour(tmp_path, tiny):
    settings = replay_settings(tmp_path, tiny, random_groups(4, 2, 2), checkpoint={"keep": None})
    assert run_command(settings, prepare=take_long_steps_and_write_until_step_four).returncode == 0
    assert saved_after(tmp_path / "run") == [1] and kept(tmp_path / "run") == [4, 1]
    assert not folder.read_manifest(tmp_path / "run" / "checkpoints" / "iter_0000001").automatic


@pytest.mark.slow
def test_a_callbacks_checkpoint_is_kept_even_if_an_automatic_one_was_due(tmp_path, tiny, monkeypatch):
    def save_step_one(event):
        assert event.saving
        if event.step == 1:
            event.save()

    monkeypatch.setattr(forked.Rank, "prepare", take_long_steps)
    settings = replay_settings(tmp_path, tiny, random_groups(3, 2, 2), checkpoint={"background": False})
    assert kept(train(settings, callbacks=[save_step_one])) == [3, 1]
