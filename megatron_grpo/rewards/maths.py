"""Judge a final answer by its mathematical value, with math-verify."""

import math
import threading
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

import math_verify
from math_verify.errors import TimeoutException
from math_verify.utils import timeout as time_limit

from megatron_grpo.rewards.answers import accepted_answers, after_reasoning, marked_answer, plain_number, written_out
from megatron_grpo.rewards.text import Text, readings

_TIMEOUT_SECONDS, _MOST_ZEROS = 5, 300


def math_reward(
    prompts: Any = None,
    completions: Sequence[Text] = (),
    completion_ids: Any = None,
    *,
    answer: Sequence[Any],
    completion_prefixes: Sequence[str] | None = None,
    **_: Any,
) -> list[float | None]:
    """1 if the completion's final answer equals `answer`, else 0. None where the row has no answer.

    `answer` may be a number, LaTeX, or a worked solution that ends in a box or in `#### 18`, or a list of
    answers that are each right. Only what follows the completion's reasoning counts.
    """
    try:
        turns = readings(completions, completion_prefixes)
        return [_score(after_reasoning(turn), gold) for (turn, *_others), gold in zip(turns, answer, strict=True)]
    except TimeoutException:
        raise TimeoutError(f"math-verify took over {_TIMEOUT_SECONDS} s on one answer") from None


def _score(completion: str, answer: Any) -> float | None:
    texts = [format(Decimal(str(each)), "f") if type(each) is float else str(each) for each in accepted_answers(answer)]
    golds = [marked_answer(after_reasoning(text)) or marked_answer(text) or text for text in texts if text.strip()]
    if not golds:
        return None
    given = marked_answer(completion)
    if given is not None and (number := plain_number(given)) is not None and number in map(plain_number, golds):
        return 1.0
    # math-verify's timeout is a signal, which only the main thread may set.
    timeout = _TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None
    readable = [expected for gold in golds if (expected := _parse(_as_formula(gold), timeout))]
    if not readable:
        raise ValueError(f"math-verify cannot read the row's answer, {golds[0]!r:.80}")
    found = _parse(completion if given is None else _as_formula(given), timeout)
    return float(any(_equal(expected, found, timeout) for expected in readable))


def _equal(expected: list[Any], found: list[Any], timeout: int | None) -> bool:
    """math-verify rounds to six decimals, at which all tiny values are equal. Those keep six digits instead."""
    smallest = time_limit(timeout)(min)(_exponents([*expected, *found]), default=0)
    zeros = min(_MOST_ZEROS, -smallest - 1) if smallest < -3 else 0
    return math_verify.verify(expected, found, 6 + zeros, 15 + zeros, timeout_seconds=timeout, raise_on_error=True)


def _exponents(expressions: Sequence[Any]) -> Iterator[int]:
    """The power of ten of each number in these SymPy expressions, but for 0."""
    for each in expressions:
        if getattr(each, "is_Matrix", False) and hasattr(each, "flat"):
            yield from _exponents(each.flat())
        elif not (getattr(each, "is_number", False) and hasattr(each, "evalf")):
            yield from _exponents(getattr(each, "args", ()))
        elif (size := abs(each.evalf(chop=False))).is_Float and 0 < size < 1 and size._prec > 1:
            yield math.floor(math.log10(max(float(size), 10.0**-_MOST_ZEROS)))


def _as_formula(answer: str) -> str:
    """math-verify reads LaTeX only between delimiters, and would read a sentence there as a product of letters."""
    if (number := plain_number(answer)) is not None:
        return rf"\boxed{{{number:f}}}"
    words = any(word.isalpha() and len(word) > 1 for word in answer.rstrip(".").split())
    delimited = answer.count("$") - answer.count(r"\$") >= 2 or r"\(" in answer or r"\[" in answer
    prose = words and "\\" not in answer and any(character.isdigit() for character in answer)
    return answer if delimited or prose else rf"\boxed{{{answer}}}"


def _parse(text: str, timeout: int | None) -> list[Any]:
    return math_verify.parse(written_out(text), parsing_timeout=timeout, raise_on_error=True)
