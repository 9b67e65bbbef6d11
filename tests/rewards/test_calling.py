"""What a reward function is given, and what it may return."""

import asyncio
import math
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch

from megatron_grpo import InputError
from megatron_grpo.rewards.calling import RewardFunction, ScoringRequest
from tests.support.runs import FUNCTIONS


def call(function, row, texts, **kwargs):
    """The scores or failures from one of the user's functions, which is called in this process under the name `r`."""
    reward = RewardFunction("r", f"{FUNCTIONS}:{function}", kwargs)
    request = ScoringRequest({"prompt": "p", **row}, texts, [[1]] * len(texts), 0, 1)
    with asyncio.Runner() as runner:
        return [score if isinstance(score, str) else score.value for score in reward(request, runner)]


def rewards_from(result, count):
    """What is made of a function's result for `count` completions."""
    return call("returns", {}, ["a"] * count, value=result)


def test_a_required_parameter_takes_its_column_as_people_spell_it():
    for row in ({"KIND": "easy"}, {" Kind ": "easy"}, {"Kind": "hard", "kind": "easy"}):
        assert call("by_kind", row, ["a"]) == [1.0]
    with pytest.raises(InputError, match="'KIND' and 'Kind'"):
        call("by_kind", {"KIND": "easy", "Kind": "hard"}, ["a"])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1], "returned 1 results for 2 completions"),
        (1.0, "not a list"),
    ],
)
def test_a_wrong_result_names_the_function(value, message):
    with pytest.raises(InputError, match=f"function r .*{message}"):
        rewards_from(value, 2)


@pytest.mark.parametrize("bad", ["1", math.inf, -np.inf, 1j, [1], np.ones(2), np.ones(0), {"acc": 1}], ids=repr)
def test_one_bad_result_fails_only_its_own_completion(bad):
    good, failure = rewards_from([0.5, bad], 2)
    assert good == 0.5 and failure.startswith("the reward function r returned") and repr(bad) in failure


RESULT_FORMS = {
    "one-element tensors": lambda: [torch.tensor([5.0]), torch.tensor([[-1]]), torch.tensor([math.nan])],
    "scalar tensors": lambda: [torch.tensor(5.0, requires_grad=True), torch.tensor(True), None],
    "a whole tensor": lambda: torch.tensor([5, math.nan, 0.5], dtype=torch.bfloat16),
    "a column of logits": lambda: torch.tensor([[5.0], [1.0], [0.5]]),
    "NumPy's scalars": lambda: [np.float16(0.5), np.True_, np.int8(-3)],
    "an array": lambda: np.array([1, np.nan, 0.25]),
    "an array with None": lambda: np.array([1, None, 0.25]),
    "truth values": lambda: (True, False, math.nan),
    "a generator": lambda: (n / 2 for n in range(3)),
    "a dict's values": lambda: {"a": 1, "b": 2, "c": None}.values(),
    "a pandas column": lambda: pd.Series([1, None, 3], index=[7, 8, 9]),
    "exact numbers": lambda: [Decimal("0.5"), Fraction(1, 4), 2],
}


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
@pytest.mark.parametrize("form", RESULT_FORMS.values(), ids=RESULT_FORMS)
def test_a_result_has_the_values_that_torch_reads_from_it_as_in_trl(form):
    expected = torch.tensor([math.nan if each is None else each for each in form()], dtype=torch.float32).tolist()
    assert rewards_from(form(), 3) == [None if math.isnan(each) else each for each in expected]


def test_arrays_of_one_element_are_numbers_and_longer_ones_are_refused():
    assert rewards_from(np.array([[5.0], [np.nan]]), 2) == [5, None]
    assert rewards_from([{"score": torch.tensor([2.0])}], 1) == [2]
    assert rewards_from(torch.tensor([[3.0]]).squeeze(), 1) == [3]
    assert all("a reward is a finite number" in failure for failure in rewards_from(torch.ones(2, 2), 2))
    for result in (torch.tensor(1.0), "10", {0: 1, 1: 0}, {0, 1}):
        with pytest.raises(InputError, match="the reward function r returned"):
            rewards_from(result, 2)
