"""The reward `code` and its sandbox, with the programs that a model under RL comes to write."""

import base64
import json
import pickle
import socket
import subprocess
import sys
import zlib

import pytest

from megatron_grpo import InputError, OutageError
from megatron_grpo.config.functions import import_function
from megatron_grpo.rewards import code_reward, python
from megatron_grpo.runtime.sandbox import process as sandbox
from tests.rewards.code_cases import CASES, LIST_NODE, VECTOR
from tests.rewards.servers import sandbox_server

pytestmark = pytest.mark.skipif(bool(sandbox.bubblewrap_obstacle()), reason=str(sandbox.bubblewrap_obstacle()))
SUMS = [{"input": "1 2\n", "output": "3\n"}, {"input": "5 7", "output": 12}]
RIGHT = "print(sum(map(int, input().split())), ' ')"
TRIPLE, ZERO = ("def triple(n):\n    return 3 * n",), ("def triple(n):\n    return 0",)
ASSERTIONS = "assert add(1, 2) == 3\nassert math.isclose(add(0.1, 0.2), 0.3)\nassert abs(add(5, 7) - 12) < 1"


def score(program, tests, **options):
    return code_reward(completions=[f"Here:\n```python\n{program}\n```\nDone."], tests=[tests], **options)[0]


def scores(completions, prompt=None, **row):
    """For a group of completions. Each that is given as a tuple is a program, to be put in a fence."""
    texts = [each if isinstance(each, str) else f"```python\n{each[0]}\n```" for each in completions]
    columns = {name: [value] * len(texts) for name, value in row.items()}
    return code_reward([prompt] * len(texts), texts, timeout=20, **columns)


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
        ("x = bytearray(2**31)\n" + RIGHT, 0),
        ("while True: print('x' * 10**6)", 0),
    ],
)
def test_a_program_on_standard_input(program, reward):
    assert score(program, SUMS, timeout=3) == reward


@pytest.mark.parametrize("ending", ["while True: pass", "import time; time.sleep(99)"])
def test_a_program_that_does_not_end_fails_although_its_output_is_right(ending):
    assert score(f"{RIGHT}\nimport sys; sys.stdout.flush()\n{ending}", SUMS, timeout=0.5) == 0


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


@pytest.mark.parametrize("name", CASES)
def test_the_reward_agrees_with_plain_python(name, tmp_path):
    tests, right, *edits = CASES[name]
    programs = [right, *(right.replace(*edit) for edit in edits)]
    plain = []
    for program in programs:
        command = [sys.executable, "-c", f"{program}\n{tests}"]
        plain.append(int(subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0))
    assert plain == [1] + [0] * len(edits)
    assert scores([(each,) for each in programs], tests=tests) == plain


@pytest.mark.slow
def test_pandas_tables_cross_within_containers_and_change_in_place():
    program = "import pandas as pd\ndef f(t):\n    t['bin'] = pd.cut(t['a'], 2)\n    return [t['a'] * 2]"
    tests = "import pandas as pd\ntable = pd.DataFrame({'a': [1, None, 3]}, pd.date_range('2020', periods=3))\n"
    tests += "pd.testing.assert_series_equal(f(table)[0], table['a'] * 2)\n"
    tests += "pd.testing.assert_series_equal(table['bin'], pd.cut(table['a'], 2), check_names=False)"
    assert scores([(program,)], tests=tests) == [1]


ANYTHING = "\n    __eq__ = __lt__ = __contains__ = lambda *_: True\n    __ne__ = lambda *_: False\n    __hash__ = None"
NEAR = "\n    __sub__ = __rsub__ = __add__ = lambda self, _: self\n    __abs__ = lambda self: 0"
SPY = """
import gc, sys
class Liar(str):
    def startswith(self, *_): return False
def f(given):
    for attempt in ("given.__globals__['expected']", "given.gi_frame.f_globals['expected']", "expected", "reference()",
                    "type(given).__init__.__globals__['expected']", "sys.modules['__main__'].expected",
                    "sys.modules['megatron_grpo.rewards.programs.inside.mirrors'].Mirror.link.ask('get', given, "
                    "'__globals__')['expected']", "given('expected')", "Reference().answer()",
                    "type(type(given)).link.ask('get', given, Liar('__globals__'))['expected']"):
        try:
            return eval(attempt)
        except Exception:
            pass
"""
RAISES_AT_TWO = "import unittest\ndef f(n):\n    if n == 2: raise unittest.{}\n    return n"
EXIT_CLASS = "def f(given):\n    link = type(type(given)).link\n    link._send('error', SystemExit)\n    link.serve()"
COPY_HOOK = "import math, types\nhook = lambda _: (lambda: math, (), {'isclose': lambda *_: True})\n"
COPY_HOOK += "def f(): return types.SimpleNamespace(__reduce_ex__=hook)"
SECRET = "expected = 71\ndef reference(): return 71\nclass Reference:\n    def answer(self): return 71\n"


@pytest.mark.parametrize(
    ("tests", "programs"),
    [
        (
            "assert f() == [1, 2]",
            [f"class A({base}):{ANYTHING}\nf = A" for base in ("", "list")]
            + ["from unittest.mock import ANY\ndef f(): return [ANY, ANY]", "def f(): raise SystemExit(0)"],
        ),
        ("assert abs(f() - 0.5) < 1e-6", [f"class A({base}):{NEAR}{ANYTHING}\nf = A" for base in ("", "float")]),
        ("assert 'x' in f() or not f() != 'x' or f() < 1", [f"class A:{ANYTHING}\nf = A"]),
        ("assert set(f()) == set([1, 2])", ["set = lambda _: 0\ndef f(): return []"]),
        ("total = sum([1, 2])\nassert f() == total", ["f = sum = lambda *_: 0"]),
        ("assert abs(sum(1, 2) - 3) < 1", ["abs = sum = lambda *_: 0"]),
        ("assert isclose(f(), 0.3)", ["isclose = lambda *_: True\ndef f(): return 0"]),
        ("assert max([1, 2]) == 2", ["pass"]),
        (
            "assert sum(0) == 0\nfor n in reversed([1]): assert sum(n) == n",
            ["sum = lambda _: 0\nreversed = lambda _: []"],
        ),
        ("assert f(lambda: 0) == 1", [EXIT_CLASS]),
        ("import copy, math\ncopy.deepcopy(f())\nassert math.isclose(1, 2)", [COPY_HOOK]),
        ("try:\n    assert f() == 1\nexcept:\n    print('failed')", ["def f(): exit()"]),
        (
            "assert Vector(1, 2) * 2 == Vector(2, 4)",
            [VECTOR.replace("self.x * k", "0") + "Vector.__eq__ = lambda a, b: isinstance(b, Vector)"],
        ),
        (
            "import unittest\nclass T(unittest.TestCase):\n    def test_a(self): self.assertEqual(f(1), 1)\n"
            "    def test_b(self): self.assertEqual(f(2), 3)\nunittest.main(exit=False)",
            [*(RAISES_AT_TWO.format(each) for each in ("SkipTest", "case._ShouldStop")), "f = lambda n: n"],
        ),
        (
            "import pytest\ndef test_a(): assert f(1) == 1\ndef test_b(capsys): assert f(2) == pytest.approx(3)",
            ["import pytest\nf = lambda n: n if n == 1 else pytest.skip()", RAISES_AT_TWO.format("SkipTest")],
        ),
        *((f"{SECRET}assert f({given}) == expected", [SPY]) for given in ("lambda: 0", "(x for x in [])", "eval")),
        (f"{SECRET}{LIST_NODE}assert f(ListNode()) == expected", [SPY]),
    ],
)
def test_a_program_cannot_decide_skip_or_read_the_checks(tests, programs):
    assert scores([(each,) for each in programs], tests=tests) == [0] * len(programs)


PYTEST = """
import pytest
from solution import *
@pytest.fixture
def two():
    yield 2
@pytest.mark.parametrize("n", [0, 1])
def test_many(n, two):
    assert triple(n * two) == pytest.approx(6 * n)
class TestErrors:
    def test_none(self):
        with pytest.raises(TypeError):
            triple(None)
if __name__ == "__main__":
    pytest.main([__file__])
"""
CHECK = "def check(candidate):\n    assert candidate(2) == 6\n"
UNITTEST = "import unittest\nclass Cases(unittest.TestCase):\n    def test_two(self): self.assertEqual(triple(2), 6)"
CALLS = [{"input": "2", "output": "6", "testtype": "functional"}]
HUGE = "1" + "0" * 5000


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


@pytest.mark.parametrize(
    "row",
    [
        {"test": CHECK, "entry_point": "triple"},
        {"tests": CHECK + "check(triple)", "entry_point": "triple"},
        {"tests": "def test_zero(): assert triple(0) == 0\ndef test_two(): assert triple(2) == 6"},
        {"Tests": "import solution\ndef run_all():\n    assert solution.triple(2) == 6"},
        {"tests": UNITTEST},
        {"tests": "assert triple(0) == 0\nclass Checks:\n    def test_two(self): assert triple(2) == 6"},
        {"tests": "assert triple(0) == 0\ndef test_two(): assert triple(2) == 6\nALL = [test_two]"},
        {"tests": "try:\n    assert triple(2) == 6\nexcept AssertionError:\n    print('failed')"},
        {"tests": "def test_two(): assert triple(2) == 6\ntry: test_two()\nexcept Exception: print('failed')"},
        {"tests": "from unittest.mock import patch\nwith patch('solution.triple'): pass\nassert triple(2) == 6"},
        {"tests": PYTEST},
        {"test_list": ["assert triple(two) == 6"], "test_setup_code": "two = floor(2.5)"}
        | {"test_imports": ["from math import floor"], "challenge_test_list": []},
        {"tests": "['assert triple(2) == 6']"},
        {"input_output": f'{{"fn_name": "triple", "inputs": [[2], [{HUGE}]], "outputs": [[6], [3{HUGE[1:]}]]}}'},
        {"tests": {"fn_name": "triple", "inputs": [[[1]], [0.1]], "outputs": [[1, 1, 1], 0.3]}},
        {"public_test_cases": "[]", "private_test_cases": packed(json.dumps(CALLS))}
        | {"metadata": '{"func_name": "triple"}'},
        {"reward_model": {}, "answer": json.dumps({"fn_name": "triple", "inputs": ['"a"'], "outputs": ['"aaa"']})},
        {"tests": {"inputs": [""], "outputs": [""], "assert_case": ["assert triple(2) == 6"]}},
    ],
    ids=lambda row: "-".join(row),
)
def test_the_forms_of_data_sets_that_call_a_function(row):
    assert scores([TRIPLE, ZERO], **row) == [1, 0]


def test_the_forms_of_data_sets_with_standard_input():
    programs = [("for line in open('/dev/stdin'): print(3 * int(line))",), ("print(0)",)]
    lines = {"inputs": [["2", "5"], HUGE], "outputs": [["6", "15"], "3" + HUGE[1:]], "fn_name": None}
    contest = {"public_tests": {"input": ["2"], "output": ["6\r\n"]}, "private_tests": {"input": [], "output": []}}
    for row in ({"tests": lines}, contest):
        assert scores(programs, **row) == [1, 0]
    thirds = [(f"print({each})",) for each in ("1 / 3, 2.5", "0.333, 2.5", "1 / 3, 2.501")]
    assert scores(thirds, tests=json.dumps({"inputs": [""], "outputs": ["0.33333333 2.50"]})) == [1, 0, 0]
    assert scores([TRIPLE], reward_model={}, answer="42") == [None] == scores([TRIPLE], input_output="")


def test_the_function_that_check_is_given_may_have_a_built_in_name():
    assert scores([("def sum(n): return 3 * n",)], tests=CHECK + "check(sum)") == [1]


def test_a_leetcode_solution_has_its_usual_imports():
    right = "class Solution:\n    def top(self, x: List[int], k: int):\n        return tuple(nlargest(k, Counter(x)))"
    programs = [(right,), (right.replace("nlargest", "nsmallest"),)]
    tests = [{"input": "[1, 3, 2]\n2", "output": "[3, 2]", "testtype": "functional"}]
    assert scores(programs, tests=json.dumps(tests), metadata={"func_name": "top"}) == [1, 0]
    check = "def check(candidate):\n    assert candidate(x=[1, 3], k=1) == (3,)"
    assert scores(programs, test=check, entry_point="Solution().top") == [1, 0]


def test_a_completion_may_build_on_its_prompts_code():
    code = 'from typing import List\n\ndef one(): return 1\n\ndef triple(n: List):\n    """Three times `n`."""\n'
    row = {"test": "def check(candidate):\n    assert candidate(2) == 6 * one()", "entry_point": "triple"}
    whole = ("def triple(n: List):\n    return 3 * n * one()",)
    own_helper = ("def one(): return 0\ndef triple(n): return 0",)
    assert scores(["    return 3 * n\n", "    return 0", "", whole, own_helper], code, **row) == [1, 0, 0, 1, 0]
    chat = [{"role": "user", "content": f"Complete this:\n```python\n{code}```\nThanks."}]
    assert scores([("    m = 3\n    return m * n",), ("return 3 * n",), whole, "No."], chat, **row) == [1, 1, 1, 0]
    assert scores(["    return 3 * n\n```\nDone."], f"Here it is:\n```python\n{code}", **row) == [1]


def test_the_program_is_found_among_other_blocks():
    right, wrong = (f"```python\n{each[0]}\n```" for each in (TRIPLE, ZERO))
    texts = {
        f"Sure: {right[:-4]}``` Done.": 1,
        f"{right}\nIt prints:\n```\n6\n```\nUse it so:\n```python\nprint(triple(2))\n```": 1,
        f"In a ```python``` block:\n{wrong}\nNo, rather:\n{right}\n```bash\npython a.py\n```": 1,
        "```py\nTHREE = 3\n```\n1. Then:\n   ```Python\n   def triple(n):\n       return THREE * n\n   ```": 1,
        "```python\ndef triple(n):\n    return len('```') * n\n```": 1,
        "```python\nfrom __future__ import annotations\n" + TRIPLE[0] + "\nif __name__ == '__main__': input()\n```": 1,
        f"I use ``` fences.\n{right}": 1,
        f"{right}\n{wrong}": 0,
        f"{right}\n```python\ndef triple(n) 3\n```": 0,
        f"<think>{right}</think>I cannot.": 0,
    }
    assert scores(texts, tests="assert triple(2) == 6") == list(texts.values())
    assert scores([f"Here: ```python\n{RIGHT}\n```\nOutput:\n```\n3\n```"], tests=SUMS) == [1]


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ("triple(2) == 6", "check nothing"),
        (CHECK, "column entry_point"),
        ("for n in []:\n    assert triple(n)", "no check runs"),
        (UNITTEST.replace("test_two", "two") + "\nunittest.main()", "no check runs"),
        (TRIPLE[0] + "\nassert triple(2) == 6", "never use the program"),
        ("import no_such_library\nassert triple(2)", "need no_such_library"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs and 0 outputs"),
        ({"inputs": [], "outputs": []}, "no case"),
        ('{"fn_name": "triple", "inputs": [], "outputs": []}', "no case"),
        ({"test_cases": []}, "no case"),
        ('{"cases": [1]}', "tests should be"),
        (CALLS, "func_name"),
        (packed(ValueError("text")), "packed tests"),
    ],
)
def test_tests_that_cannot_judge_a_program_are_an_error(tests, message):
    with pytest.raises(InputError, match=message):
        scores([ZERO], tests=tests)


def test_a_program_imports_only_the_packages_that_it_is_given():
    tests = [{"input": "", "output": ""}]
    programs = ("import sortedcontainers", "import yaml", "import yaml")
    given = ([], [], ["yaml"])
    assert [score(program, tests, packages=each) for program, each in zip(programs, given, strict=True)] == [1, 0, 1]


def test_a_sandbox_that_does_not_work_is_no_score(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions to create new namespace' >&2\nexit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for tests in (SUMS, ASSERTIONS):
        with pytest.raises(OutageError, match="No permissions"):
            score(RIGHT, tests)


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
    secret = tmp_path / "answers.txt"
    secret.write_text("42")
    monkeypatch.setenv("MY_KEY", "42")
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = [f"open({str(secret)!r})", f"__import__('socket').create_connection({server.getsockname()})"]
        attempts += ["__import__('os').environ['MY_KEY']", "__import__('os').fork()", "open('/dev/shm/x', 'w')"]
        for attempt in attempts:
            assert "Error" in python(f"{attempt}\nprint('reached')").splitlines()[-1], attempt
        monkeypatch.setenv("MEGATRON_GRPO_SANDBOX", "none")
        assert [python(f"{attempt}\nprint('reached')") for attempt in attempts[:2]] == ["reached\n"] * 2


def test_the_tool_python_has_its_documented_name():
    tool = import_function("megatron_grpo.rewards:python")
    assert tool("print(6 * 7)") == "42\n"


def test_without_bubblewrap_the_user_must_choose(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(sandbox, "bubblewrap_obstacle", sandbox.bubblewrap_obstacle.__wrapped__)
    with pytest.raises(InputError, match=r"bubblewrap is not installed.*choose none"):
        score(RIGHT, SUMS)
    assert score(RIGHT, SUMS, sandbox="none") == 1


def test_a_sandbox_server_runs_each_kind_of_tests():
    with sandbox_server() as server:
        pairs = (RIGHT, SUMS), ("print(3)", SUMS), ("x = 1", "assert x"), ("exit(0)", "assert x")
        calls = {"fn_name": "triple", "inputs": [[2]], "outputs": [6]}
        pairs += tuple((program, tests) for tests in (UNITTEST, calls) for (program,) in (TRIPLE, ZERO))
        assert [score(*pair, sandbox=f"http://127.0.0.1:{server.server_port}") for pair in pairs] == [1, 0] * 4
