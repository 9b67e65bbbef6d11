"""Users' code that calls a server, or whose process is struck from outside.

Each reads its orders from the folder that ORDERS names.
"""

import json
import os
import random
import signal
import time
import urllib.request
from pathlib import Path

from megatron_grpo import OutageError


def orders():
    return Path(os.environ["ORDERS"])


def obey(place):
    """A file named after a place in the code holds the signal that this process gets there, once."""
    order = orders() / place
    if order.exists():
        number = int(order.read_text())
        order.unlink()
        (orders() / "struck").write_text(str(os.getpid()))
        os.kill(os.getpid(), number)
    if (orders() / f"{place} is down").exists():
        raise OutageError("the oracle")


obey("import")


def counts(completions):
    """Notes each call's process. The reward is the size of the call."""
    with (orders() / "calls").open("a") as calls:
        print(os.getpid(), file=calls)
    obey("reward")
    if "kills" in completions:
        os.kill(os.getpid(), signal.SIGKILL)
    if "hangs" in completions:
        time.sleep(600)
    return [len(completions)] * len(completions)


def down_in_evaluation(completion_ids):
    """An evaluation is known by its groups of one."""
    if not (orders() / "rank").exists():
        (orders() / "rank").write_text(str(os.getppid()))
    if len(completion_ids) == 1:
        obey("evaluation")
    return [ids[0] % 5 for ids in completion_ids]


def asks_a_server(completions, url):
    with urllib.request.urlopen(url, json.dumps({"messages": []}).encode()):
        return [1.0] * len(completions)


class Diary:
    """Answers with all that it has heard. With the column `dice`, no two instances begin alike."""

    def reset(self, dice=False, **_):
        self.heard = []
        (orders() / "pid").write_text(str(os.getpid()))
        return str(random.SystemRandom().random()) if dice else None

    def step(self, message):
        self.heard.append(message)
        obey("step")
        if message == "number":
            return 7
        return " ".join(self.heard)

    def get_reward(self):
        return float("nan") if "nan" in self.heard else len(self.heard)


class Booked:
    """Needs the oracle to be built, and gives a reward without another turn."""

    def __init__(self):
        (orders() / "rank").write_text(str(os.getppid()))
        obey("building")

    def reset(self, **_):
        pass

    def get_reward(self):
        return 1


class Chatty:
    """Takes three turns, and begins otherwise in each process. On order, it kills its worker and the standby."""

    def reset(self, **_):
        self.turns = 0
        return "".join(f" 10{digit}" for digit in str(os.getpid()))

    def step(self, message):
        self.turns += 1
        if self.turns == 2 and (orders() / "wipe").exists():
            (orders() / "wipe").unlink()
            os.killpg(0, signal.SIGKILL)
        return None if self.turns == 3 else str(100 + self.turns)

    def get_reward(self):
        return self.turns


def agent(base_url, api_key, prompt, dice=False, reward=1.0):
    def call(text):
        body = json.dumps({"model": "policy", "messages": [{"role": "user", "content": text}]}).encode()
        request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
        with urllib.request.urlopen(request) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    first = call(f"20 {os.getpid()}" if dice else "20")
    obey("agent")
    if (orders() / "parent").exists():
        number = int((orders() / "parent").read_text())
        (orders() / "parent").unlink()
        (orders() / "struck").write_text(str(os.getppid()))
        os.kill(os.getppid(), number)
        time.sleep(600)
    call(first)
    return reward
