"""Events and requests between a rank and its launcher. A thread stands for the rank."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from megatron_grpo.runtime.events import Callbacks, CallbackServer, StepEvent, tell_launcher

PATIENCE = 30


def ask(server, folder, event):
    with ThreadPoolExecutor(1) as rank:
        requests = rank.submit(tell_launcher, folder, event)
        server.answer(PATIENCE)
        return requests.result(PATIENCE)


def test_a_large_event_is_answered_in_a_folder_whose_path_is_too_long_for_an_address(tmp_path):
    folder = tmp_path / ("long" * 50)
    folder.mkdir()
    event = StepEvent(1, 2, {f"rewards/{number}": 0.5 for number in range(50_000)})
    seen = []
    with closing(CallbackServer(folder, Callbacks([seen.append, StepEvent.save, StepEvent.stop]))) as server:
        assert ask(server, folder, event) == {"save", "stop"}
    assert [each.metrics for each in seen] == [event.metrics]


def test_no_callback_runs_after_one_has_raised(tmp_path):
    steps = []

    def callback(event):
        steps.append(event.step)
        raise OSError("the callback's own")

    callbacks = Callbacks([callback])
    with closing(CallbackServer(tmp_path, callbacks)) as server:
        assert ask(server, tmp_path, StepEvent(1, 2, {})) == {"error"}
        assert ask(server, tmp_path, StepEvent(2, 2, {})) == {"error"}
    assert steps == [1] and str(callbacks.error) == "the callback's own"


@pytest.mark.parametrize("sent", [b"", b"\0\0\1\0half"], ids=["nothing", "half a message"])
def test_the_launcher_does_not_wait_for_a_rank_that_has_died(sent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(CallbackServer(tmp_path, Callbacks([StepEvent.save]))) as server:
        with socket.socket(socket.AF_UNIX) as rank:
            rank.connect("callbacks")
            rank.sendall(sent)
        server.answer(PATIENCE)
        assert ask(server, tmp_path, StepEvent(1, 2, {})) == {"save"}


def test_a_rank_does_not_wait_for_a_launcher_that_was_interrupted(tmp_path):
    def callback(event):
        raise KeyboardInterrupt

    with closing(CallbackServer(tmp_path, Callbacks([callback]))) as server, ThreadPoolExecutor(1) as rank:
        requests = rank.submit(tell_launcher, tmp_path, StepEvent(1, 2, {}))
        with pytest.raises(KeyboardInterrupt):
            server.answer(PATIENCE)
        with pytest.raises(EOFError):
            requests.result(PATIENCE)
