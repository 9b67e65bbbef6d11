"""Judge a final answer: an option's letter, a word, or values with their units."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from math_verify.errors import TimeoutException

from megatron_grpo.rewards.answers import LONGEST_ANSWER, accepted_answers, after_reasoning, final_answer, marked_answer
from megatron_grpo.rewards.formulas import TIMEOUT_SECONDS, as_intervals, equal_values, rounds_to
from megatron_grpo.rewards.notation import UPRIGHT, exact_number, list_items, plain
from megatron_grpo.rewards.options import Choice, chosen, labelled
from megatron_grpo.rewards.text import Text, readings
from megatron_grpo.rewards.units import DEGREE, PERCENT, RADIAN, TIMES_OF_DAY, Quantity, conversion, read_quantity

_VERDICTS = {"yes": True, "true": True, "no": False, "false": False}
_WORDS = re.compile(r"(?i)yes|no|odd|(?=.*[^\W\d_]{4})[^\W\d_]+(?:[-\s'][^\W_]+)*")
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")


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

    `answer` may be a number, LaTeX, an option's letter, a word, or a worked solution that ends in a box or in
    `#### 18`, or a list of answers that are each right. Only what follows the completion's reasoning counts.
    """
    try:
        turns = readings(completions, completion_prefixes)
        return [_score(after_reasoning(turn), gold) for (turn, *_others), gold in zip(turns, answer, strict=True)]
    except TimeoutException:
        raise TimeoutError(f"math-verify took over {TIMEOUT_SECONDS} s on one answer") from None


def _score(completion: str, answer: Any) -> float | None:
    references = [text for text in map(_as_text, accepted_answers(answer)) if text.strip()]
    if not references:
        return None
    return float(any(_is_right(completion, after_reasoning(text).strip() or text) for text in references))


def _as_text(answer: Any) -> str:
    return f"{Decimal(str(answer)):f}" if isinstance(answer, float) else str(answer)


def _is_right(completion: str, reference: str) -> bool:
    expected = final_answer(reference, is_reference=True)
    if not expected:
        raise ValueError(f"the row's answer is empty where it is marked: {reference!r:.80}")
    marked = marked_answer(reference)
    is_one_line = "\n" not in reference and len(reference) <= LONGEST_ANSWER
    right_choice = (labelled(plain(reference)) if is_one_line else None) or labelled(expected)
    if right_choice:
        choice = chosen(completion)
        if choice and _is_same_choice(right_choice, choice):
            return True
        # "A: 18" is GSM8K's way to mark an answer, as well as an option.
        if choice and not (marked and reference.startswith("A:")):
            return False
        expected = right_choice.rest or expected

    given = final_answer(completion)
    if len(given) > LONGEST_ANSWER:
        return given.split() == expected.split()
    label = labelled(given)
    if label and label.rest and given != expected:  # Such as "(C) 12", where the row's answer is 12
        given = label.rest
    return _is_same_answer(expected, given)


def _is_same_choice(right: Choice, given: Choice) -> bool:
    """Letters that the row gives out of the alphabet's order are a ranking, so their order counts."""
    if list(right.letters) == sorted(right.letters):
        return set(right.letters) == set(given.letters)
    return right.letters == given.letters


def _is_same_answer(expected: str, given: str) -> bool:
    expected_items = list_items(expected)
    given_items = list_items(given)
    if not (expected_items and given_items):
        return False
    if expected.casefold() in _VERDICTS:  # "Yes, it does" is a yes, and "yes or no" is none.
        verdicts = {_VERDICTS[item.casefold()] for item in given_items if item.casefold() in _VERDICTS}
        opens_with_one = given_items[0].casefold() in _VERDICTS and not re.search(r"(?i)\bor\b", given)
        return opens_with_one and verdicts == {_VERDICTS[expected.casefold()]}
    conclusion = re.search(r"\b(?:is|are|has|have)\s([^.,]+)$", given)  # As in "So the curve is a circle"
    if conclusion and _WORDS.fullmatch(expected) and _spelling(conclusion[1]) == _spelling(expected):
        return not re.search(r"\b(?:or|not|if)\b", given[: conclusion.start()].rpartition(".")[2])
    if len(expected_items) < len(given_items):
        expected_items = list_items(expected, thousands=False)
    elif len(given_items) < len(expected_items):
        given_items = list_items(given, thousands=False)

    wanted = [read_quantity(item) for item in expected_items]
    offered = [read_quantity(item) for item in given_items]
    if _is_same_list(wanted, offered):
        return True
    return _is_same_whole(wanted, offered)


def _is_same_list(wanted: list[Quantity], offered: list[Quantity]) -> bool:
    """Whether each wanted item is offered, and nothing else. Unnamed values for "x = 1, y = 2" must be in its order."""
    names = {each.value.partition("=")[0].strip() for each in wanted if "=" in each.value}
    if len(names) > 1 and not any("=" in each.value for each in offered):
        return len(wanted) == len(offered) and all(map(_is_same_quantity, wanted, offered))
    if len(offered) > 2 * len(wanted):
        return False
    matched = []
    unused = list(offered)
    for quantity in wanted:
        candidates = sorted(unused, key=lambda each: each.text != quantity.text)  # The likeliest is tried first.
        match = next((each for each in candidates if _is_same_quantity(quantity, each)), None)
        if match is None:
            return False
        matched.append(match)
        if len(offered) == len(wanted):  # The sides 5, 5, 8 are not 5, 8, 8.
            unused.remove(match)
    # What is left may say the same again, as in "2 hours, or 120 minutes".
    others = [each for each in offered if each not in matched]
    return all(any(_is_same_quantity(match, other) for match in matched) for other in others)


def _is_same_whole(wanted: list[Quantity], offered: list[Quantity]) -> bool:
    """Whether a list is what the other side writes as one formula: a set, a tuple, a ± or intervals."""
    if any(each.unit for each in wanted) and any(each.unit for each in offered):
        return False
    expected = ", ".join(each.value for each in wanted)
    given = ", ".join(each.value for each in offered)
    for one, other in ((wanted, given), (offered, expected)):
        intervals = as_intervals([each.value for each in one])
        if intervals and re.match(r"(?:[a-z]\s*\\in\s*)?[(\[]", other):
            return equal_values(intervals, re.sub(r"^[a-z]\s*\\in\s*", "", other))
    shorter = expected if len(wanted) < len(offered) else given
    is_compact = re.search(r"\\pm|\\mp|\\\{|^[(\[]|\\begin", shorter)
    return len(wanted) != len(offered) and bool(is_compact) and equal_values(expected, given)


def _is_same_quantity(wanted: Quantity, offered: Quantity) -> bool:
    """A unit counts where both sides have one."""
    if wanted.unit in TIMES_OF_DAY or offered.unit in TIMES_OF_DAY:
        times = {each.value.removeprefix("0").removesuffix(":00") for each in (wanted, offered)}
        return len(times) == 1 and (wanted.unit == offered.unit or None in (wanted.unit, offered.unit))
    for degrees, radians in ((wanted, offered), (offered, wanted)):
        if degrees.unit == DEGREE and radians.unit in (None, RADIAN) and r"\pi" in radians.value:
            return equal_values(degrees.value, rf"({radians.value}) \cdot \frac{{180}}{{\pi}}")
    if _is_same_product(wanted, offered):
        return True
    if wanted.unit and offered.unit:
        factor = conversion(offered.unit, wanted.unit)
        return factor is not None and any(equal_values(wanted.value, each, factor) for each in _forms(offered.value))
    if _nouns_conflict(wanted, offered):
        return False
    if wanted.may_be_variable:
        return _is_same_value(wanted.text, offered.value)
    if offered.may_be_variable and _is_same_value(wanted.value, offered.text):
        return True

    if PERCENT in (wanted.unit, offered.unit):
        if equal_values(wanted.value, offered.value, PERCENT.size if offered.unit else 1 / PERCENT.size):
            return True
        share = exact_number(wanted.value)
        if offered.unit and share is not None and 0 < share < 1:  # 0.25 is 25%, and not 0.25%.
            return False
    return _is_same_value(wanted.value, offered.value)


def _is_same_product(wanted: Quantity, offered: Quantity) -> bool:
    """Whether what was read as a unit is the variables of the other side's formula, as in `0.5mg` and `mg/2`."""
    if not (wanted.unit or offered.unit) or UPRIGHT in wanted.text + offered.text:
        return False
    if wanted.unit and offered.unit:
        return "".join(wanted.text.split()) == "".join(offered.text.split())
    letters = [set(re.findall("[A-Za-z]", re.sub(r"\\[A-Za-z]+", "", each.text))) for each in (wanted, offered)]
    return bool(letters[0]) and letters[0] == letters[1] and equal_values(wanted.text, offered.text)


def _nouns_conflict(wanted: Quantity, offered: Quantity) -> bool:
    """12 cm are not 12 apples, and 5 Bq are not 5 Gy. But 8 pupils may be 8 children, and "units" are any."""
    nouns = [each.noun for each in (wanted, offered) if each.noun and not re.search(r"\bunits?\b", each.noun)]
    if len(nouns) == 2:
        return nouns[0] != nouns[1] and all(len(noun) <= 2 for noun in nouns)
    return bool(nouns) and bool(wanted.unit or offered.unit)


def _is_same_value(expected: str, given: str) -> bool:
    expected, given = (_in_digits(each) for each in (expected, given))
    if _WORDS.fullmatch(expected):  # As a product of letters, "east" would equal "seat".
        return _spelling(expected) == _spelling(given) or (expected.casefold() == "infinity" and given == r"\infty")
    named = re.fullmatch(r"\\?[A-Za-z]+\s?\([^()]*\)\s?=([^=]+)", given)
    if named and "=" not in expected:  # math-verify cannot parse every name, such as `P(X \ge 2)`.
        given = named[1].strip()
    return any(equal_values(each, form) for each in _forms(expected) for form in _forms(given))


def _in_digits(value: str) -> str:
    word = value.casefold()
    return str(_NUMBER_WORDS.index(word)) if word in _NUMBER_WORDS else value


def _spelling(words: str) -> list[str]:
    return [word for word in re.split(r"[-\s\"]+", words.casefold()) if word not in ("", "a", "an", "the")]


def _forms(value: str) -> list[str]:
    """Of `\\sqrt{2} \\approx 1.41`, both sides, provided that they agree. Of any other value, itself."""
    exact, sign, rounded = (part.strip() for part in value.partition(r"\approx"))
    if not sign or exact_number(rounded) is None:
        return [value]
    if not re.search(r"\d|\\pi", exact):
        return [rounded]
    return [exact, rounded] if rounds_to(exact.rpartition("=")[2], rounded) else [exact]
