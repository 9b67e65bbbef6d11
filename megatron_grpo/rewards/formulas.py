"""Compare two values in plain notation: numbers exactly, and formulas with math-verify."""

import math
import re
import threading
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import math_verify
from math_verify.utils import timeout as time_limit

from megatron_grpo.rewards.notation import exact_number

TIMEOUT_SECONDS = 5
_DECIMALS = 6
_MOST_ZEROS = 300
# math-verify would otherwise drop what may be a unit, and so find 3ab equal to 3.
_KEEPING_LETTERS = math_verify.LatexNormalizationConfig(units=False, malformed_operators=True, nits=True)
_LATEX = math_verify.LatexExtractionConfig(boxed_match_priority=0, normalization_config=_KEEPING_LETTERS)
# math-verify would read 2(3) as a mixed number, and add the two.
_BEFORE_A_FACTOR = re.compile(r"((?<![\w^_.])(?<![_^] )[\d.]++|\))\s*(?=\(\s*-?(?:\d|\\frac))")
_SPACE_AT_A_SIGN = re.compile(r"\s(?=[^\w.])|(?<=[^\w.,])\s")
_BOUND = r"[^<>=]+?"
_INEQUALITY = re.compile(
    rf"(?:(?P<left>{_BOUND})(?P<first>[<>]=?))?(?P<name>[a-z])(?:(?P<second>[<>]=?)(?P<right>{_BOUND}))?"
)


def equal_values(expected: str, given: str, factor: Fraction = Fraction(1)) -> bool:
    """Whether `given`, times `factor`, has the value of `expected`."""
    if factor == 1 and _SPACE_AT_A_SIGN.sub("", expected).split() == _SPACE_AT_A_SIGN.sub("", given).split():
        return True
    expected_number = exact_number(expected)
    given_number = exact_number(given)
    if expected_number is not None and given_number is not None:
        return _equal_numbers(expected_number, given_number * factor, is_rounded="." in expected + given)
    if factor != 1:
        given = rf"({given.rpartition('=')[2]}) \cdot \frac{{{factor.numerator}}}{{{factor.denominator}}}"
    return _equal_formulas(_parse(expected), _parse(given))


def rounds_to(exact: str, decimal: str) -> bool:
    """Whether `exact` is `decimal`, to as many places as that has."""
    places = len(decimal.partition(".")[2])
    rounded = _parse(decimal if places else f"{decimal}.0")
    return math_verify.verify(rounded, _parse(exact), places, timeout_seconds=_timeout())


def as_intervals(inequalities: Sequence[str]) -> str | None:
    """Solved inequalities, such as `x < 1` and `2 \\le x < 5`, as a union of intervals. None for anything else."""
    intervals = []
    for inequality in inequalities:
        text = re.sub(r"\\([lg])eq?(?:slant)?(?![a-z])", lambda m: "<=" if m[1] == "l" else ">=", inequality)
        match = _INEQUALITY.fullmatch(re.sub(r"\s*([<>]=?)\s*", r"\1", text))
        if match is None or not (match["first"] or match["second"]):
            return None
        lower = r"(-\infty"
        upper = r"\infty)"
        for bound, sign, rising in ((match["left"], match["first"], "<"), (match["right"], match["second"], ">")):
            if sign and sign.startswith(rising):
                lower = ("[" if "=" in sign else "(") + bound
            elif sign:
                upper = bound + ("]" if "=" in sign else ")")
        intervals.append(f"{lower}, {upper}")
    return r" \cup ".join(intervals)


def _equal_numbers(expected: Fraction, given: Fraction, is_rounded: bool) -> bool:
    """A decimal is compared to six places, and one under 0.001 to six digits."""
    if expected == given or not is_rounded:
        return expected == given
    smallest = min(abs(each) for each in (expected, given) if each)
    places = _DECIMALS + _leading_zeros(math.floor(math.log10(smallest.numerator) - math.log10(smallest.denominator)))
    return round(expected, places) == round(given, places)


def _equal_formulas(expected: list[Any], given: list[Any]) -> bool:
    timeout = _timeout()
    zeros = _leading_zeros(time_limit(timeout)(min)(_exponents([*expected, *given]), default=0))
    try:
        return math_verify.verify(
            expected, given, _DECIMALS + zeros, 15 + zeros, timeout_seconds=timeout, raise_on_error=True
        )
    except KeyError:  # Once it has found `x \neq 2` to differ from another relation, it looks for that sign's inverse.
        return False


def _leading_zeros(exponent: int) -> int:
    """How many more places a value of this size needs. At six decimals, all tiny values would be equal."""
    return -exponent - 1 if exponent < -3 else 0


def _exponents(expressions: Sequence[Any]) -> Iterator[int]:
    """The power of ten of each number in these SymPy expressions, but for 0."""
    for each in expressions:
        if getattr(each, "is_Matrix", False) and hasattr(each, "flat"):
            yield from _exponents(each.flat())
        elif not (getattr(each, "is_number", False) and hasattr(each, "evalf")):
            yield from _exponents(getattr(each, "args", ()))
        elif (size := abs(each.evalf(chop=False))).is_Float and 0 < size < 1 and size._prec > 1:
            yield math.floor(math.log10(max(float(size), 10.0**-_MOST_ZEROS)))


def _parse(value: str) -> list[Any]:
    number = exact_number(value)
    if number is not None and "." not in value:
        value = str(number) if number.denominator == 1 else rf"\frac{{{number.numerator}}}{{{number.denominator}}}"
    value = re.sub(r"(?<![\\a-zA-Z])E(?=_)", r"\\Upsilon", value)  # math-verify misreads an E with a subscript.
    # It takes `i` as complex only where that stands apart, and would find 3i to differ from 3 i.
    value = re.sub(r"(?<=\d)i(?![a-zA-Z])", " i", value)
    value = _BEFORE_A_FACTOR.sub(r"\1 \\cdot ", value)
    latex = " ".join(value.replace("°", r"^\circ").replace("%", r"\%").split())
    return math_verify.parse(rf"\boxed{{{latex}}}", [_LATEX], parsing_timeout=_timeout(), raise_on_error=True)


def _timeout() -> int | None:
    """math-verify's timeout is a signal, which only the main thread may set."""
    return TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None
