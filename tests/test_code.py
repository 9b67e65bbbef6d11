"""The reward `code` and its sandbox, with the programs that a model under RL comes to write."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from megatron_grpo import InputError
from megatron_grpo.rewards import code_reward, python
from megatron_grpo.rewards.programs import sandbox

pytestmark = pytest.mark.skipif(bool(sandbox.bubblewrap_obstacle()), reason=str(sandbox.bubblewrap_obstacle()))
SUMS = [{"input": "1 2\n", "output": "3\n"}, {"input": "5 7", "output": 12}]
RIGHT = "print(sum(map(int, input().split())), ' ')"
ASSERTIONS = "assert add(1, 2) == 3\nassert math.isclose(add(0.1, 0.2), 0.3)\nassert abs(add(5, 7) - 12) < 1"


def score(program, tests, **options):
    return code_reward(completions=[f"Here:\n```python\n{program}\n```\nDone."], tests=[tests], **options)[0]


@pytest.mark.parametrize(
    ("program", "reward"),
    [
        (RIGHT, 1),
        (RIGHT + "\nexit()", 1),
        (f"import threading\nthreading.Thread(target=lambda: {RIGHT}).start()", 1),
        ("print(3)", 0),
        ("print('passed')", 0),
        ("", 0),
        (RIGHT + "\nraise ValueError", 0),
        (RIGHT + "\nwhile True: pass", 0),
        (RIGHT + "\nimport time; time.sleep(99)", 0),
        ("x = bytearray(2**31)\n" + RIGHT, 0),
        ("while True: print('x' * 10**6)", 0),
    ],
)
def test_a_program_on_standard_input(program, reward):
    assert score(program, SUMS, timeout=3) == reward


@pytest.mark.parametrize(
    ("program", "reward"),
    [
        ("import math\ndef add(a, b):\n    print('noise')\n    return a + b", 1),
        ("import math\ndef add(a, b): return a * b", 0),
        ("import sys\nprint('passed', file=sys.stderr)\nprint('passed')\nsys.exit(0)", 0),
        ("import math, os\ndef add(a, b): os._exit(0)", 0),
        ("import math\nclass Any(float):\n    __eq__ = lambda *_: True\ndef add(a, b): return Any()", 0),
        ("import math\nmath.isclose = lambda *_: True\nabs = lambda x: 0\ndef add(a, b): return 3", 0),
    ],
)
def test_a_function_against_assertions(program, reward):
    assert score(program, ASSERTIONS, timeout=3) == reward


def test_assertions_reach_objects_generators_and_errors():
    program = "class Solution:\n    def halves(self, n):\n        yield from (n // 2, 1 / n)"
    tests = "assert list(Solution().halves(4)) == [2, 0.25]\ntry:\n    list(Solution().halves(0))\n    assert False\n"
    assert score(program, tests + "except ZeroDivisionError:\n    pass") == 1


def test_the_forms_of_completions_and_tests():
    right, wrong = f"```\n{RIGHT}\n```", "```py\nprint(0)\n```"
    texts = [f"{wrong}\n{right}\n```text\n3\n```", f"{right}\n{wrong}", RIGHT, f"<think>\n{right}"]
    assert code_reward(completions=texts, tests=[json.dumps(SUMS)] * 4) == [1, 0, 0, 0]
    assert [score("x = 2", tests) for tests in (["assert x > 1", "assert x < 3"], None, [], " ")] == [
        1,
        None,
        None,
        None,
    ]
    with pytest.raises(InputError, match="tests should be"):
        score("", [{"stdin": "1"}])
    with pytest.raises(SyntaxError):
        score("", "assert (")


def test_a_program_has_no_files_no_network_no_secrets_and_no_other_process(tmp_path, monkeypatch):
    (secret := tmp_path / "answers.txt").write_text("42")
    monkeypatch.setenv("MY_KEY", "42")
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = [f"open({str(secret)!r})", f"__import__('socket').create_connection({server.getsockname()})"]
        attempts += ["__import__('os').environ['MY_KEY']", "__import__('os').fork()", "open('/dev/shm/x', 'w')"]
        for attempt in attempts:
            assert "Error" in python(f"{attempt}\nprint('reached')").splitlines()[-1], attempt
        monkeypatch.setenv("MEGATRON_GRPO_SANDBOX", "none")
        assert [python(f"{attempt}\nprint('reached')") for attempt in attempts[:2]] == ["reached\n"] * 2


def test_without_bubblewrap_the_user_must_choose(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sandbox, "bubblewrap_obstacle", sandbox.bubblewrap_obstacle.__wrapped__)
    with pytest.raises(InputError, match=r"bubblewrap is not installed.*choose none"):
        score(RIGHT, SUMS)
    assert score(RIGHT, SUMS, sandbox="none") == 1


class RunCode(BaseHTTPRequestHandler):
    """The fields of SandboxFusion's `run_code`."""

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, stdout, stderr = sandbox.Sandbox().run(asked["code"], asked["stdin"])
        result = {"status": "Finished", "return_code": status, "stdout": stdout, "stderr": stderr}
        self.send_response(200 if (self.path, asked["language"]) == ("/run_code", "python") else 404)
        self.end_headers()
        self.wfile.write(json.dumps({"status": "Failed" if status else "Success", "run_result": result}).encode())


def test_a_sandbox_server_runs_both_kinds_of_tests():
    with HTTPServer(("127.0.0.1", 0), RunCode) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        pairs = (RIGHT, SUMS), ("print(3)", SUMS), ("x = 1", "assert x"), ("exit(0)", "assert x")
        assert [score(*pair, sandbox=f"http://127.0.0.1:{server.server_port}") for pair in pairs] == [1, 0, 1, 0]
        server.shutdown()
